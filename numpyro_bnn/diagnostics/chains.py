"""Checks of Markov chains.

A network's weights never agree between chains, since its units can be permuted. So R-hat and the
effective sample size are those of what the chains predict.
"""

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri
from scipy.stats import rankdata

from numpyro_bnn.core.bases import kernel_sites
from numpyro_bnn.diagnostics.findings import Findings
from numpyro_bnn.diagnostics.pointwise import Pointwise, on_some_rows
from numpyro_bnn.diagnostics.steps import check_steps
from numpyro_bnn.posterior import Draws, Posterior, mixture

_ROWS = 200
_MAX_R_HAT = 1.05
_MIN_ESS = 100
_FEW_VALUES = 50


def check_chains(posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
    """Adds what the chains of an MCMC posterior show."""
    draws, target = posterior.distribution, posterior.target
    assert isinstance(draws, Draws)
    chains, length, size = draws.values.shape
    check_steps(posterior, findings)
    if length < 8:
        findings.flag("low_ess", f"Each chain has only {length} draws.", "Run for longer.")
        return
    moves = np.mean(np.any(np.diff(draws.values, axis=1) != 0, axis=-1), axis=1)
    if np.any(moves < 0.05):
        findings.flag(
            "frozen_chain",
            f"Chain {moves.argmin()} moved in only {moves.min():.0%} of its transitions.",
            "Let warm-up find the step size, or make warm-up longer.",
        )
    predictions = _predictions(posterior, draws, rng_key)
    subject = "predictions" if predictions.size else "latent values"
    r_hat, ess = _mixing(predictions if predictions.size else _columns(draws.values))
    if hyperparameters := [n for n in kernel_sites(target) if n in target.layout.names]:
        # They mix slowly under whitened values, and barely show at the training rows.
        own = _mixing(draws.values[..., target.layout.indices(hyperparameters)])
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
    if predictions.size and size <= _FEW_VALUES and (worst := _mixing(draws.values, 0)[0]) > 1.1:
        findings.notes.append(
            f"R-hat of the latent values themselves reaches {worst:.2f}. That is harmless for a "
            "network's weights, but do not read their summaries."
        )
    if chains == 1:
        findings.notes.append("One chain cannot show that it missed a mode: run several.")


def _columns(values: np.ndarray) -> np.ndarray:
    """At most `_ROWS` evenly spaced entries of the last axis."""
    count = values.shape[-1]
    return values[..., np.linspace(0, count - 1, min(count, _ROWS)).astype(int)]


def _predictions(posterior: Posterior, draws: Draws, rng_key: jax.Array) -> np.ndarray:
    """The log-likelihood and the mean of some training rows, by chain and draw."""
    target, shape = posterior.target, draws.values.shape[:2]
    points = Pointwise(target, on_some_rows(target, None, _ROWS), draws.pooled, rng_key)
    parts = [np.zeros((*shape, 0))]
    for name, each in points.log_likelihood.items():
        parts.append(_columns(each[:, points.kept[name]].reshape(*shape, -1)))
        site = target.structure.by_name[name]
        if site.linearizable and not site.integers:
            means = mixture.moments(points.stacked[name], points.values[name].shape)[0]
            parts.append(_columns(np.asarray(means).reshape(*shape, -1)))
    values = np.concatenate(parts, axis=-1)
    return values[..., np.isfinite(values).all(axis=(0, 1)) & (np.ptp(values, axis=(0, 1)) > 0)]


def _mixing(values: np.ndarray, tail: float = 0.05) -> tuple[float, float]:
    """Rank-normalised split R-hat and ESS, at the quantile ``tail`` from the worst column."""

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
