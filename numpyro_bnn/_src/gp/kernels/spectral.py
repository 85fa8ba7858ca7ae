"""The spectral mixture kernel."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.gp.kernels.base import Kernel
from numpyro_bnn._src.gp.kernels.distance import cycles, of_distances
from numpyro_bnn._src.gp.kernels.hyperparameters import hyperparameter
from numpyro_bnn._src.gp.kernels.points import Points, as_array
from numpyro_bnn._src.gp.kernels.spectrum import find_components
from numpyro_bnn._src.model.checks.data import non_finite_error
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.runtime.compiled import compiled

# `from_data` returns positive values, so that they can start sites with positive priors. These are
# the least frequency, in cycles over the data's span, and the least weight, over its variance.
_MIN_CYCLES, _MIN_WEIGHT = 1e-3, 1e-6


class SpectralMixture(Kernel):
    """A kernel whose spectrum is a mixture of Gaussians, for patterns that repeat.

    With t = x - y, component q is
    ``weights[q] * exp(-|t / lengthscales[q]|² / 2) * cos(2π frequencies[q] · t)``, which is a plane
    wave under an RBF envelope. The marginal likelihood has many modes in the frequencies, so start
    a fit from `SpectralMixture.from_data`.

    Args:
        weights: The variance of each component, of shape (components,).
        frequencies: The cycles of each component per unit of input, of shape (components, columns),
            or (components,) if there is one column.
        lengthscales: The distance over which each component stays in phase, of shape (components,
            columns), or (components,) for the same in every column.

    References:
        Wilson and Adams, `Gaussian Process Kernels for Pattern Discovery and Extrapolation
        <https://arxiv.org/abs/1302.4245>`__, 2013.
    """

    def __init__(self, weights: ArrayLike, frequencies: ArrayLike, lengthscales: ArrayLike) -> None:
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

    @classmethod
    def from_data(cls, x: ArrayLike, y: ArrayLike, num_components: int) -> SpectralMixture:
        """Reads a starting point for a fit from the data's periodogram, with no randomness.

        The components are the trend, the spectrum's sharp lines, and broad bands for the rest. The
        mean of ``y`` counts as trend, so pass ``y`` as the GP will see it.

        Args:
            x: Inputs of shape (rows,) or (rows, columns), at any spacing. They cannot be traced, so
                call this outside the model.
            y: Targets of shape (rows,) or (rows, outputs).
            num_components: The number of components to return.

        Returns:
            A kernel with the strongest component first. If ``x`` has one column, each of its
            hyperparameters is a positive vector.
        """
        check_count("num_components", num_components)
        x, y = _table("x", x), _table("y", y)
        if len(x) != len(y):
            raise ValueError(f"`x` has {len(x)} rows and `y` has {len(y)}. They must be equal.")
        span = np.ptp(x, axis=0)
        varies = span > 0
        if not varies.any():
            raise ValueError("`x` must hold at least two different rows to have a spectrum.")
        size = np.sqrt(np.mean(y**2)) or 1.0
        unit = (x - x.min(axis=0))[:, varies] / span[varies]
        weights, turns, lengths = map(
            np.array, zip(*find_components(unit, y / size, num_components), strict=True)
        )
        # A cosine is even, so the first column's frequencies can be positive.
        turns *= np.where(turns[:, :1] < 0, -1, 1)
        turns[:, 0] = turns[:, 0].clip(min=_MIN_CYCLES)
        frequencies = np.zeros((num_components, x.shape[1]))
        lengthscales = np.ones_like(frequencies)
        frequencies[:, varies] = turns / span[varies]
        lengthscales[:, varies] = lengths * span[varies]
        shape = (num_components,) if x.shape[1] == 1 else frequencies.shape
        least = _MIN_WEIGHT * (y.var(axis=0).mean() or size**2)
        weights = np.maximum(weights * size**2, least)
        return cls(weights, frequencies.reshape(shape), lengthscales.reshape(shape))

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
        frequencies = jnp.reshape(self.frequencies, (len(weights), -1))
        lengthscales = jnp.reshape(self.lengthscales, (len(weights), -1))

        def waves(x: Points) -> tuple[jax.Array, jax.Array]:
            x = x.at((slice(None), None))
            turns = cycles(x, x1.middle(), Points(1 / frequencies), frequencies)
            angle = 2 * math.pi * turns.sum(axis=-1)
            return jnp.cos(angle), jnp.sin(angle)

        def mixture(
            squared: jax.Array, own: tuple[jax.Array, ...], others: tuple[jax.Array, ...]
        ) -> jax.Array:
            cosine = own[0][:, None] * others[0] + own[1][:, None] * others[1]
            return jnp.matmul(weights, cosine * jnp.exp(-0.5 * squared), precision="highest")

        return of_distances(mixture, x1, x2, lengthscales, (waves(x1), waves(x2)))

    def _diag(self, x: jax.Array) -> jax.Array:
        self._check(x.shape[1])
        return jnp.full(len(x), jnp.sum(self.weights), x.dtype)


def _table(name: str, value: ArrayLike) -> np.ndarray:
    array = as_array(name, value)
    if isinstance(array, jax.core.Tracer):
        raise ValueError(
            f"`{name}` is traced, but `from_data` needs its values. Call it outside the model."
        )
    array = np.asarray(array, float)
    if not array.ndim or not array.size:
        raise ValueError(f"`{name}` must have rows, got shape {array.shape}.")
    if not np.isfinite(array).all():
        raise non_finite_error(name, array)
    return array.reshape(len(array), -1)
