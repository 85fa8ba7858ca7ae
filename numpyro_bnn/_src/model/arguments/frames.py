"""The labels of data frames from pandas, Polars and Arrow: columns go by name, rows by position."""

import inspect
import itertools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from narwhals.dependencies import is_into_series

Columns = tuple[Any, ...]


def is_frame(value: Any) -> bool:
    """Whether ``value`` is a table with named columns."""
    kind = type(value)  # A pandas Series answers to the labels of its rows as attributes.
    return hasattr(kind, "columns") and (hasattr(kind, "to_numpy") or _is_arrow(value))


def is_series(value: Any) -> bool:
    """Whether ``value`` is one column of such a table."""
    return is_into_series(value)


def _is_arrow(value: Any) -> bool:
    return hasattr(type(value), "column_names")


def columns_of(value: Any) -> Columns | None:
    """The names of a frame's columns, or None for anything else."""
    if not is_frame(value):
        return None
    return tuple(value.column_names if _is_arrow(value) else value.columns)


def each_column(frame: Any) -> list[Any]:
    """A frame's columns, in order."""
    if _is_arrow(frame):
        return list(frame.columns)
    if hasattr(type(frame), "items"):
        return [column for _, column in frame.items()]  # Their names may repeat.
    return [frame[name] for name in frame.columns]


def _is_reordered(columns: Columns, other: Columns) -> bool:
    is_distinct = len(columns) == len(other) == len(set(other))
    return columns != other and is_distinct and set(columns) == set(other)


def with_columns(name: str, value: Any, expected: Columns | None) -> Any:
    """A frame with the columns of the fit, in their order. Anything else is returned as it is."""
    if expected is None or (columns := columns_of(value)) is None or columns == expected:
        return value
    if not _is_reordered(columns, expected):
        raise ValueError(
            f"`{name}` has the columns {list(columns)}, but the posterior was fitted on "
            f"{list(expected)}. Pass those columns."
        )
    if _is_arrow(value):
        return value.select(list(expected))
    if (index := _index_of(value)) is not None and _is_labelled_by(index, columns):
        value = value.loc[list(expected)]  # Such as a covariance matrix.
    return value[list(expected)]


def _is_labelled_by(index: Any, columns: Columns) -> bool:
    """Whether an index holds the names of some columns. Numbers might do so by chance."""
    is_text = all(isinstance(name, str) for name in columns)
    return is_text and len(index) == len(columns) and set(index) == set(columns)


def matched(values: Mapping[str, Any], expected: Mapping[str, Columns]) -> dict[str, Any]:
    """The arguments of one call, whose frames have the ``expected`` order of columns.

    One of which nothing is expected takes the order of the first frame with the same columns.
    """
    found = {name: with_columns(name, x, expected.get(name)) for name, x in values.items()}
    columns = {name: own for name, x in found.items() if (own := columns_of(x)) is not None}
    for name in [name for name in columns if name not in expected]:
        alike = [other for other, own in columns.items() if set(own) == set(columns[name])]
        first = min(alike, key=lambda other: other not in expected)
        if _is_reordered(columns[name], columns[first]):
            warn(
                f"`{name}` has the columns of `{first}` in another order, and is read in the order "
                f"{list(columns[first])}. Pass it in that order, or as an array to keep its own."
            )
            found[name] = with_columns(name, found[name], columns[first])
    for name, frame in itertools.product(list(found), columns):
        index, order = _index_of(found[name]), columns_of(found[frame]) or ()
        if index is None or name in columns:
            continue
        if _is_labelled_by(index, order) and tuple(index) != order:
            warn(
                f"The index of `{name}` holds the columns of `{frame}` in another order, and its "
                f"rows are read in the order {list(order)}. Pass it in that order, or as an array "
                "to keep its own."
            )
            found[name] = found[name].loc[list(order)]
    return found


def common_columns(each: Iterable[Iterable[tuple[str, Columns]]]) -> dict[str, Columns]:
    """The columns of each argument in several fits. Refuses fits that disagree on them."""
    common: dict[str, Columns] = {}
    for name, columns in itertools.chain(*each):
        if (first := common.setdefault(name, columns)) != columns:
            raise ValueError(
                f"One posterior was fitted with the columns {list(first)} in `{name}` and another "
                f"with {list(columns)}, so their latent values stand for different things. Fit "
                f"each on `{name}[{list(first)}]`."
            )
    return common


def _index_of(value: Any) -> Any:
    return value.index if hasattr(type(value), "iloc") and hasattr(value, "index") else None


def _is_shuffled(index: Any, other: Any) -> bool:
    if len(index) != len(other) or index.nlevels != other.nlevels or index.equals(other):
        return False
    if index.is_unique:
        return bool(index.isin(other).all())
    counts = [x.value_counts(dropna=False).to_dict() for x in (index, other)]
    return counts[0] == counts[1]


def warn_of_indexes(values: Mapping[str, Any]) -> None:
    """Warns of frames and series whose indexes hold the same labels in another order."""
    _warn_of_indexes({n: x for n, value in values.items() if (x := _index_of(value)) is not None})


def _warn_of_indexes(indexes: Mapping[str, Any]) -> None:
    for (first, index), (name, other) in itertools.combinations(indexes.items(), 2):
        if _is_shuffled(index, other):
            return warn(
                f"The indexes of `{first}` and `{name}` hold the same labels in another order, and "
                f"rows are matched by position. To match them by label, pass "
                f"`{name}.loc[{first}.index]`. If the order is right, pass `{name}.to_numpy()`."
            )


@dataclass(frozen=True)
class Expected:
    """The labels that the observed values of a predicted site should have, if they have any.

    Attributes:
        columns: The columns that its values had in the fit.
        index: The name and the index of the first input that has one.
    """

    columns: Columns | None = None
    index: tuple[str, Any] | None = None

    @classmethod
    def of(cls, columns: Columns | None, inputs: Mapping[str, Any]) -> "Expected":
        """Those of a prediction from the named inputs."""
        for name, value in inputs.items():
            for leaf in jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, list)):
                if (index := _index_of(leaf)) is not None:
                    return cls(columns, (name, index))
        return cls(columns)

    def matched(self, y: Any) -> Any:
        """``y`` with the columns of the fit. Warns if its index disagrees with the inputs'."""
        if self.index is not None and (index := _index_of(y)) is not None:
            _warn_of_indexes(dict([self.index, ("y", index)]))
        return with_columns("y", y, self.columns)


def warn(message: str) -> None:
    """Warns at the line that called the package, which is at no fixed depth."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("numpyro_bnn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
