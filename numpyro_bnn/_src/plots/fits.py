"""Plots that judge a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.calibration import metrics
from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.diagnostics.calibration.temperature import TemperatureSweep
from numpyro_bnn._src.options import check_choice, check_count
from numpyro_bnn._src.plots.common import axes, require, with_plain_text
from numpyro_bnn._src.posterior import Posterior, Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LEGEND_ENTRIES = 10  # Beyond this, matplotlib's default colours repeat.
_SMOOTHING_WINDOWS = 50  # The running mean's window fits this many times into a run of any length.


def reliability(
    prediction: Prediction, y: ArrayLike, *, num_bins: int = 15, ax: Axes | None = None
) -> Axes:
    """Draws a reliability diagram, which compares a prediction's confidence with held-out data.

    For classes it plots accuracy against the top probability, with a 95% Wilson interval for each
    bin. For numbers it plots the fraction of targets inside a central interval against that
    interval's probability. Points below the diagonal mean that the prediction is overconfident.

    Args:
        prediction: What `Posterior.predict` returned for the held-out inputs.
        y: The held-out targets, in your own units or labels.
        num_bins: The number of probability bins, or of intervals. The default is 15. Use fewer if
            there are few rows.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    check_prediction(prediction)
    check_count("num_bins", num_bins)
    if prediction.is_classification:
        claimed, found, counts = metrics.confidence_bins(prediction, y, num_bins)
        ax = axes(ax)
        ax.vlines(claimed, *_wilson(found, counts), color="C0", alpha=0.35, label="95% interval")
        label = f"ECE {metrics.ece(prediction, y, num_bins=num_bins):.3f}"
        ax.set(xlabel="top probability", ylabel="accuracy")
    else:
        claimed = (np.arange(num_bins) + 0.5) / num_bins
        found, label = metrics.coverages(prediction, y, claimed), "prediction"
        ax = axes(ax)
        ax.set(xlabel="nominal coverage", ylabel="observed coverage")
    ax.plot(claimed, found, color="C0", marker="o", markersize=4, label=label)
    ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", zorder=0, label="calibrated")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.legend()
    return ax


def training_trace(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Plots a fit's history: an optimiser's loss by step, or each chain's energy by draw.

    Use it to see whether a fit has settled. A long run's loss also gets a running mean. If the
    first steps are so high that they would flatten the rest, they are left above the top of the
    axes.

    Args:
        posterior: What `fit` returned, or any posterior that has a ``history``.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("posterior", posterior, Posterior, "fit")
    if posterior.history is None or not np.size(posterior.history):
        raise ValueError(
            "`posterior` has no history. Pass `Posterior.from_svi` what `svi.run` returned, or run "
            "`MCMC` with `extra_fields=('potential_energy',)`."
        )
    history, ax = np.asarray(posterior.history, float), axes(ax)
    history = np.where(np.isfinite(history), history, np.nan)
    ax.set_title(posterior.method, parse_math=False)
    if history.ndim > 1:
        is_chain = (posterior.members or [posterior])[0].record.is_chain
        for i, chain in enumerate(history):
            ax.plot(
                chain, linewidth=0.8, alpha=0.8, label=f"{'chain' if is_chain else 'member'} {i}"
            )
        if 1 < len(history) <= _MAX_LEGEND_ENTRIES:
            ax.legend(ncols=min(len(history), 4), fontsize="small")
        ax.set(xlabel="draw" if is_chain else "step", ylabel="energy" if is_chain else "loss")
        return ax

    window = len(history) // _SMOOTHING_WINDOWS
    ax.plot(history, color="C0", linewidth=0.8, alpha=0.35 if window > 1 else 1, label="loss")
    if window > 1:
        mean = np.convolve(history, np.ones(window) / window, mode="valid")
        steps = np.arange(len(mean)) + (window - 1) / 2
        ax.plot(steps, mean, color="C0", label=f"mean of {window} steps")
        ax.legend(loc="upper right")
    later = history[len(history) // 8 :]
    if np.isfinite(later).any():
        low, high = np.nanmin(history), np.nanmax(later)
        if 0 < 5 * (high - low) < np.nanmax(history) - low:
            ax.set_ylim(low - 0.1 * (high - low), high + (high - low))
    ax.set(xlabel="step", ylabel="loss")
    return ax


def validation_history(posterior: Posterior, score: str = "nll", *, ax: Axes | None = None) -> Axes:
    """Plots a score on the validation rows against the step, with a star on the result of the fit.

    An ensemble has a line for each member, and a level line for the score of them all together.

    Args:
        posterior: What `fit` returned when it was given ``validation``.
        score: ``"nll"``, the default, or ``"accuracy"`` or ``"rmse"`` if the fit has recorded it.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("posterior", posterior, Posterior, "fit")
    if (whole := posterior.record.validation) is None:
        raise ValueError("`posterior` has no validation scores. Pass `validation` to `fit`.")
    check_choice("score", score, tuple(name for name in whole if name != "step"))
    ax = axes(ax)
    for i, fitted in enumerate(posterior.members or [posterior]):
        history = fitted.record.validation or whole
        steps, scores = history["step"], history[score]
        (line,) = ax.plot(steps, scores, marker=".", label=f"member {i}")
        kept = np.flatnonzero(steps <= (fitted.record.stopped or steps[-1]))[-1]
        ax.plot(steps[kept], scores[kept], "*", color=line.get_color(), markersize=14)
    if posterior.members:
        ax.axhline(whole[score][-1], color="0.3", linestyle="--", label="ensemble")
    if 0 < len(posterior.members) <= _MAX_LEGEND_ENTRIES:
        ax.legend(fontsize="small")
    name = score if score == "accuracy" else score.upper()
    ax.set(xlabel="step", ylabel=f"validation {name}", title=posterior.method)
    return with_plain_text(ax)


def temperature_sweep(
    sweep: TemperatureSweep, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plots the score of each temperature that `learn_temperature` tried, with a star on the best.

    The band is one standard error of the difference from the best score. A hollow point marks a
    score that is unreliable.

    Args:
        sweep: What `learn_temperature` returned.
        label: The curve's name in the legend, to tell several sweeps apart. By default the legend
            gives only the best temperature.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    from matplotlib.colors import to_rgba

    require("sweep", sweep, TemperatureSweep, "learn_temperature")
    ax, temperatures, scores, good = axes(ax), sweep.temperatures, sweep.scores, sweep.reliable
    name = f"best T = {sweep.temperature:.3g}"
    (line,) = ax.plot(temperatures, scores, label=f"{label}: {name}" if label else name)
    color, best = line.get_color(), temperatures == sweep.temperature
    ax.fill_between(
        temperatures, scores - sweep.errors, scores + sweep.errors, color=color, alpha=0.15, lw=0
    )
    ax.scatter(
        temperatures,
        scores,
        20,
        np.where(good[:, None], to_rgba(color), 1.0),
        edgecolors=color,
        zorder=3,
    )
    ax.scatter(temperatures[best], scores[best], 200, color=color, marker="*", zorder=4)
    ax.set(xscale="log", xlabel=f"temperature of the {sweep.posterior.temper}")
    kind = "leave-one-out" if sweep.criterion == "loo" else "held-out"
    ax.set_ylabel(f"{kind} log density of a point")
    ax.legend()
    return with_plain_text(ax)


def _wilson(proportion: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson interval of a binomial proportion."""
    z2_n = 1.96**2 / counts
    half = np.sqrt(z2_n * proportion * (1 - proportion) + z2_n**2 / 4)
    centre = proportion + z2_n / 2
    return (centre - half) / (1 + z2_n), (centre + half) / (1 + z2_n)
