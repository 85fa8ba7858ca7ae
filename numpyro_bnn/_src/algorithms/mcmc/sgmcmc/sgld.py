"""Stochastic-gradient Langevin dynamics, and the parts of its interface that SGHMC shares."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax.typing import ArrayLike

from numpyro_bnn._src.algorithms.mcmc.chains import Budget, run_chains
from numpyro_bnn._src.algorithms.mcmc.kernel import TargetKernel
from numpyro_bnn._src.algorithms.mcmc.record import MAX_INFLATION, ChainRecord
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.langevin import LangevinSampler, LangevinState
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.preconditioner import Precondition
from numpyro_bnn._src.algorithms.method import Algorithm, Method
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.model.checks.training import STOCHASTIC
from numpyro_bnn._src.model.target import Target, gradient_cost, require_latents
from numpyro_bnn._src.options import Rate, check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Model, Temper

# The default length of a chain. The work is its steps times the cost of a minibatch gradient.
_WORK, _MIN_STEPS, _MAX_STEPS = 1e10, 5000, 40_000
_EPOCHS, _MAX_EPOCH_STEPS = 20, 200_000  # Large data gets more steps, so that each row is seen.
_SHORTEST_CYCLE = 100  # A cycle needs many steps to explore and then to settle.
# A kernel's default steps for each draw, which are more for a model whose steps are cheap.
_CHEAP_SIZE, _CHEAP_STEPS, _COSTLY_STEPS = 1000, 100, 20
_MAX_STIFFNESS = 1.2  # What `diagnose` accepts. Tuning aims for 0.4, and 2 is unstable.


@dataclass(frozen=True, eq=False, kw_only=True)
class LangevinRecord(ChainRecord):
    """The record of SGLD or SGHMC, which also checks the step against curvature and noise."""

    methods = ("sgld", "sghmc")
    statistic = "stiffness"

    def smaller_steps(self, posterior: Posterior) -> str:
        return "smaller steps (a lower `max_excess_variance`)"

    def signs_of_a_large_step(self, posterior: Posterior, findings: Findings) -> list[str]:
        stats, signs = posterior.sample_stats, []
        stiffness, excess = float(stats["stiffness"].max()), float(stats["excess_variance"].max())
        findings.stats |= {"stiffness": stiffness, "excess_variance": excess}
        if not stiffness <= _MAX_STIFFNESS:
            signs.append(f"it is {stiffness:.2g} times the inverse curvature")
        if not excess <= MAX_INFLATION - 1:
            signs.append(f"minibatch noise inflates the variance by about {excess:.0%}")
        return signs + super().signs_of_a_large_step(posterior, findings)


def sgld(
    *,
    num_steps: int | None = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    step_size: Rate | None = None,
    precondition: Precondition = LangevinSampler.precondition,
    cyclical: bool = LangevinSampler.cyclical,
    max_excess_variance: float = LangevinSampler.max_excess_variance,
    warm_start: bool = LangevinSampler.warm_start,
    start: Start = None,
) -> Method:
    """Stochastic-gradient Langevin dynamics, for a data set that needs minibatches.

    Each step follows the gradient on one minibatch and adds noise. Pass ``batch_size`` to `fit` to
    choose the minibatches. Warm-up learns a preconditioner, and then takes the largest step at
    which the chain is stable and minibatch noise inflates the variance by at most
    ``max_excess_variance``.

    The integrator is BAOAB, so the step size alone does not bias the variance of a Gaussian
    posterior. `sghmc` adds momentum, and crosses flat directions sooner.

    Args:
        num_steps: The number of gradient steps of each chain, warm-up included. The default is from
            5,000 to 40,000, as the cost of a step allows. On large data it rises to 20 epochs, or
            200,000 steps if that is less.
        num_chains: The number of chains. The default is 4. R-hat needs several to notice a missed
            mode.
        num_warmup: How many of the steps are warm-up, in which the sampler tunes itself. The
            default is half of them.
        num_samples: About how many evenly spaced draws each chain keeps. The default is 500, or
            fewer if all the draws together would exceed 256 MB.
        step_size: A fixed value for the step size e in ``z <- z - e M grad U + noise``, where M is
            the preconditioner and U is the potential energy. By default warm-up tunes it. Even a
            fixed step size is halved if the chain diverges.
            It may be a schedule, as optax makes one, which is read once for each draw.
        precondition: The form of the preconditioner: "value" learns a scale for each latent value,
            "layer" learns one for each site, and False uses the identity. The default, True, learns
            a dense matrix for up to 64 values, and is "value" for more.
        cyclical: Whether the step size falls to zero along a cosine between one draw and the next.
            Large steps then explore, and each draw is taken where the steps are smallest. The
            default is False. With True, ``num_samples`` counts the cycles, and by default each has
            at least 100 steps.
        max_excess_variance: The fraction by which minibatch noise may inflate the posterior
            variance. The default is 0.1. A larger one allows larger steps.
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
        >>> method = bnn.methods.sgld(num_steps=5000, num_chains=2)
        >>> posterior = bnn.fit(
        ...     model, key, x, 2 * x, method=method, batch_size=20, progress_bar=False
        ... )
        >>> print(f"{posterior.sample(key, 1000)['slope'].mean():.1f}")
        2.0

    References:
        Welling and Teh (2011), *Bayesian learning via stochastic gradient Langevin dynamics*.

        Leimkuhler and Matthews (2013), *Rational construction of stochastic numerical methods for
        molecular sampling*.
    """
    sampler = LangevinSampler(
        1, step_size, precondition, max_excess_variance, warm_start, cyclical=cyclical
    )
    return starting(
        langevin_method("sgld", sampler, Budget(num_steps, num_chains, num_warmup, num_samples)),
        start,
    )


def langevin_method(name: str, settings: LangevinSampler, budget: Budget) -> Method:
    """The method of SGLD or SGHMC, which chooses the length of a run once it sees the target."""

    def run(target: Target, rng_key: jax.Array, runner: Runner, divisor: int = 1) -> Posterior:
        require_latents(target, name.upper())
        per_epoch = target.batches_per_epoch
        affordable = np.clip(_WORK * per_epoch / gradient_cost(target), _MIN_STEPS, _MAX_STEPS)
        steps = int(max(affordable, min(_EPOCHS * per_epoch, _MAX_EPOCH_STEPS)))
        schedule = budget.thinned(target, steps)
        each = schedule.steps_per_sample
        if settings.cyclical and budget.num_samples is None and each < _SHORTEST_CYCLE:
            cycles = max(each * schedule.num_draws // _SHORTEST_CYCLE, 1)
            schedule = replace(budget, num_samples=cycles).thinned(target, steps)
        schedule = schedule._replace(num_chains=-(-budget.num_chains // divisor))
        sampler = replace(settings, steps_per_sample=schedule.steps_per_sample)
        return run_chains(name, sampler, schedule, target, rng_key, runner)

    algorithm = Algorithm(run, partial(run, divisor=2), takes_padding=True)
    return Method(name, algorithm, admits=STOCHASTIC)


class LangevinKernel(TargetKernel):
    """The kernel of SGLD or SGHMC, which takes minibatches."""

    def __init__(
        self,
        model: Model,
        sampler: LangevinSampler,
        batch_size: int | None,
        steps_per_sample: int | None,
        temperature: ArrayLike,
        temper: Temper,
        likelihood: str | Iterable[str] | None,
    ) -> None:
        check_count("batch_size", batch_size, optional=True)
        check_count("steps_per_sample", steps_per_sample, optional=True)
        super().__init__(
            model, sampler, temperature, temper, likelihood, full_batch=False, batch_size=batch_size
        )
        self._options["admits"] = ("noise",)
        self._langevin, self._steps_per_sample = sampler, steps_per_sample

    def _build_sampler(self, target: Target) -> LangevinSampler:
        is_long = target.layout.size <= _CHEAP_SIZE or self._langevin.cyclical
        steps = self._steps_per_sample or (_CHEAP_STEPS if is_long else _COSTLY_STEPS)
        return replace(self._langevin, steps_per_sample=steps)

    def get_diagnostics_str(self, state: LangevinState) -> str:
        return f"steps of size {state.step_size:.2e}. energy={state.minibatch_energy:.4g}"


class SGLD(LangevinKernel):
    """Stochastic-gradient Langevin dynamics, as a kernel for NumPyro's ``MCMC``.

    It is the sampler of `methods.sgld`, which tunes its own preconditioner and step size. Give
    ``MCMC.run`` all the data, and the kernel draws the minibatches.

    Args:
        model: A NumPyro model.
        batch_size: The number of rows in a minibatch. By default it is what the model's own plates
            ask for, or else all the rows.
        steps_per_sample: How many gradient steps make one iteration of ``MCMC``, which keeps only
            the last of them. The default is 100 for a cyclical chain or for up to 1,000 latent
            values, and otherwise 20.
        step_size: A fixed value for the step size e in ``z <- z - e M grad U + noise``, where M is
            the preconditioner and U is the potential energy. By default warm-up tunes it. Even a
            fixed step size is halved if the chain diverges.
            It may be a schedule, as optax makes one, which is read once for each draw.
        precondition: The form of the preconditioner: "value" learns a scale for each latent value,
            "layer" learns one for each site, and False uses the identity. The default, True, learns
            a dense matrix for up to 64 values, and is "value" for more.
        cyclical: Whether the step size falls to zero along a cosine between one draw and the next.
            Large steps then explore, and each draw is taken where the steps are smallest. The
            default is False.
        max_excess_variance: The fraction by which minibatch noise may inflate the posterior
            variance. The default is 0.1. A larger one allows larger steps.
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
        >>> kernel = bnn.mcmc.SGLD(model, batch_size=20)
        >>> mcmc = MCMC(kernel, num_warmup=50, num_samples=50, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), x, 2 * x)
        >>> print(f"{mcmc.get_samples()['slope'].mean():.1f}")
        2.0

    References:
        Welling and Teh (2011), *Bayesian learning via stochastic gradient Langevin dynamics*.

        Leimkuhler and Matthews (2013), *Rational construction of stochastic numerical methods for
        molecular sampling*.
    """

    method = "sgld"

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        steps_per_sample: int | None = None,
        step_size: Rate | None = None,
        precondition: Precondition = LangevinSampler.precondition,
        cyclical: bool = LangevinSampler.cyclical,
        max_excess_variance: float = LangevinSampler.max_excess_variance,
        warm_start: bool = LangevinSampler.warm_start,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        sampler = LangevinSampler(
            1, step_size, precondition, max_excess_variance, warm_start, cyclical=cyclical
        )
        super().__init__(
            model, sampler, batch_size, steps_per_sample, temperature, temper, likelihood
        )
