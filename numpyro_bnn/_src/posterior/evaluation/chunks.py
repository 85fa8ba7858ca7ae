"""Going through draws a chunk at a time, and collecting the results on the host."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.distributions import Distribution, Draws
from numpyro_bnn._src.options import check_memory, memory_limit

#: The most numbers in a chunk of draws: their positions and their results together.
NUMBERS_AT_ONCE = 2**22
#: Random numbers come in blocks of this size. It is part of the generator: another gives others.
BLOCK = 2**23


def even_length(total: int, most: int) -> int:
    """The least length at which ``total`` takes no more parts than it does at ``most``."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


def cover(total: int, most: int) -> list[slice]:
    """Slices of one length, so that one program serves them all. The last may overlap."""
    count = even_length(total, most)
    starts = (min(start, total - count) for start in range(0, total, count))
    return [slice(start, start + count) for start in starts]


def spans(total: int, width: int) -> list[slice]:
    """The chunks of ``total`` things of ``width`` numbers each."""
    return cover(total, NUMBERS_AT_ONCE // max(width, 1))


def padded_length(rows: int) -> int:
    """How many rows a prediction is computed on: one of a few numbers, each with one program."""
    return next((x for x in (1, 8, 32) if rows <= x), 2 ** (rows - 1).bit_length())


def is_small(numbers: int) -> bool:
    """Whether so many numbers fit in one chunk."""
    return numbers <= NUMBERS_AT_ONCE


def each_key(rng_key: jax.Array, total: int) -> jax.Array:
    """A key for each draw, from one key or from those that `keys_of` gave."""
    return rng_key if rng_key.ndim else jax.random.split(rng_key, total)


def keys_of(rng_key: jax.Array, total: int, span: slice) -> jax.Array:
    """What stands for ``rng_key`` in one chunk: each draw has the same key however they are cut."""
    if span == slice(0, total):
        return rng_key
    words: Any = np.asarray(jax.random.key_data(each_key(rng_key, total)))
    return jax.random.wrap_key_data(words[span], impl=jax.random.key_impl(rng_key))


def collect(chunks: Iterable[tuple[Any, Any]], total: int) -> Any:
    """Writes each pytree into its places along a first axis. A single chunk stays as it is."""
    result = None
    for places, found in chunks:
        if isinstance(places, slice) and places == slice(0, total):
            return found
        if result is None:
            result = jax.tree.map(lambda x: np.empty((total, *x.shape[1:]), x.dtype), found)
        for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(found), strict=True):
            whole[places] = part
    return result


def shifted(span: slice, offset: int) -> slice:
    """A member's span among the draws of all the members."""
    return slice(span.start + offset, span.stop + offset)


def check_draws(
    count: int, num_bytes: Callable[[int], float], what: str, remedy: str, step: int = 1
) -> None:
    """Refuses ``count`` draws that do not fit, and says how many do.

    Args:
        count: The number of draws.
        num_bytes: The size of any number of them.
        what: What they are draws of.
        remedy: What else the user can do, as a clause.
        step: What their number is a multiple of.
    """
    low, high = 0, count // step
    if num_bytes(count) <= (limit := memory_limit()):
        return
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if num_bytes(middle * step) <= limit else (low, middle)
    advice = f"lower `num_samples` to {low * step:,}, or {remedy}" if low else remedy
    what = f"{count:,} draw{'s' * (count > 1)} of {what}"
    check_memory(num_bytes(count), what, f"{advice[0].upper()}{advice[1:]}.")


class Positions:
    """Flat draws of a distribution, which are read or made only when a slice of them is taken."""

    def __init__(self, read: Callable[[slice], Any], count: int, size: int) -> None:
        self._read, self.shape = read, (count, size)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, span: slice) -> Any:
        return self._read(slice(*span.indices(len(self))[:2]))

    def columns(self, indices: np.ndarray) -> "Positions":
        """Some of the values of each draw. Only a chunk of whole draws is held at once."""

        def read(span: slice) -> Any:
            own = spans(count := span.stop - span.start, self.shape[1])
            parts = ((x, np.asarray(self[shifted(x, span.start)])[:, indices]) for x in own)
            return collect(parts, count)

        return Positions(read, len(self), len(indices))

    @classmethod
    def of(cls, vectors: jax.Array) -> "Positions":
        """Those that an array holds."""
        return cls(lambda span: part_of(vectors, span), *vectors.shape)

    @classmethod
    def stored(cls, draws: Draws, indices: np.ndarray) -> "Positions":
        """The draws at ``indices`` of the pooled chains."""
        return cls(lambda span: draws.take(indices[span]), len(indices), draws.size)

    @classmethod
    def drawn(cls, held: Distribution, rng_key: jax.Array, count: int) -> "Positions":
        """Random draws. They depend on the key and on ``count``, and not on the slices."""
        if isinstance(held, Draws):
            return cls.stored(held, held.choose(rng_key, count))
        length = even_length(count, BLOCK // max(held.size, 1))

        @functools.lru_cache(maxsize=1)
        def block(index: int) -> Any:
            key = rng_key if length == count else jax.random.fold_in(rng_key, index)
            return held.sample(key, length)

        def pieces(span: slice) -> Iterable[tuple[slice, Any]]:
            for first in range(span.start // length * length, span.stop, length):
                own = slice(max(span.start - first, 0), min(span.stop - first, length))
                found = block(first // length)
                part = found if own == slice(0, length) else np.asarray(found)[own]
                yield shifted(own, first - span.start), part

        return cls(lambda span: collect(pieces(span), span.stop - span.start), count, held.size)


def part_of(vectors: Any, span: slice | np.ndarray) -> Any:
    """Some rows of an array or of `Positions`. Slicing a JAX array would compile."""
    if not isinstance(vectors, jax.Array):
        return vectors[span]
    is_all = isinstance(span, slice) and span == slice(0, len(vectors))
    return vectors if is_all else np.asarray(vectors)[span]
