"""Adam, with step sizes that follow each site's scale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.noise import fast_key
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position

LEARNING_RATE = 0.03
_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-12)


def decay(step: Any, num_steps: Any) -> jax.Array:
    """A factor that rises to 1 over the first 5% of a run, and falls to 0 along a cosine."""
    fraction = jnp.minimum((step + 0.5) / num_steps, 1.0)
    return jnp.minimum(20 * fraction, 1.0) * 0.5 * (1 + jnp.cos(jnp.pi * fraction))


def reach(value: jax.Array, scale: jax.Array) -> jax.Array:
    """The unit of a step. It grows with a value, so that a distant optimum can be reached."""
    return jnp.maximum(scale, 0.5 * jnp.abs(value))


def adam_init(position: Position) -> Any:
    """The state for `adam_update`."""
    return _ADAM.init(position)


def adam_update(
    position: Position, gradient: Position, moments: Any, scales: Position, rate: Any
) -> tuple[Position, Any]:
    """One step of Adam, of about ``rate`` times each value's `reach`."""
    gradient = jax.tree.map(lambda g: jnp.clip(jnp.nan_to_num(g), -1e18, 1e18), gradient)
    direction, moments = _ADAM.update(gradient, moments)
    scales = {name: scales[name] for name in position}
    moved = jax.tree.map(lambda x, d, s: x - rate * reach(x, s) * d, position, direction, scales)
    return moved, moments


class Descent(NamedTuple):
    """A minimisation of a target's energy.

    Attributes:
        held: Values of the sites that do not move.
        jacobian: Whether the energy is that of the unconstrained coordinates.
    """

    target: Target
    held: Position
    scales: Position
    learning_rate: Any
    num_steps: Any
    jacobian: bool


class DescentState(NamedTuple):
    position: Position
    moments: Any
    rng_key: jax.Array


@compiled
def descent_init(rng_key: jax.Array, position: Position) -> DescentState:
    """The state from which `descent_step` starts."""
    return DescentState(position, adam_init(position), fast_key(rng_key))


def descent_step(descent: Descent, state: DescentState) -> tuple[DescentState, jax.Array]:
    """One minibatch step. Its record is the energy before it."""
    target, step = descent.target, state.moments.count
    batch = target.draw_batch(state.rng_key, step)
    energy, gradient = jax.value_and_grad(
        lambda position: target.energy(descent.held | position, batch, jacobian=descent.jacobian)
    )(state.position)
    rate = descent.learning_rate * decay(step, descent.num_steps)
    position, moments = adam_update(state.position, gradient, state.moments, descent.scales, rate)
    return DescentState(position, moments, state.rng_key), energy
