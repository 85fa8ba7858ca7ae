"""The interface of models that translate a user's data before they read it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from numpyro_bnn._src.runtime.sources import is_rows


class EncodedModel(ABC):
    """A NumPyro model ``model(x, y=None)`` that takes data as its user has it.

    Inference encodes the data once, on the host, and then traces only `forward`. Subclasses are
    pytrees whose leaves are the numbers taken from the data, so that a model built from new data
    of the same shape needs no new compile. They may take further arguments after ``y``.

    Attributes:
        is_ordered: Whether the classes have an order.
        is_censored: Whether the argument after ``y`` says which targets are exact, and not bounds.
    """

    is_ordered = False
    is_censored = False

    def __call__(self, x: Any, y: Any = None) -> Any:
        return self.run(x, y)

    def run(self, *args: Any) -> Any:
        """Encodes the arguments, and runs `forward` on them."""
        x, *rest = self.encode(*args)
        return self.forward(np.asarray(x) if is_rows(x) else x, *rest)

    def encode(self, x: Any, y: Any = None) -> tuple[Any, ...]:
        """Returns the arguments of `forward`."""
        return self.encode_inputs(x), None if y is None else self.encode_targets(y)

    def encode_argument(self, name: str, value: Any) -> Any:
        """Returns the named one of them."""
        return self.encode_inputs(value) if name == "x" else self.encode_targets(value)

    def without_targets(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The arguments that a prediction reads, of those that a user has given."""
        return args[:1] or (kwargs.get("x"),)

    def as_numbers(self, x: Any) -> np.ndarray:
        """Returns ``x`` as the numbers that `encode_inputs` takes while they are traced."""
        return np.asarray(x, float)

    def is_features(self, x: Any) -> bool:
        """Whether ``x`` is an array from `as_numbers`, and could not be a user's own inputs."""
        return False

    @abstractmethod
    def encode_inputs(self, x: Any) -> Any:
        """Returns ``x`` as a numeric array or `Rows`, rows first."""

    @abstractmethod
    def encode_targets(self, y: Any) -> Any:
        """Returns ``y`` as the observed site takes it: class indices, or numbers in y's units."""

    @abstractmethod
    def forward(self, x: Any, y: Any = None) -> Any:
        """The NumPyro model of encoded data."""

    @property
    def classes(self) -> np.ndarray | None:
        """The user's label for each class index, or None if the targets are not classes."""
        return None

    @property
    def has_latent_scales(self) -> bool:
        """Whether it is a network whose scales `fit` should sample along with the weights."""
        return False

    @property
    def learns_prior(self) -> bool:
        """Whether `fit` learns the scales of its prior unasked."""
        return False

    @property
    def learns_temperature(self) -> bool:
        """Whether `fit` learns T if it is given neither a temperature nor a method."""
        return False

    @property
    def coords(self) -> dict[str, list[Any]]:
        """Labels along the axes that sites name with ``infer={"dims": ...}``."""
        return {}
