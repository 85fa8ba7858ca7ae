"""The draws of each ArviZ group, made a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.distributions import Factorized, Gaussian, Mixture
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.weighting.factors import joined_sites
from numpyro_bnn._src.model.weighting.missing import is_flat, observed_half
from numpyro_bnn._src.posterior import Draws, Posterior
from numpyro_bnn._src.posterior.evaluation import chunks, mixture
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.evaluation.mapping import Mapped
from numpyro_bnn._src.posterior.from_numpyro import tree_stats
from numpyro_bnn._src.posterior.members import linearization_center
from numpyro_bnn._src.posterior.pointwise import Pointwise
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import fold_in, split

FITTED = ("posterior", "log_likelihood", "log_prior", "posterior_predictive", "sample_stats")
PRIOR = ("prior", "prior_predictive")
PRIOR_DRAWS = 500  # The most that are exported, so that a long chain does not enlarge the prior.
# ArviZ's names for NumPyro's statistics.
_STAT_NAMES = {"accept_prob": "acceptance_rate", "num_steps": "n_steps"}

#: A chunk's place among the draws, and its arrays by group and by name.
Chunk = tuple[slice, dict[str, dict[str, Any]]]
#: Flat unconstrained positions, one to a row.
Vectors = jax.Array | np.ndarray


def chain_shape(posterior: Posterior, num_samples: int | None) -> tuple[int, int]:
    """The chains and the draws in each: a sampler's own, evenly thinned to ``num_samples``."""
    distribution = posterior.distribution
    if not isinstance(distribution, Draws) or posterior.record.is_point:
        return 1, num_samples or posterior.default_num_samples
    count, length = distribution.values.shape[:2]
    return count, length if num_samples is None else int(np.clip(num_samples // count, 1, length))


@dataclass(frozen=True)
class Groups:
    """What is exported of a target.

    Attributes:
        names: The groups.
        sites: The latent and deterministic sites of ``posterior`` and ``prior``.
        undrawn: Collects what had to be left out for want of a sampler, each with the reason.
    """

    target: Target
    names: tuple[str, ...]
    sites: tuple[str, ...]
    undrawn: dict[str, str] = field(default_factory=dict)

    def sizes(self, count: int) -> dict[str, int]:
        """The bytes of each large group for ``count`` draws, from the sites' shapes alone."""
        target, structure = self.target, self.target.structure
        observed, sites = structure.names("observed"), structure.by_name
        joined = joined_sites(structure, target.likelihood)

        def size(names: tuple[str, ...], draws: int) -> int:
            numbers = sum(math.prod(sites[name].shape) for name in names)
            return draws * numbers * target.temperature.dtype.itemsize

        found = {
            "posterior": size(self.sites, count),
            "log_likelihood": 8 * count * sum(math.prod(sites[name].points) for name in joined),
            "posterior_predictive": size(observed, count),
            "prior": size(self.sites, min(count, PRIOR_DRAWS)),
            "prior_predictive": size(observed, min(count, PRIOR_DRAWS)),
        }
        return {name: x for name, x in found.items() if name in self.names}

    def _spans(self, count: int) -> list[slice]:
        structure = self.target.structure
        names = {*self.sites, *self.target.likelihood, *structure.names("observed")}
        numbers = sum(math.prod(structure.by_name[name].shape) for name in names)
        return chunks.spans(count, self.target.layout.size + 2 * numbers)

    def fitted(
        self, member: Posterior, rng_key: jax.Array, shape: tuple[int, int]
    ) -> Iterator[Chunk]:
        """The groups of a member's draws, chain after chain."""
        target, (draw_key, forward_key, noise_key) = member.target, split(rng_key, 3)
        positions, stats = _draws(member, draw_key, shape)
        forward = partial(on_training_data, target, linearization_center(member))
        points = pointwise(member, rng_key, shape) if "log_likelihood" in self.names else None
        for span in self._spans(len(positions)):
            keys = partial(chunks.keys_of, total=len(positions), span=span)
            vectors, found = positions[span], {}
            if "posterior" in self.names:
                values = on_training_data(target).values
                found["posterior"] = values(vectors, keys(forward_key), self.sites)
            if points:
                found["log_likelihood"] = points.at(vectors, keys(forward_key))
            if "log_prior" in self.names and target.layout.size:
                found["log_prior"] = Mapped(_log_priors, target, ())(vectors, draw_key)
            if (group := "posterior_predictive") in self.names:
                found[group] = self._predictive(group, forward, vectors, noise_key, keys)
            if "sample_stats" in self.names:
                own = {name: x[span] for name, x in stats.items()}
                found["sample_stats"] = _with_densities(member, vectors, own, draw_key)
            yield span, found

    def prior(self, rng_key: jax.Array, count: int) -> Iterator[Chunk]:
        """Prior draws of the parameters, and of the observed sites under them."""
        target, groups = self.target, [name for name in PRIOR if name in self.names]
        if groups and (flat := _flat_priors(target)):
            self.undrawn.update(dict.fromkeys(groups, f"site {flat[0]!r} has a flat prior"))
            return
        forward = partial(
            Forward, target.call, target.params, None, Layout((), ()), is_sequential=True
        )
        for span in self._spans(count):
            keys = partial(chunks.keys_of, total=count, span=span)
            vectors, found = np.zeros((span.stop - span.start, 0)), {}
            if "prior" in self.names:
                try:
                    found["prior"] = forward().values(vectors, keys(rng_key), self.sites)
                except NotImplementedError as error:
                    self.undrawn.update(dict.fromkeys(groups, _no_sampler(error)))
                    return
            if (group := "prior_predictive") in self.names:
                found[group] = self._predictive(group, forward, vectors, rng_key, keys)
            yield span, found

    def _predictive(
        self,
        group: str,
        forward: Callable[..., Forward],
        vectors: Vectors,
        rng_key: jax.Array,
        keys: Callable[[jax.Array], jax.Array],
    ) -> dict[str, Any]:
        """Fresh draws of each observed site. The others keep their values, as in `predict`."""
        structure, draws = self.target.structure, {}
        for i, name in enumerate(structure.names("observed")):
            each = forward((name,)).each_distribution((name,))
            shape, count = structure.by_name[name].shape, len(vectors)
            own = partial(chunks.keys_of, keys(fold_in(rng_key, 2**31 - 1 - i)), count)
            found = (
                (span, mixture.sample(stacked[name], shape, own(span)))
                for span, stacked in each.by_chunks(vectors, keys(rng_key))
            )
            try:
                draws[name] = chunks.collect(found, count)
            except NotImplementedError as error:
                self.undrawn[f"{group}.{name}"] = _no_sampler(error)
        return draws


def _no_sampler(error: NotImplementedError) -> str:
    return str(error).rstrip(".") or "a distribution has no sampler, like an improper prior"


def _flat_priors(target: Target) -> list[str]:
    """The latent sites whose prior is ``.mask(False)``, whose draws would ignore that."""
    sites, flat = target.structure.by_name, list[str]()
    masked = [n for n in target.layout.names if sites[n].masked and not observed_half(n)]

    def survey(target: Target) -> None:
        terms = target.terms(target.layout.unravel(jnp.zeros(target.layout.size)))
        flat.extend(name for name in masked if is_flat(terms[name].fn))

    if masked:
        jax.eval_shape(survey, target)
    return flat


def pointwise(member: Posterior, rng_key: jax.Array, shape: tuple[int, int]) -> Pointwise:
    """The likelihood sites under the draws of `Groups.fitted`."""
    draw_key, forward_key, _ = split(rng_key, 3)
    forward = on_training_data(member.target, linearization_center(member))
    return Pointwise(member.target, forward, _draws(member, draw_key, shape)[0], forward_key)


def _draws(
    posterior: Posterior, rng_key: jax.Array, shape: tuple[int, int]
) -> tuple[chunks.Positions, dict[str, np.ndarray]]:
    """Positions and their stored statistics. A point is repeated, so its predictive has draws."""
    distribution = posterior.distribution
    if not isinstance(distribution, Draws) or posterior.record.is_point:
        return chunks.Positions.drawn(distribution, rng_key, shape[1]), {}
    length = distribution.values.shape[1]
    kept = np.linspace(0, length - 1, shape[1]).astype(int)
    stats = {
        _STAT_NAMES.get(name, name): np.concatenate(x[:, kept])
        for name, x in posterior.sample_stats.items()
    }
    if posterior.method.lower() == "nuts" and "n_steps" in stats and "tree_depth" not in stats:
        stats["tree_depth"] = tree_stats(stats["n_steps"], 0)["tree_depth"]  # As in older files.
    indices = np.ravel(length * np.arange(shape[0])[:, None] + kept)
    return chunks.Positions.stored(distribution, indices), stats


def _with_densities(
    posterior: Posterior, vectors: Vectors, stats: dict[str, Any], rng_key: jax.Array
) -> dict[str, Any]:
    """Adds ``lp`` and ``log_q``."""
    target, distribution = posterior.target, posterior.distribution
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    else:
        each = jax.device_get(Mapped(_log_terms, target, target.likelihood)(vectors, rng_key))
        totals = [x.sum(axis=tuple(range(1, x.ndim)), dtype=np.float64) for x in each]
        stats["lp"] = np.sum(totals, axis=0).astype(each[0].dtype)
    if not isinstance(distribution, Draws):
        stats["log_q"] = _log_prob(distribution, vectors)
    return stats


@compiled
def _log_prob(distribution: Gaussian | Factorized | Mixture, vectors: Vectors) -> jax.Array:
    return jax.vmap(distribution.log_prob)(jnp.asarray(vectors))


def _log_terms(
    target: Target, vector: jax.Array, _: jax.Array, names: tuple[str, ...]
) -> list[jax.Array]:
    """Arrays that add up to minus the energy. The rows stay apart, so they can come in windows."""
    position = target.layout.unravel(vector)
    terms = target.terms(position)
    rows = [target.power(name) * terms[name].weight * terms[name].log_prob() for name in names]
    return [-target.prior_energy(position), *rows]


def _log_priors(
    target: Target, vector: jax.Array, _: jax.Array, __: tuple[str, ...]
) -> dict[str, jax.Array]:
    """The untempered log density of each site that is no likelihood, summed over its values."""
    position = target.layout.unravel(vector)
    terms = target.terms(position)
    found = {
        name: target.prior_share * term.total()
        for name, term in terms.items()
        if name not in target.likelihood
    }
    if target.earlier is not None:  # Its density is that of the unconstrained values.
        jacobian = (1 - target.prior_share) * sum(x.log_jacobian() for x in terms.values())
        found["earlier_posterior"] = target.earlier_log_prob(position) - jacobian
    return found
