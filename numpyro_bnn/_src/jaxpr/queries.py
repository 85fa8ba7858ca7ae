"""Questions about a traced program that can be answered without compiling it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params, subjaxprs

PRODUCTS = {"dot_general", "conv_general_dilated"}
_ARITHMETIC = {"add", "sub", "mul", "div", *PRODUCTS}
_COPYING = {"broadcast_in_dim", "convert_element_type", "gather", "reshape", "slice", "squeeze"}


def only_does_arithmetic(jaxpr: Jaxpr, var: Any) -> bool:
    """Whether every use of an input is arithmetic, so that a NaN in it cannot be passed over."""
    uses = [eqn.primitive.name for eqn in jaxpr.eqns if any(v is var for v in eqn.invars)]
    return bool(uses) and set(uses) <= _ARITHMETIC


def only_feeds_products(jaxpr: Jaxpr, var: Any) -> bool:
    """Whether an input is only moved about before it enters matrix products or convolutions."""
    uses = [eqn for eqn in jaxpr.eqns if any(v is var for v in eqn.invars)]
    return var is not None and all(
        eqn.primitive.name in PRODUCTS
        or (eqn.primitive.name in _COPYING and only_feeds_products(jaxpr, eqn.outvars[0]))
        for eqn in uses
    )


def reached(jaxpr: Jaxpr, sources: Iterable[Any]) -> set[int]:
    """The ids of the variables that are computed from any of ``sources``."""
    found = {id(var) for var in sources}
    for eqn in jaxpr.eqns:
        if any(id(var) in found for var in eqn.invars):
            found.update(id(var) for var in eqn.outvars)
    return found


def multiplications(jaxpr: Jaxpr) -> int:
    """How many the matrix products and convolutions take. A ``while`` loop counts as one turn."""
    total = 0
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        if name in PRODUCTS:
            avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
            _, right, result = avals
            if name == "dot_general":
                axes = params["dimension_numbers"][0][1]
            else:
                axes = params["dimension_numbers"].rhs_spec[1:]
            each = math.prod(right.shape[axis] for axis in axes)
            total += result.size * each // math.prod(params.get("lhs_dilation", ()))
        turns = params["length"] if name == "scan" else 1
        total += turns * sum(map(multiplications, jaxprs_in_params(params)))
    return total


def coarsest_epsilon(jaxpr: Jaxpr) -> float:
    """The relative rounding error of the coarsest floats that a program computes."""
    dtypes = {getattr(var.aval, "dtype", bool) for eqn in jaxpr.eqns for var in eqn.outvars}
    own = [float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.floating)]
    return max([0.0, *own, *map(coarsest_epsilon, subjaxprs(jaxpr))])


def becomes_float(jaxpr: Jaxpr, var: Any) -> bool:
    """Whether an input of integers is made floats before any arithmetic could make it small."""
    same = {id(var)}
    for eqn in jaxpr.eqns:
        if eqn.invars and id(eqn.invars[0]) in same and eqn.primitive.name in _COPYING:
            if jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
                return True
            same.update(map(id, eqn.outvars))
    return False


def rows_taken(jaxpr: Jaxpr, var: Any) -> set[int]:
    """How many rows are gathered from an input by a plain range, such as a plate's indices."""
    gathers = [eqn.invars for eqn in jaxpr.eqns if eqn.primitive.name == "gather"]
    indices = [index for source, index in gathers if source is var]
    if not indices:
        return set()
    ranges = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "iota"]
    plain = reached(jaxpr, ranges) - reached(jaxpr, [*jaxpr.invars, *jaxpr.constvars])
    return {n for index in indices if id(index) in plain for n in index.aval.shape[:1]}


def multiplied(jaxpr: Jaxpr, var: Any, allowed: list[Any]) -> Any:
    """An input after it has been multiplied entry by entry with what ``allowed`` inputs give."""
    own = set(map(id, allowed))
    scales = reached(jaxpr, allowed) - reached(jaxpr, [x for x in jaxpr.invars if id(x) not in own])
    while True:
        uses = [
            eqn.outvars[0]
            for eqn in jaxpr.eqns
            if eqn.primitive.name == "mul" and eqn.outvars[0].aval.shape == var.aval.shape
            if any(x is var for x in eqn.invars) and any(id(x) in scales for x in eqn.invars)
        ]
        if len(uses) != 1:
            return var
        var = uses[0]


def depends_on(fn: Callable[[Any], Any], point: Any) -> bool:
    """Whether ``fn`` has a derivative that is not zero by its very structure."""
    return dependence(lambda x: {"": fn(x)}, point)[""]


def dependence(fn: Callable[[Any], dict[Any, Any]], point: Any) -> dict[Any, bool]:
    """`depends_on` for each entry of the result of ``fn``, from one trace."""
    found: dict[Any, bool] = {}

    def marked(name: Any, value: Any) -> Any:
        def note(primals: Any, tangents: Any) -> Any:  # JAX calls this only for a perturbed input.
            found[name] = True
            return primals[0], tangents[0]

        found[name], marker = False, jax.custom_jvp(lambda x: x)
        marker.defjvp(note)
        return marker(value)

    def all_marked(x: Any) -> list[Any]:
        return [marked(name, value) for name, value in fn(x).items()]

    jax.eval_shape(lambda x: jax.jvp(all_marked, (x,), (x,)), point)
    return found
