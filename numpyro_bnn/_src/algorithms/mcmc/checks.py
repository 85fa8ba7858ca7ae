"""Checks that Markov chains have mixed.

A network's weights never agree between chains, since its units can be permuted. So R-hat and the
effective sample size are those of what the chains predict.
"""

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri
from scipy.stats import rankdata

from numpyro_bnn._src.model.dependence import has_latent_scales, is_network
from numpyro_bnn._src.model.families.cdfs import MIXTURES
from numpyro_bnn._src.model.processes.bases import kernel_sites
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.posterior import Draws, Posterior
from numpyro_bnn._src.posterior.evaluation import chunks, mixture, passes
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.pointwise import Pointwise, on_some_rows

_MAX_COLUMNS = 200  # At most so many rows or latent values are checked, which bounds the cost.
_MIN_LENGTH = 8  # Shorter chains are too short to be split in two and compared.
_MAX_DRAWS, _MIN_THINNED = 8000, 100  # Long chains are thinned to so many in all, and in each.
_MIN_MOVE_RATE = 0.05  # A chain that moves in a smaller share of its transitions is frozen.
_MAX_R_HAT, _MIN_ESS = 1.05, 100  # `diagnose` holds all but the worst 5% of the columns to these.
_LARGE_R_HAT = 1.1  # Above this, chains plainly disagree.
_LARGE_NETWORK_R_HAT = 2.0  # A network's chains settle in basins of somewhat different energy.
_LARGE_GAP = 0.5  # In nats a row. Latent scales move slowly, and so part the energies a little.
_FEW_VALUES = 50  # A user may read the summaries of so few latent values, so they are checked too.


def mixing_faults(posterior: Posterior, draws: Draws) -> list[str]:
    """A clause on a frozen chain or a large R-hat, found without running the model again."""
    if draws.values.shape[1] < _MIN_LENGTH:
        return []
    if (moves := passes.move_rates(draws)).min() < _MIN_MOVE_RATE:
        return [f"chain {moves.argmin()} is frozen"]
    if not posterior.record.is_chain:  # The chains need not be of one density.
        return []
    if is_network(posterior.target):
        subject, limit, values = "the energy", _LARGE_NETWORK_R_HAT, posterior.history
    else:
        stride = -(-draws.size // _MAX_COLUMNS)
        subject, limit, values = "a latent value", _LARGE_R_HAT, draws.values[..., ::stride]
    if values is None:
        return []
    gap = np.ptp(np.mean(values, axis=1)) / posterior.target.num_observations
    if has_latent_scales(posterior.target) and gap < _LARGE_GAP:
        return []
    if not (r_hat := _worst_r_hat(values)) > limit:
        return []
    clause, energy = f"R-hat of {subject} is {r_hat:.2f}", posterior.history
    if _has_classes(posterior) and energy is not None and _worst_r_hat(energy) <= _LARGE_R_HAT:
        clause += ", perhaps only since the chains number the classes differently"
    return [clause]


def _worst_r_hat(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return np.nan_to_num(split_gelman_rubin(np.asarray(values, float))).max()


def _has_classes(posterior: Posterior) -> bool:
    return any(x.is_enumerated or x.family in MIXTURES for x in posterior.target.structure.sites)


def _check_labels(posterior: Posterior, draws: Draws, findings: Findings) -> None:
    """For chains that agree on what they predict: whether they also agree on which class is which.

    A network's weights say nothing of that, so there the classes' probabilities are compared.
    """
    target, subject = posterior.target, "latent values"
    values = draws.values[..., _evenly_spaced(np.arange(draws.size))]
    if is_network(target):
        if not (names := target.structure.enumerated):
            return
        kept = draws.values[:, :: -(-draws.values.shape[1] // _MIN_THINNED)]
        found = on_some_rows(target, _MAX_COLUMNS).distributions(
            np.vstack(kept), fixed_key(), names
        )
        values = np.hstack([np.reshape(x.logits, (len(x.logits), -1)) for x in found.values()])
        values = values[:, _evenly_spaced(np.arange(values.shape[1]))]
        values, subject = values.reshape(*kept.shape[:2], -1), "class probabilities"
    if (r_hat := _r_hat_and_ess(values)[0]) > _LARGE_R_HAT:
        findings.flag(
            "label_switching",
            f"The chains agree on their predictions, but R-hat of the {subject} is {r_hat:.2f}: "
            "they number the classes differently. Predictions hold, but the summaries and "
            "probabilities of single classes do not.",
            "Order one parameter of the classes, as `dist.TransformedDistribution(prior, "
            "dist.transforms.OrderedTransform())` does. A longer run will not help.",
        )


def check_mixing(posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
    """Adds what R-hat and the effective sample size show, and whether each chain moves."""
    draws, target = posterior.distribution, posterior.target
    assert isinstance(draws, Draws)
    chains, length, size = draws.values.shape
    if length < _MIN_LENGTH:
        findings.flag("low_ess", f"Each chain has only {length} draws.", "Run for longer.")
        return
    moves = passes.move_rates(draws)
    if np.any(moves < _MIN_MOVE_RATE):
        findings.flag(
            "frozen_chain",
            f"Chain {moves.argmin()} moved in only {moves.min():.0%} of its transitions.",
            "Let warm-up find the step size, or make warm-up longer.",
        )
    draws = Draws(draws.values[:, :: -(-length // max(_MAX_DRAWS // chains, _MIN_THINNED))])
    predictions = _predictions(posterior, draws, rng_key)
    subject = "predictions" if predictions.size else "latent values"
    checked = (
        predictions if predictions.size else draws.values[..., _evenly_spaced(np.arange(size))]
    )
    r_hat, ess = _r_hat_and_ess(checked)
    if r_hat > _LARGE_R_HAT:
        _check_modes(checked, subject, findings)
    if hyperparameters := [n for n in kernel_sites(target) if n in target.layout.names]:
        # They mix slowly under whitened values, and barely show at the training rows.
        own = _r_hat_and_ess(
            draws.values[..., _evenly_spaced(target.layout.indices(hyperparameters))]
        )
        r_hat, ess, subject = max(r_hat, own[0]), min(ess, own[1]), f"{subject} and kernels"
    findings.stats |= {"r_hat": r_hat, "ess": ess}
    if not r_hat <= _MAX_R_HAT:
        findings.flag(
            "r_hat",
            f"The chains disagree: R-hat of the {subject} is {r_hat:.2f}, above {_MAX_R_HAT}.",
            "Run for longer. Until they agree they are an ensemble of local fits, which may "
            "predict well, and not the posterior.",
        )
    if not ess >= _MIN_ESS:
        findings.flag(
            "low_ess",
            f"The {subject} have an effective sample size of {ess:.0f}, below {_MIN_ESS}.",
            "Run for longer or with more chains. Larger minibatches allow longer steps.",
        )
    is_small = predictions.size and size <= _FEW_VALUES
    if predictions.size and r_hat <= _MAX_R_HAT and _has_classes(posterior):
        _check_labels(posterior, draws, findings)
    elif is_small and (worst := _r_hat_and_ess(draws.values, 0)[0]) > _LARGE_R_HAT:
        findings.notes.append(
            f"R-hat of the latent values themselves reaches {worst:.2f}. That is harmless for a "
            "network's weights, but do not read their summaries."
        )
    if chains == 1:
        findings.notes.append("One chain cannot show that it missed a mode: run several.")


def _check_modes(values: np.ndarray, subject: str, findings: Findings) -> None:
    """Chains that disagree, though each has settled, are kept apart by more than a short run."""
    # A chain that never moves has no R-hat of its own, and is reported as frozen.
    own = [_r_hat_and_ess(chain[None])[0] for chain in values if np.ptp(chain, axis=0).any()]
    if len(own) < 2 or not np.median(own) <= _MAX_R_HAT:
        return
    centers, spread = np.median(values, axis=1), np.median(values.std(axis=1), axis=0) + 1e-30
    gaps = np.quantile(abs(centers - np.median(centers, axis=0)) / spread, 0.95, axis=1)
    findings.flag(
        "stuck_chain",
        f"The chains have settled in different modes. The {subject} of chain {gaps.argmax()} lie "
        f"{gaps.max():.2g} standard deviations from the median chain's.",
        "A longer run may not join them, and each mode counts by its chains and not by its mass. "
        "`parallel_tempering` weighs the modes of a small model.",
    )


def _evenly_spaced(places: np.ndarray) -> np.ndarray:
    """At most `_MAX_COLUMNS` of them, evenly spaced."""
    return places[np.linspace(0, len(places) - 1, min(len(places), _MAX_COLUMNS)).astype(int)]


def _predictions(posterior: Posterior, draws: Draws, rng_key: jax.Array) -> np.ndarray:
    """The log-likelihood and the mean of some training rows, by chain and draw."""
    target, count = posterior.target, draws.num_samples
    forward = on_some_rows(target, _MAX_COLUMNS)

    def of_chunk(span: slice) -> np.ndarray:
        vectors = draws.take(np.arange(span.start, span.stop))
        points = Pointwise(target, forward, vectors, chunks.keys_of(rng_key, count, span))
        parts = [np.zeros((len(vectors), 0))]
        for name, each in points.log_likelihood.items():
            parts.append(
                each.reshape(len(vectors), -1)[:, _evenly_spaced(np.flatnonzero(points.kept[name]))]
            )
            site = target.structure.by_name[name]
            if site.linearizable and not site.integers:
                moments = mixture.moments(points.stacked[name], points.values[name].shape)
                means = np.asarray(moments[0]).reshape(len(vectors), -1)
                parts.append(means[:, _evenly_spaced(np.arange(means.shape[1]))])
        return np.hstack(parts)

    spans = forward.each_distribution(target.likelihood).spans(count)
    values = chunks.collect(((span, of_chunk(span)) for span in spans), count)
    values = values[:, np.isfinite(values).all(axis=0) & (values != values[0]).any(axis=0)]
    return values.reshape(*draws.values.shape[:2], values.shape[1])


def _r_hat_and_ess(values: np.ndarray, tail: float = 0.05) -> tuple[float, float]:
    """Rank-normalised split R-hat and ESS, at the quantile ``tail`` from the worst column.

    NumPyro's estimators do the work, on the normal scores of all the columns at once.
    """

    def normal_scores(x: np.ndarray) -> np.ndarray:
        ranks = rankdata(x.reshape(-1, x.shape[-1]), axis=0)
        return ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(x.shape)

    bulk = normal_scores(values)
    folded = normal_scores(np.abs(values - np.median(values, axis=(0, 1))))
    half = values.shape[1] // 2
    with np.errstate(all="ignore"):
        r_hat = np.fmax(split_gelman_rubin(bulk), split_gelman_rubin(folded))
        ess = effective_sample_size(np.concatenate([bulk[:, :half], bulk[:, half : 2 * half]]))
    # An antithetic chain can make the estimate negative; its draws are then at least independent.
    ess = np.where(ess < 0, values.shape[0] * values.shape[1], np.nan_to_num(ess))
    r_hat = np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf)
    return (
        float(np.quantile(r_hat, 1 - tail, method="higher")),
        float(np.quantile(ess, tail, method="lower")),
    )
