"""A target with masked rows added, so that data of many sizes meets the same compiled code."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from numpyro_bnn._src.jaxpr.coupling import Reads, row_dependence
from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.call import REAL_ROWS, Call, Fingerprint
from numpyro_bnn._src.model.derived.rescaled import factors
from numpyro_bnn._src.model.derived.scaled_sites import scaled
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.sites import Inspection, Structure, inspect_call
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.compiled import eagerly

LEAST_STEP = 32  #: Between two numbers of rows.
_STEPS_A_DOUBLING = 16
_MOST_NUMBERS = 2**22  # Larger data is not copied, and takes longer to fit than to compile.


class Padding(NamedTuple):
    """A model on more rows than it was given.

    Attributes:
        call: Its call, in which the added rows are copies that a mask leaves out.
        structure: The sites of that call.
        unmasked: The same rows without the mask, which has the sites of the model as it is written.
    """

    call: Call
    structure: Structure
    unmasked: tuple[Call, Structure]


def padded_size(size: int, least_step: int = LEAST_STEP) -> int:
    """The next multiple of ``least_step``, or for a large size of a 16th to a 32nd of it."""
    step = max(least_step, 2 ** (size.bit_length() - 1) // _STEPS_A_DOUBLING)
    return -(-size // step) * step


def with_copies(call: Call, names: Collection[str], size: int) -> Call:
    """The call whose named arrays go on with their own first rows, until they have ``size``."""

    def longer(array: jax.Array) -> jax.Array:
        return jax.device_put(np.asarray(array)[np.arange(size) % len(array)])

    return replace(call, arrays=call.arrays | {name: longer(call.arrays[name]) for name in names})


def padding_of(
    target: Target, inspection: Inspection | None = None, least_step: int = LEAST_STEP
) -> Padding | None:
    """The padding of a target, if its program shows that this leaves its density as it is.

    Args:
        target: A target that is not padded.
        inspection: That of its call, if it is at hand.
        least_step: As for `padded_size`. The first padding that is found stays the target's.
    """

    def find() -> Padding | None:
        with eagerly():
            return _padding(target, inspection, least_step) if _may_pad(target) else None

    return target.memo.recall("padding", find)


def _may_pad(target: Target) -> bool:
    call, structure = target.call, target.structure
    size, observed = rows.count_rows(call, structure), structure.names("observed")
    return bool(
        size
        and observed
        and all(structure.by_name[name].shape[:1] == (size,) for name in observed)
        and sum(x.size for x in call.data.values()) <= _MOST_NUMBERS
        and not (call.sources or call.given or call.padded or target.training)
        and not (structure.enumerated or structure.processes("is_by_row"))
        and not any(plate.subsample_size for plate in structure.plates)
        and not any(site.is_scanned for site in structure.sites)
    )


def _padding(target: Target, inspection: Inspection | None, least_step: int) -> Padding | None:
    call, structure = target.call, target.structure
    size = rows.count_rows(call, structure) or 0
    names, count = call.of_length(size), padded_size(size, least_step)
    try:
        longer = inspect_call(with_copies(call, names, count + (count == size)))
        if not _treats_rows_alone(inspection or inspect_call(call), longer, size):
            return None
        if count == size:  # It needs a mask all the same, to share the code of fewer rows.
            longer = inspection or inspect_call(call)
        mask = {REAL_ROWS: jax.device_put(np.arange(count) < size)}
        arrays, observed = longer.call.arrays | mask, structure.names("observed")
        masked = replace(longer.call, arrays=arrays, padded=observed)
        fingerprint, sites = once(longer.call, longer.structure, "masked", partial(_read, masked))
    except Exception:  # The model's own code may raise anything on other rows.
        return None
    return Padding(replace(masked, fingerprint=fingerprint), sites, (longer.call, longer.structure))


def _read(call: Call) -> tuple[Fingerprint | None, Structure]:
    inspection = inspect_call(call)
    return inspection.call.fingerprint, inspection.structure


def _treats_rows_alone(own: Inspection, longer: Inspection, size: int) -> bool:
    def outline(x: Inspection) -> tuple[Any, ...]:
        shapes = [x.jaxpr.outvars[place].aval.shape for place in x.shared]
        return list(x.structure.by_name), x.by_row, x.shared, shapes

    by_row = [place for places in own.by_row.values() for place in places]
    if outline(own) != outline(longer):
        return False
    count = rows.count_rows(longer.call, longer.structure)
    if any(longer.structure.by_name[name].shape[0] != count for name in own.by_row):
        return False
    first, second = (ClosedJaxpr(x.jaxpr, x.consts) for x in (own, longer))
    found = [x.reads for x in row_dependence(first, second, size, [*by_row, *own.shared])]
    most = [Reads.OWN_ROW] * len(by_row) + [Reads.NOTHING] * len(own.shared)
    return all(map(int.__le__, found, most))


def unpadded(padded: Target, target: Target) -> Target:
    """What a fit has made of a padded target, on the rows of the ``target`` that it came from."""
    if not padded.call.padded:
        return padded
    size, batching = rows.count_rows(target.call, target.structure) or 0, padded.batching
    if batching is not None:
        arrays = tuple(name for name in batching.arrays if name != REAL_ROWS)
        groups = (batching.groups[0]._replace(size=size),)
        batching = replace(batching, groups=groups, arrays=arrays)
    has_batches = batching is not None and batching.batch_size < size
    own = {"call": target.call, "structure": target.structure}
    found = replace(padded, **own, batching=batching if has_batches else None)  # type: ignore[arg-type]
    if (learned := factors(padded.call.model)) != factors(target.call.model):
        return scaled(found, learned, replaces=True)
    found.memo.update(target.memo)
    return found
