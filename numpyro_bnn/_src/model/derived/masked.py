"""A model that takes one more argument, which says which rows of its likelihood count."""

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from numpyro_bnn._src.model.call import signature_of
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.enumeration.factors import STEP
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import unwrap, with_base
from numpyro_bnn._src.model.processes.joint import JointRows
from numpyro_bnn._src.types import Message, Model

_KEPT = "kept_rows"


class _mask_rows(handlers.substitute):
    """Unlike `mask`, this takes named sites only. As a `substitute` it reaches into a `scan`."""

    def __init__(self, sites: tuple[str, ...], kept: Any) -> None:
        super().__init__(substitute_fn=self._mask)
        self._sites, self._kept, self._is_in_process = sites, jnp.asarray(kept), False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "process":  # Its name lacks the prefix of any `scope`.
            self._is_in_process = any(name.endswith(msg["args"][0]) for name in self._sites)
        elif msg["type"] == "inspect" and self._is_in_process:  # An exact GP asks for its mask.
            handlers.mask(mask=self._kept).process_message(msg)
        super().process_message(msg)

    def _mask(self, site: Message) -> None:
        if site["type"] != "sample" or site["name"] not in self._sites:
            return
        fn, base, self._is_in_process = site["fn"], unwrap(site["fn"]), False
        if (step := site["infer"].get(STEP)) is not None:
            site["fn"] = fn.mask(self._kept[step])
        elif not isinstance(base, JointRows):
            shape = jnp.broadcast_shapes(jnp.shape(site["value"]), fn.shape())
            # An enumerated site adds axes to the distribution, and none to the observed value.
            ndim = jnp.ndim(site["value"]) if site["value"] is not None else len(shape)
            if ndim <= base.event_dim:
                raise ModelError(
                    f"One {type(base).__name__} covers all the rows of site {site['name']!r}, so "
                    "none can be left out. Give each row a distribution, or use `gp.marginal`."
                )
            is_whole = ndim == fn.event_dim
            ones = (1,) * (ndim - 1 - (base if is_whole else fn).event_dim)
            kept = numpyro.subsample(self._kept.reshape(-1, *ones), event_dim=0)
            site["fn"] = with_base(fn, base.mask(kept)) if is_whole else fn.mask(kept)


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
        with _mask_rows(self.sites, x[1]):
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
        with _mask_rows(sites, kwargs.pop(_KEPT)):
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
