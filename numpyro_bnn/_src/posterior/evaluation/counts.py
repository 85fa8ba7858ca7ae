"""Exact summaries of a mixture of Poisson or negative binomial counts, from its probabilities.

Each probability follows from the one before by Panjer's recursion, p(k) = (a + b / k) p(k - 1). A
step costs a few hundredths of a percent of a distribution function, and compiles nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import gammaln, xlogy

from numpyro_bnn._src.model.families import unwrap
from numpyro_bnn._src.model.families.batches import rearranged
from numpyro_bnn._src.model.families.cdfs import WITH_GATE
from numpyro_bnn._src.posterior.evaluation.mixture import Shape
from numpyro_bnn._src.runtime.compiled import compiled

_AT_ONCE = 2**14  # Entries times draws, which a CPU's cache holds.
_MOST_STEPS, _STEPS_A_CHECK = 8192, 8
_LEFT_TAIL = 7  # In standard deviations. Below that lies less than 1e-10 of these families.
_LEAST_LEVEL, _LEAST_LOG = 1e-8, -700
_TOLERANCE = 1e-4  # Of a score, relative to itself.


class _Block(NamedTuple):
    """The distribution function of some entries, from the first count that matters.

    Attributes:
        start: That count, for each entry.
        mean: The mean of each entry.
        tables: Yields the function at the next few counts, by count and entry.
    """

    entries: np.ndarray
    start: np.ndarray
    mean: np.ndarray
    tables: Iterator[np.ndarray]


def _blocks(stacked: Any, shape: Shape) -> Iterator[_Block]:
    """Nothing for another family, and nothing for an entry whose draws are too far apart."""
    is_gated = isinstance(stacked, WITH_GATE)
    base = unwrap(stacked.base_dist) if is_gated else stacked
    is_built_in = type(base).__module__.startswith("numpyro.")  # A subclass may change the law.
    if not (is_built_in and isinstance(base, dist.Poisson | dist.GammaPoisson)):
        return

    def by_entry(x: Any) -> np.ndarray:
        x = np.asarray(x)
        x = x.reshape(len(x), *(1,) * (len(shape) + 1 - x.ndim), *x.shape[1:])
        return np.broadcast_to(x, (len(x), *shape)).reshape(len(x), -1)

    rates, is_poisson = by_entry(base.rate), isinstance(base, dist.Poisson)
    sizes = None if is_poisson else by_entry(base.concentration)
    gates = by_entry(stacked.gate) if is_gated else None
    order = np.argsort(rates[0] if sizes is None else sizes[0] / rates[0])
    for entries in np.array_split(order, min(-(-rates.size // _AT_ONCE), len(order))):
        rate, size, gate = (
            None if x is None else np.ascontiguousarray(x[:, entries].T, float)
            for x in (rates, sizes, gates)
        )
        with np.errstate(all="ignore"):
            block = _block(
                entries, rate, size, gate, isinstance(stacked, dist.discrete.HurdleProbs)
            )
        if len(block.entries):
            yield block


def _block(entries: np.ndarray, rate: Any, size: Any, gate: Any, is_hurdle: bool) -> _Block:
    """The parameters are by entry and draw. A Poisson has no ``size``."""
    a = np.zeros_like(rate) if size is None else 1 / (1 + rate)
    b, mean = (rate, rate) if size is None else ((size - 1) * a, size / rate)
    spread = np.sqrt(mean / (1 - a))
    start = np.floor(np.maximum(mean - _LEFT_TAIL * spread, 0).min(axis=1, keepdims=True))
    start = start if gate is None else np.zeros_like(start)
    log = -rate if size is None else -size * np.log1p(1 / rate)
    if start.any():
        log = log + xlogy(start, rate if size is None else a) - gammaln(start + 1)
        log += 0 if size is None else gammaln(start + size) - gammaln(size)
    share = np.ones(()) if gate is None else (1 - gate) / (-np.expm1(log) if is_hurdle else 1)
    now = share * np.exp(log) / rate.shape[1]
    first = now if gate is None else gate / rate.shape[1] + (not is_hurdle) * now
    reach = np.median(mean + 3 * spread, axis=1) - start[:, 0]
    kept = (log.min(axis=1) > _LEAST_LOG) & (reach < _MOST_STEPS / 2)
    tables = _tables(a[kept], b[kept], now[kept], start[kept], first.sum(axis=1)[kept])
    return _Block(entries[kept], start[kept, 0], (share * mean).mean(axis=1)[kept], tables)


def _tables(
    a: np.ndarray, b: np.ndarray, now: np.ndarray, start: np.ndarray, total: np.ndarray
) -> Iterator[np.ndarray]:
    ratio, ones, rows = np.empty_like(now), np.ones(now.shape[1]), [total]
    for step in range(1, _MOST_STEPS):
        np.multiply(b, 1 / (start + step), out=ratio)
        now *= np.add(ratio, a, out=ratio)
        rows.append(total := total + now @ ones)
        if len(rows) == _STEPS_A_CHECK:
            yield np.array(rows)
            rows = []


def quantiles(stacked: dist.Distribution, shape: Shape, levels: np.ndarray) -> np.ndarray:
    """The quantiles, levels first, with NaN where this way does not find them."""
    found = np.full((len(levels), *shape), np.nan, jax.dtypes.canonicalize_dtype(float))
    is_central = min(levels.min(), 1 - levels.max()) >= _LEAST_LEVEL
    for entries, start, _, tables in _blocks(stacked, shape) if is_central else ():
        below = np.zeros((len(levels), len(entries)))
        for table in tables:
            below += (table < levels[:, None, None]).sum(axis=1)
            if (is_done := table[-1] >= levels.max()).all():
                break
        found.reshape(len(levels), -1)[:, entries] = np.where(is_done, start + below, np.nan)
    return found


def crps(stacked: dist.Distribution, value: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each entry, as `quantiles` gives one level.

    It is the sum over the counts k of (F(k) - [y <= k])^2.
    """
    found = np.full((1, *value.shape), np.nan)
    for entries, start, mean, tables in _blocks(stacked, value.shape):
        y, end = value.ravel()[entries], start
        total, excess = np.maximum(start - y, 0.0), mean - start  # Of the count over `end`.
        for table in tables:
            counts = end + np.arange(len(table))[:, None]
            total = total + np.sum((table - (y <= counts)) ** 2, axis=0)
            end, excess = end + len(table), excess - np.sum(1 - table, axis=0)
            score = total + np.maximum(y - end, 0)  # As if F were 1 from here on.
            error = excess * (1 - table[-1] + 2 * (y > end))
            if (is_done := error <= _TOLERANCE * score + 1e-9).all():
                break
        found.reshape(-1)[entries] = np.where(is_done, score, np.nan)
    return found


def completed(
    found: np.ndarray, stacked: Any, shape: Shape, fn: Callable[[Any, Shape, Any], np.ndarray]
) -> np.ndarray:
    """``found``, with ``fn(part, its shape, its index)`` for the entries that have NaN."""
    if (missing := np.isnan(found).any(axis=0)).all():
        return fn(stacked, shape, ...)
    if missing.any():
        part = _entries(stacked, shape, np.flatnonzero(missing))
        found[:, missing] = fn(part, (int(missing.sum()),), missing)
    return found


@compiled
def _entries(stacked: Any, shape: Shape, entries: np.ndarray) -> Any:
    return jax.vmap(lambda base: rearranged(lambda x: x.ravel()[entries], base, shape))(stacked)
