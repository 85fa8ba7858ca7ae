"""A function of one position at each of many, a chunk of draws and a window of rows at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.jaxpr.maps import map_hoisted
from numpyro_bnn._src.jaxpr.windows import Program, Window, has_rows
from numpyro_bnn._src.options import check_memory, fixed_key
from numpyro_bnn._src.posterior.evaluation import chunks
from numpyro_bnn._src.runtime import backend
from numpyro_bnn._src.runtime.compiled import compiled, of_shapes

#: The most numbers in one value inside the model, such as a layer's activations, at one position.
NUMBERS_IN_A_WINDOW = 2**21
FEWER_ROWS = "pass fewer rows at a time: under one key they all meet the same draws"


@dataclass(frozen=True)
class Plan:
    """What one position takes, as its trace shows.

    Attributes:
        outputs: The shape and dtype of each leaf of its result.
        tree: The structure of the result.
        rows: The length of the first axis of those that come in windows; 0 if none does.
        count: The rows in a window.
        held: The bytes of the largest value that no window makes smaller.
    """

    outputs: tuple[Any, ...]
    tree: Any
    rows: int
    count: int
    held: int

    @property
    def numbers(self) -> int:
        """The size of the result."""
        return sum(x.size for x in self.outputs)

    @property
    def num_bytes(self) -> int:
        """Its bytes."""
        return sum(x.size * x.dtype.itemsize for x in self.outputs)

    @property
    def numbers_at_once(self) -> int:
        """The size of what one window gives."""
        return sum(
            x.size // self.rows * self.count if has_rows(x, self.rows) else x.size
            for x in self.outputs
        )


@dataclass(frozen=True, eq=False)
class Mapped:
    """``fn(subject, vector, rng_key, sites)`` at many flat positions, each with its own key.

    Small results are JAX arrays from one call of one program. Others are NumPy arrays. Neither the
    chunks nor the windows change a number by more than rounding.

    Attributes:
        subject: A `Forward` or a `Target`.
    """

    fn: Callable[..., Any]
    subject: Any
    sites: tuple[str, ...]

    @functools.cached_property
    def plan(self) -> Plan:
        """Found without compiling anything."""
        most = NUMBERS_IN_A_WINDOW // backend.draws_at_once()
        return _plan(self.fn, self.subject, self.sites, most)

    def check(self, count: int, remedy: str = FEWER_ROWS, step: int = 1) -> None:
        """Refuses ``count`` positions whose results do not fit. See `chunks.check_draws`."""
        what = f"the sites {list(self.sites)[:4]}"
        chunks.check_draws(count, lambda n: n * self.plan.num_bytes, what, remedy, step)
        check_memory(
            self.plan.held,
            f"The model ties its rows together on the way to {what}, and one of its values",
            "Pass fewer rows. For a GP, `joint=False` draws each row alone.",
        )

    def __call__(self, vectors: Any, rng_key: jax.Array) -> Any:
        """The results at ``vectors``, an array or `Positions`, stacked."""
        self.check(len(vectors))
        return stack([(self, vectors, rng_key, slice(None))], len(vectors))

    def spans(self, count: int) -> list[slice]:
        """The chunks of ``count`` positions whose results on all the rows are small."""
        return chunks.spans(count, self.subject.layout.size + self.plan.numbers)

    def by_chunks(self, vectors: Any, rng_key: jax.Array) -> Iterator[tuple[slice, Any]]:
        """Each of those chunks and its results, for a caller that does not keep them."""
        for span in self.spans(len(vectors)):
            keys = chunks.keys_of(rng_key, len(vectors), span)
            yield span, self(chunks.part_of(vectors, span), keys)

    def _pieces(self, vectors: Any, rng_key: jax.Array) -> Iterator[tuple[slice, Any, Any]]:
        """The positions, the rows and the results of each call of the program."""
        plan, total = self.plan, len(vectors)
        for span in chunks.spans(total, self.subject.layout.size + plan.numbers_at_once):
            part, keys = chunks.part_of(vectors, span), chunks.keys_of(rng_key, total, span)
            if not plan.rows:
                yield span, None, _mapped(self.fn, self.subject, part, keys, self.sites)
                continue
            part = jax.device_put(part)
            for rows in chunks.cover(plan.rows, plan.count):
                window = np.asarray(rows.start, np.int32), plan.rows, rows.stop - rows.start
                yield span, rows, _mapped(self.fn, self.subject, part, keys, self.sites, window)


def stack(jobs: Iterable[tuple[Mapped, Any, jax.Array, slice]], total: int) -> Any:
    """The results of maps of one shape. Each has its positions, its key and its place in all."""
    wholes: list[np.ndarray] = []
    for mapped, vectors, rng_key, places in jobs:
        plan = mapped.plan
        for span, rows, found in mapped._pieces(vectors, rng_key):
            if rows is None and span == slice(0, total):
                return found
            parts, tree = jax.tree.flatten(found)
            wholes = wholes or [np.empty((total, *x.shape), x.dtype) for x in plan.outputs]
            for like, whole, part in zip(plan.outputs, wholes, parts, strict=True):
                whole[places][(span, rows) if has_rows(like, plan.rows) else span] = part
    return jax.tree.unflatten(tree, wholes)


@compiled
def _once(
    fn: dist.Distribution, subject: Any, vector: jax.Array, key: jax.Array, sites: Any
) -> Any:
    """Under ``jit``, so that a plan and its program share one run of the model."""
    return fn(subject, vector, key, sites)


def program_of(fn: Callable[..., Any], subject: Any, sites: tuple[str, ...]) -> Program:
    """The trace of a map at one position."""
    vector = jax.ShapeDtypeStruct((subject.layout.size,), jnp.result_type(float))
    return Program(_once, fn, subject, vector, fixed_key(), sites)


@of_shapes
def _plan(fn: Callable[..., Any], subject: Any, sites: tuple[str, ...], most: int) -> Plan:
    program = program_of(fn, subject, sites)
    leaves, tree = jax.tree.flatten(program.results)
    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    if program.largest < 2 * most:
        return Plan(outputs, tree, 0, 0, 0)
    best, least = Plan(outputs, tree, 0, 0, Window(program, 0).held), float("inf")
    for rows in sorted({x.shape[0] for x in outputs if x.shape and x.shape[0] > 1}, reverse=True):
        window = Window(program, rows)
        # What stays whole is computed again for each window, which must be large enough to pay.
        size = max(most, 4 * window.whole)
        if size < least and 2 * size <= window.sliced:
            count = max(rows * size // window.sliced, 1)
            best, least = Plan(outputs, tree, rows, count, window.held), size
    return best


@compiled
def _mapped(
    fn: dist.Distribution,
    subject: Any,
    vectors: jax.Array,
    rng_key: jax.Array,
    sites: Any,
    window: Any = None,
) -> Any:
    def at(pair: tuple[jax.Array, jax.Array]) -> Any:
        if window is None:
            return _once(fn, subject, *pair, sites)
        start, rows, count = window
        return Window(Program(_once, fn, subject, *pair, sites), rows)(start, count)

    keys = chunks.each_key(rng_key, len(vectors))
    return map_hoisted(at, (vectors, keys), backend.draws_at_once())
