"""IVON (Shen et al. 2024): natural-gradient VI with a diagonal Gaussian.

The state is a mean m and a precision S, which is ess (h + delta) in the paper's terms. The prior is
part of the energy U, so it can be any. With z = m + e / sqrt(S) and rho = 1 - beta2, a step is

    x = rho (grad U(z) e / sqrt(S) - e^2)
    S <- S (1 + x + x^2 / 2)
    m <- m - rate momentum / S

It has e^2 where the paper has its mean 1, which removes all noise at a Gaussian target.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from numpyro_bnn.core import descent
from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.noise import normal_like
from numpyro_bnn.core.options import check_fraction, check_positive
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Batch, Position
from numpyro_bnn.linalg import Diagonal, Gaussian

_PAIRS_UP_TO = 20_000
_BETA1 = 0.9


class Estimate(NamedTuple):
    """What one minibatch says.

    Attributes:
        gradient: Of the expected energy, in the mean and in the ``param`` sites.
        probe: From two opposite draws, the curvature over the precision, less 1. From one draw,
            its noise, with which the update finds that ratio.
        response: The squared length of the gradient's response to the noise, in whitened units.
    """

    gradient: Position
    probe: Position
    response: jax.Array


class IVONState(NamedTuple):
    mean: Position
    precision: Position
    momentum: Position
    average: Position | None
    roughness: jax.Array
    params: Position
    moments: Any
    scales: Position
    step: jax.Array
    skipped: jax.Array


@dataclass(frozen=True)
class IVON:
    """The rule under `AutoIVON`, which describes its options."""

    learning_rate: float = 3.0
    beta2: float | None = None
    init_scale: float | None = None
    antithetic: bool | None = None

    def __post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)
        check_positive("init_scale", self.init_scale, optional=True)
        if self.beta2 is not None:
            check_fraction("beta2", self.beta2)

    def _pairs(self, mean: Position) -> bool:
        is_small = sum(x.size for x in mean.values()) <= _PAIRS_UP_TO
        return is_small if self.antithetic is None else self.antithetic

    @compiled
    def initial_scale(self, target: Target, mean: Position) -> Position:
        """The standard deviations to start from."""
        scales = target.step_scales()
        return {n: jnp.full_like(x, self.init_scale or 0.1 * scales[n]) for n, x in mean.items()}

    @compiled
    def init(self, target: Target, mean: Position, scale: Position, params: Position) -> IVONState:
        """The state at a mean and standard deviations."""
        return IVONState(
            mean=mean,
            precision=jax.tree.map(lambda x: x**-2, scale),
            momentum=optax.tree.zeros_like(mean),
            average=mean if self._pairs(mean) else None,
            roughness=jnp.zeros(()),
            params=params,
            moments=descent.adam_init(params),
            scales=target.step_scales(),
            step=jnp.zeros((), int),
            skipped=jnp.zeros((), int),
        )

    def estimate(
        self,
        target: Target,
        mean: Position,
        scale: Position,
        params: Position,
        batch: Batch,
        rng_key: jax.Array,
    ) -> tuple[jax.Array, Estimate]:
        """The negative ELBO and its natural gradient, on one minibatch."""
        noise = jax.lax.optimization_barrier(normal_like(rng_key, mean))  # It has several users.

        def evaluate(sign: Any) -> tuple[jax.Array, Position]:
            z = jax.tree.map(lambda m, s, e: m + sign * s * e, mean, scale, noise)
            return jax.value_and_grad(target.energy)(params | z, batch)

        if self._pairs(mean):
            # Opposite draws on one batch: its noise cancels from the curvature.
            energies, both = jax.vmap(evaluate)(jnp.array([1.0, -1.0]))
            energy, gradient = energies.mean(), jax.tree.map(lambda g: g.mean(axis=0), both)
            whitened = {n: s * (both[n][0] - both[n][1]) / 2 for n, s in scale.items()}
            response = optax.tree.norm(whitened, squared=True)
            probe = jax.tree.map(lambda y, e: (y - e) * e, whitened, noise)
        else:
            energy, gradient = evaluate(1.0)
            gradient |= {name: gradient[name] - noise[name] / s for name, s in scale.items()}
            probe, response = noise, jnp.zeros(())
        log_q = sum(-jnp.sum(jnp.log(s) + 0.5 * noise[n] ** 2) for n, s in scale.items())
        log_q -= 0.5 * np.log(2 * np.pi) * target.layout.size
        return energy + log_q, Estimate(gradient, probe, response)

    def update(self, state: IVONState, estimate: Estimate, num_steps: Any) -> IVONState:
        """One step of a run of ``num_steps``. An estimate that is not finite is passed over."""
        step, size = state.step, sum(x.size for x in state.mean.values())
        gradient = {name: estimate.gradient[name] for name in state.mean}
        surprise = jax.tree.map(
            lambda g, u, s: (g - u) * jax.lax.rsqrt(s), gradient, state.momentum, state.precision
        )
        # Less the momentum, a steep slope no longer drowns what one draw says of the curvature.
        pairs = self._pairs(state.mean)
        excess = estimate.probe if pairs else jax.tree.map(jnp.multiply, surprise, estimate.probe)
        # This bounds the largest squared eigenvalue of the whitened Hessian, and holds the
        # minibatch noise too. Its root is what a rate must be small against.
        roughness = optax.tree.norm(surprise, squared=True) + jnp.maximum(estimate.response, size)
        ok = jnp.isfinite(roughness)
        roughness = jnp.where(ok, roughness, state.roughness + size)
        rho = self._rho(step, num_steps)
        # Once settled the rate must not follow single batches, or it would weigh rows unevenly.
        is_early = step < 0.3 * num_steps
        smooth = state.roughness + jnp.where(is_early, 0.1, rho) * (roughness - state.roughness)
        bound = jnp.maximum(smooth, jnp.where(is_early, 0.5, 0.01) * roughness)
        schedule = descent.decay(step, num_steps) * ok
        rate = self.learning_rate * schedule / jnp.sqrt(bound)

        def learn(precision: jax.Array, excess: jax.Array) -> jax.Array:
            x = jnp.where(ok, jnp.clip(rho * excess, -1, 1), 0.0)
            return precision * (1 + x + 0.5 * x**2)

        def move(mean: jax.Array, momentum: jax.Array, precision: jax.Array, scale: Any) -> Any:
            limit = 0.2 * descent.reach(mean, scale)
            newton = momentum / ((1 - _BETA1 ** (step + 1)) * precision)
            return mean - jnp.clip(rate * newton, -limit, limit)

        precision = jax.tree.map(learn, state.precision, excess)
        momentum = jax.tree.map(
            lambda u, g: jnp.where(ok, _BETA1 * u + (1 - _BETA1) * g, u), state.momentum, gradient
        )
        scales = {name: state.scales[name] for name in state.mean}
        mean = jax.tree.map(move, state.mean, momentum, precision, scales)
        average = state.average
        if average is not None:  # The run ends on the average of its second half.
            weight = 1 / jnp.maximum(step + 1 - num_steps // 2, 1)
            average = jax.tree.map(lambda a, m: a + weight * (m - a), average, mean)
            mean = optax.tree.where(step + 1 >= num_steps, average, mean)
        params, moments = descent.adam_update(
            state.params,
            {name: estimate.gradient[name] for name in state.params},
            state.moments,
            state.scales,
            descent.LEARNING_RATE * schedule,
        )
        return IVONState(
            mean, precision, momentum, average, smooth, params, moments, state.scales, step + 1,
            state.skipped + ~ok,
        )  # fmt: skip

    def _rho(self, step: jax.Array, num_steps: Any) -> Any:
        """1 - beta2: first fast enough to forget the start, then an average over the rest."""
        if self.beta2 is not None:
            return 1 - self.beta2
        return 1 / (jnp.maximum(num_steps / 60, 10) + jnp.maximum(step - num_steps / 2, 0) / 2)


def default_num_steps(target: Target) -> int:
    """At least 30 epochs. A small model gets up to 4,000, to average minibatch noise away."""
    per_epoch, size = target.batches_per_epoch, target.layout.size
    step_cost = size * max(target.num_observations / per_epoch, 32)
    affordable = min(4000 * per_epoch, 2e9 / step_cost, 200_000)
    return int(max(4000, affordable, min(30 * per_epoch, 200_000)))


@compiled
def to_gaussian(target: Target, mean: Position, precision: Position) -> Gaussian:
    """The fitted Gaussian."""
    return Gaussian(target.layout.ravel(mean), Diagonal(target.layout.ravel(precision)))
