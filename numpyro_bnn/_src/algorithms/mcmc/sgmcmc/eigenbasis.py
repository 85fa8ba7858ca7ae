"""A preconditioner that is diagonal in the Kronecker eigenbasis of each matrix's gradients.

Under the posterior, the covariance of the gradient is the mean Hessian, plus any minibatch noise.
So the gradients alone give a preconditioner, and nothing need be known of the model's layers.

References:
    Vyas et al. (2024), "SOAP: Improving and Stabilizing Shampoo using Adam".
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.layout import Layout

_LONGEST_AXIS = 256  # Rotating a longer one would cost more than the gradient does.

#: For each block, a matrix for each of its two axes, or None for an axis that is not rotated.
Pairs = list[tuple[jax.Array | None, jax.Array | None]]


@dataclass(frozen=True)
class Blocks:
    """A position as matrices: each weight with its bias as a last row, and a column of the rest.

    A vector holds them one after another, so that a step's arithmetic is a few operations.
    """

    layout: Layout
    shapes: tuple[tuple[int, int], ...]
    longest: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout) -> "Blocks":
        """A vector counts as a bias if it follows a matrix that is as wide as it is long."""
        shapes = dict(zip(layout.names, layout.shapes, strict=True))
        groups, rest = list[list[str]](), []
        for before, name in zip((None, *layout.names), layout.names, strict=False):
            if len(shapes[name]) > 1:
                groups.append([name])
            elif groups and groups[-1] == [before] and shapes[name] == shapes[groups[-1][0]][-1:]:
                groups[-1].append(name)
            else:
                rest.append(name)
        widths, longest = [shapes[x[0]][-1] for x in groups], [_LONGEST_AXIS] * len(groups)
        if rest:
            widths, longest = [*widths, 1], [*longest, 0]
            groups.append(rest)
        sizes = [sum(math.prod(shapes[name]) for name in names) for names in groups]
        found = tuple((size // width, width) for size, width in zip(sizes, widths, strict=True))
        order = tuple(name for names in groups for name in names)
        return cls(Layout(order, tuple(shapes[name] for name in order)), found, tuple(longest))

    @property
    def num_in_matrices(self) -> int:
        """How many values come before the column of the rest."""
        return sum(math.prod(x) for x, n in zip(self.shapes, self.longest, strict=True) if n)

    def identity(self) -> Pairs:
        """The axes before any gradient has been seen."""
        return [
            tuple(jnp.eye(size) if 1 < size <= longest else None for size in shape)  # type: ignore[misc]
            for shape, longest in zip(self.shapes, self.longest, strict=True)
        ]

    def _matrices(self, vector: jax.Array) -> list[jax.Array]:
        parts = jnp.split(vector, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def rotate(self, axes: Pairs, vector: jax.Array) -> jax.Array:
        """A vector in the basis of some axes. Their transposes undo it."""
        found = []
        for (left, right), matrix in zip(axes, self._matrices(vector), strict=True):
            matrix = matrix if left is None else left.T @ matrix
            found.append((matrix if right is None else matrix @ right).ravel())
        return jnp.concatenate(found)

    def observe(self, factors: Pairs, gradient: jax.Array, decay: float) -> Pairs:
        """Adds G G' and G' G to running sums, for each block G of a gradient of unit size."""
        unit = gradient / (jnp.max(jnp.abs(gradient)) + jnp.finfo(gradient.dtype).tiny)
        unit = jnp.nan_to_num(unit / jnp.maximum(jnp.linalg.norm(unit), 1))
        return [
            (
                None if left is None else decay * left + x @ x.T,
                None if right is None else decay * right + x.T @ x,
            )
            for (left, right), x in zip(factors, self._matrices(unit), strict=True)
        ]

    def renew(
        self, factors: Pairs, axes: Pairs, momentum: jax.Array, squares: jax.Array
    ) -> tuple[Pairs, jax.Array, jax.Array]:
        """The eigenvectors of the factors, with a momentum and mean squares carried over."""
        new = jax.tree.map(lambda x: jnp.linalg.eigh(x, symmetrize_input=False)[1], factors)
        turns = jax.tree.map(lambda old, x: old.T @ x, axes, new)
        shares = jax.tree.map(jnp.square, turns)
        return new, self.rotate(turns, momentum), self.rotate(shares, squares)
