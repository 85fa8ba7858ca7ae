"""`Moments`: what a predictor gives."""

import collections
import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, is_circular
from numpyro_bnn._src.posterior.evaluation import mixture


class Moments(Mapping):
    """The JAX arrays that a `Predictor` gives. Read them as attributes, or by name as from a dict.

    Their shapes and meanings are those of a `Prediction`. In an exported program they are a dict.

    Args:
        arrays: The arrays by name.

    Attributes:
        mean: The predictive mean.
        std: The predictive standard deviation, which includes the observation noise.
        epistemic_std: The standard deviation of ``means`` over the draws.
        means: The site's mean under each draw, with the draws on the first axis.
        probs: For classes only, the probability of each, on a last axis.
    """

    def __init__(self, arrays: Any) -> None:
        vars(self).update(arrays)

    def __getitem__(self, name: str) -> jax.Array:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A predictor of this site gives {list(self)}, and no `{name}`.")

    def __repr__(self) -> str:
        return f"Moments({', '.join(f'{name} {jnp.shape(x)}' for name, x in self.items())})"


jax.tree_util.register_pytree_node(
    Moments,
    lambda moments: (tuple(moments.values()), tuple(moments)),
    lambda names, arrays: Moments(zip(names, arrays, strict=True)),
)
# JAX's public way needs the class where the program is loaded too. An ordered dict is flattened
# alike, and every process knows it. Without this entry, export `dict` of the result.
with contextlib.suppress(ImportError, AttributeError, KeyError):
    _registry = importlib.import_module("jax._src.export._export").serialization_registry
    _registry[Moments] = _registry[collections.OrderedDict]


def moments_of(parts: list[dist.Distribution], shape: tuple[int, ...]) -> Moments:
    """Those of the equal mixture of some stacks of distributions."""
    pairs = [mixture.moments(part, shape) for part in parts]
    means, variances = (jnp.concatenate(xs) for xs in zip(*pairs, strict=True))
    mean = means.mean(axis=0)
    offsets = means - mean
    if is_circular(jax.tree.map(lambda x: x[0], parts[0])):
        mean = jnp.arctan2(jnp.sin(means).mean(axis=0), jnp.cos(means).mean(axis=0))
        offsets = mixture.wrapped(means - mean)
    between = jnp.where(jnp.isinf(mean), jnp.inf, jnp.mean(offsets**2, axis=0))
    found = {"mean": mean, "std": _root(between + variances.mean(axis=0))}
    found |= {"epistemic_std": _root(between), "means": means}
    if isinstance(parts[0], CATEGORICAL + BERNOULLI):
        logs = jnp.concatenate([mixture.class_log_probs(part, shape) for part in parts])
        found["probs"] = jnp.exp(logs).mean(axis=0)
    return Moments(found)


def _root(variance: jax.Array) -> jax.Array:
    """With a gradient of zero at zero. XLA may round the two tests apart, so both give near 0."""
    is_zero, least = variance == 0, jnp.finfo(variance.dtype).tiny
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, least, variance)))
