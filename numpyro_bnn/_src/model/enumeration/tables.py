"""Log densities as tables over the classes of discrete sites."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

#: Stands for the logarithm of zero. With infinity itself, gradients would be NaN.
IMPOSSIBLE = -1e20


@dataclass(frozen=True)
class Table:
    """An array with an axis for each name, and after those the axes of time and of the plates.

    All the tables of one model have equally many of the latter, which broadcast.
    """

    values: jax.Array
    names: tuple[str, ...] = ()

    def along(self, names: tuple[str, ...]) -> jax.Array:
        """The values with their first axes in that order. A name that it lacks has length 1."""
        order = [self.names.index(name) for name in names if name in self.names]
        values = jnp.moveaxis(self.values, order, range(len(order)))
        return jnp.expand_dims(values, [i for i, x in enumerate(names) if x not in self.names])

    def __add__(self, other: "Table") -> "Table":
        names = tuple(dict.fromkeys(self.names + other.names))
        return Table(self.along(names) + other.along(names), names)

    def __sub__(self, other: "Table") -> "Table":
        return self + Table(-other.values, other.names)

    def reads(self, names: Collection[str]) -> bool:
        """Whether it has an axis for any of the names."""
        return any(name in names for name in self.names)

    def renamed(self, names: Mapping[str, str]) -> "Table":
        """The same values under other names."""
        return Table(self.values, tuple(names.get(name, name) for name in self.names))

    def without(self, names: Collection[str]) -> "Table":
        """The logarithm of the sum over the classes of the named sites."""
        axes = [i for i, name in enumerate(self.names) if name in names]
        values = jax.nn.logsumexp(self.values, axes) if axes else self.values
        return Table(values, tuple(name for name in self.names if name not in names))

    def normalized(self, names: Collection[str]) -> "Table":
        """The log probabilities of the classes of the named sites, given the others."""
        axes = tuple(i for i, name in enumerate(self.names) if name in names)
        return Table(jax.nn.log_softmax(self.values, axes), self.names)

    def greatest(self) -> "Table":
        """The greatest value over all classes, as a constant that keeps sums small."""
        return Table(jax.lax.stop_gradient(self.values).max(tuple(range(len(self.names)))))

    def total(self, axes: Iterable[int]) -> "Table":
        """The sum over some axes of time and plates, which count from the end."""
        return Table(self.values.sum(tuple(axes), keepdims=True), self.names)

    def total_before(self, axes: Iterable[int]) -> "Table":
        """For each entry along those axes, the sum over the entries that come before it."""
        values, total = self.values, jnp.zeros((1,) * self.values.ndim)
        for axis in sorted(axes, reverse=True):
            total += _shifted(jnp.cumsum(values, axis), axis)
            values = values.sum(axis, keepdims=True)
        return Table(total, self.names)


def _shifted(values: jax.Array, axis: int) -> jax.Array:
    widths = [(0, 0, 0)] * values.ndim
    widths[axis] = 1, -1, 0
    return jax.lax.pad(values, jnp.zeros((), values.dtype), widths)


def added(tables: Iterable[Table]) -> Table:
    """The sum of one table or more."""
    first, *rest = tables
    return sum(rest, first)


def chain_products(steps: Table, before: Mapping[str, str]) -> tuple[Table, Table]:
    """Runs the forward algorithm of a Markov chain, in a number of rounds that is logarithmic.

    Args:
        steps: The log density of each step. That of the first does not vary with the earlier state.
        before: For each site of the state, the name of its value one step earlier.

    Returns:
        The log density of the earlier state of each step with all the steps before it, up to a
        constant; and the log density of all the steps.
    """
    state = (*before.values(), *before)
    outer = tuple(name for name in steps.names if name not in state)
    values, count = steps.along(state + outer), len(before)
    sizes = values.shape[count : 2 * count]
    rest, time = values.shape[2 * count :], 2 + len(outer)
    values = jnp.broadcast_to(values, (*sizes, *sizes, *rest))
    matrices = values.reshape(values.size // values[(0,) * count].size, -1, *rest)

    def product(first: Any, second: Any) -> Any:
        both = jax.nn.logsumexp(first[0][:, :, None] + second[0][None], axis=1)
        shift = jax.lax.stop_gradient(both).max((0, 1), keepdims=True)
        return both - shift, first[1] + second[1] + shift

    shifts = jnp.zeros_like(matrices[:1, :1])
    products, shifts = jax.lax.associative_scan(product, (matrices, shifts), axis=time)
    filtered = _shifted(products[0], time - 1).reshape(*sizes, *rest)
    last = jax.lax.index_in_dim((products + shifts)[0], -1, time - 1)
    return Table(filtered, (*before.values(), *outer)), Table(jax.nn.logsumexp(last, 0), outer)
