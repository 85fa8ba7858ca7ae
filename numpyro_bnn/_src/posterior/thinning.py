"""Choosing a few draws whose predictions are those of many, by herding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import pdist, squareform
from scipy.special import rel_entr

from numpyro_bnn._src.distributions import Draws
from numpyro_bnn._src.model.derived.statistics import has_statistics
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL
from numpyro_bnn._src.model.minibatches import try_minibatched
from numpyro_bnn._src.options import as_key
from numpyro_bnn._src.posterior.base import BasePosterior
from numpyro_bnn._src.posterior.evaluation import chunks, mixture, parts
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.inputs.binding import Inputs, bind_inputs, row_arguments
from numpyro_bnn._src.posterior.record import Record
from numpyro_bnn._src.runtime.devices import to_host

_MOST_DRAWS, _MOST_ROWS, _MOST_ENTRIES = 1000, 1000, 4000  # That are compared.
_FEWEST = 16
_TOLERANCE = 0.002  # In nats an entry.
_LEAST_SPREAD = 0.95  # The share of the epistemic standard deviation that is kept.
_SWEEPS = 3  # In each, every chosen draw may be swapped for a better one.


@dataclass(frozen=True, eq=False, kw_only=True)
class ThinnedRecord(Record):
    """The record of draws that were chosen from another posterior's."""

    @classmethod
    def describes(cls, method: str, details: Mapping[Any, Any]) -> bool:
        return method.startswith("thinned ")

    def check(self, posterior: Any, rng_key: jax.Array, findings: Findings) -> None:
        findings.flag(
            "unchecked",
            "Chosen draws cannot show whether their fit has converged.",
            "Run `diagnose` on the posterior that was thinned.",
        )


def thinned_fields(
    posterior: BasePosterior,
    rng_key: jax.Array,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    site: str | None,
    count: int | None,
) -> dict[str, Any]:
    """The arguments of the `Posterior` that `Posterior.thin` gives."""
    target, held = posterior.target, posterior.distribution
    members: tuple[Any, ...] = posterior.members if posterior.record.is_ensemble else ()
    if any(x.record.is_linearized for x in (posterior, *members)) or (members and target.params):
        raise ModelError(
            "The draws of this posterior predict only together with its linearisation, or with its "
            "members' own `param` sites. Pass a lower `num_samples` to `predict` or `predictor`."
        )
    total = max(_MOST_DRAWS, count or 0)
    total = min(total, held.num_samples) if isinstance(held, Draws) else total
    rng = np.random.default_rng(to_host(as_key(rng_key)))
    inputs = bind_inputs(target, args, kwargs, site)
    forward, shape = _on_few_rows(posterior, inputs, rng)
    if has_statistics(target):
        forward = replace(forward, training=target)
    vectors = chunks.Positions.drawn(held, as_key(rng_key), total)
    stacked = forward.distributions(vectors, as_key(rng_key), (name := inputs.site.name,))[name]
    means, variances = parts.precisely(mixture.moments, stacked, shape)
    if is_class := isinstance(stacked, CATEGORICAL + BERNOULLI):
        means = np.exp(np.asarray(mixture.class_log_probs(stacked, shape)))
    width = means.shape[-1] if is_class else 1
    means = means.reshape(total, -1, width).astype(float)
    variances = np.zeros_like(means) if is_class else variances.reshape(means.shape)
    finite = np.flatnonzero(np.isfinite(means + variances).all(axis=(0, 2)))
    if not finite.size:
        raise ModelError(f"Site {name!r} has no finite mean and variance by which to choose draws.")
    entries = rng.permutation(finite)[: max(_MOST_ENTRIES // width, 2)]
    chosen = _chosen(means[:, entries], variances[:, entries], is_class, count)
    values = np.vstack([np.asarray(vectors[i : i + 1]) for i in np.sort(chosen).tolist()])
    learned = {"learned": posterior.record.learned} if posterior.record.learned else {}
    fields = {"target": target, "distribution": Draws(values[None]), "details": learned}
    return fields | {"method": f"thinned {posterior.method.removeprefix('thinned ')}"}


def _on_few_rows(
    posterior: BasePosterior, inputs: Inputs, rng: np.random.Generator
) -> tuple[Forward, tuple[int, ...]]:
    target, forward, shape = (
        posterior.target,
        replace(inputs.forward, noise="shared"),
        inputs.site.shape,
    )
    count = max(_MOST_ROWS * shape[0] // max(math.prod(shape), 1), 16) if shape else 0
    if not shape or shape[0] <= count or not (names := row_arguments(target, inputs)):
        return forward, shape
    batching = target.batching or try_minibatched(target, 1).batching
    rows = np.sort(rng.choice(shape[0], count, replace=False))
    sizes = dict(forward.sizes) | dict.fromkeys(batching.plates if batching else (), int(count))
    call = forward.call.take(names, rows)
    return replace(forward, call=call, sizes=tuple(sizes.items())), (int(count), *shape[1:])


def _chosen(
    means: np.ndarray, variances: np.ndarray, is_class: bool, count: int | None
) -> np.ndarray:
    """The numbers of the draws to keep, given their moments by draw, entry and class."""
    total, half = len(means), -(-means.shape[1] // 2)
    if count is None:
        distances, count = _distances(means[:, :half], variances[:, :half]), _FEWEST
        rest = means[:, -half:], variances[:, -half:]
        while count < total and not _is_enough(*rest, _herd(distances, count), is_class):
            count *= 2
    return np.arange(total) if count >= total else _herd(_distances(means, variances), count)


def _distances(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """How far apart each two draws are: by a sum over entries, in units that suit each entry."""
    if variances.any():
        unit = np.sqrt(means.var(axis=0) + variances.mean(axis=0))
        features = np.hstack([means, np.sqrt(variances)]) / np.tile(unit + 1e-300, (2, 1))
    else:
        unit = np.sqrt(means.mean(axis=0)) if means.shape[-1] > 1 else means.std(axis=0)
        features = means / (unit + 1e-300)
    return squareform(pdist(features.reshape(len(means), -1), "cityblock"))


def _herd(distances: np.ndarray, count: int) -> np.ndarray:
    """The draws whose energy distance from all is least, as a greedy search finds them.

    That distance is zero only if each entry has the same distribution over both sets of draws, so
    it keeps their spread as well as their mean.
    """
    to_all, to_chosen, chosen = distances.mean(axis=1), np.zeros(len(distances)), list[int]()
    for turn in range((1 + _SWEEPS) * count):
        if turn >= count:
            to_chosen -= distances[chosen.pop(0)]
        cost = (len(chosen) + 1) * to_all - to_chosen
        cost[chosen] = np.inf
        chosen.append(int(cost.argmin()))
        to_chosen += distances[chosen[-1]]
    return np.array(chosen)


def _is_enough(
    means: np.ndarray, variances: np.ndarray, chosen: np.ndarray, is_class: bool
) -> bool:
    whole, part = (x.std(axis=0).sum() for x in (means, means[chosen]))
    is_as_wide = part >= _LEAST_SPREAD * whole
    return is_as_wide and _divergence(means, variances, chosen, is_class) <= _TOLERANCE


def _divergence(
    means: np.ndarray, variances: np.ndarray, chosen: np.ndarray, is_class: bool
) -> float:
    """The mean KL divergence of the chosen draws' prediction, taken as normal unless of classes."""
    whole, part = means.mean(axis=0), means[chosen].mean(axis=0)
    if is_class:
        return float(rel_entr(whole, part).sum(axis=-1).mean())
    first, second = (
        means[at].var(axis=0) + variances[at].mean(axis=0) + 1e-300 for at in (slice(None), chosen)
    )
    return float(np.mean((first + (whole - part) ** 2) / second - 1 - np.log(first / second)) / 2)
