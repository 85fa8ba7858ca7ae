"""Reads a table of numbers, categories and dates, with gaps, as a matrix of features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.models.tables.cells import Cells
from numpyro_bnn._src.models.tables.columns import Column, Ignored, Number, choose_column, evened
from numpyro_bnn._src.models.tables.table import Table, as_array, check_has_rows, is_numbers

_MOST_LINES = 100  # Of a printed encoding. A longer one leaves out its plain numbers.


@dataclass(frozen=True, repr=False)
class Encoding(Table):
    """How each column of a model's inputs becomes features. Print it to see.

    Attributes:
        kinds: The kind of each column.
    """

    kinds: tuple[Column, ...] = ()

    @classmethod
    def of_inputs(cls, data: Any, *, for_kernel: bool = False) -> "Encoding":
        """Chooses the kinds from training data.

        A kernel has one lengthscale for all of a column, so there a skewed one is evened out. A
        lone column is left as the one axis of a curve or a series.
        """
        table = Table.of("x", data)
        layout = cls("x", table.row_shape, table.columns, True, (Number(),) * table.width)
        is_axis, evens = for_kernel and table.width == 1, for_kernel and table.width > 1
        if is_numbers(data) and not evens:
            gaps = np.any([np.isnan(x).any(axis=0) for x in layout._raw_parts(data)], axis=0)
            kinds: list[Column] = [Number(bool(x)) for x in gaps]
        else:
            pairs = list(zip(layout._cells(data), layout._places, strict=True))
            kinds = [choose_column(*pair, has_cycles=not is_axis) for pair in pairs]
            if evens:
                kinds = [evened(kind, *pair) for kind, pair in zip(kinds, pairs, strict=True)]
        return cls("x", table.row_shape, table.columns, True, tuple(kinds))

    def __repr__(self) -> str:
        lines = list(zip(map(str, self.labels), self.kinds, strict=True))
        if len(lines) > _MOST_LINES:
            lines = [(name, kind) for name, kind in lines if kind != Number()]
            lines.append((f"{self.width - len(lines):,} columns", Number()))
        width = max(len(name) for name, _ in lines)
        return "\n".join(f"{name:{width}}  {kind}" for name, kind in lines)

    @cached_property
    def features(self) -> list[str | int]:
        if self._is_plain:
            return self.labels
        pairs = zip(self.labels, self.kinds, strict=True)
        return [f"{label}{suffix}" for label, kind in pairs for suffix in kind.features]

    @cached_property
    def sources(self) -> np.ndarray:
        return np.repeat(range(self.width), [len(kind.features) for kind in self.kinds])

    @cached_property
    def is_indicator(self) -> np.ndarray:
        return np.array([bool(suffix) for kind in self.kinds for suffix in kind.features])

    @cached_property
    def _is_plain(self) -> bool:
        return set(self.kinds) == {Number()}

    @property
    def _places(self) -> list[str]:
        return [f"Column {label!r} of {self.argument}" for label in self.labels]

    def read(self, data: Any) -> Any:
        """Returns a (rows, features) matrix: checked float64 on the host, or a tracer."""
        if isinstance(data, jax.core.Tracer):
            return self._traced(data)
        if self._is_plain and is_numbers(data):
            return self._checked(self._flattened(as_array(self.argument, data)).astype(float))
        return self._checked(self._features(self._cells(data)))

    def as_numbers(self, data: Any) -> np.ndarray:
        if not self.is_numeric:
            return self.read(data)
        triples = zip(self.kinds, self._cells(data), self._places, strict=True)
        plain = [
            replace(kind, unit=None).read(own, where)[:, :1]
            if isinstance(kind, Number)
            else kind.read(own, where)
            for kind, own, where in triples
        ]
        return np.hstack(plain, dtype=float)

    @cached_property
    def is_numeric(self) -> bool:
        return all(isinstance(kind, Number | Ignored) for kind in self.kinds)

    def read_rows(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        self._check_shape(array.shape)
        matrix = self._flattened(np.asarray(array[rows], np.float64))
        matrix = matrix if self._is_plain else self._features([Cells(x) for x in matrix.T])
        return self._checked(matrix, rows)

    def _raw_parts(self, data: Any) -> Any:
        return Table(self.argument, self.row_shape, None, has_gaps=True).parts(data)

    def _cells(self, data: Any) -> list[Cells]:
        if frames.is_frame(data):
            return [Cells.of(column) for column in self._frame_columns(data)]
        if frames.is_series(data):
            check_has_rows(self.argument, (len(data),))
            self._check_shape((len(data),))
            return [Cells.of(data)]
        return [Cells.of(column) for column in self._flattened(as_array(self.argument, data)).T]

    def _features(self, cells: list[Cells]) -> np.ndarray:
        triples = zip(self.kinds, cells, self._places, strict=True)
        return np.hstack([kind.read(own, where) for kind, own, where in triples], dtype=float)

    def _checked(self, matrix: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        self._checked_finite(matrix, self.features, rows)
        for feature in np.flatnonzero(np.isnan(matrix).any(axis=0) & ~self.is_indicator):
            if not getattr(self.kinds[column := self.sources[feature]], "has_gaps", True):
                frames.warn(
                    f"{self._places[column]} has missing values, and had none in training. They "
                    "are read as its mean, so the predictions of those rows are too confident."
                )
        return matrix

    def _traced(self, data: jax.Array) -> jax.Array:
        """A table with text or dates is traced as its features."""
        if not self.is_numeric:
            if data.shape[1:] != (len(self.features),):
                raise ValueError(
                    f"{self.argument} is traced, but was built with text or dates, and so must be "
                    f"given as its {len(self.features)} features. `Predictor.encode` computes "
                    "them. Or trace `model.forward` on `model.encode_inputs(x)`."
                )
            return data
        matrix, features = super().read(data), []
        if self._is_plain:
            return matrix
        for x, kind in zip(matrix.T, self.kinds, strict=True):
            if isinstance(kind, Number):
                x = jax.numpy.arcsinh(x / kind.unit) if kind.unit else x
                features += [x, jax.numpy.isnan(x)][: 1 + kind.has_gaps]
            else:
                features.append(jax.numpy.zeros(len(x)))
        return jax.numpy.column_stack(features)
