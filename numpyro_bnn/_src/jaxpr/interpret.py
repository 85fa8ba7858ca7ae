"""Running a traced program one equation at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from numpyro_bnn._src.types import PyTree

#: The operations that only call a program, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Scan(NamedTuple):
    """Where the carry lies among the inputs of a ``scan``, between its constants and its series.

    The carry also comes first among the outputs.
    """

    start: int
    stop: int

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Scan":
        """Reads it from the shapes, since versions of JAX name the parameters differently."""

        def unstacked(outer: Any, inner: Any) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        body = opened(eqn.params["jaxpr"])[0]
        stop = unstacked(eqn.invars, body.invars)
        return cls(stop - unstacked(eqn.outvars, body.outvars), stop)


def opened(program: Jaxpr | ClosedJaxpr) -> tuple[Any, Sequence[Any]]:
    """A program's jaxpr and its constants, whether or not it is closed."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


class Values:
    """The values of a closed jaxpr's variables."""

    def __init__(self, variables: Iterable[Any] = (), values: Iterable[Any] = ()) -> None:
        self.known = dict(zip(variables, values, strict=True))

    def __getitem__(self, var: Any) -> Any:
        return var.val if isinstance(var, Literal) else self.known[var]

    def run(self, eqn: JaxprEqn) -> None:
        """Computes an equation's outputs. A nested ``jit`` is run in line."""
        inputs = [self[var] for var in eqn.invars]
        if eqn.primitive.name == "jit":
            outputs = evaluate(eqn.params["jaxpr"], inputs)
        else:
            with eqn.ctx.manager:
                outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            outputs = outputs if eqn.primitive.multiple_results else [outputs]
        self.known.update(zip(eqn.outvars, outputs, strict=True))


def evaluate(
    closed: ClosedJaxpr, inputs: Sequence[Any], visit: Callable[[Any, Values], None] | None = None
) -> list[Any]:
    """A closed jaxpr's outputs. ``visit`` may read or change the values after each equation."""
    jaxpr = closed.jaxpr
    values = Values([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs])
    for eqn in live_equations(jaxpr):
        values.run(eqn)
        if visit is not None:
            visit(eqn, values)
    return [values[var] for var in jaxpr.outvars]


def live_equations(jaxpr: Jaxpr | ClosedJaxpr, outputs: Sequence[Any] | None = None) -> list[Any]:
    """The equations that some variables need, by default the outputs."""
    needed, kept = set(map(id, jaxpr.outvars if outputs is None else outputs)), []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def flat_program(fn: Callable[[Any], Any], example: PyTree) -> tuple[Any, Any]:
    """The closed jaxpr of ``fn`` with no nested ``jit``, and the tree of its results."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    flat = jax.make_jaxpr(lambda inputs: evaluate(closed, inputs))(jax.tree.leaves(example))
    return flat, jax.tree.structure(shapes)


def inlined(
    closed: ClosedJaxpr, inputs: Sequence[Any], visit: Callable[[Any, Values], None] | None = None
) -> list[Any]:
    """As `evaluate`, with all of `CALLS` run in line. That drops any custom derivatives."""
    jaxpr, consts = opened(closed)
    values = Values([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs])
    for eqn in live_equations(jaxpr):
        if key := CALLS.get(eqn.primitive.name):
            outputs = inlined(eqn.params[key], [values[var] for var in eqn.invars], visit)
            values.known.update(zip(eqn.outvars, outputs, strict=True))
        else:
            values.run(eqn)
            if visit is not None:
                visit(eqn, values)
    return [values[var] for var in jaxpr.outvars]
