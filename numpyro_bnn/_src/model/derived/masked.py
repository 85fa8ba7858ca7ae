"""A model that takes one more argument, which says which rows of its likelihood count."""

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.model.call import signature_of
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.weighting.rows import mask_rows
from numpyro_bnn._src.types import Model

_KEPT = "kept_rows"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _MaskedEncoded(EncodedModel):
    """Its first argument is the pair of the inputs and the mask."""

    model: Any
    sites: tuple[str, ...] = field(metadata={"static": True})

    def __call__(self, x: Any, y: Any = None, *rest: Any) -> Any:
        return self.run(x, y, *rest)

    def encode(self, x: Any, y: Any = None, *rest: Any) -> tuple[Any, ...]:
        inputs, *others = self.model.encode(x[0], y, *rest)
        return (inputs, x[1]), *others

    def encode_inputs(self, x: Any) -> Any:
        return self.encode(x)[0]

    def encode_targets(self, y: Any) -> Any:
        return self.model.encode_targets(y)

    def forward(self, x: Any, y: Any = None, *rest: Any) -> Any:
        with mask_rows(self.sites, x[1]):
            return self.model.forward(x[0], y, *rest)

    @property
    def has_latent_scales(self) -> bool:
        return self.model.has_latent_scales

    @property
    def learns_prior(self) -> bool:
        return self.model.learns_prior

    @property
    def learns_temperature(self) -> bool:
        return self.model.learns_temperature


def masked(model: Model, sites: tuple[str, ...]) -> Model:
    """The model whose named sites count only in the rows that `with_mask` gives it."""
    if isinstance(model, EncodedModel):
        return _MaskedEncoded(model, sites)

    @functools.wraps(model, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with mask_rows(sites, kwargs.pop(_KEPT)):
            return model(*args, **kwargs)

    if (signature := signature_of(model)) is not None:
        added = inspect.Parameter(_KEPT, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*signature.parameters.values(), added], key=lambda x: x.kind)
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper


def with_mask(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], kept: np.ndarray
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for a model from `masked`."""
    if isinstance(model, EncodedModel):
        return ((args[0], kept), *args[1:]), kwargs
    return args, kwargs | {_KEPT: kept}


def mask_name(model: Model) -> str:
    """The name of that mask among a call's arrays."""
    return "x[1]" if isinstance(model, EncodedModel) else _KEPT
