"""Linearising the layers of a traced function, and nothing that comes after them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from numpyro_bnn._src.jaxpr.interpret import Values, evaluate, flat_program, live_equations
from numpyro_bnn._src.jaxpr.networks import has_hidden_layer
from numpyro_bnn._src.jaxpr.queries import PRODUCTS, reached


def with_linear_layers(
    fn: Callable[[jax.Array], Any], center: jax.Array, vector: jax.Array, is_network: bool | None
) -> Any:
    """``fn(vector)``, with the output of each hidden layer's product linearised around ``center``.

    What follows the last of them, such as a link function, is computed exactly.

    Args:
        fn: A function of the weights.
        center: The weights to linearise around.
        vector: The weights to evaluate at.
        is_network: Whether to linearise anything; by default, if ``fn`` has a hidden layer.
    """
    closed, tree = flat_program(fn, center)
    is_network = has_hidden_layer(closed.jaxpr) if is_network is None else is_network
    layers = _layer_outputs(closed.jaxpr) if is_network else []

    def outputs(weights: jax.Array) -> list[jax.Array]:
        last: list[Values] = []
        evaluate(closed, [weights], lambda _, values: last.append(values))
        return [last[-1][var] for var in layers]

    moved = {}
    if layers:
        at_center, change = jax.jvp(outputs, (center,), (vector - center,))
        moved = dict(zip(layers, map(jnp.add, at_center, change), strict=True))

    def replace(eqn: JaxprEqn, values: Values) -> None:
        values.known.update({var: moved[var] for var in eqn.outvars if var in moved})

    return jax.tree.unflatten(tree, evaluate(closed, [vector], replace))


def _layer_outputs(jaxpr: Jaxpr) -> list[Any]:
    """The results of products of weights with other fitted values, and of loops with products."""
    fitted = reached(jaxpr, jaxpr.invars)
    products = [
        eqn
        for eqn in live_equations(jaxpr)
        if _multiplies(eqn) and any(id(var) in fitted for var in eqn.invars)
    ]
    activations = reached(jaxpr, [var for eqn in products for var in eqn.outvars])

    def is_layer(eqn: JaxprEqn) -> bool:
        operands = set(map(id, eqn.invars))
        return eqn.primitive.name not in PRODUCTS or (
            operands <= fitted and not operands <= activations
        )

    results = [var for eqn in products if is_layer(eqn) for var in eqn.outvars]
    return [var for var in results if jnp.issubdtype(var.aval.dtype, jnp.floating)]


def _multiplies(eqn: JaxprEqn) -> bool:
    inner = (x for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns)
    return eqn.primitive.name in PRODUCTS or any(map(_multiplies, inner))
