"""The posterior of each row's outputs: the unconstrained parameters of its distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.curvature.fisher import whitened
from numpyro_bnn._src.distributions import Gaussian
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import CATEGORICAL, from_outputs, to_outputs
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.options import check_memory
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.runtime.compiled import compiled

_MAX_EXACT_SIZE = 1000  # An exact covariance takes a pass through the model for each latent value.
_CHUNK_SIZE = 2**24  # The outputs that are held at once, to limit memory.
_FISHER_DRAWS = 256  # These estimate the Fisher information of a family that has no formula for it.


class RowOutputs(NamedTuple):
    """A Gaussian over the K outputs of each of N rows.

    Attributes:
        base: The site's distribution at some position, for its family and its fixed parameters.
        mean: Of shape (N, K).
        covariance: Of shape (N, K, K).
    """

    base: dist.Distribution
    mean: jax.Array
    covariance: jax.Array


def _by_row(base: dist.Distribution, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    """The outputs, each with the whole batch shape of a site of this shape."""
    batch = shape[: len(shape) - base.event_dim]

    def own(name: str, x: jax.Array) -> tuple[int, ...]:
        is_logits = name == "logits" and isinstance(base, CATEGORICAL)
        count = 1 if is_logits else base.arg_constraints[name].event_dim
        return x.shape[x.ndim - count :]

    outputs = to_outputs(base)
    is_scalar = set(outputs) == {"logits"} and not isinstance(base, CATEGORICAL)
    return {
        n: jnp.broadcast_to(x, batch + (() if is_scalar else own(n, x))) for n, x in outputs.items()
    }


def _flatten(base: dist.Distribution, shape: tuple[int, ...]) -> jax.Array:
    return jnp.hstack([x.reshape(shape[0], -1) for x in _by_row(base, shape).values()])


def rebuild(base: dist.Distribution, shape: tuple[int, ...], flat: jax.Array) -> dist.Distribution:
    """The distribution whose rows have the outputs ``flat``."""
    like = _by_row(base, shape)
    parts = jnp.split(flat, np.cumsum([x[0].size for x in like.values()])[:-1], axis=1)
    return from_outputs(
        base, {n: p.reshape(x.shape) for (n, x), p in zip(like.items(), parts, strict=True)}
    )


def information(base: dist.Distribution, value: jax.Array, flat: jax.Array) -> jax.Array:
    """Each row's Fisher information of its outputs, of shape (N, K, K)."""

    def term(flat: jax.Array) -> Term:
        return Term(rebuild(base, value.shape, flat), value, 1.0, None)

    _, root = jax.linearize(
        lambda x: whitened(term(x), term(flat), False, jax.random.key(0), _FISHER_DRAWS), flat
    )

    def column(direction: jax.Array) -> jax.Array:
        return jax.linear_transpose(root, flat)(root(jnp.broadcast_to(direction, flat.shape)))[0]

    return jnp.moveaxis(jax.lax.map(column, jnp.eye(flat.shape[1])), 0, -1)


@compiled
def _sums(
    stacked: dist.Distribution, shape: tuple[int, ...], origin: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    offsets = jax.vmap(lambda base: _flatten(base, shape))(stacked) - origin
    return offsets.sum(axis=0), jnp.einsum("sni,snj->nij", offsets, offsets, precision="highest")


def row_outputs(
    posterior: Posterior, forward: Forward, site: Site, rng_key: jax.Array, num_samples: int | None
) -> RowOutputs:
    """For a Gaussian posterior, under the model linearised at its mean; else from draws."""
    if not site.linearizable or not site.shape:
        raise ModelError(
            f"Site {site.name!r} must be observed, with rows on its first axis and a distribution "
            "that its parameters alone define."
        )
    if posterior.record.is_point:
        raise ValueError("A point estimate has no covariance. Use `methods.laplace` or `ivon`.")
    gaussian = posterior.distribution if isinstance(posterior.distribution, Gaussian) else None
    if posterior.target.structure.processes("is_conditional"):
        gaussian = None  # Only draws show what a GP's values leave open.
    linearize = None if gaussian is None else True
    groups = [x.draw(forward, linearize) for x in shares(posterior, rng_key, num_samples)]
    if gaussian is not None and num_samples is None and gaussian.size <= _MAX_EXACT_SIZE:
        basis = gaussian.size**0.5 * np.eye(gaussian.size, dtype=gaussian.mean.dtype)
        groups = [(groups[0][0], gaussian.mean + gaussian.structure.color(basis), groups[0][2])]

    def at(forward: Forward, vectors: jax.Array, rng_key: jax.Array) -> dist.Distribution:
        return forward.distributions(vectors, rng_key, (site.name,))[site.name]

    own, vectors, key = groups[0]
    first = at(own, vectors[:1] if own.center is None else own.center[None], key)
    base = jax.tree.map(lambda x: x[0], first)
    if len(site.shape) <= base.event_dim:
        raise ModelError(f"The rows of site {site.name!r} form one event, so none stands alone.")
    origin = _sums(first, site.shape, 0.0)[0]
    check_memory(32.0 * origin.size * origin.shape[1], "The rows' covariances", "Pass fewer rows.")
    total, products, count = jnp.zeros(()), jnp.zeros(()), max(_CHUNK_SIZE // origin.size, 1)
    for own, vectors, key in groups:
        for start in range(0, len(vectors), count):
            sums = _sums(at(own, vectors[start : start + count], key), site.shape, origin)
            total, products = total + sums[0], products + sums[1]
    count = len(groups) * len(vectors)
    shift = total / count * (gaussian is None)
    covariance = products / count - shift[:, :, None] * shift[:, None]
    return RowOutputs(base, origin + shift, covariance)
