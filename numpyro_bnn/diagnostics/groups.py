"""The draws of each ArviZ group, made a chunk at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.layout import Layout
from numpyro_bnn.core.target import Target
from numpyro_bnn.diagnostics.pointwise import Pointwise, point_shape
from numpyro_bnn.posterior import Draws, Posterior, chunks, mixture
from numpyro_bnn.posterior.forward import Forward, on_training_data
from numpyro_bnn.posterior.mapping import Mapped
from numpyro_bnn.posterior.shares import linearization_center

FITTED = ("posterior", "log_likelihood", "posterior_predictive", "sample_stats")
PRIOR = ("prior", "prior_predictive")
PRIOR_DRAWS = 500
_STAT_NAMES = {"accept_prob": "acceptance_rate", "num_steps": "n_steps"}

#: A chunk's place among the draws, and its arrays by group and by name.
Chunk = tuple[slice, dict[str, dict[str, Any]]]


def chain_shape(posterior: Posterior, num_samples: int | None) -> tuple[int, int]:
    """The chains and the draws in each: a sampler's own, evenly thinned to ``num_samples``."""
    held = posterior.distribution
    if not isinstance(held, Draws) or posterior.kind == "point":
        return 1, num_samples or posterior.default_num_samples
    count, length = held.values.shape[:2]
    return count, length if num_samples is None else int(np.clip(num_samples // count, 1, length))


@dataclass(frozen=True)
class Groups:
    """What is exported of a target.

    Attributes:
        names: The groups.
        sites: The latent and deterministic sites of ``posterior`` and ``prior``.
    """

    target: Target
    names: tuple[str, ...]
    sites: tuple[str, ...]

    def sizes(self, count: int) -> dict[str, int]:
        """The bytes of each large group for ``count`` draws, from the sites' shapes alone."""
        target, structure = self.target, self.target.structure
        observed, sites = structure.names("observed"), structure.by_name

        def size(names: tuple[str, ...], draws: int) -> int:
            numbers = sum(math.prod(sites[name].shape) for name in names)
            return draws * numbers * target.temperature.dtype.itemsize

        found = {
            "posterior": size(self.sites, count),
            "log_likelihood": sum(
                count * math.prod(point_shape(sites[name])) * self._dtype(name, count).itemsize
                for name in target.likelihood
            ),
            "posterior_predictive": size(observed, count),
            "prior": size(self.sites, min(count, PRIOR_DRAWS)),
            "prior_predictive": size(observed, min(count, PRIOR_DRAWS)),
        }
        return {name: x for name, x in found.items() if name in self.names}

    def _dtype(self, name: str, count: int) -> np.dtype:
        """That of a log-likelihood. LOO needs float64 for a class that every draw is sure of."""
        site = self.target.structure.by_name[name]
        is_large = not chunks.is_small(count * math.prod(point_shape(site)))
        is_narrow = is_large and site.support != "discrete"
        return self.target.temperature.dtype if is_narrow else np.dtype(np.float64)

    def _spans(self, count: int) -> list[slice]:
        structure = self.target.structure
        names = {*self.sites, *self.target.likelihood, *structure.names("observed")}
        numbers = sum(math.prod(structure.by_name[name].shape) for name in names)
        return chunks.spans(count, self.target.layout.size + 2 * numbers)

    def fitted(
        self, member: Posterior, rng_key: jax.Array, shape: tuple[int, int], total: int
    ) -> Iterator[Chunk]:
        """The groups of a member's draws, chain after chain. All the members give ``total``."""
        target, (draw_key, forward_key, noise_key) = member.target, jax.random.split(rng_key, 3)
        positions, stats = draws_of(member, draw_key, shape)
        forward = partial(on_training_data, target, linearization_center(member))
        for span in self._spans(len(positions)):
            keys = partial(chunks.keys_of, total=len(positions), span=span)
            vectors, found = positions[span], {}
            if "posterior" in self.names:
                values = on_training_data(target).values
                found["posterior"] = values(vectors, keys(forward_key), self.sites)
            if "log_likelihood" in self.names:
                each = Pointwise(target, forward(), vectors, keys(forward_key)).log_likelihood
                found["log_likelihood"] = {
                    name: x.astype(self._dtype(name, total), copy=False) for name, x in each.items()
                }
            if "posterior_predictive" in self.names:
                predictive = _predictive(target, forward, vectors, noise_key, keys)
                found["posterior_predictive"] = predictive
            if "sample_stats" in self.names:
                own, lines = {name: x[span] for name, x in stats.items()}, np.asarray(vectors)
                lines = np.stack(np.split(lines, shape[0] if len(lines) == len(positions) else 1))
                found["sample_stats"] = _with_densities(member, forward(), lines, own, draw_key)
            yield span, found

    def prior(self, rng_key: jax.Array, count: int) -> Iterator[Chunk]:
        """Prior draws of the parameters, and of the observed sites under them."""
        target = self.target
        forward = partial(Forward, target.call, target.params, None, Layout((), ()))
        for span in self._spans(count):
            keys = partial(chunks.keys_of, total=count, span=span)
            vectors, found = np.zeros((span.stop - span.start, 0)), {}
            if "prior" in self.names:
                try:
                    found["prior"] = forward().values(vectors, keys(rng_key), self.sites)
                except NotImplementedError:  # An improper prior.
                    return
            if "prior_predictive" in self.names:
                found["prior_predictive"] = _predictive(target, forward, vectors, rng_key, keys)
            yield span, found


def draws_of(
    posterior: Posterior, rng_key: jax.Array, shape: tuple[int, int]
) -> tuple[chunks.Positions, dict[str, np.ndarray]]:
    """Positions and their stored statistics. A point is repeated, so its predictive has draws."""
    held = posterior.distribution
    if not isinstance(held, Draws) or posterior.kind == "point":
        return chunks.Positions.drawn(held, rng_key, shape[1]), {}
    length = held.values.shape[1]
    kept = np.linspace(0, length - 1, shape[1]).astype(int)
    stats = {
        _STAT_NAMES.get(name, name): np.concatenate(x[:, kept])
        for name, x in posterior.sample_stats.items()
    }
    indices = np.ravel(length * np.arange(shape[0])[:, None] + kept)
    return chunks.Positions.stored(held, indices), stats


def _with_densities(
    posterior: Posterior, forward: Forward, lines: np.ndarray, stats: Any, rng_key: jax.Array
) -> dict[str, np.ndarray]:
    """Adds ``lp`` and ``log_q`` of positions that are given by chain and draw."""
    target, held = posterior.target, posterior.distribution
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    elif forward.each_distribution(target.likelihood).plan.rows:
        each = Mapped(_log_terms, target, target.likelihood)(np.concatenate(lines), rng_key)
        totals = [np.reshape(x, (len(x), -1)).sum(axis=1, dtype=np.float64) for x in each]
        stats["lp"] = np.sum(totals, axis=0).astype(each[0].dtype)
    else:
        stats["lp"] = -np.concatenate([_energies(target, line) for line in lines])
    if not isinstance(held, Draws):
        stats["log_q"] = np.ravel(np.asarray(_log_prob(held, lines)))
    return stats


@compiled
def _log_prob(held: Any, vectors: jax.Array) -> jax.Array:
    return jax.vmap(jax.vmap(held.log_prob))(vectors)


@compiled
def _energies(target: Target, vectors: jax.Array) -> jax.Array:
    return jax.lax.map(lambda vector: target.energy(target.layout.unravel(vector)), vectors)


def _log_terms(target: Target, vector: jax.Array, _: jax.Array, names: tuple[str, ...]) -> Any:
    """Arrays that add up to minus the energy. The rows stay apart, so they can come in windows."""
    position = target.layout.unravel(vector)
    terms = target.terms(position)
    rows = [target.power(name) * terms[name].weight * terms[name].log_prob() for name in names]
    return [-target.prior_energy(position), *rows]


def _predictive(
    target: Target,
    forward: Callable[..., Forward],
    vectors: Any,
    rng_key: jax.Array,
    keys: Callable[[jax.Array], jax.Array],
) -> dict[str, Any]:
    """Fresh draws of each observed site. The others keep their values, as in `predict`."""
    draws = {}
    for i, name in enumerate(target.structure.names("observed")):
        with contextlib.suppress(NotImplementedError):  # It has a density, but no sampler.
            each = forward((name,)).each_distribution((name,))
            shape, count = target.structure.by_name[name].shape, len(vectors)
            own = partial(chunks.keys_of, keys(jax.random.fold_in(rng_key, 2**31 - 1 - i)), count)
            found = (
                (span, mixture.sample(stacked[name], shape, own(span)))
                for span, stacked in each.by_chunks(vectors, keys(rng_key))
            )
            draws[name] = chunks.collect(found, count)
    return draws
