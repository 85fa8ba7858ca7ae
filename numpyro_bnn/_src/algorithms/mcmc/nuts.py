"""NUTS as a method, which answers a hard geometry as an expert would."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.algorithms.mcmc.chains import Budget, Schedule, run_chains
from numpyro_bnn._src.algorithms.mcmc.geometry import ReparameterizedNUTS
from numpyro_bnn._src.algorithms.mcmc.hmc import DENSE_UP_TO, HMCSampler
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.params import fit_params
from numpyro_bnn._src.algorithms.method import Algorithm, Method
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.model.derived.noncentered import Noncentered
from numpyro_bnn._src.model.target import Target, require_latents
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.from_numpyro import chain_fields, tree_stats
from numpyro_bnn._src.runtime.interrupts import Interrupted
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner

NUTS_COST = 1e6  # Up to this `gradient_cost`, NUTS is affordable as a default.

_HIGHER = (0.95, 0.99, 0.999)  # The target acceptances after a run that has diverged.
_PILOT_SKIPPED, _PILOT_KEPT = 50, 100  # The transitions of the run that learns the coordinates.
_PILOT_DEPTH = 8  # It bounds that run's cost in poor coordinates.
_FEW_SITES = 32  # More compile for so long that they are non-centred only after a divergence.
_LONG = 40  # Trajectories of more steps on average are worth a mass matrix with correlations.


def nuts(
    *,
    num_steps: int = 1000,
    num_chains: int = 4,
    num_warmup: int | None = None,
    step_size: float | None = None,
    target_accept_prob: float | None = None,
    dense_mass: bool | None = None,
    max_tree_depth: int = HMCSampler.max_tree_depth,
    start: Start = None,
    reparameterize: bool = True,
) -> Method:
    """The No-U-Turn Sampler, for the exact posterior of up to a few hundred latent values.

    This runs NumPyro's NUTS, and takes every gradient on all the data. Each chain begins with a
    short run of Adam. A site whose prior's scale is itself latent is non-centred as far as its data
    makes that helpful, and strongly correlated values get a low-rank mass matrix. A short first run
    learns both. The draws are always those of the model's own sites.

    Args:
        num_steps: The number of transitions of each chain, warm-up included. The default is 1,000.
            Raise it if the effective sample size is low.
        num_chains: The number of chains. The default is 4. R-hat needs several to notice a missed
            mode.
        num_warmup: How many of the transitions are warm-up, in which the sampler tunes itself. The
            default is half of them.
        step_size: A fixed step size for the leapfrog integrator, which also fixes the mass matrix
            at the identity. By default warm-up adapts both.
        target_accept_prob: The mean acceptance probability that warm-up aims for. By default it
            is 0.8, and if transitions diverge the chains are run again at up to 0.999, except on a
            network.
        dense_mass: Whether the mass matrix is dense, which helps if latent values are correlated.
            By default it is dense for up to 32 values, provided that warm-up is long enough to
            estimate it.
        max_tree_depth: A transition takes at most 2 to this power of leapfrog steps. The default is
            10. Lower it to bound the cost of a transition.
        start: Where the chains begin: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.
        reparameterize: Whether to learn such coordinates, as by default. It is never done for a
            network, with a fixed ``step_size``, or with fewer than 150 transitions of warm-up.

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
        >>> method = bnn.methods.nuts(num_chains=2)
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> print(f"{posterior.sample(key, 1000)['slope'].mean():.1f}")
        2.0

    References:
        Hoffman and Gelman (2014), *The No-U-Turn Sampler: Adaptively Setting Path Lengths in
        Hamiltonian Monte Carlo*.
    """
    accept = HMCSampler.target_accept_prob if target_accept_prob is None else target_accept_prob
    sampler = HMCSampler("NUTS", step_size, accept, dense_mass, max_tree_depth)
    schedule = Budget(num_steps, num_chains, num_warmup).unthinned()
    adapts = step_size is None and schedule.num_warmup >= _PILOT_SKIPPED + _PILOT_KEPT
    higher = _HIGHER if target_accept_prob is None else ()

    def fields(target: Target, values: np.ndarray, stats: Mapping[str, Any]) -> dict[str, Any]:
        found = chain_fields(target, values, stats)
        found["sample_stats"] |= tree_stats(found["sample_stats"]["num_steps"], max_tree_depth)
        return found

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        require_latents(target, "`nuts`")
        if not adapts or is_network(target):
            return run_chains("nuts", sampler, schedule, target, rng_key, runner, fields)
        target = fit_params(target, split(rng_key, 3)[0], runner)

        def chains(own: ReparameterizedNUTS, schedule: Schedule, runner: Runner) -> Posterior:
            return run_chains("nuts", own, schedule, target, rng_key, runner, fields, False)

        def taught(own: ReparameterizedNUTS, earlier: Posterior) -> ReparameterizedNUTS:
            is_long = earlier.sample_stats["num_steps"][:, -_PILOT_KEPT // 2 :].mean() > _LONG
            learns_mass = may_learn_mass and bool(is_long or own.mass)
            return own.taught(target, earlier.distribution.values, learns_mass)  # type: ignore[union-attr]

        as_written = Noncentered({}, (), ())
        whole = Noncentered.of(target) if reparameterize else as_written
        form = whole if len(whole.evidence) <= _FEW_SITES else as_written
        may_learn_mass = reparameterize and dense_mass is None and target.layout.size > DENSE_UP_TO
        own = ReparameterizedNUTS(sampler, accept, form)
        if form.evidence or may_learn_mass:
            own = replace(own, options=replace(sampler, warmup_tree_depth=_PILOT_DEPTH))
            pilot = Schedule(num_chains, _PILOT_SKIPPED, _PILOT_KEPT, 1, schedule.num_warmup)
            try:
                own = taught(own, chains(own, pilot, runner.unwatched()))
            except Interrupted:  # Its draws are warm-up.
                raise Interrupted(None, 0.0) from None
        posterior = chains(own, schedule, runner)
        for probability in higher:
            if not (before := posterior.sample_stats["diverging"].sum()):
                break
            own = own if own.form.evidence else replace(own, form=whole)
            own = replace(taught(own, posterior), target_accept_prob=probability)
            posterior = chains(own, schedule, runner)
            if posterior.sample_stats["diverging"].sum() > max(before / 2, num_steps / 50):
                break  # Shorter steps do not help, as at a wall.
        return posterior

    return starting(Method("nuts", Algorithm(run, takes_padding=True), full_batch=True), start)
