"""The fan chart of a forecast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.options import check_count, fixed_key
from numpyro_bnn._src.plots.common import axes, numbers, require, with_plain_text
from numpyro_bnn._src.posterior import Prediction
from numpyro_bnn._src.posterior.forecasts import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def fan_chart(
    forecast: Prediction,
    times: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    num_paths: int = 0,
    series: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots a forecast's mean and its intervals, after the history that it continues.

    Args:
        forecast: The result of `Posterior.forecast`, for a site of numbers.
        times: Numbers or dates that end at the last step of the forecast. Pass fewer of them to
            show less of the history. By default all the steps are counted from 0.
        y: The true values of the future steps, to mark as points. By default none are marked.
        levels: The probability inside each band. The defaults are 0.5, 0.8 and 0.95.
        num_paths: How many drawn paths to show, by default none.
        series: The index of the series to plot. It is needed only if there are several.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("forecast", forecast, Forecast, "Posterior.forecast")
    assert isinstance(forecast, Forecast)
    check_prediction(forecast, "fan_chart", classes=False)
    check_count("num_paths", num_paths, 0)
    if not forecast.shape:
        raise ValueError(f"Site {forecast.site!r} is one number, and has no steps to plot.")
    steps = forecast.shape[forecast._axis]
    count = int(np.prod(forecast.shape)) // steps
    if series not in range(count) and (series is not None or count > 1):
        raise ValueError(f"`series` must say which of the {count} series to plot; got {series!r}.")

    def one(values: ArrayLike) -> np.ndarray:
        return np.moveaxis(np.asarray(values), forecast._axis, 0).reshape(-1, count)[:, series or 0]

    history = np.zeros(0) if forecast._history is None else one(forecast._history)
    at = np.arange(len(history) + steps) if times is None else np.asarray(times)
    if at.ndim != 1 or len(at) < steps:
        raise ValueError(f"`times` must cover the {steps} steps of the forecast; got {at.shape}.")
    if y is not None and np.shape(y) != forecast.shape:
        raise ValueError(f"`y` has shape {np.shape(y)}, but the forecast has {forecast.shape}.")
    past, future, ax = at[:-steps][::-1][: len(history)][::-1], at[-steps:], axes(ax)
    if len(past):
        ax.plot(past, history[-len(past) :], color="black", linewidth=1, label="history")
    for i, level in enumerate(sorted(levels, reverse=True)):
        shade = 1 - (1 - np.array([0.12, 0.47, 0.71])) * 0.6 * (i + 1) / len(levels)
        low, high = map(one, forecast.interval(level))
        ax.fill_between(future, low, high, color=shade, linewidth=0, label=f"{100 * level:g}%")
    for i, path in enumerate(forecast.sample(fixed_key(), num_paths) if num_paths else ()):
        ax.plot(future, one(path), color="C1", linewidth=0.6, label=None if i else "paths")
    ax.plot(future, one(forecast.mean), color="navy", linewidth=1.2, label="mean")
    if y is not None:
        ax.plot(future, one(numbers("y", y)), ".", color="C3", markersize=4, label="observed")
    ax.set(xlabel="step" if times is None else "time", ylabel=forecast.site)
    ax.legend()
    return with_plain_text(ax)
