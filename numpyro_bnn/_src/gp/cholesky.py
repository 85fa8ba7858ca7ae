"""Cholesky factors of kernel matrices, with as little jitter as they need."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

#: The most jitter, as a fraction of the kernel's variance. Jitter acts as noise, so it is capped.
MAX_JITTER = 1e-2
# The first jitter, in multiples of the rounding error of the eigenvalues, and the factor by which
# it grows each time that the factorisation fails.
_FIRST_JITTER, _JITTER_GROWTH = 5, 10.0
# A triangular matrix with more rows than this is inverted by halves, with matrix products.
_BLOCK = 256


class Factor(NamedTuple):
    """A Cholesky factorisation, ``matrix = root root'``.

    Attributes:
        matrix: The kernel matrix with its noise and jitter.
        root: Its lower Cholesky factor, or NaN if even `MAX_JITTER` does not make it positive
            definite.
        added: What jitter added to the diagonal, beyond the noise.
        jitter: The least that the diagonal was raised by, as a fraction of the kernel's variance.
    """

    matrix: jax.Array
    root: jax.Array
    added: jax.Array
    jitter: jax.Array


def factorize(
    covariance: jax.Array,
    noise: jax.Array | float = 0.0,
    variance: jax.Array | None = None,
    count: jax.Array | None = None,
) -> Factor:
    """Factors ``covariance + diag(noise)``.

    Rounding moves the eigenvalues of an n x n matrix by about eps sqrt(n) of its ``variance``,
    which is by default its diagonal. So the noise is raised to five times that, and then tenfold
    for as long as the factor fails. ``count`` is n, if the other rows stand alone.
    """
    size, precision = len(covariance), jnp.finfo(covariance.dtype)
    variance = jnp.abs(jnp.diagonal(covariance) if variance is None else variance)
    variance += precision.eps * variance.mean() + precision.tiny**0.5
    is_diagonal = jnp.eye(size, dtype=bool)

    def raised(
        covariance: jax.Array, noise: jax.Array | float, variance: jax.Array, jitter: jax.Array
    ) -> jax.Array:
        return jnp.where(
            is_diagonal, covariance + jnp.maximum(noise, jitter * variance), covariance
        )

    fixed = jax.lax.stop_gradient((covariance, noise, variance))

    def attempt(jitter: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jitter, jax.lax.linalg.cholesky(raised(*fixed, jitter), symmetrize_input=False)

    first = (
        _FIRST_JITTER * precision.eps * (size if count is None else jnp.maximum(count, 1)) ** 0.5
    )
    jitter, root = jax.lax.while_loop(
        lambda last: jnp.isnan(last[1][-1, -1]) & (last[0] < MAX_JITTER),
        lambda last: attempt(jnp.minimum(_JITTER_GROWTH * last[0], MAX_JITTER)),
        attempt(jnp.asarray(first, covariance.dtype)),
    )
    matrix = raised(covariance, noise, variance, jitter)
    added = jnp.maximum(jitter * variance - noise, 0)
    return Factor(matrix, _root_of(matrix, root), added, jitter)


@jax.custom_jvp
def _root_of(matrix: jax.Array, root: jax.Array) -> jax.Array:
    """A factor that is known already, as a function of its matrix."""
    return root


@_root_of.defjvp
def _(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    root = _root_of(*primals)
    whitened = whiten(root, whiten(root, tangents[0]).T)
    half = jnp.tril(jnp.ones_like(root)) - jnp.eye(len(root), dtype=root.dtype) / 2
    return root, jnp.matmul(root, half * whitened, precision="highest")


def whiten(root: jax.Array, values: jax.Array) -> jax.Array:
    """inv(root) values."""
    return solve_triangular(root, values, lower=True)


def solve(root: jax.Array, values: jax.Array) -> jax.Array:
    """inv(root root') values."""
    return solve_triangular(root, whiten(root, values), lower=True, trans="T")


def variance_left(prior: jax.Array, explained: jax.Array) -> jax.Array:
    """The prior variance less its explained part, and at least the rounding of that difference."""
    precision = jnp.finfo(explained.dtype)
    least = precision.eps * prior + precision.tiny**0.5
    return jnp.maximum(prior - explained, least)


def inverse_root(root: jax.Array) -> jax.Array:
    """inv(root), by halves: matrix products run several times faster than triangular solves."""
    size = len(root)
    if size <= _BLOCK:
        return whiten(root, jnp.eye(size, dtype=root.dtype))
    half = size // 2
    first, second = inverse_root(root[:half, :half]), inverse_root(root[half:, half:])
    with jax.default_matmul_precision("highest"):
        corner = -second @ (root[half:, :half] @ first)
    return jnp.block([[first, jnp.zeros_like(corner.T)], [corner, second]])


def _gram(lower: jax.Array) -> jax.Array:
    """``lower' lower``, without the products of its zeros."""
    half = len(lower) // 2
    with jax.default_matmul_precision("highest"):
        if len(lower) <= 2 * _BLOCK:
            return lower.T @ lower
        first, corner, second = lower[:half, :half], lower[half:, :half], lower[half:, half:]
        across = second.T @ corner
        return jnp.block([[_gram(first) + corner.T @ corner, across.T], [across, _gram(second)]])


@jax.custom_jvp
def log_density(matrix: jax.Array, root: jax.Array, columns: jax.Array) -> jax.Array:
    """The log density of independent columns, each of them N(0, ``matrix``)."""
    size, count = columns.shape
    log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(root))) + size * jnp.log(2 * jnp.pi)
    return -(jnp.sum(whiten(root, columns) ** 2) + count * log_det) / 2


@log_density.defjvp
def _(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # One inverse costs a quarter of the derivative through the factor.
    (_, root, columns), (of_matrix, _, of_columns) = primals, tangents
    weights = solve(root, columns)
    gradient = jnp.matmul(weights, weights.T, precision="highest")
    gradient -= columns.shape[1] * _gram(inverse_root(root))
    return log_density(*primals), jnp.sum(gradient * of_matrix) / 2 - jnp.sum(weights * of_columns)
