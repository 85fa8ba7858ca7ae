"""A model whose priors' scales are multiplied by factors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import AffineTransform

from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.families import parameters, unwrap, with_base
from numpyro_bnn._src.types import Array, Message, Model

LOCATION_SCALE = (
    dist.Normal,
    dist.Laplace,
    dist.StudentT,
    dist.Cauchy,
    dist.Logistic,
    dist.SoftLaplace,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rescaled:
    """A NumPyro model, and a pytree: a new ``alpha`` needs no new compile.

    Attributes:
        alpha: One factor for all the ``sites``, or a vector with one for each.
    """

    model: Any
    alpha: Any
    sites: tuple[str, ...] = field(metadata={"static": True})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._handler():
            return self.model(*args, **kwargs)

    @property
    def __wrapped__(self) -> Model:
        """Gives `inspect.signature` the model's own arguments."""
        return self.model

    def _handler(self) -> Any:
        # Unlike a handler of our own, `substitute` also reaches the sites inside NumPyro's `scan`.
        return handlers.substitute(substitute_fn=self._rescale)

    def _rescale(self, site: Message) -> None:
        if site["type"] != "sample" or site["name"] not in self.sites or site["is_observed"]:
            return
        old = unwrap(site["fn"])
        alpha = self.alpha[self.sites.index(site["name"])] if np.ndim(self.alpha) else self.alpha
        site["fn"] = with_base(site["fn"], new := widened(old, alpha))
        start = site["infer"].get("init")
        if callable(start) and isinstance(new, LOCATION_SCALE):
            site["infer"] = site["infer"] | {"init": partial(_start, start, new.loc, new.scale)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RescaledEncoded(Rescaled, EncodedModel):
    """`Rescaled` for a model that translates its user's data."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def encode(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.model.encode(*args, **kwargs)

    def encode_argument(self, name: str, value: Any) -> Any:
        return self.model.encode_argument(name, value)

    def without_targets(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.model.without_targets(*args, **kwargs)

    def encode_inputs(self, x: Any) -> Any:
        return self.model.encode_inputs(x)

    def encode_targets(self, y: Any) -> Any:
        return self.model.encode_targets(y)

    def forward(self, *args: Any) -> Any:
        with self._handler():
            return self.model.forward(*args)

    @property
    def classes(self) -> np.ndarray | None:
        return self.model.classes

    @property
    def coords(self) -> dict[str, list[Any]]:
        return self.model.coords


def original(model: Model) -> Model:
    """The model under any rescaling."""
    return original(model.model) if isinstance(model, Rescaled) else model


def factors(model: Model) -> dict[str, float]:
    """What multiplies the prior scale of each site that is rescaled."""
    if not isinstance(model, Rescaled):
        return {}
    own, inner = np.broadcast_to(model.alpha, len(model.sites)), factors(model.model)
    return inner | {n: float(x) * inner.get(n, 1.0) for n, x in zip(model.sites, own, strict=True)}


def rescaled(model: Model, more: Mapping[str, float]) -> Model:
    """The model under one wrapper, which has any factors of its own times ``more``."""
    total = factors(model)
    total |= {name: x * total.get(name, 1.0) for name, x in more.items()}
    wrapper = RescaledEncoded if isinstance(model, EncodedModel) else Rescaled
    alpha = np.array(list(total.values()), jnp.result_type(float))
    return wrapper(original(model), alpha, tuple(total))


def widened(base: dist.Distribution, alpha: Any) -> Any:
    """An unwrapped location-scale distribution with ``alpha`` times its scale; else None."""
    if type(base) in LOCATION_SCALE:
        return type(base)(**parameters(base) | {"scale": alpha * base.scale})
    if type(base) is dist.MultivariateNormal:
        return dist.MultivariateNormal(base.loc, scale_tril=alpha * base.scale_tril)
    if type(base) is dist.TransformedDistribution:
        inner = widened(unwrap(base.base_dist), alpha)
        if inner is not None and all(isinstance(t, AffineTransform) for t in base.transforms):
            return type(base)(with_base(base.base_dist, inner), base.transforms)
    return None


def _start(start: Callable[[jax.Array], Any], loc: Array, scale: Array, rng_key: jax.Array) -> Any:
    """A layer's starting value, drawn in if the new prior is narrower than it."""
    offset = start(rng_key) - loc
    return loc + offset / jnp.maximum(jnp.sqrt(jnp.mean((offset / scale) ** 2)), 1)
