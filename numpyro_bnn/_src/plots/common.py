"""What the plots share: their axes, their colours and the reading of one-dimensional data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.model.checks.data import non_finite_error
from numpyro_bnn._src.posterior import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def with_plain_text(ax: Axes) -> Axes:
    """Keeps matplotlib from reading a name that has dollar signs as mathematics."""
    legend = ax.get_legend()
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label, *(legend.get_texts() if legend else ())):
        text.set_parse_math(False)
    return ax


def literal(name: object) -> str:
    """A name as the label of a legend, which would skip one that starts with an underscore."""
    return "\N{ZERO WIDTH SPACE}" * str(name).startswith("_") + str(name)


def require(name: str, value: object, kind: type, maker: str) -> None:
    """Requires the result of the function ``maker``."""
    if not isinstance(value, kind):
        raise ValueError(f"`{name}` must be what `{maker}` returns, got {type(value).__name__}.")


def class_colors(count: int) -> np.ndarray:
    """A colour for each class."""
    from matplotlib import colormaps

    if count <= 20:
        return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))
    return colormaps["turbo"](np.linspace(0, 1, count))


def side_legend(ax: Axes, title: str) -> None:
    """A legend beside the axes, for a plot that leaves no room inside them."""
    ax.legend(title=title, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)


def numbers(name: str, value: ArrayLike) -> np.ndarray:
    """An array, list, Series or DataFrame as floats, with NaN for what a masked array hides."""
    try:
        return np.ma.filled(np.ma.asarray(value, float), np.nan)
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` must be an array of numbers.") from None


def kept_entries(prediction: Prediction, y: np.ndarray | None = None) -> np.ndarray:
    """Which entries of a prediction its model does not mask, if it is given the targets ``y``."""
    kept = np.ones(prediction.shape, bool) if prediction._mask is None else prediction._mask(y)
    if not kept.any():
        raise ValueError(
            f"Every entry of site {prediction.site!r} is masked, so there is nothing to plot. Give "
            "`predict` a mask that is true for the entries that count."
        )
    return kept


def column(name: str, value: ArrayLike) -> np.ndarray:
    """One number for each row."""
    array = numbers(name, value)
    if not array.ndim or array.size != len(array):
        raise ValueError(
            f"`{name}` must hold one number for each row, but has shape {array.shape}. Pass the "
            "one feature to plot against."
        )
    return array.ravel()


def require_finite(name: str, array: np.ndarray, kept: np.ndarray) -> None:
    """Refuses NaN and infinity in the rows that are ``kept``."""
    if not np.isfinite(array[kept]).all():
        raise non_finite_error(name, np.where(kept, array.T, 0).T)


class Curves:
    """One output of a prediction as a function of one input, with the rows in the input's order.

    Masked rows are left out, of the curves and of any data at the same inputs.

    Args:
        prediction: A prediction of shape (rows,) or (rows, outputs).
        x: The input of each row.
        output: Which output, if there are several.
        data: Inputs and targets to mark.
    """

    def __init__(
        self,
        prediction: Prediction,
        x: ArrayLike,
        output: int | None,
        data: tuple[ArrayLike, ArrayLike] | None,
    ) -> None:
        inputs, shape = column("x", x), prediction.shape
        if shape[:1] != inputs.shape or len(shape) > 2:
            raise ValueError(
                f"`x` has {len(inputs)} rows, but the prediction has shape {shape}. Pass the "
                "inputs that it was made on."
            )
        self._width = shape[1] if shape[1:] else 1
        if output not in range(self._width) and (output is not None or self._width > 1):
            raise ValueError(
                f"`output` must say which of the site's {self._width} outputs to plot, counting "
                f"from 0; got {output!r}."
            )
        self._output, self._has_outputs = output or 0, len(shape) == 2
        rows = np.flatnonzero(kept := self._of_output(kept_entries(prediction)))
        require_finite("x", inputs, kept)
        self._order = rows[np.argsort(inputs[rows], kind="stable")]
        self._points = None if data is None else self._read(data, prediction, inputs)
        self._labels = {
            "xlabel": _name(x),
            "ylabel": prediction.site + (f"[{output}]" if self._width > 1 else ""),
        }
        self.x = inputs[self._order]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The curves of values whose last axes have the prediction's shape."""
        return self._of_output(values)[..., self._order]

    def _of_output(self, values: np.ndarray) -> np.ndarray:
        return values[..., self._output] if self._has_outputs else values

    def finish(self, ax: Axes) -> Axes:
        """Marks the data, and labels the axes."""
        if self._points is not None:
            ax.scatter(*self._points, s=12, color="black", linewidths=0, zorder=3, label="data")
        ax.set(**self._labels)
        ax.legend()
        return with_plain_text(ax)

    def _read(
        self, data: tuple[ArrayLike, ArrayLike], prediction: Prediction, inputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise ValueError("`data` must be a pair of inputs and targets, as in `data=(x, y)`.")
        x, y = column("data[0]", data[0]), numbers("data[1]", data[1])
        if y.shape[:1] != x.shape or y.size != len(x) * self._width:
            raise ValueError(
                f"`data` has {len(x)} inputs, but targets of shape {y.shape}. Pass "
                f"{self._width} for each input."
            )
        own = y.reshape(len(x), -1)[:, self._output]
        kept = ~np.isnan(own)
        if np.array_equal(x, inputs, equal_nan=True):
            kept &= self._of_output(kept_entries(prediction, y.reshape(prediction.shape)))
        require_finite("data[0]", x, kept)
        return x[kept], own[kept]


def _name(x: object) -> str:
    """The name of a Series, or of a DataFrame's one column."""
    name = x.columns[0] if hasattr(x, "columns") else getattr(x, "name", None)
    return "x" if name is None else str(name)
