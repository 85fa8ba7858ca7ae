"""Stochastic-gradient Langevin dynamics, with or without momentum, that tunes itself.

With time step h, preconditioner M = L L', momentum decay b and noise n, a step is

    q <- p - h L' grad U(z);    p <- b q + sqrt(1 - b^2) n;    z <- z + h L (q + p) / 2.

This order (BAOAB, of Leimkuhler and Matthews) makes the variances of a Gaussian target and of p
exact at any stable step. SGLD is the case b = 0, where each noise is shared by two steps and the
drift is -e M grad U. Both samplers call e = h^2 / 2 their step size. Warm-up starts with Adam and
then tunes M and e; both are fixed afterwards, so no correction term is needed.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn.core import descent, noise
from numpyro_bnn.core.dependence import prior_scale_sites
from numpyro_bnn.core.options import check_choice, check_count, check_decay, check_positive
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position
from numpyro_bnn.mcmc import preconditioner
from numpyro_bnn.mcmc.preconditioner import Limits, Precondition, times

_SMALL = 64  # Up to this many values: a dense preconditioner, and control variates.
_GAUSSIAN_NOISE = 10_000  # Above it: noise of -1 and 1, which keeps the first weak order.
_STIFFNESS = 0.4  # The step size times the largest curvature. The chain is stable below 2.
_ADAM_SHARE = 0.4
_TUNINGS = 16
_BLOCK = 100  # The most steps whose noise is drawn together, and that are undone together.


class Anchor(NamedTuple):
    """A point and the gradient there on all the data, which make a control variate."""

    point: Position
    gradient: Position


class LangevinState(NamedTuple):
    """The state of an SGLD or SGHMC chain.

    Attributes:
        i: The number of blocks of steps taken.
        minibatch_energy: The energy of the last minibatch. It is too noisy to serve as ``lp``.
        diverging: Whether the last transition blew up, and was undone.
        caution: Multiplies the step size. It halves when a block is undone, and if the step size
            was tuned it then recovers.
        stiffness: The step size times the largest curvature, when last measured.
        excess_variance: The fraction by which minibatch noise inflates the variance.
        kinetic_temperature: The mean square of the momentum, at the end of each block.
        configurational_temperature: The mean of (z - origin) grad U over values and steps. Exact
            dynamics make both 1; they are multiplied by T if the whole posterior is tempered.
        momentum: p. A large chain without momentum keeps it as packed signs.
        origin: The position at the last tuning.
        center: A running mean of the position, where the next anchor goes.
        safe: The last position from which a whole transition went well.
        energy_noise: How much the energy changes from one step to the next.
    """

    i: jax.Array
    z: Position
    minibatch_energy: jax.Array
    diverging: jax.Array
    step_size: jax.Array
    caution: jax.Array
    stiffness: jax.Array
    excess_variance: jax.Array
    kinetic_temperature: jax.Array
    configurational_temperature: jax.Array
    root: Any
    anchor: Anchor | None
    momentum: Any
    origin: Position
    moments: Any
    scales: Position
    center: Position | None
    safe: Position
    energy_noise: jax.Array
    batch_key: jax.Array
    rng_key: jax.Array


@dataclass(frozen=True)
class Langevin:
    """The `Sampler` under `SGLD` and `SGHMC`, which describe its options.

    Attributes:
        learns_params: Whether ``z`` holds the ``param`` sites too. Adam then moves them along the
            chain's gradients, which maximises the evidence (stochastic EM).
    """

    steps_per_sample: int
    step_size: float | None = None
    precondition: Precondition = True
    max_excess_variance: float = 0.1
    warm_start: bool = True
    momentum_decay: float = 0.0
    cyclical: bool = False
    learns_params: bool = False

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)
        check_positive("step_size", self.step_size, optional=True)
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
    def _heating(self) -> float:
        """The excess variance, over the step size times the variance of the gradient."""
        # Over a cycle, the mean of e weighted by e is three quarters of the peak.
        share = 0.75 if self.cyclical else 1.0
        return share * (1 + self.momentum_decay) / (1 - self.momentum_decay) / 2

    def init(
        self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int
    ) -> LangevinState:
        noise_key, batch_key = noise.subkeys(noise.subkey(rng_key), 2)
        scales, latent = target.step_scales(), _latent(target, z)
        is_small, zero = target.layout.size <= _SMALL, jnp.zeros(())
        anchored = is_small and target.batching is not None
        start = {name: 0.1 * scales[name] if self.precondition else zero + 1 for name in latent}
        by_layer = self.precondition == "layer" or (
            self.precondition is True and self.momentum_decay and not is_small
        )
        dense = is_small and self.precondition is True
        momentum = _draw_noise(noise_key, latent, ())
        return LangevinState(
            i=jnp.zeros((), int),
            z=z,
            minibatch_energy=zero,
            diverging=jnp.zeros((), bool),
            step_size=zero + (self.step_size or 1.0),
            caution=zero + 1,
            stiffness=zero,
            excess_variance=zero,
            kinetic_temperature=zero,
            configurational_temperature=zero,
            root=start if by_layer else preconditioner.initial_root(latent, start, dense=dense),
            anchor=Anchor(z, optax.tree.zeros_like(z)) if anchored else None,
            momentum=_read_noise(momentum, latent) if self.momentum_decay else momentum,
            origin=latent,
            moments=descent.adam_init(z),
            scales=scales,
            center=latent if anchored else None,
            safe=z,
            energy_noise=zero + jnp.inf,
            batch_key=batch_key,
            rng_key=rng_key,
        )

    def step(
        self, target: Target, state: LangevinState, i: jax.Array, num_warmup: int
    ) -> LangevinState:
        if self._blocks == 1:
            return self._block(target, state, i, num_warmup)

        def block(state: LangevinState, j: jax.Array) -> tuple[LangevinState, Any]:
            state = self._block(target, state, i + j, num_warmup * self._blocks)
            heat = state.kinetic_temperature, state.configurational_temperature
            return state, (state.diverging, *heat)

        state, (diverging, *heat) = jax.lax.scan(block, state, jnp.arange(self._blocks))
        return state._replace(
            diverging=diverging.any(),
            kinetic_temperature=heat[0].mean(),
            configurational_temperature=heat[1].mean(),
        )

    def _block(
        self, target: Target, state: LangevinState, i: jax.Array, num_warmup: int
    ) -> LangevinState:
        tune_key, move_key = noise.subkeys(noise.subkey(state.rng_key, state.i + 1), 2)
        first = int(_ADAM_SHARE * num_warmup) if self.warm_start else 0
        interval = max((num_warmup - first) // _TUNINGS, 1)
        # The curvature changes fastest just after Adam, while the chain heats up.
        since = i - first
        is_due = (since % interval == 0) | (since & (since - 1) == 0)
        is_due = (since == 0) | (is_due & (i < num_warmup))

        def sample(state: LangevinState) -> LangevinState:
            state = jax.lax.cond(
                is_due, lambda s: self._tune(target, s, tune_key, i == first), lambda s: s, state
            )
            rate = descent.LEARNING_RATE * descent.decay(i - first, max(num_warmup - first, 1))
            return self._diffuse(target, state, move_key, rate)

        def optimize(state: LangevinState) -> LangevinState:
            return self._optimize(target, state, first * self._length)

        state = jax.lax.cond(i < first, optimize, sample, state) if first else sample(state)
        if state.center is not None:
            weight = jnp.where(i < first, 1.0, min(2 / interval, 0.5))
            center = optax.incremental_update(_latent(target, state.z), state.center, weight)
            state = state._replace(center=center)
        return state._replace(i=state.i + 1)

    def _batches(self, target: Target, state: LangevinState) -> Any:
        steps = state.i * self._length + jnp.arange(self._length)
        return jax.vmap(target.draw_batch, (None, 0))(state.batch_key, steps)

    def _optimize(self, target: Target, state: LangevinState, num_steps: int) -> LangevinState:
        held = prior_scale_sites(target)
        if self.learns_params and target.structure.processes("latent", "sparse", "basis"):
            # Jointly with whitened values a kernel runs off to white noise, and never comes back.
            held += tuple(target.params)
        search = descent.Descent(target, held, state.scales, state.batch_key, num_steps)
        z, moments, energy = descent.descend(search, state.z, state.moments, self._length)
        return state._replace(z=z, safe=z, moments=moments, minibatch_energy=energy)

    def _tune(
        self, target: Target, state: LangevinState, rng_key: jax.Array, is_first: jax.Array
    ) -> LangevinState:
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
            origin=latent,
            step_size=step_size,
            stiffness=step_size * limits.curvature,
            excess_variance=step_size * limits.noise * self._heating,
        )

    def _step_size(self, old: jax.Array, limits: Limits, is_first: jax.Array) -> jax.Array:
        if self.step_size is not None:
            return old
        new = jnp.minimum(
            _STIFFNESS / limits.curvature, self.max_excess_variance / (self._heating * limits.noise)
        )
        new = jnp.where(jnp.isfinite(new) & (new > 0), new, old / 4)
        return jnp.where(is_first, new, jnp.minimum(new, jnp.sqrt(new * old)))

    def _schedule(self, i: jax.Array) -> jax.Array:
        """The factor on the time step: of the step before block ``i``, and of each in it."""
        if not self.cyclical:
            return jnp.ones(self._length + 1)
        cycle = self._blocks * self._length
        steps = (i % self._blocks * self._length + jnp.arange(-1, self._length)) % cycle
        return jnp.cos(jnp.pi / 2 * steps / cycle)

    def _diffuse(
        self, target: Target, state: LangevinState, rng_key: jax.Array, rate: Any
    ) -> LangevinState:
        latent, size = _latent(target, state.z), state.step_size * state.caution
        draws, factors = _draw_noise(rng_key, latent, (self._length,)), self._schedule(state.i)
        time_step = jnp.sqrt(2 * size)

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (z, momentum, moments), (batch, draw, before, factor) = carry, inputs
            energy, gradient = _gradient(target, z, batch, state.anchor)
            own, slope = _latent(target, z), _latent(target, gradient)
            kicked = optax.tree.add_scale(
                momentum if self.momentum_decay else _read_noise(momentum, latent),
                -time_step * (before + factor) / 2,
                times(state.root, slope, transpose=True),
            )
            fresh = _read_noise(draw, latent)
            if self.momentum_decay:
                kept = 1 - factor * (1 - self.momentum_decay)
                mix = jnp.sqrt(1 - kept**2)
                draw = fresh = jax.tree.map(lambda q, n: kept * q + mix * n, kicked, fresh)
            move = times(state.root, optax.tree.add(kicked, fresh))
            moved = optax.tree.add_scale(own, time_step * factor / 2, move)
            if self.learns_params:
                stepped, moments = descent.adam_update(z, gradient, moments, state.scales, rate)
                moved = stepped | moved
            virial = _inner(optax.tree.sub(own, state.origin), slope)
            return (moved, draw, moments), (energy, virial)

        moments = state.moments if self.learns_params else None
        batches = self._batches(target, state)
        (z, momentum, moments), (energies, virials) = jax.lax.scan(
            step, (state.z, state.momentum, moments), (batches, draws, factors[:-1], factors[1:])
        )
        at_end = target.energy(z, jax.tree.map(lambda rows: rows[-1], batches))
        unit = target.heat / target.layout.size
        # Heating up raises the energy by half a nat for each value. Far more is an instability.
        is_new = jnp.isinf(state.energy_noise)
        before = jnp.where(is_new, energies[0], state.minibatch_energy)
        changes = jnp.abs(jnp.diff(energies, prepend=before))
        usual = jnp.where(is_new, jnp.mean(changes[:4]), state.energy_noise)
        allowed = 100 + 2 * target.layout.size + (50 if len(energies) > 3 else 1000) * usual
        is_finite = jnp.isfinite(energies).all() & jnp.isfinite(at_end + optax.tree.sum(z))
        diverging = ~is_finite | (jnp.min(energies[-4:]) - before > allowed)
        went_well = state._replace(
            z=z,
            safe=state.z,
            caution=jnp.minimum(state.caution * (1 if self.step_size else 1.1), 1),
            moments=moments if self.learns_params else state.moments,
            minibatch_energy=energies[-1],
            momentum=momentum,
            kinetic_temperature=unit * (_inner(momentum, momentum) if self.momentum_decay else 0.0),
            configurational_temperature=unit * jnp.mean(virials),
            # It may grow only slowly, or an instability would pass for noise.
            energy_noise=jnp.minimum(0.8 * usual + 0.2 * jnp.mean(changes), 1.1 * usual + 0.1),
        )
        # The transition before may have ended as the instability began.
        last = jax.tree.map(lambda x: x[-1], draws)
        last = _read_noise(last, latent) if self.momentum_decay else last
        undone = state._replace(z=state.safe, momentum=last, caution=state.caution / 2)
        state = jax.lax.cond(diverging, lambda: undone, lambda: went_well)
        return state._replace(diverging=diverging)


def _latent(target: Target, z: Position) -> Position:
    return {name: z[name] for name in target.layout.names}


def _inner(a: Position, b: Position) -> Any:
    return sum(jnp.sum(a[name] * b[name]) for name in a)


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
