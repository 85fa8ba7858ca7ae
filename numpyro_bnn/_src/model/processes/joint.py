"""Distributions of rows that a Gaussian process ties together, and of each such row alone."""

from typing import Any

import jax
import numpyro.distributions as dist

from numpyro_bnn._src.types import Array


class LatentNormal(dist.Normal):
    """A Normal of which ``latent_scale`` is uncertainty about the function, and the rest noise.

    Laplace does not linearise it: a GP that is integrated out has no weights to be linear in.
    """

    pytree_data_fields = ("latent_scale",)

    def __init__(
        self, loc: Array, scale: Array, latent_scale: Any, *, validate_args: bool | None = None
    ) -> None:
        self.latent_scale = latent_scale
        super().__init__(loc, scale, validate_args=validate_args)


class JointRows(dist.Distribution):
    """One event of many rows, which inference never stacks: each draw would hold a matrix.

    Attributes:
        kept: Which rows its density reads, or None for all of them.
    """

    kept: jax.Array | None = None

    @property
    def of_rows(self) -> tuple[jax.Array, ...]:
        """Its parameters that have an entry for each row, and not one for each pair."""
        raise NotImplementedError

    def given_the_others(self, value: jax.Array) -> dist.Distribution:
        """Each row's distribution, given the values of all the other rows."""
        raise NotImplementedError

    def given_a_function(self, rng_key: jax.Array) -> dist.Distribution:
        """Each row's distribution, given one draw of the function."""
        raise NotImplementedError
