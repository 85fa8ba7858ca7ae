"""Scores of predicted times, some of whose true values are censored on the right."""

import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy import stats

from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.model.families import has_censored_values
from numpyro_bnn._src.posterior import Prediction

_NUM_TIMES = 50


def concordance(prediction: Prediction, y: ArrayLike, *, event: ArrayLike | None = None) -> float:
    """Computes Harrell's concordance: how often the predicted medians order two times rightly.

    It counts the pairs in which an event is known to have come before the other row's.

    Args:
        prediction: The result of `Posterior.predict`, with one time for each row.
        y: The true or censored time of each row.
        event: Whether each time is that of the event. By default the model says which are censored.

    Returns:
        The share of those pairs, of which a predicted tie counts half. Guessing gives 0.5.

    References:
        Harrell, Califf, Pryor, Lee and Rosati, "Evaluating the Yield of Medical Tests", 1982.
    """
    time, seen, kept = _observed(prediction, y, event, "concordance")
    median, right, pairs = prediction.quantile(0.5)[kept], 0.0, 0
    for own, predicted in zip(time[seen], median[seen], strict=True):
        later = median[(time > own) | ((time == own) & ~seen)]
        right, pairs = right + np.sum(np.sign(later - predicted) + 1) / 2, pairs + len(later)
    if not pairs:
        raise ValueError("No event comes before another row's time, so there is no pair to order.")
    return float(right / pairs)


def integrated_brier(
    prediction: Prediction,
    y: ArrayLike,
    *,
    event: ArrayLike | None = None,
    times: ArrayLike | None = None,
) -> float:
    """Computes the Brier score of the survival curves, averaged over time.

    A row counts by the inverse of its probability of being still uncensored, which is the
    Kaplan-Meier estimate on these rows. That assumes that censoring does not depend on the inputs.

    Args:
        prediction: The result of `Posterior.predict`, with one time for each row.
        y: The true or censored time of each row.
        event: Whether each time is that of the event. By default the model says which are censored.
        times: The rising times to integrate over. By default they are 50, evenly spaced between the
            10% and the 90% quantile of ``y``.

    Returns:
        The mean score, from 0 to 1. Lower is better, and a probability of one half gives 0.25.

    References:
        Graf, Schmoor, Sauerbrei and Schumacher, "Assessment and Comparison of Prognostic
        Classification Schemes for Survival Data", 1999.
    """
    time, seen, kept = _observed(prediction, y, event, "integrated_brier")
    if times is None:
        times = np.linspace(np.quantile(time, 0.1), np.quantile(time, 0.9), _NUM_TIMES)
    grid = np.atleast_1d(np.asarray(times, float))
    if grid.ndim > 1 or np.any(np.diff(grid) < 0):
        raise ValueError("`times` must be a vector in rising order.")
    return brier_of_curves(prediction.survival(grid)[kept], grid, time, seen)


def brier_of_curves(
    curves: np.ndarray, grid: np.ndarray, time: np.ndarray, seen: np.ndarray
) -> float:
    """`integrated_brier` of survival probabilities by row and time of the grid."""
    # An event at the time of a censoring is taken to come just before it.
    before = np.nextafter(time, -np.inf)
    censorings = stats.CensoredData.right_censored(np.where(seen, before, time), seen)
    uncensored = stats.ecdf(censorings).sf.evaluate
    is_alive, has_died = time[:, None] > grid, (time[:, None] <= grid) & seen[:, None]
    tiny = np.finfo(float).tiny
    errors = has_died * curves**2 / np.maximum(uncensored(before), tiny)[:, None]
    errors += is_alive * (1 - curves) ** 2 / np.maximum(uncensored(grid), tiny)
    each = errors.mean(axis=0)
    return float(np.trapezoid(each, grid) / np.ptp(grid) if np.ptp(grid) else each.mean())


def _observed(
    prediction: Prediction, y: ArrayLike, event: ArrayLike | None, caller: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The times and the events of the rows that no mask hides, and which rows those are."""
    check_prediction(prediction, caller, classes=False)
    stacked = prediction._with_events(event)._stacked
    is_marked = isinstance(stacked, dist.RightCensoredDistribution)
    if len(prediction.shape) != 1 or (not is_marked and has_censored_values(stacked)):
        raise ValueError(f"`{caller}` takes one time for each row, censored only on the right.")
    time, kept = prediction._observed(y)
    seen = ~np.broadcast_to(np.asarray(stacked.censored[0]) if is_marked else False, time.shape)
    return time[kept].astype(float), seen[kept], kept
