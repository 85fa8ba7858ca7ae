"""Plots of predictions over one or two inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.calibration.checks import check_prediction
from numpyro_bnn._src.options import check_choice, check_count, check_positive
from numpyro_bnn._src.plots.common import (
    Curves,
    axes,
    class_colors,
    literal,
    numbers,
    require,
    require_finite,
    with_plain_text,
)
from numpyro_bnn._src.posterior import Posterior, Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAP_SAMPLES = 200  # Bounds the cost of a map, which predicts thousands of points for each draw.


def predictive_bands(
    prediction: Prediction,
    x: ArrayLike,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    level: float = 0.9,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots a regression's predictive mean over one input, with two bands of uncertainty.

    The inner band is the epistemic interval, for the function. The outer band is the predictive
    interval, for new targets, and so includes the noise.

    Args:
        prediction: A prediction of numbers, from `Posterior.predict`.
        x: The input of each predicted row, in any order. If the model has several features, vary
            one of them and pass that column.
        data: A pair ``(x, y)`` of inputs and targets to mark as points. By default none are marked.
        level: The probability inside each band. The default is 0.9.
        output: The index of the output to plot. It is needed only if there are several.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    check_prediction(prediction, "predictive_bands", classes=False)
    curves = Curves(prediction, x, output, data)
    predictive = curves(np.stack(prediction.interval(level)))
    epistemic = curves(np.stack(prediction.epistemic_interval(level)))
    ax = axes(ax)
    ax.plot(curves.x, curves(prediction.mean), color="C0", label="mean")
    for name, band, alpha in (("epistemic", epistemic, 0.35), ("predictive", predictive, 0.15)):
        label = f"{100 * level:g}% {name}"
        ax.fill_between(curves.x, *band, color="C0", alpha=alpha, linewidth=0, label=label)
    return curves.finish(ax)


def entropy_map(
    posterior: Posterior,
    rng_key: jax.Array,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    measure: Literal["entropy", "mutual_information"] = "entropy",
    margin: float = 0.5,
    resolution: int = 80,
    num_samples: int | None = None,
    site: str | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a classifier's uncertainty over the plane of its two inputs, with the data on top.

    Args:
        posterior: The posterior of a classifier whose first argument has two columns.
        rng_key: A JAX random key, which chooses the posterior draws.
        x: The points to mark, of shape (rows, 2). The map covers them.
        y: The labels of those points, which set their colours. By default all are black. Points
            whose label a NumPy masked array hides are left out.
        measure: ``"entropy"``, the default, for the whole predictive entropy, or
            ``"mutual_information"`` for the part of it that more data would remove.
        margin: How far the map reaches beyond the points, as a fraction of their range. The default
            is 0.5. Raise it to see the uncertainty far from the data.
        resolution: The number of grid points along each side. The default is 80.
        num_samples: The number of posterior draws. By default it is that of `Posterior.predict`,
            but at most 200.
        site: The name of the site to predict. By default `Posterior.predict` chooses it.
        model_kwargs: The model's keyword arguments, if it takes any.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    require("posterior", posterior, Posterior, "fit")
    check_choice("measure", measure, ("entropy", "mutual_information"))
    check_positive("margin", margin)
    check_count("resolution", resolution, 2)
    points = numbers("x", x)
    if points.shape[1:] != (2,) or not len(points):
        raise ValueError(f"`x` must have shape (rows, 2), got {points.shape}.")
    labels = None if y is None else np.asarray(y).ravel()
    if y is not None and np.size(y) != len(points):
        raise ValueError(f"`y` has shape {np.shape(y)}. Pass a label for each of the rows of `x`.")
    kept = np.ones(len(points), bool) & ~np.ravel(False if y is None else np.ma.getmask(y))
    require_finite("x", points, kept)
    points, labels = points[kept], None if labels is None else labels[kept]

    pad = margin * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    sides = np.linspace(points.min(axis=0) - pad, points.max(axis=0) + pad, resolution).T
    grid = np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 2)
    names = getattr(x, "columns", None)
    prediction = posterior.predict(
        rng_key,
        grid if names is None else type(x)(grid, columns=names),  # type: ignore
        num_samples=min(posterior.default_num_samples, _MAP_SAMPLES)
        if num_samples is None
        else num_samples,
        site=site,
        model_kwargs=model_kwargs,
    )
    check_prediction(prediction, "entropy_map", classes=True)
    values = getattr(prediction, measure)
    if values.size != len(grid):
        raise ValueError(f"Site {prediction.site!r} must have one label for each row to be mapped.")

    if labels is not None and prediction._mask is not None:  # What is no class is padding.
        is_class = np.isin(labels, prediction.classes)
        points, labels = points[is_class], labels[is_class]

    ax = axes(ax)
    mesh = ax.pcolormesh(
        *sides,
        values.reshape(resolution, resolution),
        cmap="Purples",
        vmin=0,
        vmax=np.log(len(prediction.classes)) if measure == "entropy" else None,
        shading="gouraud",
        rasterized=True,
    )
    ax.figure.colorbar(mesh, ax=ax, label=f"{measure.replace('_', ' ')} (nats)")
    _mark(ax, points, labels)
    xlabel, ylabel = ("x[0]", "x[1]") if names is None else map(str, names)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return with_plain_text(ax)


def _mark(ax: Axes, points: np.ndarray, labels: np.ndarray | None) -> None:
    style: dict[str, Any] = {"s": 20, "edgecolors": "white", "linewidths": 0.5}
    if labels is None:
        ax.scatter(*points.T, color="black", **style)
        return
    classes = np.unique(labels)
    for label, color in zip(classes, class_colors(len(classes)), strict=True):
        ax.scatter(*points[labels == label].T, color=color, label=literal(label), **style)
    if len(classes) <= 10:
        ax.legend(title="class")
