"""A posterior's fit to each of its training rows."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.dependence import moving_observations
from numpyro_bnn.core.families import mask_of, unwrap
from numpyro_bnn.core.joint import JointRows
from numpyro_bnn.core.quadrature import nodes
from numpyro_bnn.core.sites import Site
from numpyro_bnn.core.target import Target
from numpyro_bnn.posterior import mixture
from numpyro_bnn.posterior.forward import Forward, on_training_data


def on_some_rows(target: Target, center: jax.Array | None, count: int) -> Forward:
    """The forward map of ``count`` evenly spaced rows, or of all if they cannot be split."""
    forward = on_training_data(target, center)
    if target.num_observations <= 8 * count:
        return forward
    batching = target.batching or target.try_minibatched(count).batching
    if batching is None or not batching.arrays:
        return forward
    rows = np.linspace(0, batching.groups[0][1] - 1, count).astype(int)
    sizes = tuple((plate, count) for plate in batching.plates)
    return replace(forward, call=target.call.take(batching.arrays, rows), sizes=sizes)


@compiled
def _observations(forward: Forward, vector: jax.Array, names: tuple[str, ...]) -> dict[str, Any]:
    trace, found = forward.trace(vector, jax.random.key(0)), {}
    for name in names:
        fn, value = trace[name]["fn"], trace[name]["value"]
        shape = jnp.broadcast_shapes(jnp.shape(value), fn.shape())
        mask, base = mask_of(fn), unwrap(fn)
        event_dim = 0 if isinstance(base, JointRows) else base.event_dim
        mask = jnp.broadcast_to(True if mask is None else mask, shape[: len(shape) - event_dim])
        found[name] = jnp.broadcast_to(value, shape), mask
    return found


class Pointwise:
    """The likelihood sites of a forward map, at some positions.

    Attributes:
        values: Each site's observed value.
        kept: Which of its points no mask hides.
        log_likelihood: The untempered log density of each point, draws first. A point is one
            element of the site's batch, or one row where an event spans the rows. That of an exact
            GP is given all the other rows, and a sparse GP's residual is integrated out.
        stacked: Its distributions.
    """

    def __init__(self, target: Target, forward: Forward, vectors: Any, rng_key: jax.Array) -> None:
        names = target.likelihood
        self.stacked = forward.distributions(vectors, rng_key, names)
        observations = jax.device_get(_observations(forward, vectors[0], names))
        moving = tuple(name for name in moving_observations(target) if name in names)
        moved = forward.values(vectors, rng_key, moving) if moving else {}
        self.values, self.kept = {}, {}
        self.log_likelihood: dict[str, Any] = {}
        size = target.structure.num_residuals
        for name in names:
            value, mask = observations[name]
            values = moved[name] if name in moved else value[None]
            axes = _axes_of_a_point(target.structure.by_name[name], value.ndim, mask.ndim)
            self.values[name], self.kept[name], total = value, mask.any(axis=axes), -np.inf
            for node, weight in zip(*nodes(size), strict=True) if size else [(None, 1.0)]:
                fixed = replace(forward, noise="fixed", node=node)
                found = fixed.distributions(vectors, rng_key, (name,)) if size else self.stacked
                each = np.where(mask, _precise_log_probs(found[name], values), 0)
                each = each.sum(axis=tuple(axis + 1 for axis in axes))
                total = np.logaddexp(total, each + np.log(weight)) if size else each
            self.log_likelihood[name] = total


def _precise_log_probs(stacked: Any, values: Any) -> np.ndarray:
    """In float32 a confident row's log density is 0 for every draw, which ArviZ's LOO refuses."""
    leaves, treedef = jax.tree.flatten(stacked)
    leaves = [np.asarray(x, np.float64 if x.dtype.kind == "f" else x.dtype) for x in leaves]
    with jax.enable_x64():
        return np.asarray(mixture.log_probs(jax.tree.unflatten(treedef, leaves), values))


def _axes_of_a_point(site: Site, ndim: int, elementwise_ndim: int) -> tuple[int, ...]:
    return tuple(range(max(ndim - site.event_dim, 1), elementwise_ndim))
