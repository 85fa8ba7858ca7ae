"""The plot of a simulation-based calibration."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import scipy.stats

from numpyro_bnn._src.diagnostics.calibration.sbc import Calibration
from numpyro_bnn._src.diagnostics.calibration.uniformity import LEVEL
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.plots.common import axes, class_colors, literal, require, with_plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = np.linspace(0, 1, 51)


def ranks(
    result: Calibration, groups: str | Iterable[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plots the ranks from simulation-based calibration, as empirical CDFs minus the uniform CDF.

    Each thin line is one quantity, and a thick line is the mean of a group. If inference is exact,
    all the lines stay inside the band with a probability of at least 99%. A line that rises and
    then falls below zero means that the posterior is too narrow, and the reverse that it is too
    wide. A hump means that the draws are too high, and a dip that they are too low.

    Args:
        result: What `diagnostics.sbc` returned.
        groups: The key or keys of ``result.ranks`` to draw. By default all are drawn.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("result", result, Calibration, "diagnostics.sbc")
    names = tuple(result.ranks) if groups is None else as_names(groups)
    if not names or not set(names) <= set(result.ranks):
        raise ValueError(f"`groups` must name some of {list(result.ranks)}; got {groups!r}.")
    ax, shown = axes(ax), [x[~np.isnan(x[:, 0])] for x in map(result.ranks.__getitem__, names)]
    count = len(shown[0])
    low, high = band(count, LEVEL / sum(x.shape[1] for x in shown)) / count - _GRID
    ax.fill_between(_GRID, low, high, color="0.9", lw=0, label=f"{1 - LEVEL:.0%} band of all lines")
    ax.axhline(0, color="0.5", lw=0.5)
    for name, values, color in zip(names, shown, class_colors(len(names)), strict=True):
        lines = (values <= _GRID[:, None, None]).mean(axis=1) - _GRID[:, None]
        ax.plot(_GRID, lines, color=color, lw=0.5, alpha=0.35)
        ax.plot(_GRID, lines.mean(axis=1), color=color, lw=2, label=literal(name), zorder=3)
    ax.set(xlabel="share of the posterior below the truth", ylabel="ECDF less uniform", xlim=(0, 1))
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
    return with_plain_text(ax)


def band(count: int, level: float) -> np.ndarray:
    """Simultaneous limits that the running counts of uniform values cross with chance ``level``."""
    # The counts in the grid's cells are independent Poisson ones, given their sum.
    cell = scipy.stats.poisson.pmf(np.arange(count + 1), count / (len(_GRID) - 1))

    def limits(pointwise: float) -> np.ndarray:
        low = scipy.stats.binom.ppf(pointwise / 2, count, _GRID[:-1])
        low = np.append(low, count)
        return np.array([low, count - low[::-1]], int)

    def leaves(pointwise: float) -> float:
        inside = np.ones(1)
        for low, high in limits(pointwise).T[1:]:
            inside = np.convolve(inside, cell)[: high + 1]
            inside[:low] = 0
        return 1 - inside[count] / scipy.stats.poisson.pmf(count, count)

    trials = level * np.geomspace(1, 1 / len(_GRID), 16)
    return limits(next((x for x in trials if leaves(x) <= level), trials[-1]))
