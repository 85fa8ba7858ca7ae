"""IVON as an optax transformation, for a training loop of your own.

Example:
    ::

        optimizer = bnn.optim.ivon(0.1, ess=len(x))
        state = optimizer.init(params)

        draw, noise = bnn.optim.sample(key, params, state)
        gradient = jax.grad(mean_loss)(draw, batch)
        updates, state = optimizer.update(gradient, state, params, noise=noise)
        params = optax.apply_updates(params, updates)
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn.core.noise import subkey
from numpyro_bnn.core.options import as_key, check_decay, check_positive

__all__ = ["IVONState", "ivon", "sample", "variance"]


class IVONState(NamedTuple):
    """The state of `ivon`. The posterior's precision is ``ess * (hessian + weight_decay)``."""

    count: jax.Array  # type: ignore[assignment]
    momentum: Any
    hessian: Any
    ess: jax.Array
    weight_decay: jax.Array


def ivon(
    learning_rate: Any,
    ess: float,
    *,
    hess_init: float = 1.0,
    beta1: float = 0.9,
    beta2: float = 0.99999,
    weight_decay: float = 1e-4,
    clip_radius: float | None = None,
    rescale_learning_rate: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """IVON as published (Shen et al. 2024), for exp(-ess (mean loss + weight_decay w'w / 2)).

    ``update`` takes the gradient of the mean loss, without a penalty, at a draw from `sample`, and
    that draw's ``noise``. For several draws, stack both on a first axis.

    Args:
        learning_rate: A number or a schedule.
        ess: The effective number of rows: N for the posterior, N / T for a tempered one.
        hess_init: The first curvature.
        beta1: The momentum's decay.
        beta2: The curvature's. It remembers about 1 / (1 - beta2) steps, so a shorter run keeps
            much of ``hess_init``: its variances are then chosen, and not learned.
        weight_decay: The prior's precision over ``ess``.
        clip_radius: Bounds each element of a step, before the learning rate.
        rescale_learning_rate: Whether to multiply it by ``hess_init + weight_decay``.
    """
    if not callable(learning_rate):
        check_positive("learning_rate", learning_rate)
    check_positive("ess", ess)
    check_positive("hess_init", hess_init)
    check_decay("beta1", beta1)
    check_decay("beta2", beta2)
    if not isinstance(weight_decay, int | float) or weight_decay != 0:
        check_positive("weight_decay", weight_decay)
    check_positive("clip_radius", clip_radius, optional=True)
    ess = 1.0 * ess  # A count of tokens can overflow an int32.
    radius = math.inf if clip_radius is None else clip_radius

    def init(params: Any) -> IVONState:
        zeros, hessian = optax.tree.zeros_like(params), optax.tree.full_like(params, hess_init)
        constants = jnp.asarray(ess, float), jnp.asarray(weight_decay, float)
        return IVONState(jnp.zeros((), jnp.int32), zeros, hessian, *constants)

    def update(
        gradient: Any, state: IVONState, params: Any = None, *, noise: Any = None, **_: Any
    ) -> tuple[Any, IVONState]:
        if params is None or noise is None:
            raise ValueError(
                "IVON's `update` needs `params`, and the `noise` that `optim.sample` returned with "
                "the draw at which the gradient was taken."
            )

        def over_draws(x: jax.Array, like: jax.Array) -> jax.Array:
            return x.mean(axis=0) if x.ndim > like.ndim else x

        def learn(old: jax.Array, gradient: jax.Array, noise: jax.Array) -> jax.Array:
            total = old + weight_decay
            change = (1 - beta2) * (over_draws(gradient * noise, old) * jnp.sqrt(ess * total) - old)
            return old + change + change**2 / (2 * total)

        hessian = jax.tree.map(learn, state.hessian, gradient, noise)
        gradient, count = jax.tree.map(over_draws, gradient, params), state.count + 1
        momentum = optax.tree.update_moment(gradient, state.momentum, beta1, 1)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        rate *= hess_init + weight_decay if rescale_learning_rate else 1

        def step(slope: jax.Array, mean: jax.Array, hessian: jax.Array) -> jax.Array:
            newton = (slope + weight_decay * mean) / (hessian + weight_decay)
            return -rate * jnp.clip(newton, -radius, radius)

        slopes = optax.tree.bias_correction(momentum, beta1, count)
        state = state._replace(count=count, momentum=momentum, hessian=hessian)
        return jax.tree.map(step, slopes, params, hessian), state

    return optax.GradientTransformationExtraArgs(init, update)


def variance(state: Any) -> Any:
    """The posterior variance of each parameter. ``state`` may be a chain's with IVON in it."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, IVONState))
    found = [node for node in nodes if isinstance(node, IVONState)]
    if len(found) != 1:
        raise ValueError(f"`state` must hold the state of one `optim.ivon`, but has {len(found)}.")
    (own,) = found
    return jax.tree.map(
        lambda h: (1 / (own.ess * (h + own.weight_decay))).astype(h.dtype), own.hessian
    )


def sample(rng_key: jax.Array, params: Any, state: Any) -> tuple[Any, Any]:
    """A draw from the posterior whose mean is ``params``, and its standard normal noise."""
    rng_key, (leaves, treedef) = as_key(rng_key), jax.tree.flatten(params)
    noise = [jax.random.normal(subkey(rng_key, i), x.shape, x.dtype) for i, x in enumerate(leaves)]
    noise = jax.lax.optimization_barrier(jax.tree.unflatten(treedef, noise))  # It has many users.
    return jax.tree.map(lambda m, v, e: m + jnp.sqrt(v) * e, params, variance(state), noise), noise
