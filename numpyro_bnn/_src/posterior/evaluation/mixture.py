"""Compiled summaries of an equal mixture of distributions, stacked on their first axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_bnn._src.model.families import (
    BERNOULLI,
    CATEGORICAL,
    castable,
    draw,
    has_outputs,
    is_circular,
    parameters,
)
from numpyro_bnn._src.model.families.cdfs import cdf, invert, typical_value
from numpyro_bnn._src.model.families.censored import right_censored
from numpyro_bnn._src.model.families.moments import mean_and_variance
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.posterior.evaluation.chunks import each_key
from numpyro_bnn._src.runtime.compiled import compiled

Shape = tuple[int, ...]

#: Continuous families whose own ``cdf`` holds for any value.
WITH_CDF = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy)
MOMENT_DRAWS, _DRAWS_A_ROUND = 1024, 8  # Of each component, where nothing else gives its moments.


def num_classes(stacked: dist.Distribution) -> int | None:
    """The number of classes, if these are classes."""
    if isinstance(stacked, CATEGORICAL):
        return jax.tree.leaves(stacked)[0].shape[-1]
    return 2 if isinstance(stacked, BERNOULLI) else None


def _expanded(base: dist.Distribution, shape: Shape) -> Any:
    return base.expand(shape[: len(shape) - base.event_dim])


@compiled
def log_probs(stacked: dist.Distribution, values: Any) -> jax.Array:
    """Each component's log density of each element of its value. One value may serve them all."""
    shared = len(values) == 1
    log_prob = jax.vmap(
        lambda base, x: base.log_prob(castable(base, x)), (0, None if shared else 0)
    )
    return log_prob(stacked, values[0] if shared else values)


def log_probs_of(stacked: dist.Distribution, shape: Shape, values: Any) -> jax.Array:
    """`log_probs`, with the arguments of the other summaries."""
    return log_probs(stacked, values)


@compiled
def sample(
    stacked: dist.Distribution, shape: Shape, rng_key: jax.Array, repeats: int = 1
) -> jax.Array:
    """``repeats`` draws from each component, under one key or one for each."""
    keys = each_key(rng_key, len(jax.tree.leaves(stacked)[0]))
    draws = jax.vmap(lambda base, key: draw(_expanded(base, shape), key, (repeats,)))(stacked, keys)
    return draws.reshape(-1, *shape)


@compiled
def class_log_probs(stacked: dist.Distribution, shape: Shape) -> jax.Array:
    """Each component's log probabilities, with the classes on a last axis."""

    def one(base: dist.Distribution) -> jax.Array:
        logits = jnp.asarray(base.logits, float)
        if isinstance(base, BERNOULLI):
            logits = jnp.stack([jnp.zeros_like(logits), logits], axis=-1)
        return jnp.broadcast_to(jax.nn.log_softmax(logits), (*shape, logits.shape[-1]))

    return jax.vmap(one)(stacked)


@compiled
def moments(stacked: dist.Distribution, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Each component's mean and variance. Those of a Categorical are of its one-hot vector."""
    if isinstance(stacked, CATEGORICAL):
        probs = jnp.exp(class_log_probs(stacked, shape))
        return probs, probs * (1 - probs)

    def one(base: dist.Distribution) -> tuple[jax.Array, jax.Array]:
        try:
            mean, variance = mean_and_variance(base)
        except NotImplementedError:
            mean, variance = _moments_of_draws(base, shape)
        return jnp.broadcast_to(1.0 * mean, shape), jnp.broadcast_to(1.0 * variance, shape)

    return jax.vmap(one)(stacked)


def has_moments(stacked: dist.Distribution) -> bool:
    """Whether `moments` needs no draws."""
    return isinstance(stacked, WITH_CDF + CATEGORICAL) or _is_known(mean_and_variance, stacked)


def has_cdf(stacked: dist.Distribution, shape: Shape) -> bool:
    """Whether `quantiles` can invert the distribution function."""
    return isinstance(stacked, WITH_CDF) or _is_known(lambda x: cdf(x, jnp.zeros(shape)), stacked)


def _is_known(fn: Callable[[Any], Any], stacked: dist.Distribution) -> bool:
    try:
        jax.eval_shape(jax.vmap(fn), stacked)
    except NotImplementedError:
        return False
    return True


def has_common_draws(stacked: dist.Distribution) -> bool:
    """Whether every element can be drawn with the same random numbers, so equal ones agree."""
    return has_outputs(stacked)


def _common_draws(base: Any, shape: Shape, rng_key: jax.Array, count: int) -> jax.Array:
    if not has_common_draws(base):
        return draw(_expanded(base, shape), rng_key, (count,))
    batch_shape = shape[: len(shape) - base.event_dim]

    def by_element(name: str, x: Any) -> jax.Array:
        own = jnp.shape(x)[jnp.ndim(x) - base.arg_constraints[name].event_dim :]
        return jnp.broadcast_to(x, batch_shape + own).reshape(-1, *own)

    each = {name: by_element(name, x) for name, x in parameters(base).items()}
    draws = jax.vmap(lambda own: draw(type(base)(**own), rng_key, (count,)), out_axes=1)(each)
    return draws.reshape(count, *shape)


def wrapped(angle: Any) -> Any:
    """The same angle between -pi and pi."""
    return (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi


def _moments_of_draws(base: dist.Distribution, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """All components take the same random numbers, so that their means differ by no noise."""

    def draws(number: Any) -> jax.Array:
        return _common_draws(base, shape, fixed_key(number), _DRAWS_A_ROUND).astype(float)

    origin = jnp.broadcast_to(base.mean, shape) if is_circular(base) else draws(0).mean(axis=0)

    def add(number: jax.Array, totals: jax.Array) -> jax.Array:
        offsets = draws(number) - origin
        offsets = wrapped(offsets) if is_circular(base) else offsets
        return totals + jnp.stack([offsets, offsets**2]).sum(axis=1) / MOMENT_DRAWS

    rounds = MOMENT_DRAWS // _DRAWS_A_ROUND
    first, second = jax.lax.fori_loop(0, rounds, add, jnp.zeros((2, *shape)))
    return origin + first, jnp.maximum(second - first**2, 0)


@compiled
def quantiles(stacked: dist.Distribution, shape: Shape, levels: Any) -> jax.Array:
    """The quantiles of each entry of the mixture, by inverting its distribution function."""
    starts = jax.vmap(lambda base: jnp.broadcast_to(typical_value(base), shape))(stacked)
    start, is_discrete = starts.astype(float).mean(axis=0), _is_discrete(stacked)
    of_mixture = partial(_cdf, stacked, shape)
    return jax.lax.map(lambda level: invert(of_mixture, level, start, is_discrete), levels)


@compiled
def cdfs(stacked: dist.Distribution, shape: Shape, values: Any) -> jax.Array:
    """The mixture's distribution function at each of some values of that shape."""
    return jax.lax.map(partial(_cdf, stacked, shape), values)


def _cdf(stacked: dist.Distribution, shape: Shape, value: jax.Array) -> jax.Array:
    return jax.vmap(lambda base: jnp.broadcast_to(cdf(base, value), shape))(stacked).mean(0)


@compiled
def with_censoring(stacked: dist.Distribution, censored: Any) -> Any:
    """Each component with these marks of censoring, in the place of any that it has."""

    def one(base: Any) -> Any:
        inner = base.base_dist if isinstance(base, dist.RightCensoredDistribution) else base
        return right_censored(inner, censored)

    return jax.vmap(one)(stacked)


def _is_discrete(stacked: dist.Distribution) -> bool:
    return jax.tree.map(lambda x: x[0], stacked).support.is_discrete


@compiled
def quantiles_of_draws(
    stacked: dist.Distribution, shape: Shape, levels: Any, repeats: int
) -> jax.Array:
    """`quantiles` from ``repeats`` draws of each component."""
    if isinstance(stacked, dist.Delta):
        draws = sample(stacked, shape, fixed_key())
    else:
        keys = each_key(fixed_key(), len(jax.tree.leaves(stacked)[0]))
        draws = jax.vmap(lambda base, key: _common_draws(base, shape, key, repeats))(stacked, keys)
    draws = draws.reshape(-1, *shape).astype(float)
    return jnp.quantile(draws, levels, axis=0, method="nearest")
