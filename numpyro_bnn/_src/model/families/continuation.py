"""Drawing a value whose first entries are known: more groups, or later steps of a series."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import transforms

from numpyro_bnn._src.model.families.sampling import draw
from numpyro_bnn._src.model.families.wrappers import unwrap

#: Each entry that these give depends only on the entries before it.
_TRIANGULAR = (
    transforms.LowerCholeskyAffine,
    transforms.OrderedTransform,
    transforms.RecursiveLinearTransform,
)


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The index of the first entries along each axis."""
    return tuple(map(slice, shape))


def continued(fn: dist.Distribution, known: jax.Array, rng_key: jax.Array) -> jax.Array:
    """A draw from ``fn``, given that its `corner` of the shape of ``known`` has those values.

    Raises:
        NotImplementedError: The distribution couples the new entries to the known ones in a way
            for which there is no formula here.
    """
    base, place, fresh = unwrap(fn), corner(jnp.shape(known)), draw(fn, rng_key)
    value = jnp.asarray(fresh).at[place].set(jnp.asarray(known, fresh.dtype))
    if jnp.shape(known)[value.ndim - base.event_dim :] == base.event_shape:
        return value
    innovations, forward, inverse = _innovations(base)
    innovations = innovations.expand(value.shape[: value.ndim - innovations.event_dim])
    return forward(continued(innovations, inverse(value)[place], rng_key)).at[place].set(known)


def _innovations(base: Any) -> tuple[dist.Distribution, Callable[..., Any], Callable[..., Any]]:
    """A simpler distribution, with a triangular map from its values to those of ``base``."""
    if isinstance(base, dist.GaussianRandomWalk):
        steps = dist.Normal(0, jnp.expand_dims(base.scale, -1))
        return steps, lambda x: jnp.cumsum(x, -1), lambda y: jnp.diff(y, prepend=0.0)
    if isinstance(base, dist.MultivariateNormal | dist.LowRankMultivariateNormal):

        def whitened(y: jax.Array) -> jax.Array:
            root = jnp.broadcast_to(base.scale_tril, (*y.shape, y.shape[-1]))
            offsets = (y - base.loc)[..., None]
            return jax.scipy.linalg.solve_triangular(root, offsets, lower=True)[..., 0]

        return dist.Normal(), lambda x: base.loc + jnp.matvec(base.scale_tril, x), whitened
    if isinstance(base, dist.TransformedDistribution):
        transform = transforms.ComposeTransform(base.transforms)
        if _is_triangular(transform):
            return base.base_dist, transform, transform.inv
    raise NotImplementedError(f"{type(base).__name__} ties its new entries to the fitted ones")


def _is_triangular(transform: Any) -> bool:
    if isinstance(transform, transforms.ComposeTransform):
        return all(map(_is_triangular, transform.parts))
    if isinstance(transform, transforms.IndependentTransform):
        return _is_triangular(transform.base_transform)
    return isinstance(transform, _TRIANGULAR) or transform.domain.event_dim == 0
