"""`prior_check`, which tests whether the prior predictive distribution suits the data."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.diagnostics.prior.draws import BoundPrior, bind_prior
from numpyro_bnn._src.diagnostics.prior.stats import (
    SATURATED_PROBABILITY,
    by_output,
    class_logits,
    class_stats,
    data_ranges,
    finite_draws,
    finite_logits,
    regression_stats,
)
from numpyro_bnn._src.diagnostics.prior.width import WIDENING, held_out_losses
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import Prediction
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.report import Problem, Report
from numpyro_bnn._src.runtime.compiled import briefly
from numpyro_bnn._src.runtime.noise import fold_in
from numpyro_bnn._src.types import Model

MIN_SAMPLES = 10  # The spreads are quantiles, which fewer draws cannot estimate.

# Spreads are measured in logits, or in standard deviations of the data.
_MIN_SPREAD = 0.1  # Below this, all draws are nearly the same function.
_MAX_SPREAD = 10.0  # Above this, function draws are an order of magnitude wider than the data.
_MAX_PREDICTIVE_SPREAD = 30.0  # The same limit with the noise, which is allowed more room.
_MIN_ROW_SPREAD = 0.005  # Below this, a single draw is nearly constant over the rows.
_MAX_SATURATION = 0.5  # Above this, a draw is all but certain of most rows before it sees a label.
_MIN_COVERAGE = 0.5  # Below this, most targets lie outside the 95% prior predictive interval.
_MIN_UNIFORMITY = 0.5  # Below this, the prior favours some classes enough to deserve a note.
_MAX_NON_FINITE = 0.05  # Heavy tails may overflow in a few draws, which are only left out.
# A wider prior is advised only if it lowers the held-out log loss by both of these.
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.1, 0.25

_CHOOSE = (
    'With `prior_scale="learn"`, `fit` finds their scales from the data. Without a fit, '
    "`diagnostics.choose_scale` finds one factor."
)
_SHRINK = (
    f"Standardise the inputs, and narrow the weights' priors or scale them by fan-in. {_CHOOSE}"
)
_WIDEN = f"Standardise the data, and widen the weights' priors. {_CHOOSE}"


@briefly()
def prior_check(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    num_samples: int = 200,
    site: str | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Checks whether the functions that a model's prior draws suit the data, before any fit.

    For classes it detects a saturated softmax, draws that are all alike, and a prior that is too
    narrow for the labels. For numbers it detects draws that are far wider or narrower than the
    targets, or that lie far from them.

    Args:
        model: A NumPyro model with proper priors.
        rng_key: A JAX key for the prior draws.
        *args: The model's arguments. The targets are optional: the draws are compared with them,
            but never depend on them. Without them, real targets are assumed to be standardised.
        num_samples: The number of prior draws. The default is 200.
        site: The site to examine. By default it is the observed site, or the last sample site if
            the model observes none.
        model_kwargs: The model's keyword arguments. By default there are none.

    Returns:
        A `diagnostics.Report`. Print it, or read its ``ok``, ``problems``, ``stats`` and ``notes``.

    Raises:
        ValueError: The data is invalid, or a prior is improper. The message names which.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> bnn.prior_check(model, key, x, x).ok
        True

        The same prior cannot reach targets that are a hundred times as large:

        >>> [problem.code for problem in bnn.prior_check(model, key, x, 100 * x).problems]
        ['too_narrow']
    """
    rng_key = as_key(rng_key)
    check_count("num_samples", num_samples, MIN_SAMPLES)
    prior = bind_prior(model, args, model_kwargs, site)
    return check_draws(prior, prior.predict(rng_key, num_samples), rng_key)


def class_dominance(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    num_samples: int = 200,
    site: str | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> float:
    """Measures how far single draws from a classifier's prior favour one class.

    A high value is not a problem by itself. Under a good prior for a network, single draws often
    favour one class while their average is uniform.

    Args:
        model: A NumPyro model with proper priors and a Categorical or Bernoulli site.
        rng_key: A JAX key for the prior draws.
        *args: The model's arguments. The labels may be left out.
        num_samples: The number of prior draws. The default is 200.
        site: The site to examine. By default it is the observed site, or the last sample site if
            the model observes none.
        model_kwargs: The model's keyword arguments. By default there are none.

    Returns:
        The largest of a draw's class probabilities once they are averaged over the rows, averaged
        in turn over the draws. It lies between one over the number of classes and 1.
    """
    rng_key = as_key(rng_key)
    check_count("num_samples", num_samples)
    prior = bind_prior(model, args, model_kwargs, site)
    logits = finite_logits(prior, prior.predict(rng_key, num_samples))
    return class_stats(logits)["dominance"]


def check_draws(prior: BoundPrior, prediction: Prediction, rng_key: jax.Array) -> Report:
    """The report on the draws that ``prior`` made with ``rng_key``."""
    if prediction.is_classification:
        logits = class_logits(prior, prediction)
        finite = finite_draws(logits)
    else:
        finite = finite_draws(prediction.means[:, prior.kept])
    findings = Findings()
    if finite.sum() > 1 and prediction.is_classification:
        findings = _check_classes(logits[finite])
        if prior.labels is not None and not findings.problems:
            _compare_with_labels(prior, logits[finite], findings)
    elif finite.sum() > 1:
        draws = prediction.sample(fold_in(rng_key, 2))
        findings = _check_numbers(prior, prediction.means[finite], draws[finite])
    problems, notes = findings.problems, findings.notes

    lost = f"{(~finite).sum()} of {len(finite)} prior draws have NaN or infinite outputs."
    if 1 - finite.mean() > _MAX_NON_FINITE:
        problems.insert(0, Problem("non_finite", lost, _SHRINK))
    elif not finite.all():
        notes.append(f"{lost} They are left out.")
    if factors := prior.structure.names("factor"):
        notes.append(f"A `factor` has no part in prior draws, so {_listed(factors)} had no effect.")
    if problems and prior.structure.processes():
        notes.append("For a GP, change its `mean` and its kernel's variance and lengthscale.")
    if params := prior.structure.names("param"):
        notes.append(f"The `param` sites {_listed(params)} kept their initial values.")
    return findings.report(f"Prior of site {prior.site.name!r}, {len(finite)} draws")


def _check_classes(logits: np.ndarray) -> Findings:
    stats, problems, notes = class_stats(logits), [], []
    if stats["saturation"] > _MAX_SATURATION:
        message = (
            f"The softmax is saturated: single draws are over {SATURATED_PROBABILITY:.0%} sure of "
            f"{stats['saturation']:.0%} of the rows, and logits spread by {stats['logit_std']:.3g}."
        )
        problems.append(Problem("saturated", message, _SHRINK))
    elif stats["logit_std"] < _MIN_SPREAD:
        message = (
            f"All draws are nearly the same function: logits spread by {stats['logit_std']:.2g}, "
            "so a fit would hardly move from it."
        )
        problems.append(Problem("too_narrow", message, _WIDEN))
    elif 0 < stats["row_std"] < _MIN_ROW_SPREAD:
        problems.append(_flat(f"its logits vary by {stats['row_std']:.2g}"))
    if not problems and stats["uniformity"] < _MIN_UNIFORMITY:
        notes.append("Even averaged over draws, the prior favours some classes. Is that intended?")
    return Findings(stats, problems, notes)


def _compare_with_labels(prior: BoundPrior, logits: np.ndarray, findings: Findings) -> None:
    labels = np.asarray(prior.labels)[prior.kept].astype(int)
    if (losses := held_out_losses(logits, labels)) is None:
        return
    own, wider = losses.mean(axis=1)
    findings.stats["gain_if_wider"] = gain = float(own - wider)
    error = np.std(losses[0] - losses[1]) / np.sqrt(losses.shape[1])
    if gain < max(_MIN_GAIN, _MIN_RELATIVE_GAIN * own, 3 * error):
        return
    message = (
        "The prior is too narrow for these labels. A Gaussian process like it predicts held-out "
        f"rows with a log loss of {own:.2g}, and of {wider:.2g} with logits {WIDENING:g} "
        "times as large."
    )
    if getattr(prior.model, "learns_prior", False):
        findings.notes.append(f"{message} `fit` learns this model's scales, and so will widen it.")
    else:
        findings.flag("too_narrow", message, 'Pass `prior_scale="learn"` to `fit`.')


def _check_numbers(prior: BoundPrior, functions: np.ndarray, draws: np.ndarray) -> Findings:
    ranges, notes = data_ranges(prior), []
    labels = None if prior.labels is None else by_output(prior, prior.labels[None])
    if ranges is None:
        notes.append("The site has no observed values, so its draws were not compared with data.")
    elif labels is None and set(ranges) == {(0.0, 1.0)}:
        notes.append("No targets were passed, so they are taken to have mean 0 and spread 1.")
    if not np.ptp(functions[:, prior.kept], axis=0).any():
        notes.append("The site's mean is the same in every draw, so only its noise was checked.")

    outputs = zip(*(by_output(prior, x) for x in (functions, draws)), strict=True)
    found: list[dict[str, float]] = []
    problems: dict[str, Problem] = {}
    for i, (f, y) in enumerate(outputs):
        stats = regression_stats(f, y)
        found.append(stats)
        if ranges is None:
            continue
        stats["data_mean"], stats["data_std"] = map(float, ranges[i])
        if labels is not None:
            low, high = np.quantile(y, [0.025, 0.975], axis=0)
            stats["coverage"] = float(((low <= labels[i]) & (labels[i] <= high)).mean())
        where = f" in output {i}" if len(ranges) > 1 else ""
        for problem in _compare(stats, f, where):
            problems.setdefault(problem.code, problem)
    if len(found) > 1:
        notes.append(f"Each of {len(found)} outputs was checked. The figures are their medians.")
    medians = {name: float(np.median([stats[name] for stats in found])) for name in found[0]}
    return Findings(medians, list(problems.values()), notes)


def _compare(stats: dict[str, float], functions: np.ndarray, where: str) -> list[Problem]:
    """What is wrong with one output's draws, given its data's mean and spread."""
    mean, std, problems = stats["data_mean"], stats["data_std"], []
    ratio, noise_ratio = stats["function_std"] / std, stats["predictive_std"] / std
    varies = bool(np.ptp(functions, axis=0).any())
    widths = f"Function draws spread {ratio:.3g} times as far as the data{where}."
    if ratio > _MAX_SPREAD:
        problems.append(Problem("too_wide", widths, _SHRINK))
    elif noise_ratio > _MAX_PREDICTIVE_SPREAD:
        message = f"Predictive draws spread {noise_ratio:.3g} times as far as the data{where}."
        problems.append(Problem("noise_too_wide", message, "Narrow the noise scale's prior."))
    if varies and ratio < _MIN_SPREAD:
        problems.append(Problem("too_narrow", widths, _WIDEN))
    elif 0 < stats["row_std"] < _MIN_ROW_SPREAD * std:
        problems.append(_flat(f"it varies by {stats['row_std'] / std:.2g} of the data's spread"))

    low, high = np.quantile(functions, [0.01, 0.99])
    if not low - std <= mean <= high + std:
        message = (
            f"The data{where} lies around {mean:.4g}, but 98% of the function draws lie between "
            f"{low:.4g} and {high:.4g}."
        )
        advice = "Centre the targets, or move the prior of the output's bias to their mean."
        problems.append(Problem("off_center", message, advice))
    if not problems and stats.get("coverage", 1) < _MIN_COVERAGE:
        message = f"The 95% prior interval holds only {stats['coverage']:.0%} of the data{where}."
        advice = "Widen the priors of the weights or of the noise scale."
        problems.append(Problem("too_narrow", message, advice))
    return problems


def _flat(detail: str) -> Problem:
    return Problem(
        "flat",
        f"Each draw is nearly a constant function: over the rows {detail}.",
        "Standardise the inputs, or widen the weights' priors relative to the biases'.",
    )


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if names[4:] else "")
