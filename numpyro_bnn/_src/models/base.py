"""What the ready-made models share: standardised inputs, and their targets."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.models.tables.encoding import Encoding
from numpyro_bnn._src.models.tables.labels import Labels
from numpyro_bnn._src.models.tables.scalers import InputScaler, TargetScaler
from numpyro_bnn._src.models.tables.table import Table, check_same_length

# In standard deviations of y. Without it the likelihood of an interpolating model is unbounded.
NOISE_FLOOR = 0.001
_LARGEST_ROUNDING = 1e-3  # Of a feature, in its standard deviations.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TableModel(EncodedModel):
    """A model whose inputs are a table.

    Instances hash by identity. Their pytree leaves are the numbers that they took from the data.
    """

    inputs: Table
    x_scaler: InputScaler

    def __str__(self) -> str:
        return f"{self!r}\n{self.inputs}" if isinstance(self.inputs, Encoding) else repr(self)

    def encode(self, x: Any, y: Any = None) -> tuple[Any, ...]:
        frames.warn_of_indexes({"x": x, "y": y})
        x, y = super().encode(x, y)
        if y is not None:
            check_same_length(x, y)
        return x, y

    def encode_inputs(self, x: Any) -> Any:
        return self.x_scaler.shift(self.inputs.read(x))

    def as_numbers(self, x: Any) -> np.ndarray:
        features, dtype = self.inputs.read(x), jnp.result_type(float)
        errors = np.abs(features - features.astype(dtype)) * np.asarray(self.x_scaler.inverse_std)
        for feature in np.flatnonzero((errors > _LARGEST_ROUNDING).any(axis=0)):
            frames.warn(
                f"Column {self.inputs.features[feature]!r} lies so far from zero that an array of "
                f"{dtype} rounds away its differences. Subtract a constant from it before you "
                "build the model, or call `numpyro.enable_x64()`."
            )
        return self.inputs.as_numbers(x)

    def is_features(self, x: Any) -> bool:
        shape = (len(self.inputs.features),)
        is_matrix = isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.shape[1:] == shape
        return is_matrix and shape != (self.inputs.width,) and not self.inputs.is_numeric

    @property
    def coords(self) -> dict[str, list[Any]]:
        return {"feature": self.inputs.features}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LabelModel(TableModel):
    """A model whose targets are class labels."""

    labels: Labels

    @property
    def classes(self) -> np.ndarray:
        return self.labels.classes

    @property
    def coords(self) -> dict[str, list[Any]]:
        return super().coords | {"class": list(self.labels.values)}

    def encode_targets(self, y: Any) -> Any:
        return self.labels.indices(y)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NumberModel(TableModel):
    """A model whose targets are real numbers, which it observes in the user's units."""

    targets: Table
    y_scaler: TargetScaler

    @property
    def coords(self) -> dict[str, list[Any]]:
        return super().coords | dict.fromkeys(self._dims, self.targets.labels)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.targets.width,) if self.targets.width > 1 else ()

    @property
    def _dims(self) -> tuple[str, ...]:
        return ("output",) * len(self._shape)

    def encode_targets(self, y: Any) -> Any:
        y = self.targets.read(y)
        return y.reshape(len(y), *self._shape).astype(jnp.result_type(float))
