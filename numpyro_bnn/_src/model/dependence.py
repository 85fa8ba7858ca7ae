"""Which sites depend on which, from a model's structure alone."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_bnn._src.jaxpr.networks import has_hidden_layer
from numpyro_bnn._src.jaxpr.queries import reached
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.derived.rescaled import original
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.families import parameters, unwrap
from numpyro_bnn._src.model.processes.bases import kernel_sites
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.target import Target, moves, position_shapes


def _moves(target: Target, read: Callable[[dict[str, Term]], Any], name: str | None = None) -> bool:
    """Whether ``read`` of a run depends on the named site, or else on any that is fitted."""
    return moves(target, lambda position: read(target.terms(position)), name)


def prior_scale_sites(target: Target) -> tuple[str, ...]:
    """The latent and ``param`` sites that another site's prior depends on, other than by its mean.

    The joint density grows without bound as such a scale and the values under it shrink together,
    so no optimiser may move them freely. The hyperparameters of a whitened GP are such sites too.
    """
    key = "prior scale sites", tuple(target.params), target.frozen
    return once(target.call, target.structure, key, partial(_prior_scale_sites, target))


def _prior_scale_sites(target: Target) -> tuple[str, ...]:
    def widths(skipped: str | None, terms: dict[str, Term]) -> list[Any]:
        return [
            w for name in target.layout.names if name != skipped for w in _widths(terms[name].fn)
        ]

    of_kernels = kernel_sites(target)
    if not _moves(target, partial(widths, None)):
        return of_kernels
    names, shapes = target.structure.names("latent", "param"), position_shapes(target, params=True)
    # One trace rules out most sites. A trace for each of the rest decides.
    closed = jax.make_jaxpr(lambda position: widths(None, target.terms(position)))(shapes)
    used = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))[1]
    used = jax.tree.unflatten(jax.tree.structure(shapes), used)
    suspects = [name for name in names if any(jax.tree.leaves(used[name]))]
    found = [name for name in suspects if _moves(target, partial(widths, name), name)]
    return tuple(name for name in names if name in (*of_kernels, *found))


def has_latent_scales(target: Target) -> bool:
    """Whether the model is a ready-made hierarchical network, whose scales need a sampler."""
    model = original(target.call.model)
    return isinstance(model, EncodedModel) and model.has_latent_scales


def is_network(target: Target, params: bool = False) -> bool:
    """Whether latent weights multiply the activations of other latent weights, in any framework.

    With ``params``, the ``param`` sites count as weights too. A site's hint of this name overrules
    the traced program.
    """
    hints = [site.is_network for site in target.structure.sites if site.is_network is not None]
    if hints:
        return any(hints)

    def find() -> bool:
        shapes = position_shapes(target, params)
        return has_hidden_layer(jax.make_jaxpr(target.energy)(shapes).jaxpr)

    key = "is network", params and (*target.params, target.frozen), target.earlier is None
    return once(target.call, target.structure, key, find)


def fixed_starts(target: Target, least_ndim: int = 2) -> tuple[str, ...]:
    """The weight arrays whose starting values no key changes, as those of a Flax module."""
    plain = replace(target.with_start(shuffled=(), given={}), earlier=None)
    first, second = (
        plain.with_initial_params(key).params | plain.init(key)
        for key in map(jax.random.key, (0, 1))
    )
    return tuple(
        name
        for name, x in first.items()
        if getattr(x, "ndim", -1) >= least_ndim and np.array_equal(x, second[name])
    )


def dependents(target: Target) -> dict[str, tuple[str, ...]]:
    """For each latent site, the sample sites whose density may read it, its own included."""
    shapes = position_shapes(target)

    def totals(position: dict[str, Any]) -> dict[str, Any]:
        return {name: term.total() for name, term in target.terms(position).items()}

    closed, results = jax.make_jaxpr(totals, return_shape=True)(shapes)
    outputs, found = dict(zip(sorted(results), closed.jaxpr.outvars, strict=True)), {}
    for name, variable in zip(sorted(shapes), closed.jaxpr.invars, strict=True):
        ids = reached(closed.jaxpr, [variable])
        found[name] = tuple(site for site, x in outputs.items() if site == name or id(x) in ids)
    return found


def data_sites(target: Target) -> tuple[str, ...]:
    """The observed sites and factors whose density reads an array among the arguments."""
    names = target.structure.names("observed", "factor")
    shapes = position_shapes(target)

    def totals(arrays: dict[str, Any], position: dict[str, Any]) -> list[Any]:
        call = replace(target.call, arrays=target.call.arrays | arrays)
        terms = replace(target, call=call).terms(position)
        return [terms[name].total() for name in names]

    arrays = {name: x for name, x in target.call.data.items() if name in target.call.arrays}
    jaxpr = jax.make_jaxpr(totals)(arrays, shapes).jaxpr
    ids = reached(jaxpr, jaxpr.invars[: len(arrays)])
    return tuple(name for name, x in zip(names, jaxpr.outvars, strict=True) if id(x) in ids)


def moving_observations(target: Target) -> tuple[str, ...]:
    """The observed sites whose value is computed from fitted sites, as in ``obs=y - x @ w``."""

    def value(name: str, terms: dict[str, Term]) -> Any:
        return terms[name].value

    sites = [target.structure.by_name[name] for name in target.structure.names("observed")]
    return tuple(s.name for s in sites if not s.source and _moves(target, partial(value, s.name)))


def _widths(fn: dist.Distribution) -> Iterator[Any]:
    """Every parameter but the location, through truncations, transforms and mixtures."""
    base = unwrap(fn)
    yield from (value for name, value in parameters(base).items() if name != "loc")
    yield from (t.scale for t in getattr(base, "transforms", ()) if hasattr(t, "scale"))
    nested = [getattr(base, name, None) for name in ("base_dist", "component_distribution")]
    for inner in (*nested, *getattr(base, "component_distributions", ())):
        if inner is not None:
            yield from _widths(inner)
