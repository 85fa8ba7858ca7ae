"""Which sites a factor on the prior's scale applies to, and targets that have such factors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_bnn._src.jaxpr.queries import depends_on
from numpyro_bnn._src.model.call import MODEL, Arguments, Call
from numpyro_bnn._src.model.derived.rescaled import original, rescaled, widened
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import unwrap
from numpyro_bnn._src.model.sites import Structure, inspect_arguments
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.model.tracing import run
from numpyro_bnn._src.runtime.compiled import eagerly
from numpyro_bnn._src.types import Message, Trace

_FACTORS = f"{MODEL}.alpha"


def scaled(target: Target, factors: Mapping[str, float], replaces: bool = False) -> Target:
    """The target with the prior scale of each named site multiplied by its factor.

    With ``replaces``, any factors that it has already are dropped.
    """
    model = target.call.model
    model = rescaled(original(model) if replaces else model, factors)
    with eagerly():
        return replace(target, call=inspect_arguments(Arguments.of_call(target.call, model)).call)


def factors_of(target: Target) -> Any:
    """The factors of a target from `scaled`, in the order of its model's ``sites``."""
    return target.call.arrays[_FACTORS]


def with_factors(target: Target, factors: Any) -> Target:
    """That target with other factors, which may be traced."""
    arrays = target.call.arrays | {_FACTORS: factors}
    return replace(target, call=replace(target.call, arrays=arrays))


def default_sites(call: Call, structure: Structure) -> tuple[str, ...]:
    """The latent sites with a location-scale prior that move the mean of some site."""
    shapes = {name: structure.by_name[name].shape for name in _eligible(call, structure)}

    def locations(values: dict[str, Any]) -> list[Any]:
        sites = [site for site in _trace(call, values).values() if site["type"] == "sample"]
        return [_location(unwrap(site["fn"])) for site in sites]

    return tuple(
        name
        for name, shape in shapes.items()
        if depends_on(locations, {name: jax.ShapeDtypeStruct(shape, jnp.result_type(float))})
    )


def sites_to_scale(
    call: Call, structure: Structure, named: str | Iterable[str] | None
) -> tuple[str, ...]:
    """The sites that the user names, or else the `default_sites`. Refuses an empty choice."""
    eligible, chosen = _eligible(call, structure), as_names(named)
    if chosen is not None and not (chosen and set(chosen) <= set(eligible)):
        raise ValueError(
            f"`scaled_sites` must name latent sites with location-scale priors, from {eligible}; "
            f"got {list(chosen)}."
        )
    chosen = chosen or default_sites(call, structure)
    if not chosen:
        remedy = f"Name some of {eligible} in `scaled_sites` of `diagnostics.scale_prior`."
        raise ModelError(
            "No latent site has a Normal or other location-scale prior and moves the model's "
            f"mean, so there is nothing to rescale. {remedy if eligible else 'Give it one.'}"
        )
    return tuple(name for name in eligible if name in chosen)


def _eligible(call: Call, structure: Structure) -> list[str]:
    eligible: list[str] = []

    def survey() -> None:
        trace = _trace(call, {})
        # Scaling a GP's whitened values would leave its variance at new inputs as it was.
        whitened = {site.name for site in structure.processes("is_conditional")}
        latent = [name for name in structure.names("latent") if name not in whitened]
        eligible.extend(n for n in latent if widened(unwrap(trace[n]["fn"]), 1.0) is not None)

    jax.eval_shape(survey)
    return eligible


def _location(base: dist.Distribution) -> Any:
    """A distribution's location, or all its parameters if it has none."""
    return base.loc if hasattr(base, "loc") else jax.tree.leaves(base)


def _trace(call: Call, values: dict[str, Any]) -> Trace:
    """An abstract run, in which a site that is not among ``values`` depends on no other."""

    def choose(site: Message) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        fn = site["fn"]
        blank = jnp.ones(site["kwargs"]["sample_shape"] + fn.shape(), int)
        return values.get(site["name"], blank if fn.support.is_discrete else blank.astype(float))

    return run(call, choose)
