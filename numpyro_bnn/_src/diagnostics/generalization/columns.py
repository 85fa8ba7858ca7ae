"""What each column of a table does to the predictions of any model that takes the table first."""

from dataclasses import dataclass
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.families import CATEGORICAL
from numpyro_bnn._src.models.tables.cells import Cells, as_level, parse
from numpyro_bnn._src.models.tables.table import as_array
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import check_posterior

_MOST_DRAWS = 200
_ROWS = 100  # Over which an effect is averaged.
_TAIL = 0.01  # Of the rows, which the values of an effect leave out at each end.


@dataclass(frozen=True, eq=False)
class ColumnEffect:
    """The mean prediction as one column varies, which `column_effect` returns.

    Attributes:
        column: The column's name, or its index in an array.
        values: The values that it was given: rising numbers or dates, or categories.
        means: The mean prediction by posterior draw, value, and any output or class.
        outputs: The label of each output or class, or None if there is just one.
        site: The name of the predicted site.
        is_categorical: Whether the values are categories, which have no order.
        is_probability: Whether the means are the probabilities of classes.
    """

    column: str | int
    values: np.ndarray
    means: np.ndarray
    outputs: np.ndarray | None
    site: str
    is_categorical: bool
    is_probability: bool


@dataclass(frozen=True, eq=False)
class ColumnImportance:
    """How much each column matters, which `column_importance` returns. Print it for a ranking.

    Attributes:
        columns: The columns' names, or their indices in an array, from the most important down.
        increases: By how much the negative log density of a row rises if each column is shuffled.
        errors: The standard error of each increase, over the rows.
    """

    columns: list[str | int]
    increases: np.ndarray
    errors: np.ndarray

    def __repr__(self) -> str:
        width = max(len(str(name)) for name in self.columns)
        rows = zip(self.columns, self.increases, self.errors, strict=True)
        return "\n".join(f"{name!s:{width}}  {x:7.3f} ± {error:.3f}" for name, x, error in rows)


class _Table:
    """A frame or a matrix whose columns can each take their rows in another order."""

    def __init__(self, x: Any) -> None:
        self._frame = nw.from_native(x, eager_only=True) if frames.is_frame(x) else None
        if self._frame is None:
            self._array = as_array("x", x)
            if self._array.ndim > 2:
                raise ValueError(f"`x` must be a table, but has shape {self._array.shape}.")
            self._matrix = self._array.reshape(len(self._array), -1)
        self.names = list(frames.columns_of(x) or range(self._matrix.shape[1]))

    def __len__(self) -> int:
        return len(self._array if self._frame is None else self._frame)

    def cells(self, name: Any) -> Cells:
        if self._frame is None:
            return Cells.of(self._matrix[:, name]).distinct()
        return Cells.of(self._frame.get_column(name).to_native()).distinct()

    def mixed(self, rows: np.ndarray, name: Any, own_rows: np.ndarray) -> Any:
        """Some rows of the table, in which one column holds other rows."""
        if self._frame is None:
            matrix = self._matrix[rows]
            matrix[:, name] = self._matrix[own_rows, name]
            return matrix.reshape(len(rows), *self._array.shape[1:])
        frame, column = self._frame[rows], self._frame.get_column(name)[own_rows]
        return nw.maybe_reset_index(frame).with_columns(nw.maybe_reset_index(column)).to_native()


def column_effect(
    posterior: Posterior, rng_key: jax.Array, x: Any, column: str | int, *, num_values: int = 20
) -> ColumnEffect:
    """Computes the partial dependence on one column, under each posterior draw.

    The column is given each of some values that it has in ``x``, and the predictive mean is
    averaged over up to 100 rows. This describes the model, and is no causal effect. It may mislead
    where the column is tied closely to others, since the rows are then unlike any real ones.

    Args:
        posterior: A fit of a model that can predict from a table alone.
        rng_key: Chooses the rows and the posterior draws.
        x: The table, such as the training inputs.
        column: The column's name, or its index in an array.
        num_values: The most values to try: evenly spaced quantiles, or the commonest categories.
            The default is 20.

    Returns:
        The effect, for `plots.column_effect`.

    References:
        Friedman, "Greedy Function Approximation: A Gradient Boosting Machine", 2001.
    """
    check_posterior(posterior, "posterior")
    check_count("num_values", num_values)
    table, rng_key = _Table(x), as_key(rng_key)
    if column not in table.names:
        raise ValueError(f"`column` must be one of {table.names}; got {column!r}.")
    places, values, is_categorical = _grid(table.cells(column), num_values, column)
    rows = _generator(rng_key).permutation(len(table))[:_ROWS]
    inputs = table.mixed(np.tile(rows, len(places)), column, np.repeat(places, len(rows)))
    count = min(_MOST_DRAWS, posterior.default_num_samples)
    prediction = posterior.predict(rng_key, inputs, num_samples=count)
    each = prediction.means.reshape(prediction.num_samples, len(places), len(rows), -1)
    means, outputs = each.mean(axis=2), np.arange(each.shape[-1])
    rest = prediction.site, is_categorical, prediction.is_classification
    if prediction.is_classification:
        is_vector = isinstance(prediction._stacked, CATEGORICAL)
        outputs = prediction.classes[int(not is_vector) :]
    elif len(outputs) == 1:
        return ColumnEffect(column, values, means[..., 0], None, *rest)
    return ColumnEffect(column, values, means, outputs, *rest)


def _grid(cells: Cells, count: int, name: object) -> tuple[np.ndarray, np.ndarray, bool]:
    """The rows that hold the values to try, those values, and whether they are categories."""
    known = [place for place, value in enumerate(cells.values) if value is not None]
    if not known:
        raise ValueError(f"Column {name!r} has no values.")
    kinds, numbers = zip(*(parse(value) for value in cells.values), strict=True)
    is_flag = all(isinstance(cells.values[place], bool) for place in known)
    if is_flag or cells.is_categorical or any(kinds[place] == "text" for place in known):
        levels = cells.by_row([as_level(value, True) or "" for value in cells.values])
        _, firsts, counts = np.unique(levels, return_index=True, return_counts=True)
        rows = firsts[np.sort(np.argsort(-counts, kind="stable")[:count])]
        shown = cells.by_row(["(missing)" if x is None else str(x) for x in cells.values])
        return rows, shown[rows], True
    x = cells.by_row(numbers).astype(float)
    order = np.argsort(x)[: np.sum(~np.isnan(x))]
    if len(np.unique(x[order])) > count:
        order = order[(np.linspace(_TAIL, 1 - _TAIL, count) * (len(order) - 1)).astype(int)]
    rows = order[np.unique(x[order], return_index=True)[1]]
    is_date = kinds[known[0]] != "number"
    return rows, x[rows].astype("datetime64[s]") if is_date else x[rows], False


def column_importance(
    posterior: Posterior, rng_key: jax.Array, x: Any, y: Any, *args: Any
) -> ColumnImportance:
    """Computes how much worse the predictions get when each column in turn is shuffled.

    Give it held-out rows. Columns that can stand in for each other share their importance.

    Args:
        posterior: A fit of a model whose first arguments are a table and its targets.
        rng_key: Chooses the shuffle and the posterior draws.
        x: The table.
        y: Its targets.
        *args: The model's further arguments, such as the events of a survival model. Every row
            counts once, whatever its weight.

    Returns:
        The importance of each column, for `plots.column_importance`.

    References:
        Breiman, "Random Forests", 2001.
    """
    check_posterior(posterior, "posterior")
    table, rng_key = _Table(x), as_key(rng_key)
    rows, count = np.arange(len(table)), min(_MOST_DRAWS, posterior.default_num_samples)
    shuffled = _generator(rng_key).permutation(rows)

    def log_prob(inputs: Any) -> np.ndarray:
        return posterior.predict(rng_key, inputs, y, *args, num_samples=count).log_prob(y)

    whole = log_prob(x)
    y = np.asarray(y) if frames.is_series(y) else y  # The shuffled tables have no index.
    changes = np.array([whole - log_prob(table.mixed(rows, n, shuffled)) for n in table.names])
    increases, errors = changes.mean(axis=1), changes.std(axis=1) / np.sqrt(len(rows))
    order = np.argsort(-increases, kind="stable")
    return ColumnImportance([table.names[i] for i in order], increases[order], errors[order])


def _generator(rng_key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
