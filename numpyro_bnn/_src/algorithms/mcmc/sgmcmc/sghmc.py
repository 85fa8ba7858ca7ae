"""Stochastic-gradient Hamiltonian Monte Carlo: the Langevin sampler with momentum."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from jax.typing import ArrayLike

from numpyro_bnn._src.algorithms.mcmc.chains import Budget
from numpyro_bnn._src.algorithms.mcmc.sampler import Sampler
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.kronecker import KroneckerSampler, kronecker_method
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.langevin import LangevinSampler
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.preconditioner import Precondition
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.sgld import LangevinKernel, langevin_method
from numpyro_bnn._src.algorithms.method import Method
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import Rate, check_choice
from numpyro_bnn._src.types import Model, Temper

_MOMENTUM_DECAY = 0.9  # The momentum then lasts for about ten steps.


def sghmc(
    *,
    num_steps: int | None = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    step_size: Rate | None = None,
    momentum_decay: float | None = None,
    precondition: Precondition | Literal["kron"] = LangevinSampler.precondition,
    cyclical: bool = LangevinSampler.cyclical,
    max_excess_variance: float = LangevinSampler.max_excess_variance,
    warm_start: bool = LangevinSampler.warm_start,
    start: Start = None,
) -> Method:
    """Stochastic-gradient Hamiltonian Monte Carlo, for a data set that needs minibatches.

    This is `sgld` with momentum, which crosses flat directions of the posterior far sooner. Pass
    ``batch_size`` to `fit` to choose the minibatches. Warm-up learns a preconditioner and a step
    size, and the integrator is BAOAB.

    Args:
        num_steps: The number of gradient steps of each chain, warm-up included. The default is from
            5,000 to 40,000, as the cost of a step allows. On large data it rises to 20 epochs, or
            200,000 steps if that is less. With "kron" it starts from 4,000, and follows the rows.
        num_chains: The number of chains. The default is 4. R-hat needs several to notice a missed
            mode.
        num_warmup: How many of the steps are warm-up, in which the sampler tunes itself. The
            default is half of them.
        num_samples: About how many evenly spaced draws each chain keeps. The default is 500, or
            fewer if all the draws together would exceed 256 MB. With "kron" a network keeps 100.
        step_size: A fixed step size, which is half the square of the integrator's time step.
            Without momentum it is the step size of SGLD. By default warm-up tunes it. Even a fixed
            step size is halved if the chain diverges.
            It may be a schedule, as optax makes one, which is read once for each draw.
        momentum_decay: The share of the momentum that remains after a step. The default is 0.9, or
            0.995 with "kron". Values nearer to 1 travel further in one direction, but amplify
            minibatch noise, and 0 gives SGLD.
        precondition: The form of the preconditioner: "value" learns a scale for each latent value,
            "layer" learns one for each site, and False uses the identity. The default, True, learns
            a dense matrix for up to 64 values, and is "layer" for more. "kron" learns a scale for
            each value in the Kronecker eigenbasis of its layer, and mixes far sooner on a network
            with layers of up to a few hundred units. It has a thermostat, and non-centres weights
            whose scale is a latent site. It takes no schedule, cycles or ``max_excess_variance``.
            For a model that is not a network of over 100 values, it means True.
        cyclical: Whether the step size falls to zero along a cosine between one draw and the next.
            Large steps then explore, and each draw is taken where the steps are smallest. The
            default is False. With True, ``num_samples`` counts the cycles, and by default each has
            at least 100 steps.
        max_excess_variance: The fraction by which minibatch noise may inflate the posterior
            variance. The default is 0.1. A larger one allows larger steps.
        warm_start: Whether warm-up begins by moving towards a mode with Adam. The default is True.
            With "kron", a network's first steps are lengthened instead.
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
        >>> method = bnn.methods.sghmc(num_steps=5000, num_chains=2)
        >>> posterior = bnn.fit(
        ...     model, key, x, 2 * x, method=method, batch_size=20, progress_bar=False
        ... )
        >>> print(f"{posterior.sample(key, 1000)['slope'].mean():.1f}")
        2.0

    References:
        Chen, Fox and Guestrin (2014), *Stochastic gradient Hamiltonian Monte Carlo*.

        Leimkuhler and Matthews (2013), *Rational construction of stochastic numerical methods for
        molecular sampling*.
    """
    sampler, kronecker = _samplers(
        step_size, precondition, max_excess_variance, warm_start, momentum_decay, cyclical
    )
    budget = Budget(num_steps, num_chains, num_warmup, num_samples)
    method = langevin_method("sghmc", sampler, budget)
    return starting(kronecker_method(kronecker, budget, method) if kronecker else method, start)


def _samplers(
    step_size: Rate | None,
    precondition: Precondition | Literal["kron"],
    max_excess_variance: float,
    warm_start: bool,
    momentum_decay: float | None,
    cyclical: bool,
) -> tuple[LangevinSampler, KroneckerSampler | None]:
    """The sampler for any model, and with "kron" the one for a network."""
    check_choice("precondition", precondition, (True, False, "layer", "value", "kron"))
    decay = _MOMENTUM_DECAY if momentum_decay is None else momentum_decay
    form = True if precondition == "kron" else precondition
    usual = LangevinSampler(1, step_size, form, max_excess_variance, warm_start, decay, cyclical)
    if precondition != "kron":
        return usual, None
    if (
        callable(step_size)
        or cyclical
        or max_excess_variance != LangevinSampler.max_excess_variance
    ):
        raise ValueError(
            '`precondition="kron"` takes steps of one size. Give `step_size` a number, and leave '
            "out `cyclical` and `max_excess_variance`."
        )
    given = {"step_size": step_size, "momentum_decay": momentum_decay}
    options: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
    return usual, KroneckerSampler(warm_start=warm_start, **options)


class SGHMC(LangevinKernel):
    """Stochastic-gradient Hamiltonian Monte Carlo, as a kernel for NumPyro's ``MCMC``.

    It is the sampler of `methods.sghmc`, which is `SGLD` with momentum. Give ``MCMC.run`` all the
    data, and the kernel draws the minibatches.

    Args:
        model: A NumPyro model.
        batch_size: The number of rows in a minibatch. By default it is what the model's own plates
            ask for, or else all the rows.
        steps_per_sample: How many gradient steps make one iteration of ``MCMC``, which keeps only
            the last of them. The default is 100 for a cyclical chain or for up to 1,000 latent
            values, and otherwise 20.
        step_size: A fixed step size, which is half the square of the integrator's time step.
            Without momentum it is the step size of SGLD. By default warm-up tunes it. Even a fixed
            step size is halved if the chain diverges.
            It may be a schedule, as optax makes one, which is read once for each draw.
        momentum_decay: The share of the momentum that remains after a step. The default is 0.9, or
            0.995 with "kron". Values nearer to 1 travel further in one direction, but amplify
            minibatch noise, and 0 gives SGLD.
        precondition: The form of the preconditioner: "value" learns a scale for each latent value,
            "layer" learns one for each site, and False uses the identity. The default, True, learns
            a dense matrix for up to 64 values, and is "layer" for more. "kron" learns a scale for
            each value in the Kronecker eigenbasis of its layer, and mixes far sooner on a network
            with layers of up to a few hundred units. It has a thermostat, and non-centres weights
            whose scale is a latent site. It takes no schedule, cycles or ``max_excess_variance``.
            For a model that is not a network of over 100 values, it means True.
        cyclical: Whether the step size falls to zero along a cosine between one draw and the next.
            Large steps then explore, and each draw is taken where the steps are smallest. The
            default is False.
        max_excess_variance: The fraction by which minibatch noise may inflate the posterior
            variance. The default is 0.1. A larger one allows larger steps.
        warm_start: Whether warm-up begins by moving towards a mode with Adam. The default is True.
            With "kron", a network's first steps are lengthened instead.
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
        >>> kernel = bnn.mcmc.SGHMC(model, batch_size=20)
        >>> mcmc = MCMC(kernel, num_warmup=50, num_samples=50, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), x, 2 * x)
        >>> print(f"{mcmc.get_samples()['slope'].mean():.1f}")
        2.0

    References:
        Chen, Fox and Guestrin (2014), *Stochastic gradient Hamiltonian Monte Carlo*.

        Leimkuhler and Matthews (2013), *Rational construction of stochastic numerical methods for
        molecular sampling*.
    """

    method = "sghmc"

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        steps_per_sample: int | None = None,
        step_size: Rate | None = None,
        momentum_decay: float | None = None,
        precondition: Precondition | Literal["kron"] = LangevinSampler.precondition,
        cyclical: bool = LangevinSampler.cyclical,
        max_excess_variance: float = LangevinSampler.max_excess_variance,
        warm_start: bool = LangevinSampler.warm_start,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        sampler, self._kronecker = _samplers(
            step_size, precondition, max_excess_variance, warm_start, momentum_decay, cyclical
        )
        super().__init__(
            model, sampler, batch_size, steps_per_sample, temperature, temper, likelihood
        )

    @property
    def default_fields(self) -> tuple[str, ...]:
        return ("z", *self._kronecker.stats) if self._kronecker else super().default_fields

    def _build_sampler(self, target: Target) -> Sampler:  # type: ignore[override]
        usual = super()._build_sampler(target)
        own = self._kronecker and self._kronecker.suited_to(target)
        return replace(own, steps_per_sample=usual.steps_per_sample) if own else usual
