"""The leading eigenvectors of a `Local` curvature in units of the prior's, by Lanczos."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.noise import subkey
from numpyro_bnn.core.options import check_memory
from numpyro_bnn.curvature import matrices
from numpyro_bnn.curvature.local import Local


class Eigenpairs(NamedTuple):
    """Eigenvalues of ``diag(scale) H diag(scale)``, and orthonormal vectors, one to a row."""

    values: np.ndarray
    vectors: np.ndarray


def depth_for(rank: int) -> int:
    """Lanczos' steps. The last eigenvalues that it finds are the least accurate."""
    return rank + max(rank // 2, 20)


@compiled
def _lanczos(
    local: Local, scale: Any, known: Any, rng_key: jax.Array, depth: int, with_rest: bool
) -> Any:
    """The Krylov basis and tridiagonal matrix from random signs, across the ``known`` vectors."""
    from matfree import decomp

    def across(vector: jax.Array) -> jax.Array:
        return vector - known @ vector @ known

    def product(vector: jax.Array) -> jax.Array:
        direction = scale * across(vector)
        rest = local.rest_product(direction) if with_rest else 0.0
        found = across(scale * (local.observed_product(direction) + rest))
        return found + with_rest * (vector - across(vector))

    with jax.default_matmul_precision("highest"):
        start = across(jax.random.rademacher(subkey(rng_key), scale.shape, scale.dtype))
        basis, tridiagonal, *_ = decomp.tridiag_sym(depth, custom_vjp=False)(product, start)
        # Once the Krylov space is exhausted, the next vectors are no longer orthogonal.
        is_sound = jnp.all(jnp.tril(jnp.abs(basis @ basis.T - jnp.eye(depth))) < 1e-3, axis=1)
    return basis, tridiagonal, jnp.maximum(jnp.cumprod(is_sound).sum(), 1), jnp.sum(start**2)


def _ritz(tridiagonal: Any, count: Any) -> tuple[np.ndarray, np.ndarray]:
    block = np.asarray(tridiagonal, float)[: int(count), : int(count)]
    return np.linalg.eigh(block) if np.isfinite(block).all() else (np.full(1, np.nan), np.eye(1))


def eigenpairs(local: Local, scale: np.ndarray, rank: int, with_rest: bool) -> Eigenpairs:
    """At least ``rank`` pairs, unless the rest are the prior's; all of a small curvature's.

    The largest come first. H is J'J, and ``with_rest`` the whole curvature.
    """
    size, depth = local.layout.size, depth_for(rank)
    if size <= 2 * depth:
        observed, rest = matrices.dense(local)
        whitened = (observed + with_rest * rest) * np.outer(scale, scale)
        if not np.isfinite(whitened).all():
            return Eigenpairs(np.full(size, np.nan), np.eye(size))
        values, vectors = np.linalg.eigh(whitened)
        return Eigenpairs(values[::-1], vectors.T[::-1])
    check_memory(16.0 * depth * size, f"{depth} vectors of {size:,} values", "Lower `rank`.")
    dtype = local.vector.dtype
    values, vectors, known = np.zeros(0), *np.zeros((2, 0, size), dtype)
    for turn in range(depth):
        key = jax.random.key(turn)
        basis, *found, _ = _lanczos(local, scale.astype(dtype), known, key, depth, with_rest)
        new, mixing = _ritz(*found)
        rows = mixing.T.astype(dtype) @ np.asarray(basis)[: len(new)]
        is_whole = len(new) == depth or np.isnan(new).any()
        kept = (np.abs(new - with_rest) > 1e-3) & (np.abs(rows @ known.T).sum(axis=1) < 0.01)
        kept |= not turn and (is_whole or not kept.any())
        values, vectors = np.append(values, new[kept]), np.vstack([vectors, rows[kept]])
        if is_whole or not kept.any() or len(values) >= depth:
            break
        # One run finds a repeated eigenvalue once. The next looks across all that is found.
        known = np.pad(vectors, ((0, depth - len(vectors)), (0, 0)))
    order = np.argsort(-values)
    return Eigenpairs(values[order], vectors[order])


def remaining_dimension(
    local: Local, scale: np.ndarray, known: np.ndarray, rng_key: jax.Array
) -> tuple[float, float]:
    """The sum of v / (1 + v) over the eigenvalues of J'J across ``known``, and its standard error.

    This is stochastic Lanczos quadrature.
    """
    dtype, size = local.vector.dtype, local.layout.size
    count = int(np.clip(2e9 // (size * local.target.num_observations), 1, 16))
    depth, found = min(60, size - len(known)), []
    for key in jax.random.split(rng_key, count):
        _, tridiagonal, sound, length = _lanczos(
            local, scale.astype(dtype), known.astype(dtype), key, depth, False
        )
        values, mixing = _ritz(tridiagonal, sound)
        values = np.maximum(values, 0)
        found.append(float(length) * np.sum(mixing[0] ** 2 * values / (1 + values)))
    # A probe's variance is at most twice the sum of the squared terms, and each term is below 1.
    error = np.std(found, ddof=1) if count > 4 else np.sqrt(2 * np.mean(found))
    return float(np.mean(found)), float(error / np.sqrt(count))
