"""`Draws`: a posterior held as samples."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True, eq=False)
class Draws:
    """Unconstrained draws.

    Attributes:
        values: An array of shape (chains, draws, size), in the order of ``Target.layout``.
    """

    values: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values))
        if self.values.ndim != 3 or 0 in self.values.shape[:2]:
            raise ValueError(
                f"`values` must have shape (chains, draws, size), got {self.values.shape}."
            )

    @property
    def size(self) -> int:
        """The length of a draw."""
        return self.values.shape[-1]

    @property
    def mean(self) -> np.ndarray:
        """The mean of the draws."""
        return self.pooled.mean(axis=0)

    @property
    def pooled(self) -> np.ndarray:
        """The draws of all the chains, one to a row."""
        chains, draws, size = self.values.shape
        return self.values.reshape(chains * draws, size)

    def sample(self, rng_key: jax.Array, num_samples: int) -> np.ndarray:
        """Draws in random order. None comes twice before every one has come once."""
        rng = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
        return self.pooled[np.resize(rng.permutation(len(self.pooled)), num_samples)]
