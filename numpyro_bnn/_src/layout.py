"""The correspondence between values by site name and one flat vector."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.types import Position


@dataclass(frozen=True)
class Layout:
    """Where each site lies in a flat vector: in the model's order, each in row-major order."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def slices(self) -> dict[str, slice]:
        """Each site's part of the vector."""
        ends = np.cumsum([0] + [math.prod(shape) for shape in self.shapes]).tolist()
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.names)}

    def ravel(self, position: Position) -> jax.Array:
        """Joins the sites of one position."""
        parts = [position[name] for name in self.names]
        return _joined(parts) if parts else jnp.zeros(0)

    def unravel(self, vector: Any) -> Position:
        """Splits the last axis of a NumPy or JAX array into sites."""
        return {
            name: vector[..., part].reshape(vector.shape[:-1] + shape)
            for (name, part), shape in zip(self.slices.items(), self.shapes, strict=True)
        }

    def select(self, names: Collection[str]) -> "Layout":
        """The layout of the named sites alone."""
        kept = [i for i, name in enumerate(self.names) if name in names]
        return Layout(tuple(self.names[i] for i in kept), tuple(self.shapes[i] for i in kept))

    def indices(self, names: Collection[str]) -> np.ndarray:
        """The places in the vector of ``self.select(names)``."""
        parts = [np.arange(s.start, s.stop) for name, s in self.slices.items() if name in names]
        return np.concatenate(parts or [np.zeros(0, int)])


@partial(jax.jit, inline=True)  # On the host it is then one program, and not one for each site.
def _joined(parts: list[Any]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x) for x in parts])


def layout_of(position: Position) -> Layout:
    """The layout of a dict of arrays, in the order of its sorted names."""
    names = tuple(sorted(position))
    return Layout(names, tuple(jnp.shape(position[name]) for name in names))
