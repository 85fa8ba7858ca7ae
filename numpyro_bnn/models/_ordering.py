"""A latent GP whose whitened values run from coarse to fine, even if its rows are sorted."""

from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_bnn import gp


class _Restored(Messenger):
    """Puts a GP's values, and the covariance that it records, back in the order of the rows."""

    def __init__(self, places: np.ndarray) -> None:
        super().__init__(None)
        self.places = places

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "deterministic":
            msg["value"] = msg["value"][self.places]

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "process":
            record, grid = msg["value"].record, np.ix_(self.places, self.places)
            msg["value"].record = lambda state, covariance, *checks: record(
                state, lambda: covariance()[grid], *checks
            )


def interleaved_latent(name: str, kernel: Any, x: jax.Array, num_outputs: int | None) -> jax.Array:
    """`gp.latent`, with the kernel factored in the order of the rows' bit-reversed numbers.

    On sorted rows each whitened value moves all that follow, by an amount that changes with the
    lengthscale, and a sampler mixes several times more slowly.
    """
    bits = np.arange(len(x))[:, None] >> np.arange(len(x).bit_length()) & 1
    order = np.lexsort(bits.T[::-1])
    with _Restored(np.argsort(order)):
        return gp.latent(name, kernel, x[order], num_outputs=num_outputs)
