"""A posterior's fit to each of its training rows."""

from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.model.dependence import moving_observations
from numpyro_bnn._src.model.families import unwrap
from numpyro_bnn._src.model.minibatches import try_minibatched
from numpyro_bnn._src.model.processes.joint import JointRows
from numpyro_bnn._src.model.processes.quadrature import nodes
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.weighting.factors import joined_sites, warn_of_factors
from numpyro_bnn._src.model.weighting.missing import kept_entries
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.posterior.evaluation import chunks, mixture
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.posterior.posterior import Posterior
from numpyro_bnn._src.runtime.compiled import compiled


def on_some_rows(target: Target, count: int) -> Forward:
    """The forward map of ``count`` evenly spaced rows, or of all if they cannot be split."""
    forward = on_training_data(target)
    if target.num_observations <= (count if target.is_large else 8 * count):
        return forward
    batching = target.batching or try_minibatched(target, count).batching
    if batching is None or not batching.arrays:
        return forward
    rows = np.linspace(0, batching.num_rows - 1, count).astype(int)
    sizes = tuple((plate, count) for plate in batching.plates)
    return replace(forward, call=target.call.take(batching.arrays, rows), sizes=sizes)


@compiled
def _observations(forward: Forward, vector: jax.Array, names: tuple[str, ...]) -> dict[str, Any]:
    trace, found = forward.trace(vector, fixed_key()), {}
    for name in names:
        fn, value = trace[name]["fn"], trace[name]["value"]
        shape = jnp.broadcast_shapes(jnp.shape(value), fn.shape())
        base = unwrap(fn)
        event_dim = 0 if isinstance(base, JointRows) else base.event_dim
        mask = kept_entries(fn, (*shape[: len(shape) - event_dim], *(1,) * event_dim))
        mask = mask.reshape(shape[: len(shape) - event_dim])
        found[name] = jnp.broadcast_to(value, shape), mask
    return found


class Pointwise:
    """The likelihood sites of a forward map, at some positions.

    A factor that has a term for each row of another of them is added to that one's points. The
    sites' distributions are those of the forward map ``given``, if there is one.

    Attributes:
        values: Each site's observed value.
        masks: Which elements of each site no mask hides.
        kept: For each entry of `log_likelihood`, the points that have any such element.
    """

    def __init__(
        self,
        target: Target,
        forward: Forward,
        vectors: Any,
        rng_key: jax.Array,
        given: Forward | None = None,
    ) -> None:
        self._target, self._forward, self._draws = target, given or forward, (vectors, rng_key)
        names, first = target.likelihood, np.asarray(chunks.part_of(vectors, slice(0, 1)))[0]
        found = jax.device_get(_observations(forward, first, names))
        self.values, self.masks = ({name: found[name][i] for name in names} for i in (0, 1))
        self._axes = {
            name: _axes_of_a_point(target.structure.by_name[name], self.values[name].ndim, x.ndim)
            for name, x in self.masks.items()
        }
        self._joined = joined_sites(target.structure, names)
        self.kept = {
            head: np.any([self.points_of(name) for name in own], axis=0)
            for head, own in self._joined.items()
        }

    def points_of(self, name: str) -> np.ndarray:
        """The points at which one site has an element that no mask hides."""
        return self.masks[name].any(axis=self._axes[name])

    @cached_property
    def log_likelihood(self) -> dict[str, np.ndarray]:
        """The untempered log density of each point, draws first.

        A point is one element of the site's batch, or one row where an event spans the rows. That
        of an exact GP is given all the other rows, and a sparse GP's residual is integrated out.
        """
        points = sum(x.size for x in self.kept.values())
        what = f"the log-likelihood of {points:,} points"
        chunks.check_draws(len(self._draws[0]), lambda n: 8 * n * points, what, "use fewer rows")
        return self.at(*self._draws)

    def at(self, vectors: Any, rng_key: jax.Array) -> dict[str, np.ndarray]:
        """`log_likelihood` at other positions."""
        names, count = self._target.likelihood, len(vectors)
        spans = self._forward.each_distribution(names).spans(count)
        is_all = len(spans) == 1 and vectors is self._draws[0]
        found = (
            (x, self._of(chunks.part_of(vectors, x), chunks.keys_of(rng_key, count, x), is_all))
            for x in spans
        )
        collected = chunks.collect(found, count)
        return {name: collected[name] for name in self._joined}

    @cached_property
    def stacked(self) -> dict[str, Any]:
        """Each site's distributions."""
        return self._forward.distributions(*self._draws, self._target.likelihood)

    @cached_property
    def _moving(self) -> tuple[str, ...]:
        return tuple(name for name in moving_observations(self._target) if name in self.values)

    def _of(self, vectors: Any, rng_key: jax.Array, is_all: bool) -> dict[str, Any]:
        target, forward, size = self._target, self._forward, self._target.structure.num_residuals
        names, totals, stacked = target.likelihood, {}, {}
        if not size:
            stacked = self.stacked if is_all else forward.distributions(vectors, rng_key, names)
        moved = forward.values(vectors, rng_key, self._moving) if self._moving else {}

        def of_site(name: str, fn: dist.Distribution) -> np.ndarray:
            values = moved[name] if name in moved else self.values[name][None]
            each = np.where(self.masks[name], _precise_log_probs(fn, values), 0)
            return each.sum(axis=tuple(axis + 1 for axis in self._axes[name]))

        for head, own in self._joined.items():
            total: Any = -np.inf
            for node, weight in zip(*nodes(size), strict=True) if size else [(None, 1.0)]:
                fixed = replace(forward, noise="fixed", node=node)
                found = fixed.distributions(vectors, rng_key, own) if size else stacked
                each = reduce(np.add, (of_site(name, found[name]) for name in own))
                total = np.logaddexp(total, each + np.log(weight)) if size else each
            totals[head] = total
        return totals


def log_likelihoods(
    posterior: Posterior, held_out: Target | None, rng_key: jax.Array, num_samples: int | None
) -> np.ndarray:
    """The log density by draw and point: of the ``held_out`` rows, or else of the training rows."""
    target, parts = held_out or posterior.target, []
    if target.temper == "posterior":  # Otherwise the tempering has warned already.
        warn_of_factors(target.structure, target.likelihood, "temperatures are scored without it")
    if held_out is not None:
        target = replace(target, call=replace(target.call, given=posterior.target.as_given))
    sites = [target.structure.by_name[name] for name in target.likelihood]
    for share in shares(posterior, rng_key, num_samples):
        fitted = Pointwise(target, *share.for_sites(on_training_data(target), sites))
        parts.append(np.hstack([x[:, fitted.kept[n]] for n, x in fitted.log_likelihood.items()]))
    return np.vstack(parts)


def _precise_log_probs(stacked: dist.Distribution, values: Any) -> np.ndarray:
    """In float32 a confident row's log density is 0 for every draw, which ArviZ's LOO refuses."""
    leaves, treedef = jax.tree.flatten(stacked)
    leaves = [np.asarray(x, np.float64 if x.dtype.kind == "f" else x.dtype) for x in leaves]
    with jax.enable_x64():
        return np.asarray(mixture.log_probs(jax.tree.unflatten(treedef, leaves), values))


def _axes_of_a_point(site: Site, ndim: int, elementwise_ndim: int) -> tuple[int, ...]:
    return tuple(range(max(ndim - site.event_dim, 1), elementwise_ndim))
