"""Which arguments, plates and sites hold the same rows.

Equal lengths only suggest it. The model's program says which arguments a site reads, and a trace on
fewer rows says which plates must follow them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from numpyro_bnn._src.jaxpr import queries
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.sites import Site, Structure, inspect_call

TRIAL_ROWS = 3


class RowSet(NamedTuple):
    """Rows that some sites of data share.

    Attributes:
        size: Their number.
        arrays: The arguments that have an entry for each.
        plates: The plates that must follow their number.
        sites: The observed and ``factor`` sites that read them.
        resized: The latent and GP sites whose shape follows their number.
    """

    size: int
    arrays: tuple[str, ...]
    plates: tuple[str, ...]
    sites: tuple[str, ...]
    resized: tuple[str, ...] = ()


def count_rows(call: Call, structure: Structure) -> int | None:
    """The number of rows of the data, or None if no argument holds rows."""
    lengths = {len(array) for array in call.data.values()}
    observed = {s.shape[0] for s in structure.sites if s.kind == "observed" and s.shape}
    return max(lengths & observed or lengths, default=None)


def row_plates(structure: Structure, size: int) -> tuple[str, ...]:
    """The plates of ``size`` elements that lie around data."""
    around_data = {p for s in structure.sites if s.kind in ("observed", "factor") for p in s.plates}
    return tuple(p.name for p in structure.plates if p.size == size and p.name in around_data)


def row_sets(call: Call, structure: Structure) -> tuple[RowSet, ...]:
    """Each set of rows. Most models have one; two tables of one length are still two."""

    def find() -> tuple[RowSet, ...]:
        return tuple(_tried(call, structure, x) for x in _suggested(call, structure))

    return once(call, structure, "row sets", find)


def _suggested(call: Call, structure: Structure) -> list[RowSet]:
    """The sets that the lengths suggest, among the arguments that each site reads."""
    sites = [site for site in structure.sites if site.kind in ("observed", "factor")]
    lengths = {name: len(array) for name, array in call.data.items()}
    read = _arguments_read(call, sites) if sites[1:] else {s.name: set(lengths) for s in sites}
    unread = set(lengths).difference(*read.values())  # Such as one that gives only its length.
    found: list[RowSet] = []
    for site in sites:
        own = {lengths[name] for name in read[site.name] | unread}
        if not (size := max(own & set(site.shape[:1]) or own, default=0)):
            continue
        arrays = {name for name in read[site.name] if lengths[name] == size}
        plates = set(site.plates) & set(row_plates(structure, size))
        names = {site.name}
        for other in [x for x in found if arrays & set(x.arrays) or plates & set(x.plates)]:
            found.remove(other)
            arrays, plates = arrays.union(other.arrays), plates.union(other.plates)
            names.update(other.sites)
        ordered = tuple(s.name for s in sites if s.name in names)
        found.append(RowSet(size, tuple(arrays), tuple(sorted(plates)), ordered))
    return [
        x._replace(
            arrays=tuple(n for n in lengths if n in {*x.arrays, *unread} and lengths[n] == x.size)
        )
        for x in found
    ]


def _arguments_read(call: Call, sites: Sequence[Site]) -> dict[str, set[str]]:
    """The traced arguments that reach each site's density."""
    inspection = inspect_call(call)
    jaxpr, variables = inspection.jaxpr, inspection.variables
    reached = {n: queries.reached(jaxpr, [variables[n]]) for n in call.data if n in variables}
    return {
        site.name: {
            name
            for name, ids in reached.items()
            if any(id(jaxpr.outvars[i]) in ids for i in inspection.results[site.name])
        }
        for site in sites
    }


def _tried(call: Call, structure: Structure, rows: RowSet) -> RowSet:
    """The set without the arguments and plates that have its length by chance."""
    traced = [name for name in rows.arrays if name in call.arrays]
    for arrays in choices(traced, least=1):
        found = []
        for plates in choices(rows.plates, least=0):
            resized = resized_latents(call, structure, rows.size, arrays, plates)
            if resized is not None:
                kept = tuple(n for n in rows.arrays if n in arrays or n not in traced)
                found.append(rows._replace(arrays=kept, plates=plates, resized=tuple(resized)))
            if resized == []:
                break
        if found:
            return min(found, key=lambda x: len(x.resized))
    return rows


def choices(names: Sequence[str], least: int) -> Iterator[tuple[str, ...]]:
    """All the names, and then all but one, two or three, so long as ``least`` are left."""
    for count in range(len(names), max(len(names) - 4, least - 1), -1):
        yield from itertools.combinations(names, count)


def resized_latents(
    call: Call, structure: Structure, size: int, arrays: Sequence[str], plates: Sequence[str]
) -> list[str] | None:
    """The latent and GP sites whose shape follows the rows; None if the model fails on fewer."""
    count = TRIAL_ROWS + (size == TRIAL_ROWS)
    try:
        fewer = jax.eval_shape(lambda c: c.take(arrays, jnp.arange(count)), call)
        sites = inspect_call(fewer, dict.fromkeys(plates, count)).structure.by_name
    except Exception:  # The model's own code may raise anything.
        return None
    return [
        site.name
        for site in structure.sites
        if (site.kind in ("latent", "param") or site.process)
        and (site.name not in sites or sites[site.name].shape != site.shape)
    ]
