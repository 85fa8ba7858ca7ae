"""Distances and phases between points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from numpyro_bnn.gp.kernels._points import Points

# Up to this many columns are subtracted one by one. More go through a matrix product.
FEW_COLUMNS = 16


def inner(x1: jax.Array, x2: jax.Array) -> jax.Array:
    """The inner products of rows, in full precision on any device."""
    return jnp.matmul(x1, x2.T, precision="highest")


def squared_distance(x1: Points, x2: Points, lengthscale: Any = 1.0) -> jax.Array:
    """The squared Euclidean distance between rows, in units of ``lengthscale``.

    It is exactly zero between equal rows, and has its true derivatives there.
    """
    width = x1.high.shape[1]
    # The inputs are divided by a constant, so that no derivative depends on their units.
    unit = stop_gradient(jnp.asarray(lengthscale))
    ratio = unit / lengthscale
    each, shared = (ratio, 1.0) if unit.size > 1 else (jnp.ones(width), ratio.reshape(()) ** 2)
    if width > FEW_COLUMNS:
        middle = x1.middle()
        z1, z2 = (x.minus(middle) / unit * each for x in (x1, x2))
        return shared * _by_product(z1, z2)
    inverse = jnp.broadcast_to(1 / unit, (width,))
    total: Any = 0.0
    for i in range(width):
        difference = x1.at((slice(None), i, None)).minus(x2.at((None, slice(None), i)))
        total += (difference * inverse[i]) ** 2 * each[i] ** 2
    return shared * total


def _by_product(z1: jax.Array, z2: jax.Array) -> jax.Array:
    norms = jnp.sum(z1**2, axis=1)[:, None] + jnp.sum(z2**2, axis=1)
    squared = norms - 2 * inner(z1, z2)
    is_rounding = squared < 16 * jnp.finfo(squared.dtype).eps * norms
    return with_value(squared, jnp.where(is_rounding, 0, squared))


@jax.custom_jvp
def with_value(x: jax.Array, value: jax.Array) -> jax.Array:
    """``value``, a more accurate form of ``x``, with the derivatives of ``x``."""
    return value


@with_value.defjvp
def _with_value_jvp(primals: Any, tangents: Any) -> Any:
    return with_value(*primals), tangents[0]


def is_apart(squared: jax.Array) -> jax.Array:
    """Whether a square is far enough from zero for its root's derivatives to be finite."""
    return ~(squared <= jnp.finfo(squared.dtype).tiny ** 0.5)


def root(squared: jax.Array) -> jax.Array:
    """The square root, with a slope of zero at zero."""
    apart = is_apart(squared)
    return jnp.where(apart, jnp.sqrt(jnp.where(apart, squared, 1)), 0)


def cycles(x: Points, middle: Points, period: Points, frequency: jax.Array) -> jax.Array:
    """``x / period`` up to whole numbers and a shift, with no rounding of many whole periods.

    The derivatives are those of ``(x - middle) * frequency``.
    """

    def fraction(x: Points) -> jax.Array:
        turns = jnp.fmod(x.high, period.high) / period.high  # A remainder is exact.
        if x.low is not None:
            turns += jnp.fmod(x.low, period.high) / period.high
        if period.low is not None:
            turns -= x.value / period.high * (period.low / period.high)
        return turns

    x_constant, period = stop_gradient((x, period))
    return with_value(x.minus(middle) * frequency, fraction(x_constant) - fraction(middle))
