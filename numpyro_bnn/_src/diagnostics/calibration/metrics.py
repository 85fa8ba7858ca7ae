"""Scores of a `Prediction` on held-out targets, in the user's units and labels.

Each leaves out the entries that the model masks, and those that a NumPy masked array does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.diagnostics.calibration.survival import concordance, integrated_brier
from numpyro_bnn._src.options import check_count, check_fraction, fixed_key
from numpyro_bnn._src.posterior import Prediction
from numpyro_bnn._src.posterior.evaluation import counts, mixture, parts
from numpyro_bnn._src.runtime.compiled import compiled

_CRPS_PARTNERS = 100  # Pairing each component with all the others would take quadratic time.
_CRPS_DRAWS = 4000  # The draws that estimate the score where it has no closed form.


def nll(prediction: Prediction, y: ArrayLike, *, event: ArrayLike | None = None) -> float:
    """Computes the negative log predictive density of held-out targets.

    Args:
        prediction: The result of `Posterior.predict` or `prior_predict`.
        y: The true values or labels, in the shape of the prediction.
        event: For times, whether each is that of the event, as for `Prediction.log_prob`.

    Returns:
        The mean score in nats. For classes it is that of one label, such as a pixel's. For numbers
        it is that of one row, with all its outputs together. Lower is better.
    """
    check_prediction(prediction)
    prediction = prediction._with_events(event)
    value, kept = prediction._observed(y)
    if not prediction.is_classification or value.ndim < 2:
        return -_mean(prediction.log_prob(y), kept.any(axis=tuple(range(1, kept.ndim))))
    stacked, total = prediction._stacked, np.float64(-np.inf)
    found = parts.by_draws(lambda x: mixture.log_probs(x, value[None]), stacked, value.shape)
    for _, each in found:
        total = np.logaddexp(total, logsumexp(np.where(kept, each, 0), axis=0), dtype=np.float64)
    return -_mean(total - np.log(prediction.num_samples), kept)


def accuracy(prediction: Prediction, y: ArrayLike) -> float:
    """Computes how often the most probable class is the true one.

    Args:
        prediction: The result of `Posterior.predict` for a Categorical or Bernoulli site.
        y: The true label of each predicted row.

    Returns:
        The fraction of labels that are predicted correctly.
    """
    check_prediction(prediction, "accuracy", classes=True)
    value, kept = prediction._observed(y)
    return _mean(prediction.probs.argmax(axis=-1) == value, kept)


def brier(prediction: Prediction, y: ArrayLike) -> float:
    """Computes the Brier score: the squared distance from the probabilities to the one-hot label.

    Args:
        prediction: The result of `Posterior.predict` for a Categorical or Bernoulli site.
        y: The true label of each predicted row.

    Returns:
        The mean over labels. It is summed over the classes, even if there are just two, and so lies
        between 0 and 2. Lower is better.

    References:
        Gneiting and Raftery, "Strictly Proper Scoring Rules, Prediction, and Estimation", 2007.
    """
    check_prediction(prediction, "brier", classes=True)
    probs, (value, kept) = prediction.probs, prediction._observed(y)
    one_hot = value[..., None] == np.arange(probs.shape[-1])
    return _mean(((probs - one_hot) ** 2).sum(axis=-1), kept)


def ece(prediction: Prediction, y: ArrayLike, *, num_bins: int = 15) -> float:
    """Computes the expected calibration error of the most probable class.

    The rows are put into bins by the probability of their most probable class. In each bin, the
    mean of that probability is compared with the accuracy.

    Args:
        prediction: The result of `Posterior.predict` for a Categorical or Bernoulli site.
        y: The true label of each predicted row.
        num_bins: The number of bins of equal width between 0 and 1. The default is 15. Use fewer if
            there are few rows, since sparse bins inflate the error.

    Returns:
        The absolute difference between the two, averaged over the bins with weights in proportion
        to their rows. Lower is better.

    References:
        Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks", 2017.
    """
    check_prediction(prediction, "ece", classes=True)
    confidence, correct, counts = confidence_bins(prediction, y, num_bins)
    return float(np.average(abs(confidence - correct), weights=counts))


def rmse(prediction: Prediction, y: ArrayLike) -> float:
    """Computes the root mean squared error of the predictive mean.

    Args:
        prediction: The result of `Posterior.predict` for a site that holds numbers.
        y: The true values, in the shape of the prediction.

    Returns:
        The error over all rows and outputs, in the units of ``y``.
    """
    check_prediction(prediction, "rmse", classes=False)
    value, kept = _exact_targets(prediction, y)
    return _mean((prediction.mean.astype(float) - value) ** 2, kept) ** 0.5


def crps(prediction: Prediction, y: ArrayLike) -> float:
    """Computes the continuous ranked probability score of the predictive distribution.

    The score is ``E|X - y| - E|X - X'| / 2``, for independent predictive draws X and X'. For a
    mixture of normal distributions it uses the closed form, in which each component is paired with
    at most 100 of the others. For Poisson and negative binomial counts it is a sum over the counts.
    For any other family it uses about 4,000 draws with a fixed key.

    Args:
        prediction: The result of `Posterior.predict` for a site that holds numbers.
        y: The true values, in the shape of the prediction.

    Returns:
        The mean over rows and outputs, in the units of ``y``. Lower is better.

    References:
        Gneiting and Raftery, "Strictly Proper Scoring Rules, Prediction, and Estimation", 2007.
    """
    check_prediction(prediction, "crps", classes=False)
    (value, kept), stacked = _exact_targets(prediction, y), prediction._stacked
    repeats = 1 if isinstance(stacked, dist.Delta) else -(-_CRPS_DRAWS // prediction.num_samples)

    def by_formula(part: dist.Distribution, shape: mixture.Shape, rows: slice) -> np.ndarray:
        return parts.on_host(_normal_crps, part, shape, value[rows][None])[0]

    def of_draws(value: np.ndarray, part: Any, shape: mixture.Shape, rows: slice) -> np.ndarray:
        draws = np.sort(mixture.sample(part, shape, fixed_key(), repeats), axis=0)
        errors = draws.astype(float) - value[rows]
        # The integral over levels of twice the quantile loss.
        levels = ((np.arange(len(draws)) + 0.5) / len(draws)).reshape(-1, *(1,) * value.ndim)
        return 2 * np.mean(errors * ((errors > 0) - levels), axis=0)

    def by_draws(part: dist.Distribution, shape: mixture.Shape, entries: Any) -> np.ndarray:
        return parts.by_rows(partial(of_draws, value[entries]), part, shape, count)[None]

    if isinstance(stacked, dist.Normal):
        return _mean(parts.by_rows(by_formula, stacked, value.shape), kept)
    count, exact = repeats * prediction.num_samples, counts.crps(stacked, value)
    return _mean(counts.completed(exact, stacked, value.shape, by_draws)[0], kept)


def coverage(prediction: Prediction, y: ArrayLike, *, level: float = 0.9) -> float:
    """Computes how often the targets lie inside the central predictive interval.

    Args:
        prediction: The result of `Posterior.predict` for a site that holds numbers.
        y: The true values, in the shape of the prediction.
        level: The probability that the interval holds. The default is 0.9.

    Returns:
        The fraction of targets inside the interval or at its ends. For a calibrated prediction of
        continuous values it is close to ``level``.
    """
    check_prediction(prediction, "coverage", classes=False)
    check_fraction("level", level)
    return float(coverages(prediction, y, np.array([level]))[0])


def scores(
    prediction: Prediction, y: ArrayLike, *, event: ArrayLike | None = None
) -> dict[str, float]:
    """Computes every score that applies to a prediction, each with its default options.

    Like each score alone, it leaves out the entries that the model masks on the predicted rows,
    whatever ``y`` holds there. To leave out others, pass ``y`` as a NumPy masked array.

    Args:
        prediction: The result of `Posterior.predict` or `prior_predict`.
        y: The true values or labels, in the shape of the prediction.
        event: For times, whether each is that of the event, as for `Prediction.log_prob`.

    Returns:
        The scores by name. For classes they are "nll", "accuracy", "brier" and "ece". For numbers
        they are "nll", "rmse", "crps" and the "coverage" of the 90% interval. A deterministic site
        has no "nll", and a site with censored targets has nothing else. With ``event``, or from
        `models.survival`, they are "nll", "concordance" and "integrated_brier".

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> method = bnn.methods.laplace()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> x_test = np.array([-0.5, 0.0, 0.5, 1.0])
        >>> y_test = np.array([-1.0, 0.0, 1.0, 3.0])  # The last is an outlier.
        >>> scores = bnn.diagnostics.scores(posterior.predict(key, x_test), y_test)
        >>> list(scores)
        ['nll', 'rmse', 'crps', 'coverage']
        >>> round(scores["rmse"], 1), scores["coverage"]
        (0.5, 0.75)
    """
    check_prediction(prediction)
    chosen: list[Callable[..., float]] = (
        [] if isinstance(prediction._stacked, dist.Delta) else [nll]
    )
    prediction = prediction._with_events(event)
    if event is not None or (prediction._encoder is not None and prediction._encoder.is_censored):
        chosen += [concordance, integrated_brier]
    elif not prediction._is_censored:
        chosen += [accuracy, brier, ece] if prediction.is_classification else [rmse, crps, coverage]
    return {score.__name__: score(prediction, y) for score in chosen}


def confidence_bins(
    prediction: Prediction, y: ArrayLike, num_bins: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean top probability, the accuracy and the number of rows of each bin that has rows."""
    check_count("num_bins", num_bins)
    probs, (value, kept) = prediction.probs, prediction._observed(y)
    top = probs.max(axis=-1)[kept].astype(float)
    correct = (probs.argmax(axis=-1) == value)[kept]
    bins = np.searchsorted(np.linspace(0, 1, num_bins + 1)[1:-1], top)
    _, members, counts = np.unique(bins, return_inverse=True, return_counts=True)
    return np.bincount(members, top) / counts, np.bincount(members, correct) / counts, counts


def coverages(prediction: Prediction, y: ArrayLike, levels: np.ndarray) -> np.ndarray:
    """`coverage` at several levels, in one pass over the draws."""
    (value, kept), stacked = _exact_targets(prediction, y), prediction._stacked
    if isinstance(stacked, mixture.WITH_CDF):
        narrowest = abs(2 * parts.cdfs(stacked, value.shape, value[None])[0] - 1)
        return np.array([_mean(narrowest <= level, kept) for level in levels])
    tails = np.concatenate([1 - levels, 1 + levels]) / 2
    lower, upper = np.split(parts.quantiles(stacked, prediction.shape, tails), 2)
    return np.array([_mean(inside, kept) for inside in (lower <= value) & (value <= upper)])


def _exact_targets(prediction: Prediction, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The targets and which of them count, for a score that takes none of them to be a bound."""
    if prediction._with_events(None)._is_censored:
        raise ValueError(
            f"This score would take the censored targets of site {prediction.site!r} for exact "
            "values. Use `nll`, `concordance` or `integrated_brier`."
        )
    return prediction._observed(y)


def _mean(values: ArrayLike, kept: ArrayLike) -> float:
    """The mean of the values that are ``kept``, which indexes their first axes."""
    return float(np.mean(np.asarray(values)[np.asarray(kept)], dtype=np.float64))


def _mean_absolute(loc: jax.Array, scale: jax.Array) -> jax.Array:
    """E|X| for a normal X, averaged over the first axis."""
    z = loc / scale
    folded = loc * jax.lax.erf(z / 2**0.5) + scale * (2 / np.pi) ** 0.5 * jnp.exp(-(z**2) / 2)
    return folded.mean(axis=0)


@compiled
def _normal_crps(stacked: dist.Distribution, _: mixture.Shape, value: np.ndarray) -> jax.Array:
    """Its value and its result have a first axis of length 1."""
    loc, scale = jax.vmap(lambda base: jnp.broadcast_arrays(base.loc - value, base.scale))(stacked)
    count = len(loc)
    # Every component has equally many partners, so its own part in the sum over pairs is exact.
    # They are shuffled since a chain's neighbours are alike.
    order = np.random.default_rng(0).permutation(count)
    loc, scale = 1.0 * loc[order], 1.0 * scale[order]
    partners = min(count - 1, _CRPS_PARTNERS)

    def add_pairs(shift: jax.Array, total: jax.Array) -> jax.Array:
        other = (jnp.arange(count) + shift) % count
        return total + _mean_absolute(loc - loc[other], jnp.hypot(scale, scale[other]))

    distinct = jax.lax.fori_loop(1, partners + 1, add_pairs, jnp.zeros_like(loc[0]))
    same = 2 / np.pi**0.5 * scale.mean(axis=0)
    spread = (same + (count - 1) * distinct / max(partners, 1)) / count
    return _mean_absolute(loc, scale) - spread / 2
