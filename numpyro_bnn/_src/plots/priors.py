"""Plots of a prior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.diagnostics.prior.correlation import ClassCorrelation
from numpyro_bnn._src.diagnostics.prior.sweep import ScaleSweep
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.plots.common import (
    Curves,
    axes,
    class_colors,
    kept_entries,
    literal,
    require,
    side_legend,
    with_plain_text,
)
from numpyro_bnn._src.posterior import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most classes for which a number in each cell, and a name for each class, stay legible.
_MAX_ANNOTATED, _MAX_NAMED = 12, 20
_CLASS_CURVES = {
    "saturation": "saturated rows",
    "dominance": "top class's share of a draw",
    "within": "correlation within classes",
    "between": "correlation between classes",
}
_REGRESSION_CURVES = {
    "function_std": "functions, across draws",
    "row_std": "one function, across rows",
    "predictive_std": "predictive draws",
}


def class_correlation(result: ClassCorrelation, *, ax: Axes | None = None) -> Axes:
    """Draws a heat map of how the prior correlates the logits of inputs, by their classes.

    A prior that suits the data has higher correlations on the diagonal, within classes, than off
    it.

    Args:
        result: What `diagnostics.class_correlation` returned.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("result", result, ClassCorrelation, "diagnostics.class_correlation")
    ax, count = axes(ax), len(result.classes)
    image = ax.imshow(result.matrix, cmap="Blues")
    ax.figure.colorbar(image, ax=ax, label="prior correlation of logits")
    ticks = np.arange(0, count, -(-count // _MAX_NAMED))
    names = [str(label) for label in result.classes[ticks]]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 40 else {}
    ax.set_xticks(ticks, names, parse_math=False, **slant)
    ax.set_yticks(ticks, names, parse_math=False)
    for (row, col), value in np.ndenumerate(result.matrix if count <= _MAX_ANNOTATED else []):
        if np.isfinite(value):
            color = "white" if np.asarray(image.norm(value)) > 0.6 else "black"
            ax.text(col, row, f"{value:.2f}", ha="center", va="center", color=color, size="small")
    title = f"{result.within:.3f} within classes, {result.between:.3f} between"
    ax.set(xlabel="class", ylabel="class", title=title)
    return ax


def scale_sweep(sweep: ScaleSweep, *, ax: Axes | None = None) -> Axes:
    """Plots statistics of the prior's functions against the factor on its scales.

    The factors at which the prior check finds a problem are shaded.

    Args:
        sweep: What `diagnostics.scale_sweep` returned.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("sweep", sweep, ScaleSweep, "diagnostics.scale_sweep")
    ax, stats = axes(ax), sweep.stats
    classes = "saturation" in stats
    for name, label in (_CLASS_CURVES if classes else _REGRESSION_CURVES).items():
        if name in stats:
            ax.plot(sweep.alphas, stats[name], marker="o", label=label)
    if "data_std" in stats:
        ax.axhline(np.nanmax(stats["data_std"]), color="black", linestyle="--", label="data")

    logs = np.log(sweep.alphas)
    edges = np.exp([logs[0] - 0.2, *(logs[1:] + logs[:-1]) / 2, logs[-1] + 0.2])
    failed = [i for i, report in enumerate(sweep.reports) if not report.ok]
    for i in failed:
        label = "fails the prior check" if i == failed[0] else "_"
        ax.axvspan(edges[i], edges[i + 1], color="0.92", linewidth=0, zorder=0, label=label)
    ax.set(xscale="log", xlim=edges[[0, -1]], xlabel=r"factor $\alpha$ on the priors' scales")
    if classes:
        ax.set(ylabel="share or correlation", ylim=(min(ax.get_ylim()[0], -0.03), 1.03))
    else:
        ax.set(ylabel="standard deviation", yscale="log")
    ax.legend(fontsize="small")
    return ax


def prior_draws(
    prediction: Prediction,
    x: ArrayLike | None = None,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    num_draws: int = 20,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots single draws from a prior or a posterior, to show which functions it favours.

    For numbers, each draw is a curve over one input. For classes, each draw is a bar of its class
    probabilities, averaged over the rows, and a last bar is the average of all the draws.

    Args:
        prediction: What `diagnostics.prior_predict` or `Posterior.predict` returned.
        x: The input of each predicted row, in any order. Curves need it, and bars do not.
        data: A pair ``(x, y)`` of inputs and targets to mark among the curves. By default none are
            marked.
        num_draws: The most draws to show. The default is 20.
        output: The index of the output to draw curves of. It is needed only if there are several.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    check_prediction(prediction)
    check_count("num_draws", num_draws)
    if prediction.is_classification:
        return _class_bars(prediction, num_draws, axes(ax))
    if x is None:
        raise ValueError("`x` is needed to plot functions: pass the inputs of the prediction.")
    curves = Curves(prediction, x, output, data)
    ax = axes(ax)
    lines = ax.plot(curves.x, curves(prediction.means[:num_draws]).T, color="C0", alpha=0.5, lw=1)
    lines[0].set_label("function draws")
    return curves.finish(ax)


def _class_bars(prediction: Prediction, num_draws: int, ax: Axes) -> Axes:
    probs, classes = prediction.means, prediction.classes
    if probs.shape[1:] == prediction.shape:  # A Bernoulli's mean is that of its second class.
        probs = np.stack([1 - probs, probs], axis=-1)
    averages = probs[:, kept_entries(prediction)].mean(axis=1, dtype=float)
    bars = np.vstack([averages[:num_draws], averages.mean(axis=0)])
    count = len(bars) - 1
    places = np.append(np.arange(1, count + 1), count + 1.5 + count // 15)
    bottoms = bars.cumsum(axis=1) - bars
    for i, color in enumerate(class_colors(len(classes))):
        ax.bar(places, bars[:, i], bottom=bottoms[:, i], color=color, label=literal(classes[i]))
    ticks = np.arange(1, count + 1, -(-count // 10))
    ax.set_xticks([*ticks, places[-1]], [*map(str, ticks), "mean"])
    ax.set(xlabel="draw", ylabel="class probability, averaged over rows", ylim=(0, 1))
    if len(classes) <= _MAX_NAMED:
        side_legend(ax, "class")
    return with_plain_text(ax)
