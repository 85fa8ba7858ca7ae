"""Fully non-centred coordinates, which cost a step of a large model almost nothing.

A site whose prior has a latent scale is its location plus its scale times its coordinate. The
prior's density is then read off the coordinate, and never computed from the site's value.
"""

from dataclasses import dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_bnn._src.jaxpr.queries import dependence
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.derived.rescaled import LOCATION_SCALE
from numpyro_bnn._src.model.families import parameters, unwrap, with_base
from numpyro_bnn._src.model.target import Target, position_shapes
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.types import Batch, Message, Position


def sites_with_latent_scales(target: Target) -> tuple[str, ...]:
    """The sites that can take these coordinates, and gain from them."""
    sites = [target.structure.by_name[name] for name in target.layout.names]
    usable = [
        s.name for s in sites if s.family in LOCATION_SCALE and not (s.masked or s.is_scanned)
    ]
    if not usable or target.earlier is not None or target.structure.enumerated:
        return ()

    def scales(position: Position) -> dict[str, Any]:
        terms = target.terms(position)
        is_plain = {name: not jnp.ndim(terms[name].weight) for name in usable}
        return {name: unwrap(terms[name].fn).scale if is_plain[name] else 1.0 for name in usable}

    moves = dependence(scales, position_shapes(target))
    return tuple(name for name in usable if moves[name])


def to_coordinates(target: Target, names: tuple[str, ...], position: Position) -> Position:
    """A position with the named sites standardised."""
    terms = target.terms(position) if names else {}
    priors = {name: unwrap(terms[name].fn) for name in names}
    return position | {name: (position[name] - x.loc) / x.scale for name, x in priors.items()}


def to_position(target: Target, names: tuple[str, ...], coordinates: Position) -> Position:
    """The inverse of `to_coordinates`."""
    others = constraining(target.params | coordinates)

    def choose(site: Message) -> Any:
        if site["type"] != "sample" or site["name"] not in names:
            return others(site)
        prior = unwrap(site["fn"])
        return prior.loc + prior.scale * coordinates[site["name"]]

    trace = run(target.call, choose) if names else {}
    return coordinates | {name: trace[name]["value"] for name in names}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class _Standardized(Target):
    """A target whose named terms are the density of their coordinates."""

    coordinates: Position = field(default_factory=dict)

    def terms_under(self, *args: Any) -> dict[str, Term]:
        terms = super().terms_under(*args)
        for name, value in self.coordinates.items():
            term, prior = terms[name], unwrap(terms[name].fn)
            unit = {"loc": jnp.zeros_like(prior.loc), "scale": jnp.ones_like(prior.scale)}
            fn = with_base(term.fn, type(prior)(**parameters(prior) | unit))
            # The Jacobian cancels the density's own factor only as far as that is not tempered.
            log_scale = jnp.mean(jnp.log(prior.scale)) * value.size
            rest = log_scale * (1 / self.power(name) - term.weight) / term.weight
            terms[name] = term._replace(expected=jnp.sum(fn.log_prob(value)) + rest)
        return terms


def energy(target: Target, names: tuple[str, ...], coordinates: Position, batch: Batch) -> Any:
    """The target's energy in these coordinates."""
    own = {x.name: getattr(target, x.name) for x in fields(target)}
    standardized = _Standardized(**own, coordinates={name: coordinates[name] for name in names})
    return standardized.energy(to_position(target, names, coordinates), batch)
