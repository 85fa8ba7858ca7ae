"""Distances and phases between points."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from numpyro_bnn._src.gp.kernels.points import Points
from numpyro_bnn._src.runtime import backend

# Up to this many columns are subtracted pair by pair, which is exact for close rows. More go
# through a matrix product, which is faster.
FEW_COLUMNS = 16
# Work on up to this many numbers is done in one piece: on a CPU so that it stays in the cache, and
# on other devices to bound memory.
_AT_ONCE_IN_CACHE, _AT_ONCE_ELSEWHERE = 2**17, 2**26
# A squared distance from a matrix product is only rounding error if it is below this many epsilons
# of the squared norms.
_ROUNDING_EPSILONS = 16


def inner(x1: jax.Array, x2: jax.Array) -> jax.Array:
    """The inner products of rows, in full precision on any device."""
    return jnp.matmul(x1, x2.T, precision="highest")


def of_distances(
    fn: Callable[[jax.Array, Any, Any], jax.Array],
    x1: Points,
    x2: Points,
    lengthscale: jax.Array | np.ndarray | float = 1.0,
    extras: tuple[Any, Any] = (None, None),
) -> jax.Array:
    """The matrix of a function of the squared Euclidean distance, in units of ``lengthscale``.

    The distance between equal rows is zero to within their rounding, and has its true derivatives.

    Args:
        fn: Takes one row's squared distances to all the others, that row's extras, and those of
            the others. The rows are on the last axis, and it must not matter which side is which.
        x1: Of shape (n, columns).
        x2: Of shape (m, columns).
        lengthscale: One, or one for each column. A matrix gives a distance for each of its rows.
        extras: For each side, a pytree of arrays whose first axis is the rows.
    """
    # A GP passes its own inputs first, so no new row's rounding depends on the other new rows.
    middle = x1.middle()
    if len(x1.high) > len(x2.high):  # Few long rows are faster than many short ones.
        return _of_distances(fn, x2, x1, lengthscale, extras[::-1], middle).T
    return _of_distances(fn, x1, x2, lengthscale, extras, middle)


def _of_distances(
    fn: Callable[[jax.Array, Any, Any], jax.Array],
    x1: Points,
    x2: Points,
    lengthscale: jax.Array | np.ndarray | float,
    extras: tuple[Any, Any],
    middle: Points,
) -> jax.Array:
    width, count2 = x1.high.shape[1], len(x2.high)
    lengthscale = jnp.asarray(lengthscale) * jnp.ones(width)
    # The inputs are divided by a constant, so that no derivative depends on their units.
    unit = stop_gradient(lengthscale).reshape(-1, width).max(axis=0)
    ratio = unit / lengthscale
    others = _rows_last(extras[1])

    if width > FEW_COLUMNS and lengthscale.ndim == 1:
        squared = _by_product(*(x.minus(middle) / unit * ratio for x in (x1, x2)))
        return _by_rows(lambda row, own: fn(row, own, others), (squared, extras[0]), count2)

    columns, inverse, weights = _rows_last(x2), 1 / unit[:, None], ratio**2

    def one(point: Points, own: Any) -> jax.Array:
        squares = (point.at((slice(None), None)).minus(columns) * inverse) ** 2
        if width == 1:
            return fn(weights * squares[0], own, others)
        return fn(jnp.matmul(weights, squares, precision="highest"), own, others)

    return _by_rows(one, (x1, extras[0]), count2 * width)


def _rows_last(tree: Any) -> Any:
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), tree)


def _by_rows(fn: Callable[..., jax.Array], arguments: tuple[Any, ...], size: int) -> jax.Array:
    """Maps ``fn``, which works on ``size`` numbers, over the rows of its arguments.

    A gradient works each row out again. On a CPU that stays in the cache, and is several times
    faster than storing whole matrices.
    """
    in_cache = backend.recomputes_rows()
    at_once = (_AT_ONCE_IN_CACHE if in_cache else _AT_ONCE_ELSEWHERE) // max(size, 1)
    if len(jax.tree.leaves(arguments)[0]) <= at_once:
        return jax.vmap(fn)(*arguments)
    each = jax.checkpoint(lambda row: fn(*row), prevent_cse=False)
    return jax.lax.map(each, arguments, batch_size=None if in_cache else max(at_once, 1))


def _by_product(z1: jax.Array, z2: jax.Array) -> jax.Array:
    norms = jnp.sum(z1**2, axis=1)[:, None] + jnp.sum(z2**2, axis=1)
    squared = norms - 2 * inner(z1, z2)
    is_rounding = squared < _ROUNDING_EPSILONS * jnp.finfo(squared.dtype).eps * norms
    return with_value(squared, jnp.where(is_rounding, 0, squared))


@jax.custom_jvp
def with_value(x: jax.Array, value: jax.Array) -> jax.Array:
    """``value``, a more accurate form of ``x``, with the derivatives of ``x``."""
    return value


@with_value.defjvp
def _with_value_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return with_value(*primals), tangents[0]


def _least(squared: jax.Array) -> float:
    return jnp.finfo(squared.dtype).tiny ** 0.5


def is_apart(squared: jax.Array) -> jax.Array:
    """Whether a square is far enough from zero for its root's derivatives to be finite."""
    return ~(squared <= _least(squared))


def root(squared: jax.Array) -> jax.Array:
    """The square root, with a slope of zero at zero.

    XLA may work ``squared`` out once for each choice, and a fused multiply-add leaves only one of
    the two at zero. So the inner choice may be the result, and must be near zero too.
    """
    apart = is_apart(squared)
    return jnp.where(apart, jnp.sqrt(jnp.where(apart, squared, _least(squared))), 0)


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
