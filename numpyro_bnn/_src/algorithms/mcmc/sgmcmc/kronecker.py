"""SGHMC in the Kronecker eigenbasis of each layer, with a thermostat.

With the time step h, the momentum decay b and the root L of the preconditioner, a step is

    p <- b p - h L' grad U(z) + sqrt(1 - b^2) n;    |p|^2 ~ chi-squared;    z <- z + h L p.

Drawing the length of p afresh leaves the posterior as it is, and takes out the heat that minibatch
noise and a distant start put in. L whitens the minibatch gradient, so one time step suits any model
and batch size. A site whose prior has a latent scale moves in non-centred coordinates.

References:
    Bussi, Donadio and Parrinello (2007), "Canonical sampling through velocity rescaling".
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.algorithms.mcmc.chains import Budget, run_chains
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.eigenbasis import Blocks, Pairs
from numpyro_bnn._src.algorithms.method import Algorithm, Method
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.model.derived import standardized
from numpyro_bnn._src.model.target import Target, gradient_cost, require_latents
from numpyro_bnn._src.options import check_count, check_decay, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.runtime import noise
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position

_BLOCK = 10  # Steps whose noise is drawn together. The last one's gradient goes into the factors.
_FACTOR_DECAY, _SQUARE_DECAY = 0.98, 0.995  # For each block, and for each step.
_RENEWAL = 16  # Blocks from one eigendecomposition to the next. They come sooner at first.
_LARGEST_FORCE = 5.0  # In standard deviations. It guards against a sudden steep wall.
# A network's chain begins colder. It then learns fine structure that it keeps at T = 1, but that it
# would take far longer to find there. Much colder, it would learn noise and keep that too.
_COLD, _COLD_SHARE = 0.8, 0.5  # The temperature, and the share of warm-up.
_LARGE_NETWORK = 100  # In latent values. Its curvature turns as it moves, so it never stops tuning.

# The default length of a chain. The work is its steps times the cost of a minibatch gradient.
_WORK_A_ROW, _MOST_ROWS = 5e6, 100_000
_MIN_STEPS, _MAX_STEPS, _EPOCHS = 4000, 40_000, 20
_NETWORK_DRAWS = 100  # Of each chain. More would be too alike to change a prediction.


class KroneckerState(NamedTuple):
    """The state of a chain.

    Attributes:
        i: The number of transitions taken.
        diverging: Whether a block of the last transition was not finite, and was undone.
        configurational_temperature: As for `LangevinState`.
        coordinates: The non-centred position, as a vector of `Blocks`.
        origin: The coordinates at the end of warm-up.
        momentum: p, in the eigenbasis.
        squares: The running mean square of the gradient in that basis.
        factors: Running sums of the gradient's outer products.
        axes: Their eigenvectors, when they were last computed.
    """

    i: jax.Array
    z: Position
    minibatch_energy: jax.Array
    diverging: jax.Array
    step_size: jax.Array
    configurational_temperature: jax.Array
    coordinates: jax.Array
    origin: jax.Array
    momentum: jax.Array
    squares: jax.Array
    factors: Pairs
    axes: Pairs
    rng_key: jax.Array


@dataclass(frozen=True)
class KroneckerSampler:
    """The `Sampler` under ``sghmc(precondition="kron")``, which describes its options.

    Attributes:
        noncentered: The sites whose prior has a latent scale.
        is_large_network: Whether it starts cold, and tunes itself after warm-up too.
    """

    steps_per_sample: int = 1
    step_size: float = 0.005
    momentum_decay: float = 0.995
    warm_start: bool = True
    noncentered: tuple[str, ...] = ()
    is_large_network: bool = False

    stats = ("diverging", "minibatch_energy", "step_size", "configurational_temperature")
    cyclical = False

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)
        check_positive("step_size", self.step_size)
        check_decay("momentum_decay", self.momentum_decay)

    def suited_to(self, target: Target) -> "KroneckerSampler":
        """The sampler with the fields that depend on the model filled in."""
        is_large = target.layout.size > _LARGE_NETWORK and is_network(target)
        names = standardized.sites_with_latent_scales(target)
        return replace(self, noncentered=names, is_large_network=is_large)

    def init(
        self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int
    ) -> KroneckerState:
        blocks, zero = Blocks.of(target.layout), jnp.zeros(())
        coordinates = blocks.layout.ravel(standardized.to_coordinates(target, self.noncentered, z))
        return KroneckerState(
            i=jnp.zeros((), int),
            z=z,
            minibatch_energy=zero,
            diverging=jnp.zeros((), bool),
            step_size=zero + self.step_size,
            configurational_temperature=zero,
            coordinates=coordinates,
            origin=coordinates,
            momentum=jnp.zeros_like(coordinates),
            squares=jnp.ones_like(coordinates),
            factors=jax.tree.map(jnp.zeros_like, blocks.identity()),
            axes=blocks.identity(),
            rng_key=rng_key,
        )

    def step(
        self, target: Target, state: KroneckerState, i: jax.Array, num_warmup: int
    ) -> KroneckerState:
        blocks, count = Blocks.of(target.layout), math.ceil(self.steps_per_sample / _BLOCK)
        length = round(self.steps_per_sample / count)
        is_cold = (i < _COLD_SHARE * num_warmup) & self.is_large_network & self.warm_start
        advance = partial(self._block, target, length, jnp.where(is_cold, _COLD, 1.0))
        end = np.inf if self.is_large_network else num_warmup * count

        def block(state: KroneckerState, j: jax.Array) -> tuple[KroneckerState, list[jax.Array]]:
            state = advance(state, j, j < end)
            # The squares need some time in the last basis.
            is_due = ((j % _RENEWAL == 0) | (j & (j - 1) == 0)) & (j > 1) & (j < 0.8 * end)
            old = state.axes, state.momentum, state.squares
            new = jax.lax.cond(is_due, partial(blocks.renew, state.factors), lambda *x: x, *old)
            stats = [state.diverging, state.configurational_temperature]
            return state._replace(axes=new[0], momentum=new[1], squares=new[2]), stats

        state, (diverging, virials) = jax.lax.scan(block, state, i * count + jnp.arange(count))
        coordinates = blocks.layout.unravel(state.coordinates)
        return state._replace(
            i=state.i + 1,
            z=standardized.to_position(target, self.noncentered, coordinates),
            diverging=diverging.any(),
            configurational_temperature=target.prior_temperature * virials.mean(),
            origin=jnp.where(i < num_warmup, state.coordinates, state.origin),
        )

    def _block(
        self,
        target: Target,
        length: int,
        temperature: jax.Array,
        state: KroneckerState,
        number: jax.Array,
        is_tuning: jax.Array,
    ) -> KroneckerState:
        blocks, decay = Blocks.of(target.layout), self.momentum_decay
        time_step, steps = math.sqrt(2 * self.step_size), number * length + jnp.arange(length)
        size, like = target.layout.size, {"": state.momentum}
        # Signs will do for the noise, since the momentum sums hundreds of them.
        draws = noise.packed_signs(noise.subkey(state.rng_key, 2 * number + 1), like, (length,))
        normals = jax.random.normal(noise.subkey(state.rng_key, 2 * number + 2), (length,))
        speeds = jnp.sqrt(temperature * _chi_squared(normals, size))
        batches = jax.vmap(target.draw_batch, (None, 0))(noise.subkey(state.rng_key), steps)
        energy = partial(standardized.energy, target, self.noncentered)
        spread, back = (
            jnp.sqrt(temperature * (1 - decay**2)),
            jax.tree.map(jnp.transpose, state.axes),
        )

        def step(carry: tuple[jax.Array, ...], inputs: tuple) -> tuple[tuple, jax.Array]:
            (coordinates, momentum, squares, _), (t, batch, draw, speed) = carry, inputs
            value, by_site = jax.value_and_grad(energy)(blocks.layout.unravel(coordinates), batch)
            force = blocks.rotate(state.axes, gradient := blocks.layout.ravel(by_site))
            kept = jnp.where(is_tuning, jnp.minimum((t + 1) / (t + 4), _SQUARE_DECAY), 1.0)
            squares = kept * squares + (1 - kept) * force**2
            root = jax.lax.rsqrt(squares + 1e-30)
            momentum *= decay
            momentum -= time_step * jnp.clip(root * force, -_LARGEST_FORCE, _LARGEST_FORCE)
            momentum += spread * noise.unpack_signs(draw, like)[""]
            momentum *= speed / (jnp.linalg.norm(momentum) + 1e-20)
            moved = coordinates + blocks.rotate(back, time_step * root * momentum)
            virial = jnp.vdot(coordinates - state.origin, gradient) / size
            return (moved, momentum, squares, gradient), jnp.stack([value, virial])

        start = state.coordinates, state.momentum, state.squares, state.momentum
        (*moved, gradient), records = jax.lax.scan(step, start, (steps, batches, draws, speeds))
        is_sound = jnp.isfinite(records.sum() + jnp.sum(moved[0] + moved[2]))
        # Turning back, as a rejected Metropolis step does, leads away from a wall.
        undone = jnp.stack([state.coordinates, -state.momentum, state.squares])
        coordinates, momentum, squares = jnp.where(is_sound, jnp.stack(moved), undone)
        return state._replace(
            coordinates=coordinates,
            momentum=momentum,
            squares=squares,
            factors=blocks.observe(state.factors, gradient, _FACTOR_DECAY),
            minibatch_energy=jnp.where(is_sound, records[-1, 0], state.minibatch_energy),
            configurational_temperature=jnp.where(is_sound, records[:, 1].mean(), 1),
            diverging=~is_sound,
        )


def _chi_squared(normals: jax.Array, freedom: int) -> jax.Array:
    """By the approximation of Wilson and Hilferty, whose mean is 1% off at worst."""
    variance = 2 / (9 * freedom)
    root = 1 - variance + math.sqrt(variance) * normals
    return freedom * jnp.maximum(root, 0.01) ** 3


def kronecker_method(settings: KroneckerSampler, budget: Budget) -> Method:
    """The method, whose default work grows in proportion to the rows."""

    def run(target: Target, rng_key: jax.Array, runner: Runner, divisor: int = 1) -> Posterior:
        require_latents(target, "SGHMC")
        sampler, per_epoch = settings.suited_to(target), target.batches_per_epoch
        work = _WORK_A_ROW * min(target.num_observations, _MOST_ROWS)
        steps = np.clip(work * per_epoch / gradient_cost(target), _MIN_STEPS, _MAX_STEPS)
        own = replace(budget, num_chains=-(-budget.num_chains // divisor))
        if sampler.is_large_network:
            own = replace(own, num_samples=own.num_samples or _NETWORK_DRAWS)
            steps = min(steps, _MIN_STEPS * max(1, target.num_observations / 250))
        schedule = own.thinned(target, int(round(max(steps, _EPOCHS * per_epoch), -3)))
        sampler = replace(sampler, steps_per_sample=schedule.steps_per_sample)
        return run_chains("sghmc", sampler, schedule, target, rng_key, runner)

    algorithm = Algorithm(run, partial(run, divisor=2), samples_scales=True)
    return Method("sghmc", algorithm, admits=("noise",))
