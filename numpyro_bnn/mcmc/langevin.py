"""Stochastic-gradient Langevin dynamics that tunes itself.

With step size e, preconditioner M = L L' and noise n, a step is

    z <- z - e M grad U(z) + sqrt(e / 2) L (n_previous + n).

Sharing each noise between two steps (Leimkuhler and Matthews) costs nothing, and makes the
variance of a Gaussian target exact at any stable step size. Warm-up starts with Adam and then
tunes M and e; both are fixed afterwards, so no correction term is needed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn.core import descent, noise
from numpyro_bnn.core.dependence import prior_scale_sites
from numpyro_bnn.core.options import check_count, check_positive
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position
from numpyro_bnn.mcmc import preconditioner
from numpyro_bnn.mcmc.preconditioner import Limits, times

_SMALL = 64  # Up to this many values: a dense preconditioner, and control variates.
_GAUSSIAN_NOISE = 10_000  # Above it: noise of -1 and 1, which keeps the first weak order.
_STIFFNESS = 0.4  # The step size times the largest curvature. The chain is stable below 2.
_ADAM_SHARE = 0.4
_TUNINGS = 16


class Anchor(NamedTuple):
    """A point and the gradient there on all the data, which make a control variate."""

    point: Position
    gradient: Position


class SGLDState(NamedTuple):
    """The state of an SGLD chain.

    Attributes:
        minibatch_energy: The energy of the last minibatch. It is too noisy to serve as ``lp``.
        diverging: Whether the last transition blew up, and was undone.
        stiffness: The step size times the largest curvature, when last measured.
        excess_variance: The fraction by which minibatch noise inflates the variance.
        center: A running mean of the position, where the next anchor goes.
        safe: The last position from which a whole transition went well.
        energy_noise: How much the energy changes from one step to the next.
    """

    i: jax.Array
    z: Position
    minibatch_energy: jax.Array
    diverging: jax.Array
    step_size: jax.Array
    stiffness: jax.Array
    excess_variance: jax.Array
    root: Any
    anchor: Anchor | None
    last_noise: Any
    moments: Any
    scales: Position
    center: Position | None
    safe: Position
    energy_noise: jax.Array
    batch_key: jax.Array
    rng_key: jax.Array


@dataclass(frozen=True)
class Langevin:
    """The `Sampler` under `SGLD`, which describes its options.

    Attributes:
        learns_params: Whether ``z`` holds the ``param`` sites too. Adam then moves them along the
            chain's gradients, which maximises the evidence (stochastic EM).
    """

    steps_per_sample: int
    step_size: float | None = None
    precondition: bool = True
    max_excess_variance: float = 0.1
    warm_start: bool = True
    learns_params: bool = False

    stats = ("diverging", "minibatch_energy", "step_size", "stiffness", "excess_variance")

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)
        check_positive("step_size", self.step_size, optional=True)
        check_positive("max_excess_variance", self.max_excess_variance)

    def init(self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int) -> SGLDState:
        noise_key, batch_key = noise.subkeys(noise.subkey(rng_key), 2)
        scales, latent = target.step_scales(), _latent(target, z)
        is_small, zero = target.layout.size <= _SMALL, jnp.zeros(())
        anchored = is_small and target.batching is not None
        start = {name: 0.1 * scales[name] if self.precondition else 1.0 for name in latent}
        return SGLDState(
            i=jnp.zeros((), int),
            z=z,
            minibatch_energy=zero,
            diverging=jnp.zeros((), bool),
            step_size=zero + (self.step_size or 1.0),
            stiffness=zero,
            excess_variance=zero,
            root=preconditioner.initial_root(latent, start, dense=is_small and self.precondition),
            anchor=Anchor(z, optax.tree.zeros_like(z)) if anchored else None,
            last_noise=_draw_noise(noise_key, latent, ()),
            moments=descent.adam_init(z),
            scales=scales,
            center=latent if anchored else None,
            safe=z,
            energy_noise=zero + jnp.inf,
            batch_key=batch_key,
            rng_key=rng_key,
        )

    def step(self, target: Target, state: SGLDState, i: jax.Array, num_warmup: int) -> SGLDState:
        tune_key, move_key = noise.subkeys(noise.subkey(state.rng_key, state.i + 1), 2)
        first = int(_ADAM_SHARE * num_warmup) if self.warm_start else 0
        interval = max((num_warmup - first) // _TUNINGS, 1)
        # The curvature changes fastest just after Adam, while the chain heats up.
        since = i - first
        is_due = (since % interval == 0) | (since & (since - 1) == 0)
        is_due = (since == 0) | (is_due & (i < num_warmup))

        def sample(state: SGLDState) -> SGLDState:
            state = jax.lax.cond(
                is_due, lambda s: self._tune(target, s, tune_key, i == first), lambda s: s, state
            )
            rate = descent.LEARNING_RATE * descent.decay(i - first, max(num_warmup - first, 1))
            return self._diffuse(target, state, move_key, rate)

        def optimize(state: SGLDState) -> SGLDState:
            return self._optimize(target, state, first * self.steps_per_sample)

        state = jax.lax.cond(i < first, optimize, sample, state) if first else sample(state)
        if state.center is not None:
            weight = jnp.where(i < first, 1.0, min(2 / interval, 0.5))
            center = optax.incremental_update(_latent(target, state.z), state.center, weight)
            state = state._replace(center=center)
        return state._replace(i=state.i + 1)

    def _batches(self, target: Target, state: SGLDState) -> Any:
        steps = state.i * self.steps_per_sample + jnp.arange(self.steps_per_sample)
        return jax.vmap(target.draw_batch, (None, 0))(state.batch_key, steps)

    def _optimize(self, target: Target, state: SGLDState, num_steps: int) -> SGLDState:
        held = prior_scale_sites(target)
        search = descent.Descent(target, held, state.scales, state.batch_key, num_steps)
        z, moments, energy = descent.descend(search, state.z, state.moments, self.steps_per_sample)
        return state._replace(z=z, safe=z, moments=moments, minibatch_energy=energy)

    def _tune(
        self, target: Target, state: SGLDState, rng_key: jax.Array, is_first: jax.Array
    ) -> SGLDState:
        balance_key, measure_key = noise.subkeys(rng_key, 2)
        latent, root, anchor = _latent(target, state.z), state.root, state.anchor

        def gradients(points: Position, key: jax.Array) -> Position:
            batch = target.draw_batch(key)
            return jax.vmap(jax.grad(lambda z: target.energy(state.z | z, batch)))(points)

        def balance(turn: jax.Array, root: Any) -> Any:
            key, haste = noise.subkey(balance_key, turn), jnp.where(is_first, 0.8, 0.4)
            return preconditioner.balance(gradients, root, latent, key, haste)

        if self.precondition:
            root = jax.lax.fori_loop(0, jnp.where(is_first, 5, 1), balance, root)
        if state.center is not None:
            anchor = Anchor(state.z | state.center, jax.grad(target.energy)(state.z | state.center))
        limits = preconditioner.measure(gradients, root, latent, state.center, measure_key)
        step_size = self._step_size(state.step_size, limits, is_first)
        return state._replace(
            root=root,
            anchor=anchor,
            step_size=step_size,
            stiffness=step_size * limits.curvature,
            excess_variance=step_size * limits.noise / 2,
        )

    def _step_size(self, old: jax.Array, limits: Limits, is_first: jax.Array) -> jax.Array:
        if self.step_size is not None:
            return old
        new = jnp.minimum(
            _STIFFNESS / limits.curvature, 2 * self.max_excess_variance / limits.noise
        )
        new = jnp.where(jnp.isfinite(new) & (new > 0), new, old / 4)
        return jnp.where(is_first, new, jnp.minimum(new, jnp.sqrt(new * old)))

    def _diffuse(
        self, target: Target, state: SGLDState, rng_key: jax.Array, rate: Any
    ) -> SGLDState:
        latent, size = _latent(target, state.z), state.step_size
        draws = _draw_noise(rng_key, latent, (self.steps_per_sample,))

        def step(carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
            (z, last, moments), (batch, draw) = carry, inputs
            energy, gradient = _gradient(target, z, batch, state.anchor)
            drift = times(state.root, _latent(target, gradient), transpose=True)
            move = jax.tree.map(
                lambda g, a, b: jnp.sqrt(size / 2) * (a + b) - size * g,
                drift,
                _read_noise(last, latent),
                _read_noise(draw, latent),
            )
            moved = optax.tree.add(_latent(target, z), times(state.root, move))
            if self.learns_params:
                stepped, moments = descent.adam_update(z, gradient, moments, state.scales, rate)
                moved = stepped | moved
            return (moved, draw, moments), energy

        moments = state.moments if self.learns_params else None
        (z, last, moments), energies = jax.lax.scan(
            step, (state.z, state.last_noise, moments), (self._batches(target, state), draws)
        )
        # Heating up raises the energy by half a nat for each value. Far more is an instability.
        is_new = jnp.isinf(state.energy_noise)
        before = jnp.where(is_new, energies[0], state.minibatch_energy)
        changes = jnp.abs(jnp.diff(energies, prepend=before))
        usual = jnp.where(is_new, jnp.mean(changes[:4]), state.energy_noise)
        allowed = 100 + 2 * target.layout.size + (50 if len(energies) > 3 else 1000) * usual
        is_finite = jnp.isfinite(energies).all() & jnp.isfinite(optax.tree.sum(z))
        diverging = ~is_finite | (jnp.min(energies[-4:]) - before > allowed)
        went_well = state._replace(
            z=z,
            safe=state.z,
            moments=moments if self.learns_params else state.moments,
            minibatch_energy=energies[-1],
            # It may grow only slowly, or an instability would pass for noise.
            energy_noise=jnp.minimum(0.8 * usual + 0.2 * jnp.mean(changes), 1.1 * usual + 0.1),
        )
        # The transition before may have ended badly, as its last position was not evaluated.
        undone = state._replace(z=state.safe, step_size=size / 2)
        state = jax.lax.cond(diverging, lambda: undone, lambda: went_well)
        return state._replace(last_noise=last, diverging=diverging)


def default_steps_per_sample(target: Target) -> int:
    """More for a small model, whose steps are cheap."""
    return 100 if target.layout.size <= 1000 else 20


def _latent(target: Target, z: Position) -> Position:
    return {name: z[name] for name in target.layout.names}


def _gradient(target: Target, z: Position, batch: Any, anchor: Anchor | None) -> tuple[Any, Any]:
    if anchor is None:
        return jax.value_and_grad(target.energy)(z, batch)
    points = jax.tree.map(lambda *xs: jnp.stack(xs), z, anchor.point)
    energies, both = jax.vmap(jax.value_and_grad(target.energy), (0, None))(points, batch)
    return energies[0], jax.tree.map(lambda g, full: g[0] - g[1] + full, both, anchor.gradient)


def _is_gaussian(latent: Position) -> bool:
    return sum(x.size for x in latent.values()) <= _GAUSSIAN_NOISE


def _draw_noise(rng_key: jax.Array, latent: Position, batch_shape: tuple[int, ...]) -> Any:
    draw = noise.normal_like if _is_gaussian(latent) else noise.packed_signs
    return draw(rng_key, latent, batch_shape)


def _read_noise(draw: Any, latent: Position) -> Position:
    return draw if _is_gaussian(latent) else noise.unpack_signs(draw, latent)
