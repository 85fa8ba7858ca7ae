"""Going through stacked distributions in parts: by draws for sums, and by rows for ranks."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, has_outputs, parameters
from numpyro_bnn._src.options import check_memory, fixed_key
from numpyro_bnn._src.posterior.evaluation import chunks, counts, mixture
from numpyro_bnn._src.posterior.evaluation.mixture import Shape
from numpyro_bnn._src.runtime.compiled import compiled

#: The families whose formulas lose nothing in single precision.
PLAIN = (*mixture.WITH_CDF, *BERNOULLI, *CATEGORICAL, dist.Delta)
# Quantiles without a distribution function come from draws, with some to spare in the tail.
_LEAST_DRAWS, _MOST_DRAWS, _DRAWS_IN_A_TAIL = 4000, 400_000, 100


def precisely(fn: Callable[..., Any], stacked: dist.Distribution, *args: Any) -> Any:
    """`on_host`, computed in float64 unless the family has no need of it.

    In float32 a variance is often the difference of two nearly equal numbers, and a tail is 0.
    """
    if isinstance(stacked, PLAIN):
        return on_host(fn, stacked, *args)
    dtype = jax.dtypes.canonicalize_dtype(float)
    wide = jax.tree.map(lambda x: np.asarray(x, float if x.dtype.kind == "f" else None), stacked)
    with jax.enable_x64(), np.errstate(over="ignore"):
        return jax.tree.map(lambda x: x.astype(dtype), on_host(fn, wide, *args))


def on_host(fn: Callable[..., Any], stacked: Any, shape: Shape, *args: Any) -> Any:
    """``fn(stacked, shape, *args)`` on the host, by a program that serves many numbers of rows.

    The results have the rows on their second axis, as has each of ``args`` that has one.
    """
    has_rows = bool(shape) and not stacked.event_dim
    size, length = (shape[0], chunks.padded_length(shape[0])) if has_rows else (0, 0)
    pays = length > size and chunks.is_small(count_of(stacked) * width_of(stacked, shape))
    family, held = _family(stacked) if pays else (None, {})
    if family is None:
        return jax.tree.map(np.asarray, fn(stacked, shape, *args))

    def longer(x: Any) -> np.ndarray:
        return np.asarray(x).take(np.arange(length), axis=1, mode="clip")

    held |= {name: longer(held[name]) for name in _with_rows(family, held, shape)}
    args = tuple(longer(x) if np.ndim(x) > 1 else x for x in args)
    found = _of_parameters(fn)(family, held, (length, *shape[1:]), *args)
    return jax.tree.map(lambda x: np.asarray(x)[:, :size], found)


@functools.cache
def _of_parameters(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def wrapper(family: Any, held: dict[str, Any], *args: Any) -> Any:
        return fn(_rebuilt(family, held), *args)

    return compiled(wrapper)


def _with_rows(family: Any, held: dict[str, Any], batch_shape: Shape) -> list[str]:
    """The parameters that have an entry for each row."""
    return [
        name
        for name, x in held.items()
        if x.ndim - _event_dim(family, name) == len(batch_shape) + 1
        and x.shape[1] == batch_shape[0]
    ]


def count_of(stacked: dist.Distribution) -> int:
    """The number of components."""
    return len(jax.tree.leaves(stacked)[0])


def width_of(stacked: dist.Distribution, shape: Shape) -> int:
    """The numbers that one component takes, with each parameter spelled out for each entry."""
    leaves = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(stacked))
    return max(leaves, math.prod(shape) * (mixture.num_classes(stacked) or 1))


def _part(stacked: dist.Distribution, span: slice) -> Any:
    return jax.tree.map(lambda x: chunks.part_of(x, span), stacked)


def by_draws(
    fn: Callable[[Any], Any], stacked: dist.Distribution, shape: Shape
) -> Iterator[tuple[slice, np.ndarray]]:
    """``fn`` of some components at a time, with their places. Each component comes once."""
    done = 0
    for span in chunks.spans(count_of(stacked), width_of(stacked, shape)):
        yield slice(done, span.stop), np.asarray(fn(_part(stacked, span)))[done - span.start :]
        done = span.stop


def average(fn: Callable[[Any], Any], stacked: dist.Distribution, shape: Shape) -> np.ndarray:
    """The mean of ``fn`` over draws. NumPy sums a first axis naively, which float32 cannot bear."""
    total: Any = 0.0
    for _, values in by_draws(fn, stacked, shape):
        total += values.sum(axis=0, dtype=np.float64)
    return (total / count_of(stacked)).astype(values.dtype)


def draws(
    stacked: dist.Distribution, shape: Shape, rng_key: jax.Array, count: int
) -> Iterator[tuple[Any, Any]]:
    """``count`` draws with their places, spread as evenly over the components as they can be."""
    size, width = count_of(stacked), width_of(stacked, shape)
    repeats = -(-count // size)
    kept, owners = np.arange(size * repeats), np.arange(size)
    if count < len(kept):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
        kept = np.sort(rng.choice(len(kept), count, replace=False))
    if repeats * width > chunks.BLOCK:  # The draws of a single component are too many.
        owners, repeats = np.repeat(owners, repeats), 1
    for span in chunks.spans(len(owners), repeats * width):
        first, last = np.searchsorted(kept, [span.start * repeats, span.stop * repeats]).tolist()
        if first < last:
            part = jax.tree.map(lambda x, at=owners[span]: chunks.part_of(x, at), stacked)
            found = mixture.sample(part, shape, chunks.keys_of(rng_key, len(owners), span), repeats)
            yield slice(first, last), np.asarray(found)[kept[first:last] - span.start * repeats]


def by_rows(
    fn: Callable[[Any, Shape, Any], Any],
    stacked: dist.Distribution,
    shape: Shape,
    num_draws: int = 0,
) -> np.ndarray:
    """``fn(part, its shape, its index among the rows)``, whose result has the rows first.

    Args:
        fn: Sees all the components of some rows.
        stacked: The components.
        shape: The shape of one's value.
        num_draws: How many random draws ``fn`` makes of each row. The parts are then blocks.
    """
    numbers = max(count_of(stacked), num_draws) * width_of(stacked, shape)
    most = chunks.BLOCK if num_draws else chunks.NUMBERS_AT_ONCE
    depth = len(shape) - stacked.event_dim
    family, held = _family(stacked) if numbers > most and depth > 0 else (None, {})
    if family is None:
        what = f"Ranking {type(stacked).__name__} draws of shape {shape}"
        check_memory(16.0 * numbers, what, "Predict fewer rows at a time.")
        return np.asarray(fn(stacked, shape, ...))
    held = {name: np.asarray(x) for name, x in held.items()}
    cut = _with_rows(family, held, shape[:depth])

    def at(rows: slice) -> np.ndarray:
        part = _rebuilt(family, held | {name: held[name][:, rows] for name in cut})
        return np.asarray(fn(part, (rows.stop - rows.start, *shape[1:]), rows))

    spans = chunks.cover(shape[0], most * shape[0] // numbers)
    return chunks.collect(((rows, at(rows)) for rows in spans), shape[0])


def _family(stacked: dist.Distribution) -> tuple[Any, dict[str, Any]]:
    """A type and the parameters that build it; None for one that holds others, like a mixture."""
    if isinstance(stacked, dist.Normal):
        return dist.Normal, {"loc": stacked.loc, "scale": stacked.scale}
    if isinstance(stacked, dist.MatrixNormal):  # NumPyro declares its `loc` as a vector.
        return None, {}
    if isinstance(stacked, dist.Delta):
        return (None if stacked.event_dim else dist.Delta), {"v": stacked.v}
    return (type(stacked), parameters(stacked)) if has_outputs(stacked) else (None, {})


def _event_dim(family: Any, name: str) -> int:
    return 0 if family is dist.Delta else family.arg_constraints[name].event_dim


@compiled
def _rebuilt(family: Any, held: dict[str, Any]) -> Any:
    """Slicing a distribution's leaves would leave it its old batch shape."""
    return jax.vmap(lambda own: family(**own))(held)


def quantiles(stacked: dist.Distribution, shape: Shape, levels: np.ndarray) -> np.ndarray:
    """The mixture's quantiles, levels first: exact if its CDF is known, and else from draws."""
    found = counts.quantiles(stacked, shape, levels)
    return counts.completed(found, stacked, shape, lambda x, own, _: _quantiles(x, own, levels))


def _quantiles(stacked: dist.Distribution, shape: Shape, levels: np.ndarray) -> np.ndarray:
    repeats = 0 if mixture.has_cdf(stacked, shape) else _repeats(stacked, levels)

    def of_rows(part: Any, shape: Shape, _: Any) -> np.ndarray:
        if repeats:
            found = mixture.quantiles_of_draws(part, shape, levels, repeats)
        else:
            found = precisely(mixture.quantiles, part, shape, levels)
        return np.moveaxis(np.asarray(found), 0, -1)

    return np.moveaxis(by_rows(of_rows, stacked, shape, repeats * count_of(stacked)), -1, 0)


def cdfs(stacked: dist.Distribution, shape: Shape, values: np.ndarray) -> np.ndarray:
    """The mixture's distribution function at a stack of values: exact, or else from draws."""
    total, size = np.zeros(values.shape), count_of(stacked)
    if mixture.has_cdf(stacked, shape):
        length = chunks.even_length(size, chunks.BLOCK // width_of(stacked, shape))
        for start in range(0, size, length):
            part = _part(stacked, slice(start, min(start + length, size)))
            total += count_of(part) * precisely(mixture.cdfs, part, shape, values)
    else:
        size *= -(-_LEAST_DRAWS // size)
        size = count_of(stacked) if isinstance(stacked, dist.Delta) else size
        for _, found in draws(stacked, shape, fixed_key(), size):
            total += [(found <= value).sum(axis=0) for value in values]
    return (total / size).astype(jax.dtypes.canonicalize_dtype(float))


def _repeats(stacked: dist.Distribution, levels: np.ndarray) -> int:
    """How many draws of each component the quantiles take."""
    if isinstance(stacked, dist.Delta):
        return 1
    tail = min(levels.min(), 1 - levels.max())
    count = round(np.clip(_DRAWS_IN_A_TAIL / tail, _LEAST_DRAWS, _MOST_DRAWS))
    is_too_far = count * tail < _DRAWS_IN_A_TAIL / 10
    if is_too_far or not mixture.has_common_draws(stacked):
        consequence = "are too few for this level" if is_too_far else "differ even for equal rows"
        warnings.warn(
            f"The quantiles of {type(stacked).__name__} have no formula, so they are estimated "
            f"from {count:,} draws, which {consequence}. `Prediction.sample` gives more draws.",
            stacklevel=4,
        )
    return -(-count // count_of(stacked))
