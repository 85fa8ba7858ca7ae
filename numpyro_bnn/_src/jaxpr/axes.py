"""Which slices of an operation's inputs give a slice of its output.

An operation that is not listed here is computed whole, so a gap costs memory and never accuracy.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn


class Cut(NamedTuple):
    """Where an array has its rows: ``axis`` flattens the three axes (outer, rows, any length)."""

    axis: int
    outer: int = 1


#: For each input, where it is sliced, or None if it is needed whole.
Cuts = list[Cut | None]
Axes = list[int | None]

_ELEMENTWISE = """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type copy cos cosh
    cospi digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igammac imag integer_pow is_finite le lgamma log log1p log2 log2p1 logistic lt max min mul name
    ne neg nextafter not one_minus_square or polygamma polynomial pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan
    tanh tanpi xor zeta"""
_CUMULATIVE = "cumlogsumexp cummax cummin cumprod cumsum split"
_REDUCING = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_POOLING = "reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add"

#: The parameters that spell out the output's shape.
_SHAPES = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


def input_cuts(eqn: JaxprEqn, cut: Cut, rows: int) -> Cuts | None:
    """How to slice the inputs for some of the outputs' ``rows``; None if there is no way."""
    if eqn.primitive.name == "reshape":
        return _reshape(eqn, cut, rows)
    rule = _RULES.get(eqn.primitive.name)
    axes = rule and rule(eqn, cut.axis)
    return axes and [None if axis is None else Cut(axis, cut.outer) for axis in axes]


def sliced_params(eqn: JaxprEqn, axis: int, cuts: Cuts, length: int) -> dict[str, Any]:
    """The equation's parameters for outputs that have ``length`` entries along ``axis``."""
    name, params = eqn.primitive.name, eqn.params
    key, place = _SHAPES.get(name), axis
    if name == "gather" and cuts[0] and axis in params["dimension_numbers"].offset_dims:
        key, place = "slice_sizes", cuts[0].axis
    if key is None:
        return params
    return params | {key: (*params[key][:place], length, *params[key][place + 1 :])}


def _shape(eqn: JaxprEqn, index: int = 0) -> tuple[int, ...]:
    return eqn.invars[index].aval.shape


def _without(ndim: int, *dropped: int) -> list[int]:
    return [axis for axis in range(ndim) if axis not in dropped]


def _elementwise(eqn: JaxprEqn, axis: int) -> Axes:
    length = eqn.outvars[0].aval.shape[axis]
    return [axis if x.aval.shape[axis : axis + 1] == (length,) else None for x in eqn.invars]


def _if(leaves_alone: Callable[[Any, dict[str, Any], int], bool]) -> Any:
    """The rule of an operation that works along some axes, and entry by entry along the others."""

    def rule(eqn: JaxprEqn, axis: int) -> Axes | None:
        return _elementwise(eqn, axis) if leaves_alone(eqn, eqn.params, axis) else None

    return rule


def _keeps_length(eqn: JaxprEqn, params: dict[str, Any], axis: int) -> bool:
    return _shape(eqn)[axis] == eqn.outvars[0].aval.shape[axis]


def _does_not_pool(eqn: JaxprEqn, params: dict[str, Any], axis: int) -> bool:
    keys = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    return all(params[key][axis] == 1 for key in keys) and not any(params["padding"][axis])


def _reducing(eqn: JaxprEqn, axis: int) -> Axes:
    dropped = eqn.params["dimensions" if eqn.primitive.name == "squeeze" else "axes"]
    return [_without(len(_shape(eqn)), *dropped)[axis]]


def _stack(eqn: JaxprEqn, axis: int) -> Axes | None:
    new = eqn.params["axis"]
    return None if axis == new else [axis - (axis > new)] * len(eqn.invars)


def _broadcast(eqn: JaxprEqn, axis: int) -> Axes:
    places = list(eqn.params["broadcast_dimensions"])
    is_own = axis in places and _shape(eqn)[places.index(axis)] > 1
    return [places.index(axis) if is_own else None]


def _reshape(eqn: JaxprEqn, cut: Cut, rows: int) -> Cuts | None:
    before, shape = math.prod(eqn.outvars[0].aval.shape[: cut.axis]) * cut.outer, _shape(eqn)
    if eqn.params["dimensions"] is not None or 0 in shape:
        return None
    for axis, length in enumerate(shape):
        outer, rest = divmod(before, math.prod(shape[:axis]))
        if not rest and length % (outer * rows) == 0:
            return [Cut(axis, outer)]
    return None


def _product(eqn: JaxprEqn, axis: int) -> Axes:
    summed, batch = eqn.params["dimension_numbers"]
    left, right = (_without(len(_shape(eqn, i)), *summed[i], *batch[i]) for i in (0, 1))
    pairs = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
    return list(pairs[axis])


def _convolution(eqn: JaxprEqn, axis: int) -> Axes | None:
    numbers = eqn.params["dimension_numbers"]
    is_batch = axis == numbers.out_spec[0] and eqn.params["batch_group_count"] == 1
    return [numbers.lhs_spec[0], None] if is_batch else None


def _solve(eqn: JaxprEqn, axis: int) -> Axes | None:
    free = len(_shape(eqn, 1)) - (1 if eqn.params["left_side"] else 2)
    return [None, axis] if axis == free else None


def _gather(eqn: JaxprEqn, axis: int) -> Axes | None:
    numbers, shape = eqn.params["dimension_numbers"], _shape(eqn)
    paired = numbers.operand_batching_dims
    if axis not in numbers.offset_dims:
        index = _without(eqn.outvars[0].aval.ndim, *numbers.offset_dims).index(axis)
        partners = dict(zip(numbers.start_indices_batching_dims, paired, strict=True))
        return [partners.get(index), index]
    kept = _without(len(shape), *numbers.collapsed_slice_dims, *paired)
    own = kept[numbers.offset_dims.index(axis)]
    is_whole = eqn.params["slice_sizes"][own] == shape[own] and own not in numbers.start_index_map
    return [own, None] if is_whole else None


#: Each follows one axis, along which its operation works entry by entry.
_RULES: dict[str, Any] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_CUMULATIVE.split(), _if(lambda _, p, axis: axis != p["axis"])),
    **dict.fromkeys([*_REDUCING.split(), "squeeze"], _reducing),
    **dict.fromkeys(_POOLING.split(), _if(_does_not_pool)),
    **dict.fromkeys(["concatenate", "sort"], _if(lambda _, p, axis: axis != p["dimension"])),
    **dict.fromkeys(["dynamic_slice", "slice", "tile"], _if(_keeps_length)),
    "bitcast_convert_type": _if(lambda eqn, *_: _shape(eqn) == eqn.outvars[0].aval.shape),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "gather": _gather,
    "optimization_barrier": _if(lambda eqn, *_: len({x.aval.shape for x in eqn.invars}) == 1),
    "pad": _if(lambda _, p, axis: not any(p["padding_config"][axis])),
    "rev": _if(lambda _, p, axis: axis not in p["dimensions"]),
    "stack": _stack,
    "transpose": lambda eqn, axis: [eqn.params["permutation"][axis]],
    "triangular_solve": _solve,
    "unstack": lambda eqn, axis: [axis + (axis >= eqn.params["axis"])],
}
