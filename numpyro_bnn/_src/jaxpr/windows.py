"""Some rows of a traced program's outputs, computed from as little of the rest as they need.

The model is traced once, on all the rows, and never sees a part of them. A slice of each output is
then pushed back through the operations for as far as `axes` allows. Whatever mixes rows, as a mean
over them or a Cholesky factor does, is computed whole, so the result is that of the program itself.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from numpyro_bnn._src.jaxpr.axes import Cut, Cuts, input_cuts, sliced_params
from numpyro_bnn._src.jaxpr.interpret import inlined
from numpyro_bnn._src.runtime.sources import Rows, is_rows

#: These read a part of their input alone.
_PICKING = {"gather", "slice", "dynamic_slice"}
#: The compiler may fuse any other result away.
_HELD = {"dot_general", "conv_general_dilated", "cholesky", "triangular_solve"}


class Program:
    """``fn(*args)``, traced. An argument that is `Rows` stands in it as the array that it holds.

    Attributes:
        nested: Its closed jaxpr, as it was traced.
        results: The shape and dtype of each of its outputs, in their pytree.
        largest: The most numbers that pass through one step.
    """

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        leaves, tree = jax.tree.flatten(args, is_leaf=is_rows)
        kinds = Rows, jax.Array, jax.ShapeDtypeStruct
        places = [i for i, x in enumerate(leaves) if isinstance(x, kinds)]

        def of_arrays(arrays: list[Any]) -> Any:
            given = dict(zip(places, arrays, strict=True))
            return fn(*jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)]))

        self.inputs = [leaves[i] for i in places]
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype) if is_rows(x) else x for x in self.inputs]
        self._like = like
        self.nested, self.results = jax.make_jaxpr(of_arrays, return_shape=True)(like)
        self.largest = max(map(_traffic, self.nested.jaxpr.eqns), default=0)

    @functools.cached_property
    def closed(self) -> Any:
        """Its jaxpr, with no nested calls and nothing that the outputs do not need."""
        return jax.make_jaxpr(lambda arrays: inlined(self.nested, arrays))(self._like)


def has_rows(output: Any, rows: int) -> bool:
    """Whether a `Window` of that many rows slices this output. One of no rows slices none."""
    return rows > 0 and output.shape[:1] == (rows,)


class Window:
    """The steps to a slice of each output that has ``rows`` entries along its first axis.

    Attributes:
        sliced: The size, on all the rows, of the largest value that is only computed in slices.
        whole: The most numbers that pass through one step that is not sliced.
        held: The bytes of the largest result of such a step that must be held in memory.
    """

    def __init__(self, program: Program, rows: int) -> None:
        self._program, self._rows, jaxpr = program, rows, program.closed.jaxpr
        self._outputs = [(x, Cut(0) if has_rows(x.aval, rows) else None) for x in jaxpr.outvars]
        self._steps: list[tuple[Any, Cut | None, Cuts]] = []
        self.sliced = self.whole = self.held = 0
        wanted: dict[int, set[Cut | None]] = defaultdict(set)
        for var, cut in self._outputs:
            wanted[id(var)].add(cut)
        for eqn in reversed(jaxpr.eqns):
            asked = {cut for var in eqn.outvars for cut in wanted[id(var)]}
            ways = {cut: cut and input_cuts(eqn, cut, rows) for cut in sorted(asked, key=str)}
            if not all(ways.values()):  # Any slices are then cut from the whole.
                ways = {None: [None] * len(eqn.invars)}
            for cut, cuts in ways.items():
                self._add(eqn, cut, cuts or [])
                for var, own in zip(eqn.invars, cuts or [], strict=True):
                    wanted[id(var)].add(own)

    def _add(self, eqn: JaxprEqn, cut: Cut | None, cuts: Cuts) -> None:
        self._steps.append((eqn, cut, cuts))
        if cut is None:
            self.whole = max(self.whole, _traffic(eqn))
            if eqn.primitive.name in _HELD:
                result = eqn.outvars[0].aval
                self.held = max(self.held, result.size * result.dtype.itemsize)
        else:
            inputs = [var for var, own in zip(eqn.invars, cuts, strict=True) if own]
            self.sliced = max(self.sliced, *(var.aval.size for var in (*inputs, *eqn.outvars)))

    def _slice(self, value: Any, cut: Cut, start: Any, count: int) -> Any:
        (axis, outer), shape = cut, value.shape
        inner = shape[axis] // (outer * self._rows)
        if is_rows(value) and cut == Cut(0):
            return value[start * inner + jnp.arange(count * inner)]
        split = jnp.reshape(
            _whole(value), (*shape[:axis], outer, self._rows * inner, *shape[axis + 1 :])
        )
        part = jax.lax.dynamic_slice_in_dim(split, start * inner, count * inner, axis + 1)
        return jax.lax.collapse(part, axis, axis + 2)

    def __call__(self, start: Any, count: int) -> Any:
        """The program's results, with ``count`` rows from ``start`` in each that has rows."""
        closed, inputs = self._program.closed, self._program.inputs
        variables = (*closed.jaxpr.constvars, *closed.jaxpr.invars)
        known: dict[tuple[int, Cut | None], Any] = {
            (id(var), None): x for var, x in zip(variables, (*closed.consts, *inputs), strict=True)
        }

        def read(var: Any, cut: Cut | None) -> Any:
            if isinstance(var, Literal):
                known[id(var), None] = var.val
            if cut and (id(var), cut) not in known:
                known[id(var), cut] = self._slice(known[id(var), None], cut, start, count)
            return known[id(var), cut]

        for eqn, cut, cuts in reversed(self._steps):
            operands, params = list(map(read, eqn.invars, cuts)), eqn.params
            if _takes_rows(eqn) and is_rows(operands[0]):
                operands = _taken(eqn, *operands)
            if cut:
                length = eqn.outvars[0].aval.shape[cut.axis] // self._rows * count
                params = sliced_params(eqn, cut.axis, cuts, length)
            params = eqn.primitive.get_bind_params(params)
            with eqn.ctx.manager:
                found = eqn.primitive.bind(*map(_whole, operands), **params)
            found = found if eqn.primitive.multiple_results else [found]
            known |= {(id(var), cut): x for var, x in zip(eqn.outvars, found, strict=True)}
        outputs = [_whole(read(var, cut)) for var, cut in self._outputs]
        return jax.tree.unflatten(jax.tree.structure(self._program.results), outputs)


def _whole(value: Any) -> Any:
    return value.whole() if is_rows(value) else value


def _takes_rows(eqn: JaxprEqn) -> bool:
    """Whether this is ``x[indices]``, as in a subsampled plate: then no other row is read."""
    if eqn.primitive.name != "gather":
        return False
    numbers, (source, indices) = eqn.params["dimension_numbers"], (x.aval for x in eqn.invars)
    return (
        indices.ndim == 2
        and (numbers.start_index_map, numbers.collapsed_slice_dims) == ((0,), (0,))
        and numbers.offset_dims == tuple(range(1, source.ndim))
        and tuple(eqn.params["slice_sizes"][1:]) == source.shape[1:]
    )


def _taken(eqn: JaxprEqn, source: Rows, indices: jax.Array) -> list[Any]:
    """The rows that such a step reads, and indices into them. One that would fill still does."""
    inside = indices.clip(0, len(source) - 1)
    own = jnp.arange(len(indices), dtype=indices.dtype)[:, None]
    if eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        own = jnp.where(inside == indices, own, len(indices))
    return [source[inside[:, 0]], own]


def _traffic(eqn: JaxprEqn) -> int:
    """The size of the largest value that an equation reads or writes, at each turn of a loop."""
    inner = [_traffic(x) for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns]
    read = () if eqn.primitive.name in _PICKING else eqn.invars
    own = [math.prod(getattr(var.aval, "shape", ())) for var in (*read, *eqn.outvars)]
    turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return max([*own, turns * max(inner, default=0)])
