"""Random features: functions whose products average to a kernel (Rahimi and Recht, 2007).

Each feature has mean zero and the kernel as its covariance, and is independent of the others. So
the features of a sum or a product of kernels are the sums or the products of their features.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import chdtri, expit, fdtri

from numpyro_bnn._src.gp import kernels
from numpyro_bnn._src.gp.kernels.base import Columns, Product, Sum
from numpyro_bnn._src.gp.kernels.points import Points
from numpyro_bnn._src.gp.kernels.stationary import SMOOTHNESS
from numpyro_bnn._src.runtime import hashing
from numpyro_bnn._src.runtime.noise import subkey

# Near the data, a posterior's variance lies in frequencies that are rare under the prior. So half
# of the features are spread evenly over the log of the spectrum's tail, down to this probability.
_LEAST_TAIL = 1e-6
_LOGITS = np.linspace(-14, 14, 281)  # Of the tail probabilities at which radii are tabulated.


class _Waves(NamedTuple):
    """Plane waves, whose frequencies and phases are in cycles."""

    origin: jax.Array
    frequencies: jax.Array
    phases: jax.Array
    amplitudes: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        turns = jnp.matmul(x - self.origin, self.frequencies, precision="highest") + self.phases
        return self.amplitudes * _cosine(turns)


class _Lines(NamedTuple):
    origin: jax.Array
    slopes: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.matmul(x - self.origin, self.slopes, precision="highest")


class _Levels(NamedTuple):
    values: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.values, (len(x), len(self.values)))


class _Wound(NamedTuple):
    """Waves over the inputs wound round circles."""

    origin: jax.Array
    period: jax.Array
    waves: _Waves

    def __call__(self, x: jax.Array) -> jax.Array:
        angle = 2 * math.pi * (x - self.origin) / self.period
        return self.waves(jnp.hstack([jnp.cos(angle), jnp.sin(angle)]))


class _Selected(NamedTuple):
    kernel: Columns
    features: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.features(self.kernel.select(Points(x)).value)


class _Sum(NamedTuple):
    left: Any
    right: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.left(x) + self.right(x)


class _Product(NamedTuple):
    left: Any
    right: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.left(x) * self.right(x)


def random_features(kernel: Any, origin: jax.Array, rng_key: jax.Array, count: int) -> Any:
    """A pytree that maps (rows, columns) to (rows, ``count``).

    ``origin`` is a row near the inputs, from which their phases are measured.

    Raises:
        NotImplementedError: The kernel has no known spectrum.
    """
    kind, width, own = type(kernel), len(origin), functools.partial(subkey, rng_key)
    if kind in (Sum, Product):
        sides = enumerate((kernel.left, kernel.right))
        parts = (random_features(side, origin, own(i), count) for i, side in sides)
        return (_Sum if kind is Sum else _Product)(*parts)
    if kind is Columns:
        origin = kernel.select(Points(origin[None])).value[0]
        return _Selected(kernel, random_features(kernel.kernel, origin, rng_key, count))
    if kind is kernels.Constant:
        return _Levels(jnp.sqrt(kernel.variance) * signs(own(0), (count,)))
    if kind is kernels.Linear:
        slopes = signs(own(0), (count, width)) * jnp.sqrt(kernel.variance)
        return _Lines(jnp.asarray(kernel.center), slopes.T)
    if kind is kernels.Periodic:
        lengthscale = jnp.tile(kernel.lengthscale * jnp.ones(width), 2)
        inner = kernels.RBF(lengthscale, kernel.variance)
        waves = random_features(inner, jnp.zeros(2 * width), rng_key, count)
        return _Wound(origin, jnp.asarray(kernel.period), waves)
    if kind not in (*SMOOTHNESS, kernels.RationalQuadratic, kernels.SpectralMixture):
        raise NotImplementedError
    frequencies, weights = _spectrum(SMOOTHNESS.get(kind), own(0), count, width)
    if kind is kernels.SpectralMixture:
        size = jnp.size(kernel.weights)
        chosen = hashing.words(own(1), (count,)) % size
        frequencies /= jnp.reshape(kernel.lengthscales, (size, -1))[chosen]
        frequencies += jnp.reshape(kernel.frequencies, (size, -1))[chosen]
        weights *= size * jnp.ravel(kernel.weights)[chosen]
    else:
        frequencies, weights = frequencies / kernel.lengthscale, weights * kernel.variance
    if kind is kernels.RationalQuadratic:  # It is a mixture of RBF kernels.
        frequencies *= jnp.sqrt(jax.random.gamma(own(1), kernel.alpha, (count, 1)) / kernel.alpha)
    return _Waves(origin, frequencies.T, uniform(own(2), (count,)), jnp.sqrt(2 * weights))


def normal(rng_key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal values, under a key from `subkey`. They are quick to compile and to draw."""
    return hashing.to_normal(hashing.words(rng_key, shape)).astype(float)


def uniform(rng_key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Likewise, values between 0 and 1."""
    return ((hashing.words(rng_key, shape) >> 9).astype(float) + 0.5) / 2**23


def signs(rng_key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Likewise, values of -1 and 1."""
    return jnp.sign(uniform(rng_key, shape) - 0.5)


def _spectrum(
    smoothness: float | None, rng_key: jax.Array, count: int, width: int
) -> tuple[jax.Array, jax.Array]:
    """Frequencies of a Matérn or an RBF kernel of unit scales, and their importance weights."""
    level = 2 * uniform(subkey(rng_key, 0), (count,))
    tail = jnp.where(level < 1, level, _LEAST_TAIL ** (level - 1))
    density = (1 - (tail >= _LEAST_TAIL) / (tail * math.log(_LEAST_TAIL))) / 2
    tails = expit(_LOGITS)
    if smoothness is None:
        squares = chdtri(width, tails)
    else:
        squares = width * fdtri(width, 2 * smoothness, 1 - tails)
    place = (jnp.log(tail / (1 - tail)) - _LOGITS[0]) / (_LOGITS[1] - _LOGITS[0])
    logs = jax.scipy.ndimage.map_coordinates(np.log(squares) / 2, [place], 1, "nearest")
    directions = normal(subkey(rng_key, 1), (count, width))
    lengths = jnp.exp(logs) / jnp.linalg.norm(directions, axis=1) / (2 * math.pi)
    return directions * lengths[:, None], 1 / density


@functools.cache
def _cosine_fit() -> np.ndarray:
    turns = np.cos(np.linspace(0, np.pi / 2, 100)) / 2
    return Polynomial.fit(turns**2, np.cos(2 * np.pi * turns), 8).convert().coef


def _cosine(turns: jax.Array) -> jax.Array:
    """cos(2 pi turns) as a polynomial, which a CPU computes ten times as fast as `jnp.cos`."""
    square, total = (turns - jnp.floor(turns + 0.5)) ** 2, jnp.zeros(())
    for coefficient in _cosine_fit()[::-1].tolist():
        total = total * square + coefficient
    return total
