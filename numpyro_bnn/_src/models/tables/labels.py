"""Translates a user's class labels to indices."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.models.tables.table import as_array, check_has_rows

_Array = TypeVar("_Array", jax.Array, np.ndarray)


@dataclass(frozen=True)
class Labels:
    """The classes seen in training.

    Attributes:
        values: The labels, sorted or in their own order.
        dtype: Their NumPy type, which also tells (0, 1) from (False, True).
    """

    values: tuple[str | float, ...]
    dtype: str

    @classmethod
    def of(cls, y: ArrayLike) -> "Labels":
        """Returns the classes of training labels."""
        classes = np.unique(read_labels(y))
        if len(classes) < 2:
            raise ValueError(
                f"y has only the class {classes.tolist()[0]!r}. Give rows of more than one class."
            )
        if _is_text(classes):
            _warn_of_spellings(classes.tolist())
        return cls(tuple(classes.tolist()), "str" if _is_text(classes) else classes.dtype.name)

    @classmethod
    def in_order(cls, y: ArrayLike, order: Any) -> "Labels":
        """Returns the classes in the given order, or else in that of their type."""
        order = _own_order(y) if order is None else order
        if order is None:
            if (found := cls.of(y)).dtype == "str":
                raise ValueError(
                    f"The labels {list(found.values)} have no order of their own. Give `order`, "
                    "from the lowest to the highest, or pass an ordered categorical type."
                )
            return found
        if isinstance(order, Set | Mapping | str):
            raise ValueError(f"`order` must be a list, from the lowest class up; got {order!r}.")
        classes = read_labels(list(order))
        if len(set(classes.tolist())) != len(classes) or len(classes) < 2:
            raise ValueError(f"`order` must name two or more classes, each once; got {order!r}.")
        labels = cls(tuple(classes.tolist()), "str" if _is_text(classes) else classes.dtype.name)
        labels.indices(y)
        return labels

    @property
    def classes(self) -> np.ndarray:
        """The label of each index."""
        return np.array(self.values, dtype=self.dtype)

    def indices(self, y: ArrayLike) -> jax.Array | np.ndarray:
        """Returns the index of each label."""
        if isinstance(y, jax.core.Tracer):
            return self._traced_indices(y)
        labels = read_labels(y)
        distinct, inverse = np.unique(labels, return_inverse=True)
        known = {label: index for index, label in enumerate(self.values)}
        indices = np.array([known.get(label, -1) for label in distinct.tolist()], np.int32)[inverse]
        if (indices < 0).any():
            row = int(np.argmax(indices < 0))
            raise ValueError(
                f"y has the label {labels[row].item()!r} in row {row}, which is not one of "
                f"the model's classes, {list(self.values)}."
            )
        return indices

    def _traced_indices(self, y: jax.Array) -> jax.Array:
        if self.dtype == "str":
            raise ValueError(
                f"y is a traced array of numbers, but the model's classes are {list(self.values)}. "
                "Pass the labels themselves, or trace model.forward on model.encode(x, y)."
            )
        check_has_rows("y", y.shape)
        matches = _vector(y)[:, None] == jnp.asarray(self.classes)
        # A traced label cannot be refused. Out of range, it makes the log density non-finite.
        return jnp.where(matches.any(axis=1), matches.argmax(axis=1), len(self.values))


def _warn_of_spellings(classes: list[str]) -> None:
    """Single letters may well differ by their case alone."""
    seen: dict[str, str] = {}
    for label in classes:
        plain = label.strip().casefold() if len(label.strip()) > 1 else label.strip()
        if label == "":
            frames.warn("y has empty labels, which count as a class. Drop rows that lack a label.")
        elif (first := seen.setdefault(plain, label)) != label:
            frames.warn(
                f"y has the labels {first!r} and {label!r}, which count as two classes. If they "
                "are one, spell them alike."
            )


def _own_order(y: Any) -> Any:
    """The categories of an ordered pandas, Polars or Arrow type, or None."""
    if frames.is_frame(y) and len(columns := frames.each_column(y)) == 1:
        y = columns[0]
    if getattr(dtype := getattr(y, "dtype", None), "ordered", False):
        return dtype.categories  # type: ignore[union-attr]
    if getattr(getattr(y, "type", None), "ordered", False) and hasattr(y, "dictionary"):
        return y.dictionary.to_pylist()
    if frames.is_series(y):
        series = nw.from_native(y, series_only=True)
        if series.dtype == nw.Enum:
            return list(series.dtype.categories)  # type: ignore[attr-defined]
        if nw.is_ordered_categorical(series):
            return series.cat.get_categories().to_list()
    return None


def _is_text(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "U"


def _vector(y: _Array) -> _Array:
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"y has shape {y.shape}, but must have one label for each row. "
            "Pass y.argmax(axis=1) for one-hot labels."
        )
    return y.reshape(len(y))


def read_labels(y: ArrayLike) -> np.ndarray:
    """Returns checked labels as a vector of strings, booleans or whole numbers."""
    labels = _vector(as_array("y", y))
    if labels.dtype.kind not in "biufU":
        labels = _from_objects(labels)
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == np.floor(labels))
        if not whole.all():
            row = int(np.argmin(whole))
            raise ValueError(
                f"y has {labels[row]} in row {row}, which is not a class label. Drop rows with "
                "missing labels, and use models.regression for continuous targets."
            )
    return labels


def _from_objects(labels: np.ndarray) -> np.ndarray:
    values = [label.decode() if isinstance(label, bytes) else label for label in labels]
    values = [str(x) if type(x).__name__ == "Interval" else x for x in values]  # From `pandas.cut`.
    kind: Any = str if any(isinstance(label, str) for label in values) else Real | np.bool_
    for row, label in enumerate(values):
        if not isinstance(label, kind) or isinstance(label, np.timedelta64):
            raise ValueError(
                f"y has {label!r} in row {row}. Labels must be all strings, or all booleans or "
                "whole numbers: convert them, and drop rows with missing labels."
            )
    return np.array(values)
