"""Mapping a function over draws, with all that they share computed once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from numpyro_bnn._src.jaxpr.interpret import Values, flat_program, live_equations
from numpyro_bnn._src.jaxpr.queries import reached
from numpyro_bnn._src.runtime.compiled import InOrder
from numpyro_bnn._src.types import PyTree

# Draws go through a program together if none of its values then has more numbers than this,
_NUMBERS_AT_ONCE = 2**19
_FEWEST_AT_ONCE = 8  # and if at least so many can.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stack:
    """A pytree for each draw. A leaf that is the same in all of them is held once."""

    stacked: list[Any]
    shared: list[Any]
    is_stacked: tuple[bool, ...] = field(metadata={"static": True})
    tree: Any = field(metadata={"static": True})

    def one(self, entries: list[Any]) -> PyTree:
        """The pytree that has these entries of ``stacked``."""
        own, shared = iter(entries), iter(self.shared)
        return self.tree.unflatten([next(own if x else shared) for x in self.is_stacked])


class _Hoisted:
    """A function of which all that does not depend on the argument has been computed."""

    def __init__(self, fn: Callable[[Any], Any], example: PyTree) -> None:
        closed, self.tree = flat_program(fn, example)
        self.jaxpr, self.rest = closed.jaxpr, list[Any]()
        self.shared = Values(closed.jaxpr.constvars, closed.consts)
        self.moving = reached(closed.jaxpr, closed.jaxpr.invars)
        for eqn in live_equations(closed.jaxpr):
            if any(id(var) in self.moving for var in eqn.invars):
                self.rest.append(eqn)
            else:
                self.shared.run(eqn)

    def __call__(self, outputs: list[Any], argument: PyTree) -> list[Any]:
        values = Values(self.jaxpr.invars, jax.tree.leaves(argument))
        values.known |= self.shared.known
        for eqn in self.rest:
            values.run(eqn)
        return [values[var] for var in outputs]

    def at_each(self, outputs: list[Any], xs: PyTree, least: int = 1) -> list[Any]:
        count, one = len(jax.tree.leaves(xs)[0]), partial(self, outputs)
        largest = max((var.aval.size for eqn in self.rest for var in eqn.outvars), default=1)
        if (most := min(_NUMBERS_AT_ONCE // max(largest, 1), count)) == count:
            return jax.vmap(one)(xs)
        # A remainder would double the program.
        fitting = (n for n in range(most, _FEWEST_AT_ONCE - 1, -1) if count % n == 0)
        return jax.lax.map(one, xs, batch_size=next(fitting, least if least > 1 else None))


def hoisted(fn: Callable[[Any], Any], example: PyTree) -> Callable[[Any], Any]:
    """``fn``, with all that does not depend on its argument computed now.

    XLA computes the whole body of a loop at each turn, even the Cholesky factor of a fixed matrix.
    """
    own = _Hoisted(fn, example)
    return lambda argument: own.tree.unflatten(own(own.jaxpr.outvars, argument))


def map_hoisted(fn: Callable[[Any], Any], xs: PyTree, least: int = 1) -> PyTree:
    """``fn`` of each entry along the first axis of ``xs``, at ``least`` so many at a time."""
    own = _Hoisted(lambda x: InOrder.of(fn(x)), jax.tree.map(lambda x: x[0], xs))
    return own.tree.unflatten(own.at_each(own.jaxpr.outvars, xs, least)).tree()


def map_to_stack(fn: Callable[[Any], Any], xs: PyTree) -> Stack:
    """As `map_hoisted`, without copies of the results that all the entries share."""
    own = _Hoisted(fn, jax.tree.map(lambda x: x[0], xs))
    outputs = own.jaxpr.outvars
    stacked = own.at_each([var for var in outputs if id(var) in own.moving], xs)
    shared = [own.shared[var] for var in outputs if id(var) not in own.moving]
    return Stack(stacked, shared, tuple(id(var) in own.moving for var in outputs), own.tree)
