"""`Batching`: drawing rows, and running a model on them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.density import Term, terms_of
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.state.mode import Mode
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Batch, Position, Trace

ARGUMENTS = ""  # The key of a batch's rows of the arguments, beside the names of plates.


class Group(NamedTuple):
    """A subsampled plate, or the rows of the arguments. ``name`` is its key in a batch."""

    name: str
    size: int
    batch_size: int


@dataclass(frozen=True)
class Batching:
    """How a model is run on part of its data.

    Attributes:
        groups: Each thing that is subsampled.
        arrays: The arguments whose rows are taken.
        plates: The plates that must follow the number of those rows.
        sites: The sites whose log density is a sum over the rows.
        local: For each latent site with a value for each row: its name, its group, its axis. A
            position that goes with a batch holds only the batch's rows of such a site.
    """

    groups: tuple[Group, ...]
    arrays: tuple[str, ...] = ()
    plates: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    local: tuple[tuple[str, str, int], ...] = ()

    @property
    def num_rows(self) -> int:
        """The size of the first group, which is usually the only one."""
        return self.groups[0].size

    @property
    def batch_size(self) -> int:
        """The size of a batch of the first group."""
        return self.groups[0].batch_size

    @property
    def batches_per_epoch(self) -> float:
        """N/B of the most thinly sampled group."""
        return max(size / batch_size for _, size, batch_size in self.groups)

    def draw(self, rng_key: jax.Array, step: Any = None) -> Batch:
        """A fresh batch, or the one for ``step`` in a run that keeps one key."""
        return {
            name: draw_rows(subkey(rng_key, i), size, batch_size, step)
            for i, (name, size, batch_size) in enumerate(self.groups)
        }

    def sweep(self, max_rows: int) -> Iterator[tuple[int, Batch]]:
        """Batches of one size that cover the data, each with the number of its first row."""
        name, size, _ = self.groups[0]
        if len(self.groups) > 1 or size <= max_rows:
            yield 0, None
            return
        for start in range(0, size, max_rows):
            start = min(start, size - max_rows)
            yield start, {name: np.arange(start, start + max_rows)}  # type: ignore[dict-item]

    def average(self, fn: Callable[[Batch, jax.Array], Any], max_rows: int) -> Any:
        """The mean of ``fn(batch, rng_key)`` over batches that hold each row once, by size."""
        (name, size, _), rng_key = self.groups[0], jax.random.key(0)
        if len(self.groups) > 1 or size <= max_rows or self.local:
            return fn(None, rng_key)
        # A remainder has another shape, and so doubles the program.
        length = next((n for n in range(max_rows, max_rows // 2, -1) if size % n == 0), max_rows)

        def part(start: Any, count: int) -> Any:
            found = fn({name: start + jnp.arange(count)}, subkey(rng_key, start))
            return jax.tree.map(lambda x: x * (count / size), found)

        closed, shapes = jax.make_jaxpr(lambda start: part(start, length), return_shape=True)(0)

        def add(i: jax.Array, total: Any) -> Any:
            found = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, i * length)
            return jax.tree.map(
                jnp.add, total, jax.tree.unflatten(jax.tree.structure(shapes), found)
            )

        count, left = divmod(size, length)
        total = part(size - left, left) if left else jax.tree.map(jnp.zeros_like, shapes)
        return jax.lax.fori_loop(0, count, add, total)

    def localize(self, by_site: dict[str, Any], batch: dict[str, jax.Array]) -> dict[str, Any]:
        """Takes the batch's rows of each local site's arrays."""
        by_site = dict(by_site)
        for name, group, axis in self.local:
            by_site[name] = jax.tree.map(
                partial(jnp.take, indices=batch[group], axis=axis), by_site[name]
            )
        return by_site

    def local_weight(self, name: str) -> float:
        """How many of a site's values each one in a batch stands for."""
        ratios = {group: size / batch_size for group, size, batch_size in self.groups}
        return math.prod(ratios[group] for site, group, _ in self.local if site == name)

    def trace(
        self,
        call: Call,
        position: Position,
        batch: dict[str, jax.Array],
        rng_key: jax.Array | None = None,
        processes: Processes | None = None,
        mode: Mode | None = None,
    ) -> Trace:
        """Runs the model on a batch."""
        choose = constraining(position)
        if ARGUMENTS not in batch:
            return run(call, choose, rng_key, batch, None, processes, mode)
        rows = batch[ARGUMENTS]
        sizes = dict.fromkeys(self.plates, len(rows))
        return run(call.take(self.arrays, rows), choose, rng_key, None, sizes, processes, mode)

    def weighted(self, terms: dict[str, Term], batch: dict[str, jax.Array]) -> dict[str, Term]:
        """A batch's terms, with weights that make each unbiased for all the data."""
        if ARGUMENTS not in batch:
            return terms
        factor = self.num_rows / len(batch[ARGUMENTS])
        return {
            name: term._replace(weight=term.weight * factor) if name in self.sites else term
            for name, term in terms.items()
        }

    def terms(self, call: Call, position: Position, batch: dict[str, jax.Array]) -> dict[str, Term]:
        """The `weighted` terms of a run on a batch."""
        return self.weighted(terms_of(self.trace(call, position, batch), position), batch)


def draw_rows(rng_key: jax.Array, size: int, batch_size: int, step: Any = None) -> jax.Array:
    """Distinct rows, each of the ``size`` equally likely, at a cost that is O(batch_size).

    The rows form a ring, cut into ``batch_size`` arcs from a random place; each arc gives one.
    With ``step``, the steps of an epoch go through each arc in turn, so that the noise of their
    gradients cancels as it does after a shuffle.
    """
    edges = np.arange(batch_size + 1) * size // batch_size
    widths, turn = np.diff(edges), jnp.zeros((), int)
    if step is not None:
        epoch, turn = jnp.divmod(step, round(size / batch_size))
        rng_key = subkey(rng_key, epoch)
    # A remainder of 32 bits is uniform to within size / 2^32, and far cheaper than `randint`.
    strides = _strides(int(widths.min()), int(widths.max()))
    limits = np.append(widths, [size, len(strides)]).astype(np.uint32)
    draws = (jax.random.bits(rng_key, limits.shape, jnp.uint32) % limits).astype(jnp.int32)
    within = (draws[:-2] + turn * jnp.asarray(strides)[draws[-1]]) % widths
    return (within + edges[:-1] + draws[-2]) % size


def _strides(narrow: int, wide: int) -> np.ndarray:
    """Steps that visit all of an arc of either width. One order for all epochs would bias a fit."""
    steps = np.linspace(1, max(min(wide, 2**30 // wide), 1), 257).astype(int)
    while (has_factor := np.gcd(steps, narrow * wide) > 1).any():
        steps -= has_factor
    return np.unique(steps)
