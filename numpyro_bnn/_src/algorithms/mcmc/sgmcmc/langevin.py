"""Stochastic-gradient Langevin dynamics, with or without momentum, that tunes itself.

`diffusion` has the step, with its time step h and preconditioner M. Both samplers call e = h^2 / 2
their step size, so that SGLD's drift is -e M grad U. Warm-up starts with Adam and then tunes M and
e; both are fixed afterwards, so no correction term is needed.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn._src.algorithms.mcmc.sgmcmc import diffusion, preconditioner
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.diffusion import ControlVariate
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.preconditioner import Limits, Precondition, Root
from numpyro_bnn._src.curvature import descent
from numpyro_bnn._src.model.dependence import prior_scale_sites
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import (
    Rate,
    check_choice,
    check_count,
    check_decay,
    check_positive,
    check_rate,
)
from numpyro_bnn._src.runtime import noise
from numpyro_bnn._src.types import Batch, Position

_SMALL = 64  # Up to this many values: a dense preconditioner, and control variates.
_STIFFNESS = 0.4  # The step size times the largest curvature. The chain is stable below 2.
_NONLINEARITY = 50.0  # The excess variance from a nonlinear gradient, over that from equal noise.
_ADAM_SHARE = 0.4  # Of warm-up, which Adam takes to reach a mode.
_TUNINGS = 16  # Evenly spaced over the rest of warm-up, and each with as many probes.
_LARGE, _STEPS_A_TUNING = 10_000, 150  # With more values, each takes so many steps of warm-up.
_FEWEST_TUNINGS, _FEWEST_PROBES = 3, 4
_BLOCK = 100  # The most steps whose noise is drawn together, and that are undone together.
_FIRST_BALANCINGS = 5  # The first tuning starts from a guess, so it takes several steps,
_FIRST_DAMPING, _DAMPING = 0.8, 0.4  # and lets the preconditioner grow faster than later ones do.
_RECOVERY = 1.1  # After a divergence has halved a tuned step, each block lengthens it by this.


class LangevinState(NamedTuple):
    """The state of an SGLD or SGHMC chain.

    Attributes:
        i: The number of blocks of steps taken.
        minibatch_energy: The energy of the last minibatch. It is too noisy to serve as ``lp``.
        diverging: Whether the last transition blew up, and was undone.
        backoff: Multiplies the step size. It halves when a block is undone, and if the step size
            was tuned it then recovers.
        shrinkage: Multiplies the tuned step size of a small model, as far as its energy is not
            quadratic. It is part of ``step_size``.
        stiffness: The step size times the largest curvature, when last measured.
        excess_variance: The fraction by which minibatch noise inflates the variance.
        kinetic_temperature: The mean square of the momentum, at the end of each block.
        configurational_temperature: The mean of (z - origin) grad U over values and steps. Exact
            dynamics make both 1; they are multiplied by T if the whole posterior is tempered.
        momentum: p. A large chain without momentum keeps it as packed signs.
        origin: The position at the last tuning.
        center: A running mean of the position, where the next control variate goes.
        last_stable: The last position from which a whole transition went well.
        energy_noise: How much the energy changes from one step to the next.
    """

    i: jax.Array
    z: Position
    minibatch_energy: jax.Array
    diverging: jax.Array
    step_size: jax.Array
    backoff: jax.Array
    shrinkage: jax.Array
    stiffness: jax.Array
    excess_variance: jax.Array
    kinetic_temperature: jax.Array
    configurational_temperature: jax.Array
    root: Root
    control_variate: ControlVariate | None
    momentum: Position
    origin: Position
    moments: optax.OptState
    scales: Position
    center: Position | None
    last_stable: Position
    energy_noise: jax.Array
    batch_key: jax.Array
    rng_key: jax.Array


@dataclass(frozen=True)
class LangevinSampler:
    """The `Sampler` under `SGLD` and `SGHMC`, which describe its options.

    Attributes:
        learns_params: Whether ``z`` holds the ``param`` sites too. Adam then moves them along the
            chain's gradients, which maximises the evidence (stochastic EM).
    """

    steps_per_sample: int = 1
    step_size: Rate | None = None
    precondition: Precondition = True
    max_excess_variance: float = 0.1
    warm_start: bool = True
    momentum_decay: float = 0.0
    cyclical: bool = False
    learns_params: bool = False

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)
        check_rate("step_size", self.step_size, optional=True)
        check_choice("precondition", self.precondition, (True, False, "layer", "value"))
        check_positive("max_excess_variance", self.max_excess_variance)
        check_decay("momentum_decay", self.momentum_decay)

    @property
    def stats(self) -> tuple[str, ...]:
        shared = "diverging", "minibatch_energy", "step_size", "stiffness", "excess_variance"
        kinetic = ("kinetic_temperature",) if self.momentum_decay else ()
        return *shared, *kinetic, "configurational_temperature"

    @property
    def _blocks(self) -> int:
        return math.ceil(self.steps_per_sample / _BLOCK)

    @property
    def _length(self) -> int:
        return round(self.steps_per_sample / self._blocks)

    @property
    def _inflation(self) -> float:
        """The excess variance, over the step size times the variance of the gradient."""
        # Over a cycle, the mean of e weighted by e is three quarters of the peak.
        share = 0.75 if self.cyclical else 1.0
        return share * (1 + self.momentum_decay) / (1 - self.momentum_decay) / 2

    def _given_step(self, i: Any) -> Any:
        """The user's step size in block ``i``."""
        return self.step_size(i * self._length) if callable(self.step_size) else self.step_size

    def init(
        self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int
    ) -> LangevinState:
        noise_key, batch_key = noise.subkeys(noise.subkey(rng_key), 2)
        scales, latent = target.step_scales(), diffusion.latent(target, z)
        is_small, zero = target.layout.size <= _SMALL, jnp.zeros(())
        is_centered = is_small and target.batching is not None and not target.training
        start = {name: 0.1 * scales[name] if self.precondition else zero + 1 for name in latent}
        by_layer = self.precondition == "layer" or (
            self.precondition is True and self.momentum_decay and not is_small
        )
        dense = is_small and self.precondition is True
        draw = diffusion.draw_noise(noise_key, latent)
        return LangevinState(
            i=jnp.zeros((), int),
            z=z,
            minibatch_energy=zero,
            diverging=jnp.zeros((), bool),
            step_size=zero + (self._given_step(0) if self.step_size else 1.0),
            backoff=zero + 1,
            shrinkage=zero + 1,
            stiffness=zero,
            excess_variance=zero,
            kinetic_temperature=zero,
            configurational_temperature=zero,
            root=start if by_layer else preconditioner.initial_root(latent, start, dense=dense),
            control_variate=ControlVariate(z, optax.tree.zeros_like(z)) if is_centered else None,
            momentum=diffusion.as_momentum(draw, latent, self.momentum_decay),
            origin=latent,
            moments=descent.adam_init(z),
            scales=scales,
            center=latent if is_centered else None,
            last_stable=z,
            energy_noise=zero + jnp.inf,
            batch_key=batch_key,
            rng_key=rng_key,
        )

    def step(
        self, target: Target, state: LangevinState, i: jax.Array, num_warmup: int
    ) -> LangevinState:
        if self._blocks == 1:
            return self._block(target, state, i, num_warmup)

        def block(state: LangevinState, j: jax.Array) -> tuple[LangevinState, list[jax.Array]]:
            state = self._block(target, state, i + j, num_warmup * self._blocks)
            temperatures = state.kinetic_temperature, state.configurational_temperature
            return state, [state.diverging, *temperatures]

        state, stats = jax.lax.scan(block, state, jnp.arange(self._blocks))
        diverging, kinetic, configurational = stats
        return state._replace(
            diverging=diverging.any(),
            kinetic_temperature=kinetic.mean(),
            configurational_temperature=configurational.mean(),
        )

    def _block(
        self, target: Target, state: LangevinState, i: jax.Array, num_warmup: int
    ) -> LangevinState:
        tune_key, move_key, shrink_key = noise.subkeys(noise.subkey(state.rng_key, state.i + 1), 3)
        if callable(self.step_size):
            state = state._replace(step_size=jnp.asarray(self._given_step(state.i), float))
        first = int(_ADAM_SHARE * num_warmup) if self.warm_start else 0
        tunings = self._count_tunings(target, num_warmup)
        interval = max((num_warmup - first) // tunings, 1)
        # The curvature changes fastest just after Adam, while the chain spreads from the mode.
        since = i - first
        is_due = (since % interval == 0) & (since < tunings * interval)
        if tunings == _TUNINGS:
            is_due = (since % interval == 0) | (since & (since - 1) == 0)
        tune = partial(self._tune, target, tune_key, i == first, max(tunings, _FEWEST_PROBES))
        is_due = (since == 0) | (is_due & (i < num_warmup))

        def sample(state: LangevinState) -> LangevinState:
            state = jax.lax.cond(is_due, tune, lambda s: s, state)
            if self.step_size is None and target.layout.size <= _SMALL:
                state = jax.lax.cond(
                    i < num_warmup,
                    lambda s: self._shrink(target, s, shrink_key),
                    lambda s: s,
                    state,
                )
            rate = descent.LEARNING_RATE * descent.decay(i - first, max(num_warmup - first, 1))
            return self._diffuse(target, state, move_key, rate)

        def optimize(state: LangevinState) -> LangevinState:
            return self._optimize(target, state, first * self._length)

        state = jax.lax.cond(i < first, optimize, sample, state) if first else sample(state)
        if state.center is not None:
            weight = jnp.where(i < first, 1.0, min(2 / interval, 0.5))
            center = optax.incremental_update(
                diffusion.latent(target, state.z), state.center, weight
            )
            state = state._replace(center=center)
        return state._replace(i=state.i + 1)

    def _count_tunings(self, target: Target, num_warmup: int) -> int:
        """Also the number of probes in each. A large model's short run would be mostly tuning."""
        if target.layout.size <= _LARGE:
            return _TUNINGS
        return min(max(num_warmup * self._length // _STEPS_A_TUNING, _FEWEST_TUNINGS), _TUNINGS)

    def _batches(self, target: Target, state: LangevinState) -> Batch:
        steps = state.i * self._length + jnp.arange(self._length)
        return jax.vmap(target.draw_batch, (None, 0))(state.batch_key, steps)

    def _optimize(self, target: Target, state: LangevinState, num_steps: int) -> LangevinState:
        held = prior_scale_sites(target)
        if self.learns_params and target.structure.processes("is_whitened"):
            # Jointly with whitened values a kernel runs off to white noise, and never comes back.
            held += tuple(target.params)
        search = descent.Descent(target, held, state.scales, state.batch_key, num_steps)
        z, moments, energy = descent.descend(search, state.z, state.moments, self._length)
        return state._replace(z=z, last_stable=z, moments=moments, minibatch_energy=energy)

    def _tune(
        self,
        target: Target,
        rng_key: jax.Array,
        is_first: jax.Array,
        probes: int,
        state: LangevinState,
    ) -> LangevinState:
        balance_key, measure_key = noise.subkeys(rng_key, 2)
        latent, root = diffusion.latent(target, state.z), state.root
        gradients = _gradients(target, state.z)

        def balance(turn: jax.Array, root: Root) -> Root:
            key = noise.subkey(balance_key, turn)
            damping = jnp.where(is_first, _FIRST_DAMPING, _DAMPING)
            return preconditioner.balance(gradients, root, latent, key, damping, probes)

        if self.precondition:
            root = jax.lax.fori_loop(0, jnp.where(is_first, _FIRST_BALANCINGS, 1), balance, root)
        if state.center is not None:
            point = state.z | state.center
            control = ControlVariate(point, jax.grad(target.energy)(point))
            state = state._replace(control_variate=control)
        limits = preconditioner.measure(gradients, root, latent, state.center, measure_key, probes)
        step_size = self._step_size(state.step_size, state.shrinkage, limits, is_first)
        return state._replace(
            root=root,
            origin=latent,
            step_size=step_size,
            stiffness=step_size * limits.curvature,
            excess_variance=step_size * limits.noise * self._inflation,
        )

    def _step_size(
        self, old: jax.Array, shrinkage: jax.Array, limits: Limits, is_first: jax.Array
    ) -> jax.Array:
        if self.step_size is not None:
            return old
        new = jnp.minimum(
            shrinkage * _STIFFNESS / limits.curvature,
            self.max_excess_variance / (self._inflation * limits.noise),
        )
        new = jnp.where(jnp.isfinite(new) & (new > 0), new, old / 4)
        return jnp.where(is_first, new, jnp.minimum(new, jnp.sqrt(new * old)))

    def _shrink(self, target: Target, state: LangevinState, rng_key: jax.Array) -> LangevinState:
        """Shortens the step until the energy's departure from a quadratic adds little variance.

        A whitened step goes most of a standard deviation in every direction, which is exact only
        for a Gaussian. Steep regions are met rarely, so this runs in each block of warm-up.
        """
        gradients, latent = _gradients(target, state.z), diffusion.latent(target, state.z)
        length = jnp.sqrt(2 * state.step_size)
        nonlinearity = preconditioner.nonlinearity(gradients, state.root, latent, length, rng_key)
        excess = _NONLINEARITY * state.step_size * nonlinearity * self._inflation
        excess /= self.max_excess_variance
        excess = jnp.minimum(jnp.nan_to_num(excess, nan=jnp.inf), 20)
        shrinkage = jnp.clip(state.shrinkage * jnp.exp(0.03 * (1 - excess)), 1e-3, 1)
        factor = jnp.minimum(shrinkage / state.shrinkage, 1)  # It grows only at a tuning.
        return state._replace(
            shrinkage=shrinkage,
            step_size=factor * state.step_size,
            stiffness=factor * state.stiffness,
            excess_variance=factor * state.excess_variance,
        )

    def _schedule(self, i: jax.Array) -> jax.Array:
        """The factor on the time step: of the step before block ``i``, and of each in it."""
        if not self.cyclical:
            return jnp.ones(self._length + 1)
        cycle = self._blocks * self._length
        steps = (i % self._blocks * self._length + jnp.arange(-1, self._length)) % cycle
        return jnp.cos(jnp.pi / 2 * steps / cycle)

    def _diffuse(
        self, target: Target, state: LangevinState, rng_key: jax.Array, rate: jax.Array
    ) -> LangevinState:
        latent = diffusion.latent(target, state.z)
        draws = diffusion.draw_noise(rng_key, latent, (self._length,))
        batches = self._batches(target, state)

        def learn(
            z: Position, gradient: Position, moments: optax.OptState
        ) -> tuple[Position, optax.OptState]:
            return descent.adam_update(z, gradient, moments, state.scales, rate)

        block = diffusion.Diffusion(
            target=target,
            root=state.root,
            control_variate=state.control_variate,
            time_step=jnp.sqrt(2 * state.step_size * state.backoff),
            factors=self._schedule(state.i),
            momentum_decay=self.momentum_decay,
            first=state.i * self._length,
            origin=state.origin,
            learn=learn if self.learns_params else None,
        )
        (z, momentum, moments), (energies, virials) = block.run(
            state.z, state.momentum, state.moments if self.learns_params else None, batches, draws
        )
        at_end = target.energy(z, jax.tree.map(lambda rows: rows[-1], batches))
        unit = target.prior_temperature / target.layout.size
        kinetic = optax.tree.norm(momentum, squared=True) if self.momentum_decay else 0.0
        # Spreading from a mode adds half a nat for each value. Far more is an instability.
        is_new = jnp.isinf(state.energy_noise)
        before = jnp.where(is_new, energies[0], state.minibatch_energy)
        changes = jnp.abs(jnp.diff(energies, prepend=before))
        usual = jnp.where(is_new, jnp.mean(changes[:4]), state.energy_noise)
        allowed = 100 + 2 * target.layout.size + (50 if len(energies) > 3 else 1000) * usual
        is_finite = jnp.isfinite(energies).all() & jnp.isfinite(at_end + optax.tree.sum(z))
        diverging = ~is_finite | (jnp.min(energies[-4:]) - before > allowed)
        went_well = state._replace(
            z=z,
            last_stable=state.z,
            backoff=jnp.minimum(state.backoff * (1 if self.step_size else _RECOVERY), 1),
            moments=moments if self.learns_params else state.moments,
            minibatch_energy=energies[-1],
            momentum=momentum,
            kinetic_temperature=unit * kinetic,
            configurational_temperature=unit * jnp.mean(virials),
            # It may grow only slowly, or an instability would pass for noise.
            energy_noise=jnp.minimum(0.8 * usual + 0.2 * jnp.mean(changes), 1.1 * usual + 0.1),
        )

        def undone() -> LangevinState:
            """The transition before may have ended as the instability began."""
            last = jax.tree.map(lambda x: x[-1], draws)
            fresh = diffusion.as_momentum(last, latent, self.momentum_decay)
            return state._replace(z=state.last_stable, momentum=fresh, backoff=state.backoff / 2)

        state = jax.lax.cond(diverging, undone, lambda: went_well)
        return state._replace(diverging=diverging)


def _gradients(target: Target, z: Position) -> preconditioner.Gradients:
    """Gradients in the latent sites, with the ``param`` sites of ``z``."""

    def gradients(points: Position, rng_key: jax.Array) -> Position:
        batch = target.draw_batch(rng_key)
        return jax.vmap(jax.grad(lambda point: target.energy(z | point, batch)))(points)

    return gradients
