"""Plots of what a model has learned from a table."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.diagnostics.generalization.columns import ColumnEffect, ColumnImportance
from numpyro_bnn._src.options import check_count, check_fraction
from numpyro_bnn._src.plots import common
from numpyro_bnn._src.plots.common import axes, class_colors, literal, require, with_plain_text
from numpyro_bnn._src.posterior import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 10


def column_effect(effect: ColumnEffect, *, level: float = 0.9, ax: Axes | None = None) -> Axes:
    """Plots the mean prediction against one column, with its credible interval.

    Of two classes it shows the probability of the second, and of more classes that of each.

    Args:
        effect: What `diagnostics.column_effect` returned.
        level: The probability of the interval, which leaves out the noise. The default is 0.9.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("effect", effect, ColumnEffect, "diagnostics.column_effect")
    check_fraction("level", level)
    ax, means, label = axes(ax), np.atleast_3d(effect.means), f"mean of {effect.site}"
    names = [f"mean and {level:.0%} interval"]
    if effect.outputs is not None:
        names = [literal(name) for name in effect.outputs]
        if len(names) == 2 and effect.is_probability:
            means, names = means[..., 1:], names[1:]
        label = "probability" if effect.is_probability else label
    low, high = np.quantile(means, [(1 - level) / 2, (1 + level) / 2], axis=0)
    places, lines = np.arange(len(effect.values)), []
    for i, color in enumerate(class_colors(len(names))):
        mean = means[..., i].mean(axis=0)
        if effect.is_categorical:
            at = places + 0.5 * (i - (len(names) - 1) / 2) / len(names)
            ax.hlines(at, low[:, i], high[:, i], color=color)
            lines += ax.plot(mean, at, "o", color=color)
        else:
            ax.fill_between(effect.values, low[:, i], high[:, i], color=color, alpha=0.25, lw=0)
            lines += ax.plot(effect.values, mean, color=color, marker=".")
    if effect.is_categorical:
        ax.set_yticks(places, list(effect.values), parse_math=False)
        ax.set(xlabel=label, ylabel=str(effect.column), ylim=(len(places) - 0.5, -0.5))
    else:
        ax.set(xlabel=str(effect.column), ylabel=label)
        if effect.values.dtype.kind == "M":
            ax.tick_params(axis="x", labelrotation=30)
    ax.legend(lines, names)
    return with_plain_text(ax)


def column_importance(
    importance: ColumnImportance, *, num_columns: int = 20, ax: Axes | None = None
) -> Axes:
    """Plots which columns matter, as bars with two standard errors on each side.

    Args:
        importance: What `diagnostics.column_importance` returned.
        num_columns: How many of the most important columns are shown. The default is 20.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("importance", importance, ColumnImportance, "diagnostics.column_importance")
    check_count("num_columns", num_columns)
    ax, names = axes(ax), [str(name) for name in importance.columns[:num_columns]]
    places, errors = np.arange(len(names)), 2 * importance.errors[:num_columns]
    ax.barh(places, importance.increases[:num_columns], xerr=errors, color="C0", ecolor="0.2")
    ax.axvline(0, color="0.2", linewidth=0.8)
    ax.set_yticks(places, names, parse_math=False)
    ax.set(xlabel="rise in NLL when the column is shuffled (nats)", ylim=(len(names) - 0.4, -0.6))
    return ax


def survival_curves(
    prediction: Prediction,
    times: ArrayLike | None = None,
    *,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots each predicted row's probability of lasting beyond each time.

    Args:
        prediction: What `Posterior.predict` returned, with one time for each row.
        times: The times to plot. By default they run from zero to twice the typical median.
        labels: A name for each row in the legend. By default up to ten rows are numbered.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    check_prediction(prediction, "survival_curves", classes=False)
    if len(prediction.shape) != 1:
        raise ValueError(f"The prediction must have one time a row, not shape {prediction.shape}.")
    (rows,) = prediction.shape
    if labels is not None and np.shape(labels) != (rows,):
        raise ValueError(f"`labels` must name each of the {rows} rows, not {np.shape(labels)}.")
    if times is None:
        times = np.linspace(0, 2 * np.median(prediction.quantile(0.5)), 100)
    times, ax = np.sort(common.column("times", times)), axes(ax)
    is_named = labels is not None or rows <= _MOST_LABELS
    style = {} if is_named else {"color": "C0", "alpha": 0.3, "linewidth": 0.8}
    lines = ax.plot(times, prediction.survival(times).T, **style)  # type: ignore[arg-type]
    if is_named:
        names = [f"row {i}" for i in range(rows)] if labels is None else np.asarray(labels)
        ax.legend(lines, list(map(literal, names)))
    ax.set(xlabel="time", ylabel="probability of lasting longer", ylim=(0, 1.02))
    return with_plain_text(ax)
