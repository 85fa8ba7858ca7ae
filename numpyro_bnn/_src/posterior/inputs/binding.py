"""Putting new inputs in the place of a target's data."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.call import Arguments, Call, check_signature, signature_of
from numpyro_bnn._src.model.checks.data import check_data
from numpyro_bnn._src.model.checks.indices import check_indices
from numpyro_bnn._src.model.checks.precision import warn_of_rounding
from numpyro_bnn._src.model.derived.padded import padding_of
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import try_minibatched
from numpyro_bnn._src.model.sites import Inspection, Site, Structure, inspect_arguments
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.evaluation.growth import by_row
from numpyro_bnn._src.posterior.inputs.extension import (
    Names,
    covering,
    given_shapes,
    is_same,
    named_sites,
    with_room_for_indices,
)
from numpyro_bnn._src.runtime.compiled import signature
from numpyro_bnn._src.types import Model


@dataclass(frozen=True)
class Inputs:
    """A fitted model on new inputs.

    Attributes:
        forward: Its forward map, which ignores any labels among the inputs.
        site: The predicted site, as it is on these inputs.
        doubtful: Inputs with non-finite entries that the model might pass over.
    """

    forward: Forward
    site: Site
    doubtful: dict[str, np.ndarray]


def bind_inputs(
    target: Target,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    site: str | None,
    extend: Names = (),
    resample: Names = (),
) -> Inputs:
    """Checks new inputs against a target. With no arguments, the target's own are used.

    The predicted site ignores any value that it is given. Other observed sites keep theirs, since
    they may be inputs or conditions, and are drawn only if they have none.
    """
    fitted = target.structure
    is_new = bool(args or kwargs) and site is not None and site not in _valid_names(fitted)
    chosen = Site(str(site), "deterministic", ()) if is_new else choose_site(fitted, site)
    fresh = aliases(fitted, chosen.name) if chosen.kind == "observed" else ()
    extend, resample = as_names(extend) or (), as_names(resample) or ()

    def covered(forward: Forward, structure: Structure, labels: tuple[str, ...]) -> Forward:
        grown = named_sites("extend", extend, structure)
        drawn = named_sites("resample", resample, structure)
        return covering(forward, target, structure, grown, drawn, labels)

    if not args and not kwargs:
        forward = on_training_data(target, None, fresh)
        if extend or resample:
            forward = replace(forward, call=replace(forward.call, given=target.as_given))
            forward = covered(forward, fitted, tuple(target.call.data))
        return Inputs(forward, chosen, {})

    model = target.call.model
    sources = tuple(site.source for site in fitted.sites if site.source)
    labels = (chosen.source,) if chosen.source else ()
    args, kwargs = without_labels(model, args, dict(kwargs or {}), sources)
    columns, enumerates = dict(target.columns), target.call.enumerates
    arguments = Arguments(model, args, kwargs, columns, given_call(target), enumerates=enumerates)
    optional = tuple(alias for name in fitted.names("observed") for alias in aliases(fitted, name))
    inspection, sizes = with_room_for_indices(
        lambda sizes: _inspected(target, arguments, sizes, fresh, optional),
        plate_sizes(target, arguments, labels),
        (*extend, *resample),
        fitted,
    )
    doubtful = check_data(inspection, ignored=labels)
    forward = Forward(
        inspection.call, target.params, None, target.layout, fresh, tuple(sizes.items())
    )
    forward = covered(forward, inspection.structure, labels)
    if is_new:
        chosen = choose_site(inspection.structure, site)
    if chosen.name in forward.classes and _observes_other_data(target, forward):
        raise ModelError(
            f"The classes of site {chosen.name!r} are kept from the fit, since they do not belong "
            "to single rows, and new observed values would not inform them. For the classes of "
            f"new data, pass `resample={list(forward.classes)}`."
        )
    present = [name for name in fresh or (chosen.name,) if name in inspection.structure.by_name]
    if not present:
        raise ModelError(f"On these arguments the model has no site {chosen.name!r}.")
    chosen = inspection.structure.by_name[present[0]]
    warn_of_rounding({n: x for n, x in arguments.data.items() if n not in labels}, inspection)
    check_indices(inspection, [chosen.name])
    return Inputs(forward, chosen, doubtful)


def given_call(target: Target) -> Call | None:
    """`Target.as_given`, on padded rows if the model allows that."""
    padding = target.as_given and padding_of(target)
    return padding.call if padding else target.as_given


def _inspected(
    target: Target, arguments: Arguments, sizes: Mapping[str, int], *sites: tuple[str, ...]
) -> Inspection:
    """`inspect_arguments`, which traces the model once for each shape of its inputs."""
    call, found = arguments.call(arguments.traceable), list[Inspection]()

    def without_data() -> Inspection | None:
        found.append(own := inspect_arguments(arguments, sizes, *sites))
        is_traced = own.call.arrays.keys() == call.arrays.keys() and not own.call.raw
        return replace(own, call=replace(own.call, arrays={})) if is_traced else None

    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(call)):
        known = target.memo.recall_trace((signature(call), *sizes.items(), sites), without_data)
        if known is not None:
            return replace(known, call=call.like(known.call))
    return found[0] if found else inspect_arguments(arguments, sizes, *sites)


def aliases(structure: Structure, name: str) -> tuple[str, ...]:
    """``obs_mask`` splits site "y" in two, and the model may run without its mask to predict."""
    stem = name.removesuffix("_observed")
    is_split = stem != name and f"{stem}_unobserved" in structure.by_name
    return (name, stem, f"{stem}_unobserved") if is_split else (name,)


def _observes_other_data(target: Target, forward: Forward) -> bool:
    """Whether the model is given observed values, on other arguments than those of the fit."""
    old, new = target.call.data, forward.call.data
    if all(name in old and is_same(x, old[name]) for name, x in new.items()):
        return False
    given = given_shapes(forward.call, dict(forward.sizes))
    return any(name in given for name in target.structure.names("observed"))


def _valid_names(structure: Structure) -> set[str]:
    names = structure.names("observed", "deterministic")
    return {alias for name in names for alias in aliases(structure, name)}


def choose_site(structure: Structure, name: str | None) -> Site:
    """The named site, or the one observed site."""
    observed = structure.names("observed")
    valid = [*observed, *structure.names("deterministic")]
    if name is not None and name in aliases(structure, f"{name}_observed"):
        name = f"{name}_observed"
    if name is None and len(observed) == 1:
        name = observed[0]
    if name is None or name not in valid:
        raise ValueError(
            f"`site` must name the observed or deterministic site to predict, one of {valid}; "
            f"got {name!r}."
        )
    return structure.by_name[name]


def without_labels(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], labels: tuple[str, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Drops labels that would have to be encoded, and passes None for any that are required."""
    if isinstance(model, EncodedModel):
        check_signature(model, args, kwargs)
        return model.without_targets(*args, **kwargs), {}
    signature = signature_of(model)
    for i, parameter in enumerate(signature.parameters.values() if signature else ()):
        required = parameter.default is inspect.Parameter.empty
        if required and i >= len(args) and parameter.name in labels:
            kwargs.setdefault(parameter.name, None)
    return args, kwargs


def plate_sizes(target: Target, arguments: Arguments, labels: tuple[str, ...]) -> dict[str, int]:
    """Makes plates follow the inputs, even if the model writes their size as a number."""
    old = target.call.data
    changed = {
        name: len(array)
        for name, array in arguments.data.items()
        if name in old and name not in labels and len(array) != len(old[name])
    }
    sizes: dict[str, int] = {}
    for row_set in rows.row_sets(target.call, target.structure) if changed else ():
        if lengths := [changed[name] for name in row_set.arrays if name in changed]:
            sizes |= dict.fromkeys(row_set.plates, lengths[0])
    return sizes


def draws_sites(target: Target, inputs: Inputs) -> bool:
    """Whether even one position gives many predictions, since some latent sites are drawn."""
    forward, sites = inputs.forward, target.structure.by_name
    fitted = sites.get(inputs.site.name, inputs.site)
    is_summed = fitted.is_enumerated or all(
        fitted.kind == "observed" and sites[n].shape == fitted.points and not sites[n].is_scanned
        for n in target.structure.enumerated
    )
    return bool(forward.grown or forward.resampled or forward.classes or not is_summed)


def row_arguments(target: Target, inputs: Inputs) -> tuple[str, ...]:
    """The inputs that hold the predicted rows; none if a row cannot be predicted alone."""
    batching, site = target.batching or try_minibatched(target, 1).batching, inputs.site
    if batching is None or len(batching.groups) > 1 or not site.shape:
        return ()
    call, size = inputs.forward.call, batching.num_rows
    names = batching.arrays or [n for n, x in target.call.data.items() if len(x) == size]
    return tuple(n for n in names if np.shape(call.arrays.get(n, 0))[:1] == site.shape[:1])


def local_latents(target: Target) -> list[str]:
    """The latent sites that have a value for each row."""
    return by_row(target, target.layout.names)
