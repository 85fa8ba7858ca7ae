"""NumPyro's HMC and NUTS, run on a target."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc import hmc as numpyro_hmc

from numpyro_bnn._src.algorithms.mcmc.chains import sampler_method
from numpyro_bnn._src.algorithms.mcmc.kernel import TargetKernel
from numpyro_bnn._src.algorithms.method import Method, taking_padding
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.curvature.descent import Descent, adam_init, descend
from numpyro_bnn._src.model.dependence import prior_scale_sites
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import check_count, check_fraction, check_positive
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Model, Position, Temper

# A dense mass matrix is estimated from warm-up's draws, so it needs few values and many draws.
DENSE_UP_TO, _DENSE_WARMUP, _DENSE_WARMUP_PER_VALUE = 32, 150, 10
_ADAM_STEPS = 300  # From far away a first trajectory gains enough speed to land deep in a funnel.
_FIRST_STEP_SIZE = 0.1  # Where the adaptation starts.


@dataclass(frozen=True)
class HMCSampler:
    """The `Sampler` under `TemperedHMC` and `TemperedNUTS`, which describe its options."""

    algo: Literal["HMC", "NUTS"]
    step_size: float | None = None
    target_accept_prob: float = 0.8
    dense_mass: bool | None = None
    max_tree_depth: int = 10
    trajectory_length: float = math.pi
    warm_start: bool = True
    warmup_tree_depth: int | None = None

    stats = (
        "diverging",
        "potential_energy",
        "energy",
        "accept_prob",
        "num_steps",
        "adapt_state.step_size",
    )

    def __post_init__(self) -> None:
        check_positive("step_size", self.step_size, optional=True)
        check_fraction("target_accept_prob", self.target_accept_prob)
        check_count("max_tree_depth", self.max_tree_depth)
        check_positive("trajectory_length", self.trajectory_length)

    def build(
        self,
        energy: Callable[[Any], jax.Array],
        rng_key: jax.Array,
        z: Any,
        num_warmup: int,
        target_accept_prob: float,
    ) -> tuple[HMCState, Callable[[HMCState], HMCState]]:
        """A first state and the transition, which NumPyro configures as it makes that state."""
        init, transition = numpyro_hmc(potential_fn=energy, algo=self.algo)
        size, depth = sum(map(jnp.size, jax.tree.leaves(z))), self.max_tree_depth
        dense = size <= DENSE_UP_TO and num_warmup >= _DENSE_WARMUP + _DENSE_WARMUP_PER_VALUE * size
        adapts = self.step_size is None
        state = init(
            z,
            num_warmup,
            step_size=_FIRST_STEP_SIZE if adapts else self.step_size,
            adapt_step_size=adapts,
            adapt_mass_matrix=adapts,
            dense_mass=dense if self.dense_mass is None else self.dense_mass,
            target_accept_prob=target_accept_prob,
            max_tree_depth=(min(self.warmup_tree_depth or depth, depth), depth),
            trajectory_length=self.trajectory_length if self.algo == "HMC" else None,
            rng_key=rng_key,
        )
        return state, transition

    def warmed(self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int) -> Position:
        """The start of a chain, after a short run of Adam."""
        if not (self.warm_start and num_warmup):
            return z
        held, scales = prior_scale_sites(target), target.step_scales()
        search = Descent(target, held, scales, rng_key, _ADAM_STEPS)
        return descend(search, z, adam_init(z), _ADAM_STEPS)[0]

    def init(self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int) -> HMCState:
        z = self.warmed(target, rng_key, z, num_warmup)
        return self.build(target.energy, rng_key, z, num_warmup, self.target_accept_prob)[0]

    def step(self, target: Target, state: HMCState, i: jax.Array, num_warmup: int) -> HMCState:
        accept = self.target_accept_prob
        transition = self.build(target.energy, state.rng_key, state.z, num_warmup, accept)[1]
        if self.algo == "HMC":
            # One fixed length would bring some directions back to where they started.
            length_key = subkey(state.rng_key)
            step_size = state.adapt_state.step_size
            longest = jnp.minimum(2 * self.trajectory_length / step_size, 2**self.max_tree_depth)
            count = jnp.ceil(longest * jax.random.uniform(length_key, minval=1e-3))
            length = count * step_size * (1 - 1e-6)  # NumPyro rounds the count up.
            state = state._replace(trajectory_length=length)
        return transition(state)


def hmc(
    *,
    num_steps: int = 1000,
    num_chains: int = 4,
    num_warmup: int | None = None,
    step_size: float | None = None,
    target_accept_prob: float = HMCSampler.target_accept_prob,
    dense_mass: bool | None = None,
    trajectory_length: float = HMCSampler.trajectory_length,
    start: Start = None,
) -> Method:
    """Hamiltonian Monte Carlo, with a random length for each trajectory.

    This runs NumPyro's HMC, and takes every gradient on all the data. Each chain begins with a
    short run of Adam. Prefer `nuts` unless you want to choose the length of the trajectories
    yourself.

    Args:
        num_steps: The number of transitions of each chain, warm-up included. The default is 1,000.
            Raise it if the effective sample size is low.
        num_chains: The number of chains. The default is 4. R-hat needs several to notice a missed
            mode.
        num_warmup: How many of the transitions are warm-up, in which the sampler tunes itself. The
            default is half of them.
        step_size: A fixed step size for the leapfrog integrator, which also fixes the mass matrix
            at the identity. By default warm-up adapts both.
        target_accept_prob: The mean acceptance probability that warm-up aims for. The default is
            0.8. Raise it if transitions diverge.
        dense_mass: Whether the mass matrix is dense, which helps if latent values are correlated.
            By default it is dense for up to 32 values, provided that warm-up is long enough to
            estimate it.
        trajectory_length: The mean length of a trajectory, in the units of the mass matrix. The
            default is pi. Whatever its length, a trajectory takes at most 1,024 steps.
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
        >>> method = bnn.methods.hmc(num_chains=2)
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> print(f"{posterior.sample(key, 1000)['slope'].mean():.1f}")
        2.0

    References:
        Neal (2011), *MCMC Using Hamiltonian Dynamics*.
    """
    sampler = HMCSampler(
        "HMC", step_size, target_accept_prob, dense_mass, trajectory_length=trajectory_length
    )
    lengths: dict[str, Any] = {"num_steps": num_steps, "num_chains": num_chains}
    method = sampler_method("hmc", sampler, num_warmup=num_warmup, **lengths)
    return starting(taking_padding(method), start)


class _HMCKernel(TargetKernel):
    def get_diagnostics_str(self, state: HMCState) -> str:
        size, accepted = state.adapt_state.step_size, state.mean_accept_prob
        return f"{state.num_steps} steps of size {size:.2e}. acc. prob={accepted:.2f}"


class TemperedNUTS(_HMCKernel):
    """NumPyro's NUTS on a tempered posterior, as a kernel for NumPyro's ``MCMC``.

    It is the sampler of `methods.nuts`, but keeps the model's own coordinates and its target
    acceptance. It uses all the data, even if a plate subsamples.

    Args:
        model: A NumPyro model.
        step_size: A fixed step size for the leapfrog integrator, which also fixes the mass matrix
            at the identity. By default warm-up adapts both.
        target_accept_prob: The mean acceptance probability that warm-up aims for. The default is
            0.8. Raise it if transitions diverge.
        dense_mass: Whether the mass matrix is dense, which helps if latent values are correlated.
            By default it is dense for up to 32 values, provided that warm-up is long enough to
            estimate it.
        max_tree_depth: A transition takes at most 2 to this power of leapfrog steps. The default is
            10. Lower it to bound the cost of a transition.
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
        >>> kernel = bnn.mcmc.TemperedNUTS(model, temperature=0.5)
        >>> mcmc = MCMC(kernel, num_warmup=300, num_samples=300, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), x, 2 * x)
        >>> print(f"{mcmc.get_samples()['slope'].mean():.1f}")
        2.0

    References:
        Hoffman and Gelman (2014), *The No-U-Turn Sampler: Adaptively Setting Path Lengths in
        Hamiltonian Monte Carlo*.
    """

    method = "nuts"

    def __init__(
        self,
        model: Model,
        *,
        step_size: float | None = None,
        target_accept_prob: float = HMCSampler.target_accept_prob,
        dense_mass: bool | None = None,
        max_tree_depth: int = HMCSampler.max_tree_depth,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        sampler = HMCSampler("NUTS", step_size, target_accept_prob, dense_mass, max_tree_depth)
        super().__init__(model, sampler, temperature, temper, likelihood)
        self.max_tree_depth = max_tree_depth


class TemperedHMC(_HMCKernel):
    """NumPyro's HMC on a tempered posterior, as a kernel for NumPyro's ``MCMC``.

    It is the sampler of `methods.hmc`, which draws the length of each trajectory at random. It uses
    all the data, even if a plate subsamples.

    Args:
        model: A NumPyro model.
        step_size: A fixed step size for the leapfrog integrator, which also fixes the mass matrix
            at the identity. By default warm-up adapts both.
        target_accept_prob: The mean acceptance probability that warm-up aims for. The default is
            0.8. Raise it if transitions diverge.
        dense_mass: Whether the mass matrix is dense, which helps if latent values are correlated.
            By default it is dense for up to 32 values, provided that warm-up is long enough to
            estimate it.
        trajectory_length: The mean length of a trajectory, in the units of the mass matrix. The
            default is pi. Whatever its length, a trajectory takes at most 1,024 steps.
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
        >>> kernel = bnn.mcmc.TemperedHMC(model, temperature=0.5)
        >>> mcmc = MCMC(kernel, num_warmup=300, num_samples=300, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), x, 2 * x)
        >>> print(f"{mcmc.get_samples()['slope'].mean():.1f}")
        2.0

    References:
        Neal (2011), *MCMC Using Hamiltonian Dynamics*.
    """

    method = "hmc"

    def __init__(
        self,
        model: Model,
        *,
        step_size: float | None = None,
        target_accept_prob: float = HMCSampler.target_accept_prob,
        dense_mass: bool | None = None,
        trajectory_length: float = HMCSampler.trajectory_length,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        sampler = HMCSampler(
            "HMC", step_size, target_accept_prob, dense_mass, trajectory_length=trajectory_length
        )
        super().__init__(model, sampler, temperature, temper, likelihood)
