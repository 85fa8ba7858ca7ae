"""Which factor each site of a model gets in a mean field, from the model's structure alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpyro.distributions as dist

from numpyro_bnn._src.model.dependence import dependents
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import BERNOULLI, unwrap
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.model.target import Target

_MAX_COORDINATES = 256  # Of those that may interact, for expectations to be exact.
_MAX_ASSIGNMENTS = 512  # Of the discrete sites that are summed over together.
_BY_SUPPORT = {"positive": dist.Gamma, "interval": dist.Beta, "simplex": dist.Dirichlet}

#: How the expectation over a site is taken. Continuous: by its two-point rule, or by draws.
#: Discrete: by a sum over its classes in all its plates at once, or by draws.
Mode = Literal["exact", "sampled", "summed", "flipped"]


@dataclass(frozen=True)
class SitePlan:
    """One site's factor.

    Attributes:
        family: A class of `numpyro.distributions`.
        is_point: Whether the other sites see only its mode.
        independent: For each axis, whether it is that of a plate around all the `dependents`.
        dependents: The sites whose density reads it.
        classes: How many it has, if it is discrete.
    """

    name: str
    family: type
    is_point: bool
    mode: Mode
    shape: tuple[int, ...]
    independent: tuple[bool, ...]
    dependents: tuple[str, ...]
    classes: int = 0

    @property
    def coupled_shape(self) -> tuple[int, ...]:
        """The unconstrained shape, with 1 along the independent axes."""
        return tuple(1 if free else n for n, free in zip(self.shape, self.independent, strict=True))

    @property
    def block(self) -> tuple[int, ...]:
        """The axes after the last independent one."""
        free = [axis for axis, is_free in enumerate(self.independent) if is_free]
        return self.shape[max(free, default=-1) + 1 :]


@dataclass(frozen=True)
class Plan:
    """The sites, and how many runs of the model an expectation takes."""

    sites: tuple[SitePlan, ...]
    runs: int

    @property
    def is_exact(self) -> bool:
        """Whether no expectation has noise."""
        return all(site.mode in ("exact", "summed") for site in self.sites)


def make_plan(target: Target, chosen: Mapping[str, type]) -> Plan:
    """The plan, which takes each site of a small model to be conjugate until that is tested."""
    if unknown := [name for name in chosen if name not in target.layout.names]:
        raise ValueError(
            f"`families` names {unknown[0]!r}, which is not a latent site. The valid names are "
            f"{list(target.layout.names)}."
        )
    by_name, readers = target.structure.by_name, dependents(target)
    sites = [by_name[name] for name in target.layout.names]
    _check_local(target, readers)
    independent = {s.name: _independent(s, [by_name[n] for n in readers[s.name]]) for s in sites}
    coupled = {
        s.name: math.prod(
            n for n, free in zip(s.free_shape, independent[s.name], strict=True) if not free
        )
        for s in sites
    }
    total = sum(coupled[s.name] for s in sites if s.support != "discrete")
    is_small, classes, assignments, plans = total <= _MAX_COORDINATES, _classes(target), 1, []
    for site in sites:
        mode: Mode = "exact" if is_small else "sampled"
        if site.support == "discrete":
            fits = coupled[site.name] == 1 and not site.event_dim
            fits &= assignments * classes[site.name] <= _MAX_ASSIGNMENTS
            mode = "summed" if fits else "flipped"
            assignments *= classes[site.name] if fits else 1
        flags = independent[site.name]
        is_block = is_small and coupled[site.name] > 1 and not flags[-1]
        family = _family(site, chosen.get(site.name), is_block)
        is_point = chosen.get(site.name) is dist.Delta
        described = site.free_shape, flags, readers[site.name], classes.get(site.name, 0)
        plans.append(SitePlan(site.name, family, is_point, mode, *described))
    blocks = [math.prod(s.block) for s in plans if s.family is dist.MultivariateNormal]
    columns = max(total if is_small else 0, *blocks, 1)
    return Plan(tuple(plans), 2 * 2 ** math.ceil(math.log2(columns)))


def _check_local(target: Target, readers: Mapping[str, tuple[str, ...]]) -> None:
    """A local factor fitted to a subsample of its own data would bias the global ones."""
    by_name, batching = target.structure.by_name, target.batching
    for name, _, _ in batching.local if batching else ():
        others = {p for site in readers[name] for p in by_name[site].plates} - {
            *by_name[name].plates
        }
        if batching and (thinned := [group for group, _, _ in batching.groups if group in others]):
            raise ModelError(
                f"Site {name!r} is fitted afresh on each batch, so it needs all its data, but "
                f"plate {thinned[0]!r} subsamples that. Subsample only the plate around the site."
            )


def _independent(site: Site, readers: list[Site]) -> tuple[bool, ...]:
    shared = set.intersection(*(set(reader.plates) for reader in readers))
    return tuple(dim in shared for dim in site.dims[: len(site.free_shape)])


def _classes(target: Target) -> dict[str, int]:
    def logits(target: Target) -> dict[str, Any]:
        terms = target.terms(target.init(jax.random.key(0)))
        discrete = [n for n in target.layout.names if terms[n].fn.support.is_discrete]
        return {name: unwrap(terms[name].fn).logits for name in discrete}

    return {
        name: 2 if target.structure.by_name[name].family in BERNOULLI else x.shape[-1]
        for name, x in jax.eval_shape(logits, target).items()
    }


def _family(site: Site, chosen: type | None, is_block: bool) -> type:
    if site.support == "discrete":
        valid = [dist.BernoulliLogits if site.family in BERNOULLI else dist.CategoricalLogits]
    else:
        normal = [dist.MultivariateNormal, dist.Normal][:: 1 if is_block else -1]
        own = [_BY_SUPPORT[site.support]] if site.support in _BY_SUPPORT else []
        if site.support == "positive":
            own = [dist.Gamma, dist.InverseGamma][:: -1 if site.family is dist.InverseGamma else 1]
        valid = [*own, *normal, dist.Delta]
    if chosen not in (None, *valid):
        raise ValueError(
            f"`families` gives site {site.name!r} {getattr(chosen, '__name__', chosen)!r}, but its "
            f"support allows {[family.__name__ for family in valid]}, from `numpyro.distributions`."
        )
    return valid[0] if chosen is None or chosen is dist.Delta else chosen
