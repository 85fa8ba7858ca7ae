"""SGHMC in the Kronecker eigenbasis of each layer, with a thermostat.

With the time step h, the momentum decay b and the root L of the preconditioner, a step is

    p <- b p - h L' grad U(z) + sqrt(1 - b^2) n;    |p| ~ chi;    z <- z + h L p.

Drawing the length of p afresh leaves the posterior as it is, and takes out the heat that minibatch
noise and a distant start put in. L whitens the minibatch gradient, so one time step suits any model
and batch size. A site whose prior has a latent scale moves in non-centred coordinates.

A network's curvature turns as it moves, so after warm-up L keeps following that of the matrices,
over about a thousand steps. No term corrects for that, so a variance may be off by 40%. The
other values' part of L is fixed by then, since a scale's curvature depends on the scale itself.

References:
    Bussi, Donadio and Parrinello (2007), "Canonical sampling through velocity rescaling".
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_bnn._src.algorithms.mcmc.chains import Budget, run_chains
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.eigenbasis import Blocks, Pairs
from numpyro_bnn._src.algorithms.method import Algorithm, Method, brief
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.model.derived import standardized
from numpyro_bnn._src.model.target import Target, gradient_cost, require_latents
from numpyro_bnn._src.options import check_count, check_decay, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.runtime import backend, noise
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position

_BLOCK = 10  # Steps whose noise is drawn together. The last one's gradient goes into the factors.
_FACTOR_DECAY = 0.98  # For each block.
# For each step. A mass that follows single swings cools the stiff directions, and a network of more
# weights than rows then learns its noise.
_SQUARE_DECAY = 0.999
# A network with fixed scales may start millions of nats away. So for a share of warm-up no step is
# shorter than Adam's at a rate that falls between two ends, and the squares decay quickly.
_SEARCH_SHARE, _FIRST_RATE, _LAST_RATE, _SEARCH_DECAY = 0.6, 1e-2, 1e-6, 0.98
_RENEWAL = 16  # Blocks from one eigendecomposition to the next. They come sooner at first.
_SAME_ORDER, _UNEVEN = 100, 0.02  # In steps, and as a share of the rows.
_DOWNHILL, _GAIN_RATE = 0.1, 0.2  # The gain grows above this cosine of the momentum and the force.
_LARGEST_FORCE = 5.0  # In standard deviations. It guards against a sudden steep wall.
_FEWEST_VALUES = 100  # With fewer, the thermostat would take too long to cool a distant start.

# The default length of a chain. The work is its steps times the cost of a minibatch gradient.
_WORK_A_ROW, _MOST_ROWS = 5e6, 100_000
_MIN_STEPS, _MAX_STEPS, _STEPS_A_ROW, _EPOCHS = 4000, 40_000, 16, 20
_DRAWS = 100  # Of each chain. More would be too alike to change a prediction.


class KroneckerState(NamedTuple):
    """The state of a chain.

    Attributes:
        i: The number of transitions taken.
        diverging: Whether a block of the last transition was not finite, and was undone.
        configurational_temperature: As for `LangevinState`.
        coordinates: The non-centred position, as a vector of `Blocks`.
        origin: The coordinates at the end of warm-up.
        momentum: p, in the eigenbasis.
        gain: Lengthens the steps of warm-up while the chain is far from the posterior.
        squares: The running mean square of the gradient, in the eigenbasis.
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
    gain: jax.Array
    squares: jax.Array
    factors: Pairs
    axes: Pairs
    rng_key: jax.Array


@dataclass(frozen=True)
class KroneckerSampler:
    """The `Sampler` under ``sghmc(precondition="kron")``, which describes its options.

    Attributes:
        noncentered: The sites whose prior has a latent scale.
    """

    steps_per_sample: int = 1
    step_size: float = 0.005
    momentum_decay: float = 0.995
    warm_start: bool = True
    noncentered: tuple[str, ...] = ()

    stats = ("diverging", "minibatch_energy", "step_size", "configurational_temperature")

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)
        check_positive("step_size", self.step_size)
        check_decay("momentum_decay", self.momentum_decay)

    def suited_to(self, target: Target) -> "KroneckerSampler | None":
        """The sampler for a model, or None unless that is a network of many values."""
        if target.layout.size <= _FEWEST_VALUES or not is_network(target):
            return None
        return replace(self, noncentered=standardized.sites_with_latent_scales(target))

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
            gain=zero + 1,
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
        advance = partial(self._block, target, length, i / num_warmup if num_warmup else 1.0)

        def block(state: KroneckerState, j: jax.Array) -> tuple[KroneckerState, Any]:
            state = advance(state, j)
            is_due = ((j % _RENEWAL == 0) | (j & (j - 1) == 0)) & (j > 1)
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
        done: Any,
        state: KroneckerState,
        number: jax.Array,
    ) -> KroneckerState:
        """Takes ``length`` steps, when the share ``done`` of warm-up is over."""
        blocks, decay, is_warmup = Blocks.of(target.layout), self.momentum_decay, done < 1
        searches = self.warm_start and not self.noncentered and done < _SEARCH_SHARE
        least = searches * _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (done / _SEARCH_SHARE)
        memory = jnp.where(searches, _SEARCH_DECAY, _SQUARE_DECAY)
        time_step, steps = math.sqrt(2 * self.step_size), number * length + jnp.arange(length)
        size, like = target.layout.size, {"": state.momentum}
        # Signs will do for the noise, since the momentum sums hundreds of them.
        draws = noise.packed_signs(noise.subkey(state.rng_key, 2 * number + 1), like, (length,))
        normals = jax.random.normal(noise.subkey(state.rng_key, 2 * number + 2), (length,))
        speeds = math.sqrt(size - 0.5) + normals / math.sqrt(2)
        batches = jax.vmap(target.draw_batch, (None, 0))(
            noise.subkey(state.rng_key), _with_repeated_epochs(steps, target.batches_per_epoch)
        )
        energy = partial(standardized.energy, target, self.noncentered)
        spread, back = math.sqrt(1 - decay**2), jax.tree.map(jnp.transpose, state.axes)

        def step(carry: tuple[jax.Array, ...], inputs: tuple) -> tuple[tuple, jax.Array]:
            (coordinates, momentum, squares, gain, _), (t, batch, draw, speed) = carry, inputs
            value, by_site = jax.value_and_grad(energy)(blocks.layout.unravel(coordinates), batch)
            force = blocks.rotate(state.axes, gradient := blocks.layout.ravel(by_site))
            kept = jnp.minimum((t + 1) / (t + 4), memory)
            kept = jnp.where(is_warmup | (jnp.arange(size) < blocks.num_in_matrices), kept, 1)
            squares = kept * squares + (1 - kept) * force**2
            root = jax.lax.rsqrt(squares + 1e-30)
            kicked = decay * momentum + spread * noise.unpack_signs(draw, like)[""]
            kicked -= time_step * jnp.clip(root * force, -_LARGEST_FORCE, _LARGEST_FORCE)
            reached = jnp.linalg.norm(kicked) + 1e-20
            # Only a long way downhill does the force keep speeding the chain up.
            downhill = (reached / speed - 1) / time_step - _DOWNHILL
            gain = jnp.maximum(gain * jnp.exp(_GAIN_RATE * downhill), 1)
            gain = jnp.where(is_warmup & self.warm_start, gain, 1)
            momentum = speed / reached * kicked
            moved = coordinates + blocks.rotate(
                back, jnp.maximum(gain * time_step * root, least) * momentum
            )
            virial = jnp.vdot(coordinates - state.origin, gradient) / size
            return (moved, momentum, squares, gain, gradient), jnp.stack([value, virial])

        start = state.coordinates, state.momentum, state.squares, state.gain, state.momentum
        (*moved, gain, gradient), records = jax.lax.scan(
            step, start, (steps, batches, draws, speeds)
        )
        is_sound = jnp.isfinite(records.sum() + jnp.sum(moved[0] + moved[2]))
        # Turning back, as a rejected Metropolis step does, leads away from a wall.
        undone = jnp.stack([state.coordinates, -state.momentum, state.squares])
        coordinates, momentum, squares = jnp.where(is_sound, jnp.stack(moved), undone)
        return state._replace(
            coordinates=coordinates,
            momentum=momentum,
            gain=jnp.where(is_sound, gain, 1),
            squares=squares,
            factors=blocks.observe(state.factors, gradient, _FACTOR_DECAY),
            minibatch_energy=jnp.where(is_sound, records[-1, 0], state.minibatch_energy),
            configurational_temperature=jnp.where(is_sound, records[:, 1].mean(), 1),
            diverging=~is_sound,
        )


def _with_repeated_epochs(steps: jax.Array, per_epoch: float) -> jax.Array:
    """Numbers of steps at which short epochs come several times in one order.

    The minibatch noise is then periodic, and hardly moves the position. That needs epochs which
    hold nearly every row just once.
    """
    length = round(per_epoch)
    repeats = max(_SAME_ORDER // length, 1) if abs(per_epoch / length - 1) < _UNEVEN else 1
    return steps // (repeats * length) * length + steps % length


def kronecker_method(settings: KroneckerSampler, budget: Budget, otherwise: Method) -> Method:
    """The method, which leaves a model that it does not suit to the method ``otherwise``."""

    def run(target: Target, rng_key: jax.Array, runner: Runner, divisor: int = 1) -> Posterior:
        require_latents(target, "SGHMC")
        if (sampler := settings.suited_to(target)) is None:
            return (otherwise if divisor == 1 else brief(otherwise)).run(target, rng_key, runner)
        rows, per_epoch = target.num_observations, target.batches_per_epoch
        affordable = _WORK_A_ROW * min(rows, _MOST_ROWS) * per_epoch / gradient_cost(target)
        steps = max(
            min(affordable, _STEPS_A_ROW * rows, _MAX_STEPS), _MIN_STEPS, _EPOCHS * per_epoch
        )
        chains, draws = -(-budget.num_chains // divisor), budget.num_samples or _DRAWS
        own = replace(budget, num_chains=chains, num_samples=draws)
        schedule = own.thinned(target, int(round(steps, -3)))
        sampler = replace(sampler, steps_per_sample=schedule.steps_per_sample)
        with backend.one_blas_thread():
            return run_chains("sghmc", sampler, schedule, target, rng_key, runner)

    algorithm = Algorithm(run, partial(run, divisor=2), samples_scales=True, takes_padding=True)
    return replace(otherwise, run=algorithm, admits=("noise",))
