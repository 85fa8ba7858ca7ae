"""Indices in the data that JAX would clamp, wrap or drop without a word."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from numpyro_bnn._src.jaxpr import queries
from numpyro_bnn._src.jaxpr.indices import BadIndex, bad_indices, consequential
from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.sites import Inspection, inspect_call
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.runtime import sources
from numpyro_bnn._src.runtime.compiled import eagerly


def check_indices(inspection: Inspection, predicted: Collection[str] = ()) -> None:
    """Refuses an index beyond the end of its array, and warns of one that may be meant.

    Args:
        inspection: The model and its data.
        predicted: The sites that matter. By default they are all the sample sites.
    """
    call, structure = inspection.call, inspection.structure
    with eagerly():
        if not once(call, structure, "indices", lambda: _has_indices(inspection, call.arrays)):
            return
        for start, part in _in_memory(inspection):
            for bad in sorted(_found(part, predicted), key=lambda bad: bad.effect):
                _report(bad, start, inspection)
                return


def clamped(inspection: Inspection) -> list[BadIndex]:
    """The indices that lie beyond the end of their arrays."""
    with eagerly():
        found = (bad for _, part in _in_memory(inspection) for bad in _found(part, ()))
        return [bad for bad in found if bad.effect == "clamps"]


def _in_memory(inspection: Inspection) -> Iterator[tuple[int, Inspection]]:
    """The model on its data, in pieces if that is too large to read at once."""
    call, structure = inspection.call, inspection.structure
    large = [x for x in call.sources.values() if sources.rows_in_part(x) < len(x)]
    sets = rows.row_sets(call, structure) if large and call.given is None else ()
    if len(sets) != 1 or sets[0].resized or not _has_indices(inspection, call.sources):
        yield 0, inspection
        return
    (size, names, plates, *_), count = sets[0], min(map(sources.rows_in_part, large))
    first = None
    for start in range(0, size, count):
        start = min(start, size - count)
        chosen = np.arange(start, start + count)
        held = {name: call.arrays[name] for name in names if name in call.arrays}
        part = {n: x.read(chosen) if sources.is_rows(x) else x[chosen] for n, x in held.items()}
        own = replace(call, arrays=call.arrays | part)
        first = first or inspect_call(own, dict.fromkeys(plates, count))
        yield start, replace(first, call=own)


def _has_indices(inspection: Inspection, unread: Collection[str]) -> bool:
    """Whether the named arrays are needed for any index, or one is bad without them."""

    class Needed(Exception):
        pass

    class Unread:
        def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
            raise Needed

    call = inspection.call
    data = {n: Unread() if n in unread else x for n, x in call.arrays.items()}
    try:
        given = {inspection.variables[name]: (name, x) for name, x in data.items()}
        return bool(bad_indices(_program(inspection), given))
    except Needed:
        return True


def _program(inspection: Inspection) -> ClosedJaxpr:
    return ClosedJaxpr(inspection.jaxpr, inspection.consts)


def _found(inspection: Inspection, predicted: Collection[str]) -> list[BadIndex]:
    call, program = inspection.call, _program(inspection)
    arrays = {
        name: x
        for name, x in call.arrays.items()
        if not isinstance(x, jax.core.Tracer | sources.Absent)
    }
    found = bad_indices(program, {inspection.variables[n]: (n, x) for n, x in arrays.items()})
    if not found or len(arrays) < len(call.arrays):
        return [bad for bad, _ in found.values()]
    sampled = inspection.structure.names("latent", "observed", "factor", "fixed")
    outputs = [i for name in predicted or sampled for i in inspection.results[name]]
    inputs = jax.tree.leaves(_whole(call))
    data = dict(enumerate(sorted(call.arrays)))
    # A site's value stands just before its density.
    values = [inspection.results[name][0] - 1 for name in sampled]
    random = queries.reached(program.jaxpr, program.jaxpr.invars[-1:])
    draws = [i for i in values if id(program.jaxpr.outvars[i]) in random]
    return consequential(program, [*inputs, fixed_key()], data, outputs, draws)


def _whole(call: Call) -> Call:
    call = call.with_sources(np.asarray)
    return call if call.given is None else replace(call, given=_whole(call.given))


def _report(bad: BadIndex, start: int, inspection: Inspection) -> None:
    call = inspection.call
    names = sorted(bad.sources - {""}) or [
        name
        for name, x in call.data.items()
        if name not in call.arrays and np.asarray(x).dtype.kind in "iu"
    ]
    source = " or ".join(f"`{name}`" for name in names) or "an array that the model holds"
    found = f"The model takes the index {bad.value} from {source}"
    found += "" if bad.row is None else f" in row {start + bad.row}"
    found += f", for an axis of {bad.length} entries."
    if bad.effect == "clamps":
        raise ValueError(
            f"{found} JAX would put the nearest entry in its place. Number groups from 0 to "
            f"{bad.length - 1}, as `np.unique(ids, return_inverse=True)` does, and in the same way "
            "for every call. To predict new groups, number them on from there, and give `predict` "
            "the name of their plate in `extend`. If the nearest entry is meant, apply `jnp.clip` "
            "to the index."
        )
    remedies = {
        "wraps": "It counts from the end. If it marks a missing or unseen group, as in pandas' "
        f"codes, drop or mask such rows; if it is meant, write `index % {bad.length}`.",
        "drops": "JAX leaves that entry out. Number groups from 0, or drop such rows.",
    }
    warnings.warn(f"{found} {remedies[bad.effect]}", stacklevel=6)
