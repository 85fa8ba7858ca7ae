"""Indices that are out of range, found on the host in a traced program.

JAX clamps such an index without a word. Only the few steps from the data to each index are
computed, in NumPy where they are simple, so nothing is compiled.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.lax import GatherScatterMode

from numpyro_bnn._src.jaxpr.interpret import CALLS, Scan, Values, inlined, live_equations, opened

#: An index that passes through one of these is the model's own work, and too costly to repeat.
_NOT_FOLLOWED = {"cholesky", "cond", "conv_general_dilated", "dot_general", "scan", "while"}


class Known(NamedTuple):
    """A value that depends on no latent site, and is computed only when it is asked for.

    Attributes:
        compute: Gives the value.
        sources: The names of the data that it comes from. A constant array has the name "".
        made_by: The operation that made it, with its inputs.
    """

    compute: Callable[[], Any]
    sources: frozenset[str] = frozenset()
    made_by: tuple[str, tuple["Known", ...]] = ("", ())


class BadIndex(NamedTuple):
    """An index that is out of range.

    Attributes:
        value: The first such index.
        row: Its place along the first axis, if the indices have one.
        length: The length of the axis that it indexes.
        sources: The names of the data that it comes from.
        effect: Whether JAX "clamps" it, "wraps" it round from the end, or "drops" its entry.
    """

    value: int
    row: int | None
    length: int
    sources: frozenset[str]
    effect: str


def _broadcast(x: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _iota(shape: Any, dimension: int, **_: Any) -> np.ndarray:
    return _broadcast(np.arange(shape[dimension]), shape, [dimension])


def _slice(x: Any, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [None] * np.ndim(x)))]


def _elementwise(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs, **_: fn(*inputs)


_SAME_IN_NUMPY: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "floor": np.floor},
    **{"convert_element_type": np.asarray, "copy": np.asarray, "stop_gradient": np.asarray},
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(fn) for name, fn in _SAME_IN_NUMPY.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "iota": _iota,
    "reshape": lambda x, new_sizes, dimensions, **_: np.reshape(
        x if dimensions is None else np.transpose(x, dimensions), new_sizes
    ),
    "slice": _slice,
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "transpose": lambda x, permutation: np.transpose(x, permutation),
}


def _computed(eqn: JaxprEqn, inputs: Sequence[Known]) -> list[Known]:
    @functools.cache
    def outputs() -> list[Any]:
        given = [x.compute() for x in inputs]
        if fn := _IN_NUMPY.get(eqn.primitive.name):
            with np.errstate(all="ignore"):
                return [np.asarray(fn(*given, **eqn.params)).astype(eqn.outvars[0].aval.dtype)]
        values = Values()
        values.known = {x: y for x, y in zip(eqn.invars, given, strict=True) if _is_var(x)}
        values.run(eqn)
        return [values[var] for var in eqn.outvars]

    sources, made_by = frozenset().union(*(x.sources for x in inputs)), eqn.primitive.name
    return [
        Known(lambda i=i: outputs()[i], sources, (made_by, tuple(inputs)))  # type: ignore[misc]
        for i in range(len(eqn.outvars))
    ]


def _is_var(var: Any) -> bool:
    return not isinstance(var, Literal)


def _before_wrapping(inputs: Sequence[Known]) -> Known | None:
    """The ``i`` of ``where(i < 0, i + n, i)``, which counts a negative index from the end."""
    (test, tested), (change, changed) = inputs[0].made_by, inputs[-1].made_by
    index = inputs[1]
    is_match = (test, change) == ("lt", "add") and tested[0] is index and changed[0] is index
    is_own = is_match and index.sources and not tested[1].sources
    return index if is_own and np.all(tested[1].compute() == 0) else None


def _constant(value: Any, sources: frozenset[str] = frozenset()) -> Known | None:
    is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    is_number = not is_key and not isinstance(value, jax.core.Tracer)
    return Known(lambda: np.asarray(value), sources) if is_number else None


def bad_indices(
    program: ClosedJaxpr, data: Mapping[Any, tuple[str, Any]]
) -> dict[int, tuple[BadIndex, np.ndarray]]:
    """The indices that are out of range and come from data or from constant arrays.

    Args:
        program: The traced program.
        data: The name and the value of each of its input variables that is known.

    Returns:
        By the id of each equation that has one: the first, and which of all its indices are so.
    """
    known = {
        var: Known(functools.cache(functools.partial(np.asarray, value)), frozenset([name]))
        for var, (name, value) in data.items()
    }
    inputs = [known.get(var) for var in opened(program)[0].invars]
    found: dict[int, tuple[BadIndex, np.ndarray]] = {}
    _walk(program, inputs, found)
    return found


def _walk(
    program: Any, inputs: Sequence[Known | None], found: dict[int, Any]
) -> list[Known | None]:
    jaxpr, consts = opened(program)
    held = [_constant(x, frozenset([""] if np.ndim(x) else [])) for x in consts]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*held, *inputs], strict=True))

    def read(var: Any) -> Known | None:
        return known.get(var) if _is_var(var) else _constant(var.val)

    for eqn in live_equations(jaxpr):
        name, given = eqn.primitive.name, list(map(read, eqn.invars))
        if not any(given) and given and name not in CALLS:
            continue
        for bad, where in _out_of_range(eqn, given):
            found.setdefault(id(eqn), (bad, where))
        complete, outputs = [x for x in given if x], []
        if key := CALLS.get(name):
            outputs = _walk(eqn.params[key], given, found)
        elif name == "scan":
            _walk_steps(eqn, given, found)
        elif len(complete) == len(given) and name not in _NOT_FOLLOWED:
            index = _before_wrapping(complete) if name == "select_n" else None
            outputs = [index] if index else list(_computed(eqn, complete))
        known |= zip(eqn.outvars, outputs, strict=False)
    return list(map(read, jaxpr.outvars))


def _walk_steps(eqn: JaxprEqn, given: list[Known | None], found: dict[int, Any]) -> None:
    """Checks a ``scan`` at its first step, and wherever a series that it indexes by is extreme."""
    (start, stop), steps = Scan.of(eqn), [0] if eqn.params["length"] else []

    def at(step: int, series: Known) -> Any:
        whole = np.asarray(series.compute())
        ends = {np.unravel_index(end(whole), whole.shape)[0] for end in (np.argmin, np.argmax)}
        steps.extend(sorted(map(int, ends - set(steps))))
        return whole[step]

    for step in steps:
        series = [x and Known(functools.partial(at, step, x), x.sources) for x in given[stop:]]
        own: dict[int, Any] = {}
        _walk(eqn.params["jaxpr"], [*given[:start], *[None] * (stop - start), *series], own)
        for key, (bad, where) in own.items():
            found.setdefault(key, (bad._replace(row=step) if bad.row is None else bad, where))


def _out_of_range(
    eqn: JaxprEqn, given: Sequence[Known | None]
) -> Iterator[tuple[BadIndex, np.ndarray]]:
    """The first bad index of an operation along each axis, and which of its indices are bad."""
    name, params = eqn.primitive.name, eqn.params
    if name == "dynamic_slice":
        for axis, index in enumerate(given[1:]):
            if index and index.sources:
                values = np.asarray(index.compute())[None]
                yield from _beyond(eqn, values, index, [axis], params["slice_sizes"])
    elif name.startswith(("gather", "scatter")) and (index := given[1]) and index.sources:
        numbers = params["dimension_numbers"]
        if name != "gather":
            axes, sizes = numbers.scatter_dims_to_operand_dims, [1] * eqn.invars[0].aval.ndim
        else:
            axes, sizes = numbers.start_index_map, params["slice_sizes"]
        if not _says_what_to_do(eqn):
            yield from _beyond(eqn, np.asarray(index.compute()), index, axes, sizes)


def _says_what_to_do(eqn: JaxprEqn) -> bool:
    """Whether the model has asked for clipping, or for a value of its own beyond the ends."""
    if eqn.params["mode"] == GatherScatterMode.CLIP:  # `vmap` clips too, but keeps each axis.
        return bool(getattr(eqn.params["dimension_numbers"], "collapsed_slice_dims", True))
    fill, dtype = eqn.params.get("fill_value"), eqn.outvars[0].aval.dtype
    is_usual = fill is None or fill != fill or (dtype.kind == "i" and fill == np.iinfo(dtype).min)
    return not is_usual


def _beyond(
    eqn: JaxprEqn, values: np.ndarray, index: Known, axes: Sequence[int], sizes: Sequence[int]
) -> Iterator[tuple[BadIndex, np.ndarray]]:
    shape: tuple[int, ...] = eqn.invars[0].aval.shape
    lengths = np.array([shape[axis] for axis in axes], np.int64)
    is_negative = (values < 0) & (values.size > 1 or index.sources != {""})  # Else a plain `[-1]`.
    last = lengths - np.array([sizes[axis] for axis in axes], np.int64)
    outside = (values > last) | (values < -lengths)
    chosen = outside if outside.any() else is_negative
    if chosen.any():
        first = tuple(np.argwhere(chosen)[0])
        *place, column = first
        effect = "drops" if eqn.primitive.name.startswith("scatter") else "clamps"
        bad = BadIndex(
            int(values[first]),
            int(place[0]) if place else None,
            int(lengths[column]),
            index.sources,
            effect if outside.any() else "wraps",
        )
        yield bad, np.asarray((outside | is_negative).any(axis=-1))


def consequential(
    program: ClosedJaxpr,
    inputs: Sequence[Any],
    data: Mapping[int, str],
    outputs: Sequence[int],
    held: Sequence[int],
) -> list[BadIndex]:
    """The bad indices whose results reach some outputs. A mask may hide those of padding.

    The program is run as it is, and again with other results at the bad indices.

    Args:
        program: The traced program.
        inputs: A value for each of its inputs.
        data: The names of the inputs that are data, by their places.
        outputs: The places of the outputs that matter.
        held: The places of outputs that keep their first values, as random draws must.
    """

    def chosen(given: Sequence[Any]) -> list[Any]:
        results = inlined(program, given)
        return [results[i] for i in (*outputs, *held)]

    flat = jax.make_jaxpr(chosen)(list(inputs))
    found = bad_indices(flat, {flat.jaxpr.invars[i]: (name, inputs[i]) for i, name in data.items()})
    live, top = set(map(id, live_equations(flat.jaxpr))), {id(x): x for x in flat.jaxpr.eqns}
    gathers = [key for key in found if key in live and top[key].primitive.name == "gather"]
    draws = {id(var): i for i, var in enumerate(flat.jaxpr.outvars) if i >= len(outputs)}

    @jax.jit
    def results(given: Sequence[Any], shifted: int, first: Sequence[Any]) -> list[Any]:
        def change(eqn: JaxprEqn, values: Values) -> None:
            for var in eqn.outvars:
                own = values[var]
                if id(eqn) in gathers:
                    axes = eqn.params["dimension_numbers"].offset_dims
                    where = np.expand_dims(found[id(eqn)][1], axes)
                    where = where & (shifted == gathers.index(id(eqn)))
                    values.known[var] = jnp.where(where, (own + 1).astype(own.dtype), own)
                elif id(var) in draws:
                    values.known[var] = jnp.where(shifted < 0, own, first[draws[id(var)]])

        return inlined(flat, given, change)

    blank = [np.zeros(x.shape, x.dtype) for x in flat.out_avals]
    usual = jax.device_get(results(list(inputs), -1, blank)) if gathers else []

    def matters(key: int) -> bool:
        if key not in gathers:
            return key in live or key not in top
        other = results(list(inputs), gathers.index(key), usual)
        return not all(map(np.array_equal, usual[: len(outputs)], other))  # A NaN differs too.

    return [bad for key, (bad, _) in found.items() if matters(key)]
