"""Plots of how much single rows matter to a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.generalization.information import Information, Sensitivity
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.plots.common import axes, numbers, require, with_plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def sensitivity(
    result: Sensitivity, x: ArrayLike | None = None, *, num_labels: int = 5, ax: Axes | None = None
) -> Axes:
    """Plots each training row's loss against its leverage, coloured by its sensitivity.

    Use it to find rows that deserve a second look. A wrong label has a high loss, and an unusual
    input has a high leverage.

    Args:
        result: What `diagnostics.sensitivity` returned.
        x: The rows' inputs, if there are one or two features. If they are given, the sensitivity is
            plotted over them instead.
        num_labels: How many of the most sensitive rows are marked with their index. The default is
            5.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("result", result, Sensitivity, "diagnostics.sensitivity")
    usual = {"leverage": result.leverage, "loss": result.loss}
    return _rows(result, x, usual, "sensitivity", num_labels, ax)


def expected_information(
    result: Information, x: ArrayLike | None = None, *, num_labels: int = 5, ax: Axes | None = None
) -> Axes:
    """Plots the information that a label for each unlabelled row is expected to give.

    Args:
        result: What `diagnostics.expected_information` returned.
        x: The rows' inputs, if there are one or two features, to plot over. By default the plot is
            over the rows' indices.
        num_labels: How many of the most informative rows are marked with their index. The default
            is 5.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("result", result, Information, "diagnostics.expected_information")
    label = "expected information (nats)"
    usual = {"row": np.arange(len(result.scores)), label: result.scores}
    return _rows(result, x, usual, label, num_labels, ax)


def _rows(
    result: Sensitivity | Information,
    x: ArrayLike | None,
    columns: dict[str, np.ndarray],
    label: str,
    num_labels: int,
    ax: Axes | None,
) -> Axes:
    check_count("num_labels", num_labels, 0)
    scores, ranking = result.scores, result.ranking
    if isinstance(result, Sensitivity):  # A masked row has zeros throughout.
        ranking = ranking[np.any([scores, result.loss, result.leverage], axis=0)[ranking]]
    if x is not None:
        inputs = numbers("x", x)
        if inputs.shape[:1] != scores.shape or inputs.size > 2 * len(scores):
            raise ValueError(
                f"`x` must hold one or two inputs for each of {len(scores)} rows, but has shape "
                f"{inputs.shape}."
            )
        inputs = inputs.reshape(len(scores), -1).T
        names = getattr(x, "columns", ["x"] if len(inputs) == 1 else ["x[0]", "x[1]"])
        columns = dict(zip(map(str, names), inputs, strict=True))
        columns |= {label: scores} if len(inputs) == 1 else {}
    ax, (across, up) = axes(ax), columns.values()
    order = ranking[::-1]  # The highest on top.
    dots = ax.scatter(across[order], up[order], 18, scores[order], cmap="viridis", linewidths=0)
    if label not in columns:
        ax.figure.colorbar(dots, ax=ax, label=label)
    for row in ranking[:num_labels]:
        ax.annotate(str(row), (across[row], up[row]), (4, 3), textcoords="offset points", size=8)
    ax.set(**dict(zip(("xlabel", "ylabel"), columns, strict=True)))
    return with_plain_text(ax)
