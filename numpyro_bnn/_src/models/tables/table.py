"""Reads a user's numbers, from arrays, lists or data frames, as a matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from numpyro_bnn._src.model.arguments import arrays, frames
from numpyro_bnn._src.options import check_memory
from numpyro_bnn._src.runtime import sources


@dataclass(frozen=True)
class Table:
    """The layout that an argument had in training, which later data must share.

    Attributes:
        argument: The argument's name, for messages.
        row_shape: The shape of one row.
        columns: The column names, if the training data had any.
        has_gaps: Whether values may be missing, which are then read as NaN.
    """

    argument: str
    row_shape: tuple[int, ...]
    columns: tuple[str, ...] | None
    has_gaps: bool = False

    @classmethod
    def of(cls, argument: str, data: Any) -> "Table":
        """Returns the layout of training data."""
        columns = _column_names(argument, data)
        whole = as_array(argument, data).shape if columns is None else (len(data), len(columns))
        check_has_rows(argument, whole)
        shape = whole[1:]
        if 0 in shape:
            raise ValueError(f"{argument} has no columns. Give at least one.")
        return cls(argument, shape or (1,), columns)

    @classmethod
    def of_column(cls, argument: str, data: Any, *, has_gaps: bool = False) -> "Table":
        """Returns the layout of training data that must have one number in a row."""
        table = cls.of(argument, data)
        if table.width > 1:
            raise ValueError(
                f"{argument} has rows of shape {table.row_shape}, but this model takes one column."
            )
        return replace(table, has_gaps=has_gaps)

    @property
    def width(self) -> int:
        """How many numbers a row has."""
        return math.prod(self.row_shape)

    @property
    def labels(self) -> list[str | int]:
        """A label for each column."""
        return list(self.columns or range(self.width))

    @property
    def features(self) -> list[str | int]:
        """A label for each column of the matrix that `read` returns."""
        return self.labels

    @property
    def sources(self) -> np.ndarray:
        """The column that each feature comes from."""
        return np.arange(self.width)

    @property
    def is_indicator(self) -> np.ndarray:
        """Which features lie between -1 and 1 by construction, and need no scaling."""
        return np.zeros(self.width, bool)

    @property
    def is_numeric(self) -> bool:
        """Whether all the columns that are read hold numbers."""
        return True

    def read(self, data: Any) -> Any:
        """Returns a (rows, width) matrix: checked float64 on the host, or a tracer."""
        if isinstance(data, jax.core.Tracer):
            check_has_rows(self.argument, data.shape)
            return self._flattened(data)
        names = _column_names(self.argument, data)
        if names is None:
            matrix = self._numbers(self._flattened(as_array(self.argument, data)), self.labels)
        else:
            columns = [as_array(self.argument, x)[:, None] for x in self._frame_columns(data)]
            pairs = zip(columns, self.columns or names, strict=True)
            matrix = np.hstack([self._numbers(column, [name]) for column, name in pairs])
            if self.columns is None:
                return self._checked_finite(matrix, list(names))
        return self._checked_finite(matrix, self.labels)

    def as_numbers(self, data: Any) -> np.ndarray:
        """Returns the matrix that `read` takes while it is traced."""
        return self.read(data)

    def read_rows(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """As `read`, for some rows of a numeric array."""
        self._check_shape(array.shape)
        matrix = self._flattened(np.asarray(array[rows], np.float64))
        return self._checked_finite(matrix, self.labels, rows)

    def parts(self, data: Any) -> Iterator[np.ndarray]:
        """What `read` returns, in pieces if the data is a large file."""
        if not sources.is_large_file(data):
            yield self.read(data)
            return
        for start in range(0, len(data), count := sources.rows_in_part(data)):
            yield self.read_rows(data, np.arange(start, min(start + count, len(data))))

    def _frame_columns(self, frame: Any) -> list[Any]:
        """A frame's columns, in the order of the training data."""
        names = _column_names(self.argument, frame) or ()
        check_has_rows(self.argument, (len(frame),))
        given = dict(zip(names, frames.each_column(frame), strict=True))
        wanted = self.columns or names
        if set(wanted) != set(names):
            missing = [name for name in wanted if name not in given]
            extra = [name for name in names if name not in wanted]
            fault = f"lacks the columns {missing}" if missing else f"has the extra columns {extra}"
            raise ValueError(
                f"{self.argument} {fault}. Pass the columns that the model was built with, in any "
                f"order: {list(wanted)}."
            )
        self._check_shape((len(frame), len(names)))
        return [given[name] for name in wanted]

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if (shape[1:] or (1,)) not in (self.row_shape, (self.width,)):
            remedy = f"Pass {self.argument}[None] for one row." if shape == self.row_shape else ""
            raise ValueError(
                f"{self.argument} has shape {shape}, but the model was built with rows of shape "
                f"{self.row_shape}. {remedy or 'Pass the same columns, with rows first.'}"
            )

    def _flattened(self, array: Any) -> Any:
        self._check_shape(array.shape)
        return array.reshape(len(array), self.width)

    def _numbers(self, matrix: np.ndarray, labels: list[str | int]) -> np.ndarray:
        if matrix.dtype.kind == "b" or _is_real(matrix.dtype):
            return matrix.astype(np.float64, copy=False)
        if self.has_gaps and matrix.dtype == object:
            matrix = np.where(np.vectorize(_is_missing)(matrix), np.nan, matrix)
        for (row, column), value in np.ndenumerate(matrix):
            if matrix.dtype != object or not isinstance(value, Real | Decimal | np.bool_):
                raise ValueError(
                    f"{self.argument} has {value!r} in row {row}, column {labels[column]!r}, "
                    "which is not a real number. Drop the row, or give a number: for a duration, "
                    "one such as its days."
                )
        return matrix.astype(np.float64)

    def _checked_finite(
        self, matrix: np.ndarray, labels: list[str | int], rows: np.ndarray | None = None
    ) -> np.ndarray:
        dtype = jnp.result_type(float)
        largest = float(jnp.finfo(dtype).max)
        valid = (matrix >= -largest) & (matrix <= largest)
        if self.has_gaps:
            valid |= np.isnan(matrix)
        if not valid.all():
            row, column = np.argwhere(~valid)[0]
            value, row = matrix[row, column], row if rows is None else rows[row]
            raise ValueError(
                f"{self.argument} has {value} in row {row}, column {labels[column]!r}, which is "
                f"not a finite {dtype}. Drop the row or replace the value."
            )
        return matrix


def as_array(argument: str, data: Any) -> np.ndarray:
    """Returns data that has rows as a NumPy array, without turning any value into another."""
    if isinstance(data, jax.core.Tracer):
        raise ValueError(
            f"{argument} is traced, but building a model needs its values. "
            "Build the model outside jax.jit, and pass it in."
        )
    arrays.refuse_iterator(argument, data)
    if scipy.sparse.issparse(data):
        remedy = "Reduce its columns first, or write a model that multiplies a `BCOO` matrix."
        check_memory(8 * math.prod(data.shape), f"The sparse {argument} as an array", remedy)
        data = data.toarray()
    if getattr(data, "null_count", 0) and hasattr(data, "to_pylist"):
        data = data.to_pylist()  # Arrow would turn a missing category into the first.
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{argument} must have rows of one length: {error}") from error
    if isinstance(data, list | tuple) and array.dtype.kind in "US":
        array = np.asarray(data, dtype=object)  # NumPy turns ["a", nan] into ["a", "nan"].
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        array = np.where(np.ma.getmaskarray(data), np.array(None), array)
    if array.dtype.names:
        raise ValueError(
            f"{argument} is a record array. Pass it as `pandas.DataFrame({argument})`."
        )
    check_has_rows(argument, array.shape)
    return array


def is_numbers(data: Any) -> bool:
    """Whether data is an array whose type allows nothing but real numbers."""
    is_array = isinstance(data, np.ndarray | jax.Array) or scipy.sparse.issparse(data)
    if not is_array or np.ma.isMaskedArray(data):
        return False
    return data.dtype.kind == "b" or _is_real(data.dtype)


def check_has_rows(argument: str, shape: tuple[int, ...]) -> None:
    """Refuses a scalar, and an array with no rows."""
    if not shape:
        raise ValueError(f"{argument} must be an array, list or data frame, with rows first.")
    if shape[0] == 0:
        raise ValueError(f"{argument} has no rows. Give at least one.")


def check_same_length(x: Any, y: Any, name: str = "y") -> None:
    """Refuses inputs and targets with different numbers of rows."""
    inputs, targets = count_rows(x), count_rows(y)
    if inputs != targets:
        raise ValueError(
            f"x has {inputs} rows but {name} has {targets}, so row {min(inputs, targets)} has no "
            "partner. Give one entry for each row of x."
        )


def count_rows(data: Any) -> int:
    """The length of data, which a sparse matrix does not answer to."""
    return data.shape[0] if scipy.sparse.issparse(data) else len(data)


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ == "NAType"


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "iuf" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating))


def _column_names(argument: str, data: Any) -> tuple[str, ...] | None:
    if (columns := frames.columns_of(data)) is None:
        return None
    names = tuple(map(str, columns))
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(f"{argument} has several columns named {repeated}. Rename them.")
    return names
