"""Finding how a model can be run on minibatches."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.rows.batching import ARGUMENTS, Batching, Group
from numpyro_bnn._src.model.rows.interaction import classify
from numpyro_bnn._src.model.rows.sets import choices, count_rows, resized_latents, row_plates
from numpyro_bnn._src.model.sites import Structure, inspect_call
from numpyro_bnn._src.types import Position


def plate_batching(
    call: Call, structure: Structure, batch_size: int | None, admits_local: bool
) -> Batching | None:
    """The batching of a model that subsamples its own plates; None if a batch is all the data.

    ``batch_size`` replaces the subsample size of the largest such plate.
    """
    plates = sorted((p for p in structure.plates if p.subsamples), key=lambda plate: -plate.size)
    groups = [Group(p.name, p.size, p.subsample_size or p.size) for p in plates]
    groups[0] = groups[0]._replace(batch_size=batch_size or groups[0].batch_size)
    groups = [group for group in groups if group.batch_size < group.size]
    if not groups:
        return None
    inside = [s for s in structure.sites if any(name in s.plates for name, _, _ in groups)]
    latent = [site.name for site in inside if site.kind == "latent"]
    local = _local_axes(structure, latent, {name: name for name, _, _ in groups})
    if not (admits_local and local):
        _refuse_local(structure, latent)
    alone = inspect_call(call, single=[name for name, _, _ in groups]).structure.by_name
    _refuse_local(
        structure, [s.name for s in structure.processes() if alone[s.name].shape != s.shape]
    )
    for site in inside:
        if site.kind == "observed" and alone[site.name].shape == site.shape:
            raise ModelError(
                f"Site {site.name!r} lies in a subsampled plate, but takes all its rows. Index its "
                "data with the plate's indices, or with `numpyro.subsample`."
            )
    return Batching(tuple(groups), sites=tuple(site.name for site in inside), local=local)


def argument_batching(
    call: Call,
    structure: Structure,
    batch_size: int,
    get_position: Callable[[], Position],
    admits_local: bool,
    is_random: bool,
) -> Batching | None:
    """Finds the per-row arguments of a model that knows nothing of minibatches.

    An argument can have N entries by chance. So can a plate. A choice of them is taken only if each
    site's log density either adds up over the rows or ignores them.

    Returns:
        None if a batch would hold all the rows.

    Raises:
        ModelError: No choice passes.
    """
    size = count_rows(call, structure)
    if size is None:
        raise ModelError(
            "`batch_size` needs data among the model's arguments. Pass the data as arguments, or "
            "subsample it inside the model with `numpyro.plate(..., subsample_size=...)`."
        )
    if batch_size >= size:
        return None
    candidates = list(call.of_length(size))
    local: list[str] = []
    coupled: dict[str, str] = {}
    for arrays, plates in itertools.product(
        choices(candidates, least=1), choices(row_plates(structure, size), least=0)
    ):
        batching = Batching((Group(ARGUMENTS, size, batch_size),), arrays, plates)
        resized = partial(resized_latents, call, structure, size, arrays, plates)
        changed = once(call, structure, ("resized", arrays, plates), resized)
        if changed is None:
            continue
        axes = _local_axes(structure, changed, dict.fromkeys(plates, ARGUMENTS))
        if admits_local and axes:
            batching, changed = replace(batching, local=axes), []
        local += changed
        if not changed:
            summed, neither = classify(call, structure, batching, get_position(), is_random)
            coupled = coupled or neither
            if summed and not neither:
                return replace(batching, sites=summed)
    _refuse_local(structure, local)
    cause, advice = None, "Fit without `batch_size`"
    for name, through in list(coupled.items())[:1]:
        cause = f"the density of site {name!r} is not a sum over rows"
        cause += f", since it depends on {through}" if through else ""
        advice += ", or compute that from all the rows and pass it as an argument" * bool(through)
    suspects = [s.name for s in structure.sites if s.kind == "latent" and size in s.shape]
    cause = cause or "the model does not run on fewer rows" + (
        f" (site {suspects[0]!r} may be per-row)" if suspects else ""
    )
    raise ModelError(
        f"`batch_size` cannot be used: whichever of the arguments with {size} rows {candidates} "
        f"are taken as per-row, {cause}. {advice}, or say which arguments are "
        "per-row by indexing them inside `numpyro.plate(..., subsample_size=...)`."
    )


def _local_axes(
    structure: Structure, names: list[str], groups: dict[str, str]
) -> tuple[tuple[str, str, int], ...]:
    """`Batching.local`, given each row plate's group. Empty unless plates declare all the sites."""
    found = tuple(
        (name, groups[dim], axis)
        for name in names
        for axis, dim in enumerate(structure.by_name[name].dims)
        if dim in groups
    )
    return found if {name for name, _, _ in found} == set(names) else ()


def _refuse_local(structure: Structure, names: list[str]) -> None:
    if exact := [name for name in names if structure.by_name[name].process]:
        raise ModelError(
            f"The GP site {exact[0]!r} ties all the rows together, so it takes no minibatches. Use "
            "all the rows, or `gp.sparse` or `gp.hsgp`."
        )
    if names:
        raise ModelError(
            f"Site {names[0]!r} has a latent value for each row, which minibatches cannot update. "
            "Use all the rows: leave out `batch_size`, or set it to the number of rows if the "
            "model subsamples a plate. `methods.mean_field` takes such a site inside a plate."
        )
