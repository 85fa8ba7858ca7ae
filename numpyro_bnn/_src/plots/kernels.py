"""Plots of a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.model.checks.data import non_finite_error
from numpyro_bnn._src.plots.common import axes, numbers, with_plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More groups than this cannot each have a legible tick, and get a few evenly spaced ones.
_MAX_GROUPS, _TICKS = 20, 5


def covariance(
    matrix: ArrayLike, order_by: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draws a heat map of a covariance matrix, such as ``kernel(x)``.

    Args:
        matrix: A matrix of shape (rows, rows).
        order_by: A label or a target for each row. The rows are sorted by it, so that a kernel that
            separates the classes shows blocks. By default they keep their order.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes that were drawn on.
    """
    values = numbers("matrix", matrix)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not values.size:
        raise ValueError(f"`matrix` must have shape (rows, rows), got {values.shape}.")
    if not np.isfinite(values).all():
        raise non_finite_error("matrix", values)
    keys = None if order_by is None else _keys(order_by, len(values))
    if keys is not None:
        order = np.argsort(keys, kind="stable")
        values, keys = values[np.ix_(order, order)], keys[order]

    ax, largest = axes(ax), float(abs(values).max())
    if values.min() < -0.01 * largest:
        image = ax.imshow(values, cmap="RdBu", vmin=-largest, vmax=largest)
    else:
        image = ax.imshow(values, cmap="Blues")
    ax.figure.colorbar(image, ax=ax, label="covariance")
    name = "row"
    if keys is not None:
        places, labels = _ticks(keys)
        slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if len("".join(labels)) > 40 else {}
        ax.set_xticks(places, labels, parse_math=False, **slant)
        ax.set_yticks(places, labels, parse_math=False)
        name = f"rows, by {getattr(order_by, 'name', None) or _kind(keys)}"
    ax.set(xlabel=name, ylabel=name)
    return with_plain_text(ax)


def _keys(order_by: ArrayLike, count: int) -> np.ndarray:
    keys = np.asarray(order_by)
    if keys.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"`order_by` must hold one value for each of the {count} rows, got shape {keys.shape}."
        )
    if keys.dtype.kind == "f" and not np.isfinite(keys).all():
        raise non_finite_error("order_by", keys)
    return keys.ravel()


def _kind(keys: np.ndarray) -> str:
    return "target" if keys.dtype.kind == "f" else "label"


def _ticks(keys: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The middle of each group of sorted keys if they are few, and else evenly spaced rows."""
    shown, starts, counts = np.unique(keys, return_index=True, return_counts=True)
    places = starts + (counts - 1) / 2
    if len(shown) > _MAX_GROUPS:
        places = np.linspace(0, len(keys) - 1, _TICKS).round()
        shown = keys[places.astype(int)]
    return places, [f"{key:.4g}" if keys.dtype.kind == "f" else str(key) for key in shown]
