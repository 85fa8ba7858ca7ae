"""Whether the outputs of a traced program treat each row of its data alone.

The program is traced on two numbers of rows, and the two are read side by side. An axis holds rows
if its length differs between them, so a size that equals the number of rows by chance means
nothing. What passes through an operation that is named neither here nor in `axes` is unknown.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from numpyro_bnn._src.jaxpr.axes import Cut, input_cuts
from numpyro_bnn._src.jaxpr.interpret import CALLS, Scan, live_equations, opened
from numpyro_bnn._src.jaxpr.queries import reached


class Reads(enum.IntEnum):
    """What an entry of an array reads of the rows. An operation takes its inputs' greatest."""

    FALSE = 0  # Known to be false, as JAX's test for a negative index is of a row's number.
    NOTHING = 1
    OWN_ROW = 2
    UNKNOWN = 3
    ROW_NUMBER = 4  # ``arange(len(x))``, which does no harm as an index of the rows.
    ALL_ROWS = 5  # The array has no rows of its own, as a sum over them has none.
    OTHER_ROWS = 6


class Dependence(NamedTuple):
    """What an array reads of the rows and, if that is more than its own, through what.

    Attributes:
        column: In an index of several axes, which one gets the row's number.
    """

    reads: Reads
    cause: str = ""
    column: int = -1


_NOTHING, _OWN, _UNKNOWN = map(Dependence, (Reads.NOTHING, Reads.OWN_ROW, Reads.UNKNOWN))
_FALSE = Dependence(Reads.FALSE)
_NUMBER = Dependence(Reads.ROW_NUMBER, "the position of the row, as in `arange` or `linspace`")
_POSITION = Dependence(Reads.OTHER_ROWS, _NUMBER.cause)
_PAIRS = Dependence(Reads.OTHER_ROWS, "an array of pairs of rows")
_COUNT = Dependence(Reads.ALL_ROWS, "the number of rows")

_LAYOUT = {"broadcast_in_dim", "copy", "reshape", "squeeze"}
_PICKING = {"dynamic_slice", "gather", "rev", "slice", "split", "tile"}
_SHAPES = {"limit_indices", "new_sizes", "shape", "slice_sizes"}
_BY_ROW = "numpyro_bnn.row_by_row"
_ALONG_AXIS = {"concatenate", "pad", "sort"}
_CAUSES = {
    "dot_general": "a matrix product over the rows",
    "dynamic_slice": "a slice of the rows",
    "gather": "an index of the rows",
    "reduce_max": "a maximum over the rows",
    "reduce_min": "a minimum over the rows",
    "reduce_sum": "a sum or mean over the rows",
    "slice": "a slice of the rows",
}


class _Unlike(Exception):
    """The two programs differ in more than their sizes."""


def row_by_row(fn: Callable[[Any], Any], x: Any) -> Any:
    """``fn(x)``, marked as treating each row of ``x`` alone, however it is written."""

    def by_row(x: jax.Array) -> Any:
        return fn(x)

    by_row.__name__ = _BY_ROW
    return jax.jit(by_row)(x) if isinstance(x, jax.core.Tracer) else fn(x)


def row_dependence(
    program: ClosedJaxpr, other: ClosedJaxpr, rows: int, outputs: Sequence[int] | None = None
) -> list[Dependence]:
    """What each output reads of the rows.

    Args:
        program: Traced on ``rows`` rows.
        other: The same, traced on another number of them.
        rows: The number of rows of ``program``.
        outputs: The places of the outputs to follow, by default all.
    """
    pairs = zip(program.jaxpr.invars, other.jaxpr.invars, strict=True)
    inputs = [_OWN if _row_axes(*pair) else _NOTHING for pair in pairs]
    try:
        found = _follow(program, other, inputs, rows, outputs)
    except _Unlike:
        return [_UNKNOWN] * len(program.jaxpr.outvars if outputs is None else outputs)
    return [_POSITION if x.reads == Reads.ROW_NUMBER else x for x in found]


def _row_axes(var: Any, twin: Any) -> list[int]:
    first, second = (getattr(x.aval, "shape", ()) for x in (var, twin))
    if len(first) != len(second):
        raise _Unlike
    return [axis for axis, length in enumerate(first) if length != second[axis]]


def _constant(value: Any, twin: Any) -> Dependence:
    """What a constant reads, which the model may have computed from the number of rows."""
    is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    if value is twin or is_key or isinstance(value, jax.core.Tracer):
        return _NOTHING
    if np.shape(value) == np.shape(twin):
        return _NOTHING if np.array_equal(value, twin, equal_nan=True) else _COUNT
    value = np.asarray(value)
    axes = [axis for axis, length in enumerate(np.shape(twin)) if length != value.shape[axis]]
    if len(axes) != 1 or not value.size:
        return _UNKNOWN
    if value.dtype == bool and not value.any() and not np.any(twin):
        return _FALSE
    by_row = np.moveaxis(value, axes[0], -1)
    if (by_row == by_row[..., :1]).all():
        is_fixed = (np.asarray(twin).take(0, axes[0]) == by_row[..., 0]).all()
        return _NOTHING if is_fixed else _join([_COUNT], has_rows=True)
    is_range = value.dtype.kind in "iu" and (by_row == np.arange(by_row.shape[-1])).all()
    return _NUMBER if is_range else _POSITION


def _follow(
    program: Any,
    other: Any,
    inputs: Sequence[Dependence],
    rows: int,
    outputs: Sequence[int] | None = None,
) -> list[Dependence]:
    (jaxpr, consts), (twin, twin_consts) = opened(program), opened(other)
    if len(jaxpr.invars) != len(twin.invars) or len(jaxpr.outvars) != len(twin.outvars):
        raise _Unlike
    places = range(len(jaxpr.outvars)) if outputs is None else outputs
    if jaxpr is twin and not consts and max(inputs, default=_NOTHING) == _NOTHING:
        return [_NOTHING] * len(places)
    results = [[x.outvars[i] for i in places] for x in (jaxpr, twin)]
    steps = list(map(live_equations, (jaxpr, twin), results))
    if _outline(steps[0]) != _outline(steps[1]):
        raise _Unlike
    values = dict(zip([*jaxpr.constvars, *twin.constvars], [*consts, *twin_consts], strict=True))
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    partners = dict(zip(jaxpr.invars, twin.invars, strict=True))

    def read(var: Any, paired: Any) -> Dependence:
        if all(isinstance(x, Literal) or x in values for x in (var, paired)):
            return _constant(
                *(x.val if isinstance(x, Literal) else values[x] for x in (var, paired))
            )
        if isinstance(var, Literal) or partners.get(var) is not paired:
            raise _Unlike
        return known[var]

    for eqn, paired in zip(*steps, strict=True):
        given = list(map(read, eqn.invars, paired.invars))
        known |= zip(eqn.outvars, _outputs(eqn, paired, given, rows), strict=True)
        partners |= zip(eqn.outvars, paired.outvars, strict=True)
    return list(map(read, *results))


def _outline(eqns: list[JaxprEqn]) -> list[Any]:
    return [(eqn.primitive, len(eqn.invars), len(eqn.outvars)) for eqn in eqns]


def _outputs(eqn: JaxprEqn, twin: JaxprEqn, given: list[Dependence], rows: int) -> list[Dependence]:
    name = eqn.primitive.name
    has_rows = any(map(_row_axes, (*eqn.invars, *eqn.outvars), (*twin.invars, *twin.outvars)))
    if name == "jit" and eqn.params["name"] == "diagonal" and has_rows:  # It keeps the own pair.
        return [_UNKNOWN]
    if name == "jit" and eqn.params["name"] == _BY_ROW:
        return [_join(given, True)] * len(eqn.outvars)
    if key := CALLS.get(name):
        return _follow(eqn.params[key], twin.params[key], given, rows)
    if name == "cond":
        branches = zip(eqn.params["branches"], twin.params["branches"], strict=True)
        each = zip(*(_follow(*pair, given[1:], rows) for pair in branches), strict=True)
        outputs = zip(each, eqn.outvars, twin.outvars, strict=True)
        return [_join([given[0], *own], bool(_row_axes(*pair))) for own, *pair in outputs]
    if name == "scan":
        return _scan(eqn, twin, given, rows)
    if name == "while":
        read = [_UNKNOWN if has_rows else _NOTHING, *given]
        for part, paired in ((eqn.params[x], twin.params[x]) for x in ("cond_jaxpr", "body_jaxpr")):
            read += _follow(part, paired, [_NOTHING] * len(opened(part)[0].invars), rows)
        return [_NOTHING if max(read) == _NOTHING else _doubted(*given)] * len(eqn.outvars)
    if not eqn.outvars:
        return []
    found = _step(eqn, twin, given, rows)
    return [found if _settings(eqn) == _settings(twin) else _doubted(found)] * len(eqn.outvars)


def _settings(eqn: JaxprEqn) -> dict[str, Any]:
    """The numbers among an operation's parameters, but for those that spell out a shape."""
    own = {name: x for name, x in eqn.params.items() if name not in _SHAPES}
    return {name: x for name, x in own.items() if _is_numbers(x)}


def _is_numbers(x: Any) -> bool:
    return all(map(_is_numbers, x)) if isinstance(x, tuple) else isinstance(x, int | float)


def _scan(eqn: JaxprEqn, twin: JaxprEqn, given: list[Dependence], rows: int) -> list[Dependence]:
    (start, stop), body = Scan.of(eqn), opened(eqn.params["jaxpr"])[0]
    if eqn.params["length"] != twin.params["length"]:
        # NumPyro's scan carries a counter and a key whatever it does, so only a float is a state.
        states = [var for var in body.invars[start:stop] if "float" in str(var.aval.dtype)]
        carried = reached(body, states)
        series = Dependence(Reads.OTHER_ROWS, "a `scan` that carries a state from row to row")
        return [
            series if i >= stop - start and id(var) in carried else _doubted(*given)
            for i, var in enumerate(body.outvars)
        ]
    while True:
        found = _follow(eqn.params["jaxpr"], twin.params["jaxpr"], given, rows)
        pairs = zip(given[start:stop], found, strict=False)
        carry = [old if old == new else _join([old, new], False) for old, new in pairs]
        grown = [*given[:start], *carry, *given[stop:]]
        if grown == given:
            return found
        given = grown


def _join(given: Sequence[Dependence], has_rows: bool) -> Dependence:
    """What an operation that treats rows alone makes of its inputs."""
    worst = max([_NOTHING, *given], key=lambda x: (x.reads, x != _COUNT))  # A mean has a count too.
    if worst.reads == Reads.ROW_NUMBER or (worst.reads == Reads.ALL_ROWS and has_rows):
        return Dependence(Reads.OTHER_ROWS, worst.cause)
    return worst


def _doubted(*given: Dependence) -> Dependence:
    """What an operation that is not understood makes of its inputs. It gives no row's number."""
    return _join([_UNKNOWN, *given], False)


def _step(eqn: JaxprEqn, twin: JaxprEqn, given: list[Dependence], rows: int) -> Dependence:
    name, axes = eqn.primitive.name, _row_axes(eqn.outvars[0], twin.outvars[0])
    inner = list(map(_row_axes, eqn.invars, twin.invars))
    if (found := _as_index(eqn, given, inner, axes)) is not None:
        return found
    joined, cause = _join(given, bool(axes)), _CAUSES.get(name, f"`{name}` over the rows")
    if joined.reads == Reads.OTHER_ROWS or not (axes or any(inner)):
        return joined
    if name in _PICKING and given[0] in (_FALSE, _NOTHING, _UNKNOWN) and inner[0]:
        return joined
    if not axes:  # `any` and `all` over the rows mostly guard an error message.
        is_guard = name in ("reduce_and", "reduce_or")
        return _UNKNOWN if is_guard else Dependence(Reads.ALL_ROWS, cause)
    if len(axes) > 1:
        return _PAIRS if given.count(_OWN) > 1 else _UNKNOWN
    if not _works_along_rows(eqn, inner, axes[0], rows):
        return joined if _is_known(eqn, inner, axes[0], rows, joined) else max(_UNKNOWN, joined)
    if name == "reshape" and joined == _NOTHING:
        return _UNKNOWN
    # Two sets of rows may be stacked to pass through one network, and then be parted again.
    is_stacked = name == "concatenate" and all(inner) and joined != _NOTHING
    return _UNKNOWN if is_stacked else Dependence(Reads.OTHER_ROWS, cause)


def _is_known(
    eqn: JaxprEqn, inner: list[list[int]], axis: int, rows: int, read: Dependence
) -> bool:
    """Whether each row of an operation's output is surely made of the same row of its inputs."""
    shape = eqn.outvars[0].aval.shape
    if eqn.primitive.name != "reshape":
        return shape[axis] % rows == 0 and input_cuts(eqn, Cut(axis), rows) is not None
    old, own = eqn.invars[0].aval.shape, inner[0]
    if len(own) != 1 or math.prod(old[: own[0]]) != math.prod(shape[:axis]):
        return False
    # What is the same in every row need not be the same all along an axis that merges them.
    return old[own[0]] == shape[axis] or read == _OWN


def _as_index(
    eqn: JaxprEqn, given: list[Dependence], inner: list[list[int]], axes: list[int]
) -> Dependence | None:
    """Follows ``x[arange(len(x))]``, as plates and ``logits[arange(n), y]`` write it."""
    name, params = eqn.primitive.name, eqn.params
    if name == "iota" and axes:
        return _UNKNOWN if len(axes) > 1 else _NUMBER if axes == [params["dimension"]] else _NOTHING
    if name == "select_n" and given[0].reads == Reads.FALSE:
        return given[1]
    if name == "lt" and isinstance(bound := eqn.invars[1], Literal):
        first = eqn.invars[0]
        is_natural = given[0] == _NUMBER or (isinstance(first, Literal) and np.all(first.val >= 0))
        return _FALSE if is_natural and np.all(bound.val == 0) else None
    if name == "gather" and given[1] == max(given) == _UNKNOWN:  # It may be the row's number.
        return _UNKNOWN
    if not given or (number := max(given)).reads != Reads.ROW_NUMBER:
        return None
    old, new = (x.aval.shape for x in (eqn.invars[0], eqn.outvars[0]))
    is_sure = _UNKNOWN not in given  # The number outranks a doubt, and must not hide it.
    if name == "convert_element_type":
        return number if np.issubdtype(eqn.outvars[0].aval.dtype, np.integer) else None
    if name in _LAYOUT:
        is_moved = name == "reshape" and [n for n in old if n > 1] != [n for n in new if n > 1]
        return _NUMBER if number == _NUMBER and not is_moved else _UNKNOWN
    if name == "concatenate" and params["dimension"] not in axes:
        is_index = params["dimension"] == len(new) - 1 and new[-1] == len(given)
        is_sure &= is_index and number == _NUMBER
        return number._replace(column=given.index(number)) if is_sure else _UNKNOWN
    if not name.startswith(("gather", "scatter")) or given[0] == number or not inner[0]:
        return None
    if name != "gather" or not is_sure or len(axes) != 1:
        return _UNKNOWN
    axis = params["dimension_numbers"].start_index_map[max(number.column, 0)]
    is_own = inner[0] == [axis] and params["slice_sizes"][axis] == 1 and old[axis] == new[axes[0]]
    return _OWN if is_own else _UNKNOWN


def _works_along_rows(eqn: JaxprEqn, inner: list[list[int]], axis: int, rows: int) -> bool:
    """Whether an operation whose output has its rows along ``axis`` moves or combines them."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    if name == "dot_general":
        return bool(set(params["dimension_numbers"][0][0]) & set(inner[0]))
    if name == "gather":
        if set(params["dimension_numbers"].start_index_map) & set(inner[0]):
            return True
        whole = eqn.invars[0].aval.shape
        return any(params["slice_sizes"][i] not in (1, whole[i]) for i in inner[0])
    if name.startswith("scatter"):
        return axis in params["dimension_numbers"].scatter_dims_to_operand_dims
    if name == "dynamic_update_slice":
        return eqn.invars[1].aval.shape[axis] != shape[axis]
    if name == "fft":
        return axis >= len(shape) - len(params["fft_lengths"])
    if name == "conv_general_dilated":
        return axis != params["dimension_numbers"].out_spec[0]
    if name == "reshape" and len(inner[0]) == 1:
        old, [own] = eqn.invars[0].aval.shape, inner[0]
        is_moved = math.prod(old[:own]) != math.prod(shape[:axis])
        return shape[axis] % rows != 0 or (old[own] == shape[axis] == rows and is_moved)
    if name in _PICKING | _ALONG_AXIS or name.startswith(("cum", "reduce_window_")):
        return any(inner) and input_cuts(eqn, Cut(axis), rows) is None
    return False
