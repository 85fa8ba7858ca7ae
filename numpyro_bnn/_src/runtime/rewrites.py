"""Rewriting the operations of a program that a CPU runs slowly as they are written.

XLA's fast convolution for a CPU takes only that order of axes, which a gradient's convolutions do
not have. XLA reorders them itself, but not inside a loop, where they then run 30 times slower.
Without its library of sums, XLA adds up an array four times as slowly as a matrix product does.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, subjaxprs
from jax.lax import ConvDimensionNumbers

from numpyro_bnn._src.runtime import backend

_LARGE_SUM, _LEAST_WIDTH = 2**15, 16
_LONGEST_RUN = 4096  # A product adds so many numbers one after another, with little rounding.


def rewritten_for_cpu(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same function of one pytree, for use under ``jit``."""
    inner = jax.jit(fn, inline=True)

    def rewritten(arrays: Any) -> Any:
        traced = inner.trace(arrays)
        if not _needs_rewriting(traced.jaxpr.jaxpr):
            return inner(arrays)
        outputs = jaxpr_as_fun(_rewrite(traced.jaxpr))(*jax.tree.leaves(arrays))
        return jax.tree.unflatten(traced.out_tree, outputs)

    rewritten.__name__ = fn.__name__
    return rewritten


def _channels_last(eqn: JaxprEqn) -> ConvDimensionNumbers:
    ndim = len(eqn.params["dimension_numbers"].out_spec)
    image = (0, ndim - 1, *range(1, ndim - 1))
    return ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)


def _is_slow(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "reduce_sum" and not backend.has_fast_sums():
        aval: Any = eqn.invars[0].aval
        is_whole = len(eqn.params["axes"]) == aval.ndim > 1 and aval.dtype in ("float32", "float64")
        is_large = is_whole and aval.size >= _LARGE_SUM and aval.shape[-1] >= _LEAST_WIDTH
        return is_large and aval.size <= _LONGEST_RUN * aval.shape[-1]
    if eqn.primitive.name != "conv_general_dilated":
        return False
    return eqn.params["dimension_numbers"] != _channels_last(eqn)


def _needs_rewriting(jaxpr: Jaxpr) -> bool:
    return any(map(_is_slow, jaxpr.eqns)) or any(map(_needs_rewriting, subjaxprs(jaxpr)))


def _rewrite(value: Any) -> Any:
    """Rewrites a program, or the programs in an equation's parameter."""
    if type(value) is tuple:
        return tuple(map(_rewrite, value))
    if isinstance(value, Jaxpr):
        return value.replace(eqns=list(map(_rewrite_equation, value.eqns)))
    return value.replace(jaxpr=_rewrite(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value


def _rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
    if not _is_slow(eqn):
        return eqn.replace(params={name: _rewrite(x) for name, x in eqn.params.items()})
    fn = _sum if eqn.primitive.name == "reduce_sum" else _convolution(eqn)
    (call,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _sum(x: jax.Array) -> jax.Array:
    matrix = x.reshape(-1, x.shape[-1])
    return jnp.matmul(jnp.ones(len(matrix), x.dtype), matrix, precision="highest").sum()


def _convolution(eqn: JaxprEqn) -> Callable[..., jax.Array]:
    old, new = eqn.params["dimension_numbers"], _channels_last(eqn)

    def moved(x: jax.Array, source: Any, destination: Any) -> jax.Array:
        return x.transpose(np.array(source)[np.argsort(destination)].tolist())

    def convolve(*operands: jax.Array) -> jax.Array:
        params = {**eqn.params, "dimension_numbers": new}
        result = eqn.primitive.bind(*map(moved, operands, old, new), **params)
        return moved(result, new.out_spec, old.out_spec)

    return convolve
