"""Microcanonical Langevin Monte Carlo, which tunes itself.

A particle moves at unit speed. Gradients turn it, and so does a little noise. No step is rejected:
the step size is set so that the variance of the error in energy, which bounds the bias, is small.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from numpyro_bnn._src.algorithms.mcmc import whitening
from numpyro_bnn._src.algorithms.mcmc.chains import Budget, run_chains
from numpyro_bnn._src.algorithms.mcmc.kernel import TargetKernel
from numpyro_bnn._src.algorithms.mcmc.record import ChainRecord
from numpyro_bnn._src.algorithms.mcmc.whitening import Window, times
from numpyro_bnn._src.algorithms.method import Algorithm, Method
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.curvature import descent
from numpyro_bnn._src.model.dependence import is_network, prior_scale_sites
from numpyro_bnn._src.model.target import Target, gradient_cost, require_latents
from numpyro_bnn._src.options import check_count, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.runtime import noise
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Model, Position, Temper

MCLMC_COST = 3e7  # Up to this `gradient_cost`, MCLMC is affordable as a default.

# The default variances of the energy error, for each dimension.
_ORDINARY_VARIANCE = 5e-4  # This keeps the bias small.
_NETWORK_VARIANCE = 1e-3  # The error comes mostly from what a chain has not seen, so go further.
_SMALL_NETWORK_VARIANCE = 2e-6  # Its chains meet far stiffer places than warm-up ended in.
_SMALL_NETWORK = 100  # The most latent values of a network whose chains see all of its posterior.

_MCLACHLAN = 0.1931833275037836  # The outer kicks of the two-gradient integrator of least error.
_MIN_SIZE = 8  # The dynamics need two dimensions, and mix better in a few more.
_DENSE_UP_TO = 64  # A dense preconditioner costs the square of the size at each step.
_ADAM_SHARE = 0.3  # Of warm-up, which Adam takes to reach a mode.
_WINDOWS = 7  # After Adam. Each but the last ends with a new preconditioner.
_LONGEST_STEP = 1.5  # In whitened units, where 1 is the radius of the typical set.
_NETWORK_DECOHERENCE = 4.0  # A window shows only a part of how far a network's weights can go.
_MAX_RATIO = 20.0  # Of a squared error to the desired one, so that no outlier rules the step size.
# After warm-up, a squared error of this many times the desired one shortens the step for good. A
# chain so adapts to places that are stiffer than any it has met, and ever more rarely.
_SPIKE, _AFTER_SPIKE = 3000.0, 0.85
_RECOVERY = 1.1  # After a divergence has halved the step, each sound step lengthens it by this.

# The default size of a run. The work is steps times `gradient_cost`, over all the chains.
_WORK, _MIN_STEPS, _MAX_STEPS = 9e10, 3000, 10_000
_CHAINS, _MAX_NETWORK_CHAINS = 4, 12  # A network's chains are the members of an ensemble.

# What `diagnose` accepts. The errors have a heavy tail, so their mean exceeds what was aimed at.
_MAX_VARIANCE, _MAX_NETWORK_VARIANCE = 0.025, 0.25
_MAX_NETWORK_DIVERGENCES = 0.1  # A share. A network's long steps are simply undone if they fail.


class Particle(NamedTuple):
    """What changes at each step. Vectors are flat, and padded with standard normal dimensions.

    Attributes:
        offset: The position's whitened distance from where the window began.
        gradient: That of the energy, whitened.
        energy: Infinite if it and the gradient have yet to be computed.
    """

    position: jax.Array
    offset: jax.Array
    velocity: jax.Array
    gradient: jax.Array
    energy: jax.Array


#: The particle, its window, the step size and the backoff.
_Carry = tuple[Particle, Window, jax.Array, jax.Array]


class MCLMCState(NamedTuple):
    """The state of an MCLMC chain. Lengths are whitened, and divided by the root of the size.

    Attributes:
        diverging: Whether a step of the last transition blew up, and was undone.
        decoherence_length: The distance over which the velocity forgets its direction.
        energy_variance: The last transition's mean squared error in energy, for each dimension.
        desired_energy_variance: What warm-up aimed at.
        configurational_temperature: As for `LangevinState`.
        decoherence_ratio: The decoherence length over the spread of a window's positions.
        backoff: Multiplies the step size. It falls when a step is undone, and then recovers.
    """

    i: jax.Array
    z: Position
    potential_energy: jax.Array
    diverging: jax.Array
    step_size: jax.Array
    decoherence_length: jax.Array
    energy_variance: jax.Array
    desired_energy_variance: jax.Array
    configurational_temperature: jax.Array
    decoherence_ratio: jax.Array
    backoff: jax.Array
    particle: Particle
    root: jax.Array
    window: Window
    moments: optax.OptState
    scales: Position
    rng_key: jax.Array


@dataclass(frozen=True)
class MCLMCSampler:
    """The `Sampler` under `MCLMC`, which describes its options."""

    steps_per_sample: int = 10
    step_size: float | None = None
    energy_variance: float | None = None
    precondition: bool = True
    warm_start: bool = True

    stats = (
        "diverging",
        "potential_energy",
        "step_size",
        "decoherence_length",
        "energy_variance",
        "configurational_temperature",
    )

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)
        check_positive("step_size", self.step_size, optional=True)
        check_positive("energy_variance", self.energy_variance, optional=True)

    def init(self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int) -> MCLMCState:
        size, zero, scales = target.layout.size, jnp.zeros(()), target.step_scales()
        padding = max(_MIN_SIZE - size, 0)
        velocity, jitter = jax.random.normal(noise.subkey(rng_key), (2, size + padding))
        if self.warm_start:  # A module's weights start the same in every chain.
            shifts = target.layout.unravel(jitter[:size])
            z = {n: x + 0.5 * x.std() * shifts[n] if x.ndim > 1 else x for n, x in z.items()}
        root = target.layout.ravel({n: jnp.full_like(x, scales[n]) for n, x in z.items()})
        root = jnp.append(root if self.precondition else jnp.ones(size), jnp.ones(padding))
        is_dense = self.precondition and size <= _DENSE_UP_TO
        position = jnp.append(target.layout.ravel(z), jitter[size:])
        zeros, root = jnp.zeros_like(position), jnp.diag(root) if is_dense else root
        usual = _default_variance(target)
        return MCLMCState(
            i=jnp.zeros((), int),
            z=z,
            potential_energy=zero,
            diverging=jnp.zeros((), bool),
            step_size=zero + (self.step_size or 1e-3),
            decoherence_length=zero + 0.1,
            energy_variance=zero,
            desired_energy_variance=zero + (self.energy_variance or usual),
            configurational_temperature=zero,
            decoherence_ratio=zero + (_NETWORK_DECOHERENCE if usual == _NETWORK_VARIANCE else 1.0),
            backoff=zero + 1,
            particle=Particle(position, zeros, _unit(velocity), zeros, zero + jnp.inf),
            root=root,
            window=whitening.empty_window(root),
            moments=descent.adam_init(z),
            scales=scales,
            rng_key=rng_key,
        )

    def step(self, target: Target, state: MCLMCState, i: jax.Array, num_warmup: int) -> MCLMCState:
        first = int(_ADAM_SHARE * num_warmup) if self.warm_start else 0
        interval = max((num_warmup - first) // _WINDOWS, 1)
        windows, rest = jnp.divmod(i - first, interval)
        is_due = (rest == 0) & (windows > 0) & (windows < _WINDOWS) & (i < num_warmup)
        # The step size moves quickly while the coordinates change, and then settles.
        since = jnp.maximum(i - first - (_WINDOWS - 1) * interval, 0) * self.steps_per_sample
        gain = jnp.where(i < num_warmup, 1 / (25 + since), 0.0) * (self.step_size is None)

        def sample(state: MCLMCState) -> MCLMCState:
            state = jax.lax.cond(is_due, self._end_window, lambda s: s, state)
            return self._move(target, state, gain)

        def optimize(state: MCLMCState) -> MCLMCState:
            count, held = 2 * self.steps_per_sample, prior_scale_sites(target)
            search = descent.Descent(target, held, state.scales, state.rng_key, first * count)
            z, moments, _ = descent.descend(search, state.z, state.moments, count)
            position = state.particle.position.at[: target.layout.size].set(target.layout.ravel(z))
            particle = state.particle._replace(position=position)
            return state._replace(z=z, moments=moments, particle=particle)

        state = jax.lax.cond(i < first, optimize, sample, state) if first else sample(state)
        return state._replace(i=state.i + 1)

    def _end_window(self, state: MCLMCState) -> MCLMCState:
        if self.precondition:
            root, spread = whitening.whiten(state.root, state.window)
        else:
            root, spread = state.root, whitening.spread(state.window)
        particle = state.particle
        # The step keeps its length in the direction that has been stretched the most.
        stretch = jnp.max(_row_lengths(root) / _row_lengths(state.root))
        return state._replace(
            root=root,
            step_size=state.step_size / (stretch if self.step_size is None else 1),
            decoherence_length=jnp.where(
                spread > 0, state.decoherence_ratio * spread, state.decoherence_length
            ),
            window=whitening.empty_window(root),
            particle=particle._replace(
                offset=0 * particle.offset, energy=particle.energy + jnp.inf
            ),
        )

    def _move(self, target: Target, state: MCLMCState, gain: jax.Array) -> MCLMCState:
        size, padded = target.layout.size, len(state.root)
        rng_key = noise.subkey(state.rng_key, state.i + 1)

        def energy(position: jax.Array) -> jax.Array:
            own = target.energy(target.layout.unravel(position[:size]))
            return own + jnp.sum(position[size:] ** 2) / 2

        def step(carry: _Carry, j: jax.Array) -> tuple[_Carry, tuple[jax.Array, ...]]:
            old, window, step_size, backoff = carry
            is_fresh = jnp.isinf(old.energy)
            length = jnp.where(is_fresh, 0.0, step_size * backoff)
            decoherence = jnp.maximum(state.decoherence_length, 2 * step_size)
            draw = jax.random.normal(noise.subkey(rng_key, j), (padded,))
            velocity = _unit(
                old.velocity + jnp.sqrt(jnp.expm1(2 * length / decoherence) / padded) * draw
            )
            new, error = _integrate(
                energy, state.root, old._replace(velocity=velocity), length * padded**0.5
            )
            # An energy is known no better than it is rounded.
            rounding = 4 * jnp.finfo(error.dtype).eps * jnp.abs(new.energy)
            allowed = size * state.desired_energy_variance + rounding**2
            error = jnp.where(is_fresh, 0.0, error)
            is_sound = jnp.isfinite(new.energy + jnp.sum(new.gradient) + jnp.sum(new.velocity))
            is_sound &= jnp.abs(error) < 50 + 30 * jnp.sqrt(allowed)
            # Turning back, as a rejected Metropolis step does, keeps the density at a wall right.
            undone = old._replace(velocity=-velocity, energy=old.energy + jnp.inf)
            new = jax.tree.map(lambda a, b: jnp.where(is_sound, a, b), new, undone)

            ratio = jnp.where(is_sound, jnp.minimum(error**2 / allowed, _MAX_RATIO), _MAX_RATIO)
            change = jnp.where(ratio < 1e-4, 3.0, 1 - ratio) * ~is_fresh
            longest = _LONGEST_STEP if self.precondition else jnp.inf
            tuned = jnp.minimum(step_size * jnp.exp(gain * change), longest)
            is_spike = is_sound & (error**2 > _SPIKE * allowed) & (self.step_size is None)
            step_size = jnp.where(gain > 0, tuned, jnp.where(is_spike, _AFTER_SPIKE, 1) * step_size)
            backoff = jnp.where(is_sound, jnp.minimum(_RECOVERY * backoff, 1.0), backoff / 2)
            window = whitening.observe(window, new.offset, new.gradient)
            excess = jnp.where(is_sound, error**2 * state.desired_energy_variance / allowed, 0.0)
            virial = jnp.mean(new.offset * new.gradient)
            return (new, window, step_size, backoff), (excess, is_sound, new.energy, virial)

        (particle, window, step_size, backoff), (errors, is_sound, energies, virials) = (
            jax.lax.scan(
                step,
                (state.particle, state.window, state.step_size, state.backoff),
                jnp.arange(self.steps_per_sample),
            )
        )
        known = jnp.isfinite(energies)
        last = energies[jnp.max(jnp.arange(len(known)) * known)]
        own = last - jnp.sum(particle.position[size:] ** 2) / 2
        return state._replace(
            z=target.layout.unravel(particle.position[:size]),
            potential_energy=jnp.where(known.any(), own, state.potential_energy),
            diverging=~is_sound.all(),
            step_size=step_size,
            energy_variance=jnp.mean(errors),
            configurational_temperature=target.prior_temperature * jnp.mean(virials),
            backoff=backoff,
            particle=particle,
            window=window,
        )


def _is_large_network(target: Target) -> bool:
    return target.layout.size > _SMALL_NETWORK and is_network(target)


def _default_variance(target: Target) -> float:
    if not is_network(target):
        return _ORDINARY_VARIANCE
    return _NETWORK_VARIANCE if target.layout.size > _SMALL_NETWORK else _SMALL_NETWORK_VARIANCE


def _unit(vector: jax.Array) -> jax.Array:
    return vector / jnp.linalg.norm(vector)


def _row_lengths(root: jax.Array) -> jax.Array:
    return root if root.ndim == 1 else jnp.linalg.norm(root, axis=1)


def _update_velocity(
    velocity: jax.Array, gradient: jax.Array, length: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The exact effect of a constant gradient on the velocity, and on the kinetic energy."""
    slope, freedom = jnp.linalg.norm(gradient) + 1e-30, len(velocity) - 1
    downhill, delta = -gradient / slope, length * slope / freedom
    along, loss = jnp.sum(velocity * downhill), -jnp.expm1(-delta)
    turned = 2 * (1 - loss) * velocity + loss * (2 - loss + along * loss) * downhill
    gained = delta + jnp.log1p((1 - along) * jnp.expm1(-2 * delta) / 2)
    return _unit(turned), freedom * gained


def _integrate(
    energy: Callable[[jax.Array], jax.Array], root: jax.Array, start: Particle, length: jax.Array
) -> tuple[Particle, jax.Array]:
    """One step of McLachlan's integrator, and its error in energy."""

    def stage(particle: Particle, share: jax.Array) -> tuple[Particle, jax.Array]:
        velocity, gained = _update_velocity(particle.velocity, particle.gradient, share * length)
        position = particle.position + times(root, velocity) * length / 2
        value, gradient = jax.value_and_grad(energy)(position)
        offset = particle.offset + velocity * length / 2
        return Particle(position, offset, velocity, times(root.T, gradient), value), gained

    end, gains = jax.lax.scan(stage, start, jnp.array([_MCLACHLAN, 1 - 2 * _MCLACHLAN]))
    velocity, gained = _update_velocity(end.velocity, end.gradient, _MCLACHLAN * length)
    return end._replace(velocity=velocity), end.energy - start.energy + gains.sum() + gained


@dataclass(frozen=True, eq=False, kw_only=True)
class MCLMCRecord(ChainRecord):
    """The record of MCLMC, which also checks the error in energy."""

    methods = ("mclmc",)
    statistic = "energy_variance"

    def check_steps(self, posterior: Posterior, findings: Findings) -> None:
        super().check_steps(posterior, findings)
        if _is_large_network(posterior.target):
            findings.notes.append(
                "The default step for a network is long, which widens its stiffest directions. To "
                "check that this does not matter, compare with "
                f"`energy_variance={_ORDINARY_VARIANCE / 10}`."
            )

    def allowed_divergences(self, posterior: Posterior) -> float:
        share = _MAX_NETWORK_DIVERGENCES if _is_large_network(posterior.target) else 0
        return share * posterior.sample_stats["diverging"].size

    def smaller_steps(self, posterior: Posterior) -> str:
        return "smaller steps (a lower `energy_variance`)"

    def signs_of_a_large_step(self, posterior: Posterior, findings: Findings) -> list[str]:
        found, signs = float(posterior.sample_stats["energy_variance"].mean()), []
        findings.stats["energy_variance"] = found
        limit = _MAX_NETWORK_VARIANCE if _is_large_network(posterior.target) else _MAX_VARIANCE
        if not found <= limit:
            signs.append(f"its error in energy has a variance of {found:.2g} for each value")
        return signs + super().signs_of_a_large_step(posterior, findings)


def mclmc(
    *,
    num_steps: int | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    step_size: float | None = None,
    energy_variance: float | None = None,
    precondition: bool = MCLMCSampler.precondition,
    warm_start: bool = MCLMCSampler.warm_start,
    start: Start = None,
) -> Method:
    """Microcanonical Langevin Monte Carlo, for a small network or another large model.

    A particle moves at unit speed, while the gradient and a little noise change its direction. Each
    step takes two gradients on all the data. No step is rejected, so the draws have a small bias,
    which ``energy_variance`` controls.

    Each chain starts from its own run of Adam. The chains of a network stay in different modes, and
    so form an ensemble.

    Args:
        num_steps: The number of steps of each chain, warm-up included. The default is from 3,000 to
            10,000, as the cost of a step allows.
        num_chains: The number of chains. The default is 4, or up to 12 for a network whose steps
            are cheap.
        num_warmup: How many of the steps are warm-up, in which the sampler tunes itself. The
            default is half of them.
        num_samples: About how many evenly spaced draws each chain keeps. The default is 500, or
            fewer if all the draws together would exceed 256 MB.
        step_size: A fixed length for a step, divided by the square root of the number of latent
            values, in the units of the preconditioner. By default warm-up tunes it.
        energy_variance: The variance of a step's error in energy, per latent value, that warm-up
            aims for. Lower it for less bias, at the price of shorter steps. The default is 5e-4 for
            an ordinary model, 1e-3 for a network of over 100 weights, and 2e-6 for a smaller
            network.
        precondition: Whether warm-up learns the scales of the latent values, and for up to 64
            values their correlations too. The default is True.
        warm_start: Whether warm-up begins by moving towards a mode with Adam. The default is True.
        start: Where the chains begin: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.

    Returns:
        A method for `fit`, whose posterior holds `Draws`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 100)
        >>> method = bnn.methods.mclmc(num_steps=2000, num_chains=2)
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> print(f"{posterior.sample(key, 1000)['slope'].mean():.1f}")
        2.0

    References:
        Robnik and Seljak (2024), *Fluctuation without dissipation: Microcanonical Langevin Monte
        Carlo*.
    """
    budget = Budget(
        num_steps, _CHAINS if num_chains is None else num_chains, num_warmup, num_samples
    )
    settings = MCLMCSampler(1, step_size, energy_variance, precondition, warm_start)

    def run(target: Target, rng_key: jax.Array, runner: Runner, divisor: int = 1) -> Posterior:
        require_latents(target, "MCLMC")
        affordable, chains = _WORK / gradient_cost(target), budget.num_chains
        steps = int(np.clip(affordable / 8, _MIN_STEPS, _MAX_STEPS))  # Aims for eight chains.
        if num_chains is None and is_network(target):
            chains = int(np.clip(2 * round(affordable / steps / 2), _CHAINS, _MAX_NETWORK_CHAINS))
        schedule = replace(budget, num_chains=-(-chains // divisor)).thinned(target, steps)
        sampler = replace(settings, steps_per_sample=schedule.steps_per_sample)
        return run_chains("mclmc", sampler, schedule, target, rng_key, runner)

    algorithm = Algorithm(run, partial(run, divisor=2), takes_padding=True)
    return starting(Method("mclmc", algorithm, full_batch=True), start)


class MCLMC(TargetKernel):
    """Microcanonical Langevin Monte Carlo, as a kernel for NumPyro's ``MCMC``.

    It is the sampler of `methods.mclmc`, which tunes its own preconditioner and step size. Each
    step takes two gradients on all the data. No step is rejected, so the draws have a small bias.

    Args:
        model: A NumPyro model.
        steps_per_sample: How many steps make one iteration of ``MCMC``, which keeps only the last
            of them. The default is 10.
        step_size: A fixed length for a step, divided by the square root of the number of latent
            values, in the units of the preconditioner. By default warm-up tunes it.
        energy_variance: The variance of a step's error in energy, per latent value, that warm-up
            aims for. Lower it for less bias, at the price of shorter steps. The default is 5e-4 for
            an ordinary model, 1e-3 for a network of over 100 weights, and 2e-6 for a smaller
            network.
        precondition: Whether warm-up learns the scales of the latent values, and for up to 64
            values their correlations too. The default is True.
        warm_start: Whether warm-up begins by moving towards a mode with Adam. The default is True.
        temperature: The temperature T. The default, 1, gives the ordinary posterior.
        temper: What T applies to. The default, "likelihood", targets ``p(D|w)^(1/T) p(w)``, and
            "posterior" targets ``(p(D|w) p(w))^(1/T)``.
        likelihood: The names of the sites that make up the likelihood. By default they are the
            observed sites.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> from numpyro.infer import MCMC
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> x = jnp.linspace(-1, 1, 100)
        >>> kernel = bnn.mcmc.MCLMC(model)
        >>> mcmc = MCMC(kernel, num_warmup=300, num_samples=300, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), x, 2 * x)
        >>> print(f"{mcmc.get_samples()['slope'].mean():.1f}")
        2.0

    References:
        Robnik and Seljak (2024), *Fluctuation without dissipation: Microcanonical Langevin Monte
        Carlo*.
    """

    method = "mclmc"

    def __init__(
        self,
        model: Model,
        *,
        steps_per_sample: int = MCLMCSampler.steps_per_sample,
        step_size: float | None = None,
        energy_variance: float | None = None,
        precondition: bool = MCLMCSampler.precondition,
        warm_start: bool = MCLMCSampler.warm_start,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        sampler = MCLMCSampler(
            steps_per_sample, step_size, energy_variance, precondition, warm_start
        )
        super().__init__(model, sampler, temperature, temper, likelihood)

    def get_diagnostics_str(self, state: MCLMCState) -> str:
        return f"steps of size {state.step_size:.2e}. energy={state.potential_energy:.4g}"
