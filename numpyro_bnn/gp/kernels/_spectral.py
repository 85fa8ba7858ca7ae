"""The spectral mixture kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.gp.kernels._base import Kernel
from numpyro_bnn.gp.kernels._distance import cycles, squared_distance
from numpyro_bnn.gp.kernels._hyperparameters import hyperparameter
from numpyro_bnn.gp.kernels._points import Points


class SpectralMixture(Kernel):
    """A kernel whose spectrum is a mixture of Gaussians (Wilson and Adams, 2013).

    With t = x - y, component q is ``weights[q] * exp(-|t / lengthscales[q]|² / 2) *
    cos(2π frequencies[q] · t)``: a plane wave under an RBF envelope.

    Args:
        weights: Each component's variance, of shape (components,).
        frequencies: Cycles per unit of input, of shape (components, columns), or (components,) for
            one column.
        lengthscales: Of shape (components, columns), or (components,) for the same in each column.
    """

    def __init__(self, weights: Any, frequencies: Any, lengthscales: Any) -> None:
        self.weights = hyperparameter("weights", weights, "non-negative", max_axes=1)
        self.frequencies = hyperparameter("frequencies", frequencies, "real", max_axes=2)
        self.lengthscales = hyperparameter("lengthscales", lengthscales, max_axes=2)
        count = np.size(self.weights)
        for name in ("frequencies", "lengthscales"):
            shape = np.shape(getattr(self, name))
            if (shape or (1,))[0] != count:
                raise ValueError(
                    f"`{name}` has shape {shape}, but `weights` has {count} component(s). Pass "
                    "one entry or row for each."
                )

    def _check(self, width: int) -> None:
        for name, widths in (("frequencies", (width,)), ("lengthscales", (1, width))):
            shape = np.shape(getattr(self, name))
            if math.prod(shape[1:]) not in widths:
                raise ValueError(
                    f"`{name}` has shape {shape}, but the inputs have {width} column(s). Pass "
                    f"shape {(np.size(self.weights), width)}."
                )

    @compiled
    def _between(self, x1: Points, x2: Points) -> jax.Array:
        x1, x2, weights = x1.flat(), x2.flat(), jnp.ravel(self.weights)
        self._check(x1.high.shape[1])
        frequencies = jnp.reshape(self.frequencies, (len(weights), 1, -1))
        lengthscales = jnp.reshape(self.lengthscales, (len(weights), -1))

        def waves(x: Points) -> tuple[jax.Array, jax.Array]:
            turns = cycles(x, x1.middle(), Points(1 / frequencies), frequencies)
            angle = 2 * math.pi * turns.sum(axis=-1)
            return jnp.cos(angle), jnp.sin(angle)

        (cos1, sin1), (cos2, sin2) = waves(x1), waves(x2)
        total: Any = 0.0
        for q, lengthscale in enumerate(lengthscales):
            wave = jnp.outer(cos1[q], cos2[q]) + jnp.outer(sin1[q], sin2[q])
            total += weights[q] * wave * jnp.exp(-0.5 * squared_distance(x1, x2, lengthscale))
        return total

    def _diag(self, x: jax.Array) -> jax.Array:
        self._check(x.shape[1])
        return jnp.full(len(x), jnp.sum(self.weights), x.dtype)
