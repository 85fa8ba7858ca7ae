"""VON, the variational online Newton method."""

from collections.abc import Iterable
from dataclasses import dataclass

from jax.typing import ArrayLike

from numpyro_bnn._src.algorithms.method import Method, taking_padding
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.algorithms.vi.estimates import (
    Hessian,
)
from numpyro_bnn._src.algorithms.vi.families import (
    DenseGaussian,
)
from numpyro_bnn._src.algorithms.vi.rule import Rule
from numpyro_bnn._src.algorithms.vi.rule.checks import VariationalRecord
from numpyro_bnn._src.algorithms.vi.rule.guide import AutoRule
from numpyro_bnn._src.algorithms.vi.rule.method import learning_rule
from numpyro_bnn._src.algorithms.vi.steps import Schedule, plain
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.types import Model, Temper


def von(
    *,
    num_steps: int | None = None,
    learning_rate: Schedule = None,
    init_scale: float | None = None,
    num_samples: int = Hessian.num_samples,
    start: Start = None,
) -> Method:
    """Fits a Gaussian with a full covariance by the variational online Newton method (VON).

    The precision is a moving average of the energy's Hessian under the Gaussian, and the mean takes
    a Newton step. One step at a rate of 1 gives the exact posterior of a linear regression. A step
    takes two gradients for each latent value, so this suits up to about a thousand of them.

    Args:
        num_steps: The number of steps. The default, None, takes 100 to 2,000 as the cost of a step
            allows, and at least 12 epochs. Raise it if `diagnose` reports that the fit has not
            converged.
        learning_rate: The fraction of the way that a step goes: a number up to 1, or a function of
            the step's number, as an optax schedule is. The default, None, starts at 0.5, or less
            with minibatches, and averages the steps of the second half of the run.
        init_scale: The initial standard deviation. The default, None, is a tenth of each site's
            scale. Lower it if the first draws make the loss infinite.
        num_samples: The number of pairs of opposite draws behind each step's gradient, by default
            8. More give a less noisy step.
        start: Where the fit begins: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.

    Returns:
        A `Method` for `fit`. Its posterior holds a `Gaussian` with a `linalg.Dense` precision.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 100)
        >>> method = bnn.methods.von()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> gaussian = posterior.distribution
        >>> round(float(gaussian.mean[0]), 1), round(float(gaussian.variance()[0]) ** 0.5, 1)
        (2.0, 0.1)

    References:
        Khan et al. (2018), "Fast and Scalable Bayesian Deep Learning by Weight-Perturbation in
        Adam", https://arxiv.org/abs/1806.04854.
    """
    rule = _rule(learning_rate, init_scale, num_samples)
    return starting(taking_padding(learning_rule(rule, num_steps=num_steps)), start)


class AutoVON(AutoRule):
    """A Gaussian with a full covariance, fitted by the variational online Newton method.

    This is the guide of `methods.von`, which describes the algorithm. Run it with its own optimiser
    and loss, as in ``SVI(model, guide, guide.optimizer(num_steps), guide.loss())``.

    Args:
        model: A NumPyro model.
        learning_rate: The fraction of the way that a step goes: a number up to 1, or a function of
            the step's number, as an optax schedule is. The default, None, starts at 0.5, or less
            with minibatches, and averages the steps of the second half of the run.
        init_scale: The initial standard deviation. The default, None, is a tenth of each site's
            scale. Lower it if the first draws make the loss infinite.
        num_samples: The number of pairs of opposite draws behind each step's gradient, by default
            8. More give a less noisy step.
        batch_size: The number of rows in a minibatch. The default, None, takes what the model's own
            plates ask for, or else all the rows.
        temperature: The temperature T, by default 1. A lower one gives a narrower posterior.
        temper: What T applies to. The default, "likelihood", targets p(D|w)^(1/T) p(w), and
            "posterior" targets (p(D|w) p(w))^(1/T).
        likelihood: The names of the likelihood sites, by default the observed ones. Name a
            ``factor`` site here if it holds data.
        prefix: A part of the name of each of the guide's params, by default "auto".
    """

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        learning_rate: Schedule = None,
        init_scale: float | None = None,
        num_samples: int = Hessian.num_samples,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
        prefix: str = "auto",
    ) -> None:
        rule = _rule(learning_rate, init_scale, num_samples)
        self._setup(model, rule, batch_size, temperature, temper, likelihood, prefix)


def _rule(learning_rate: Schedule, init_scale: float | None, num_samples: int) -> Rule:
    estimate = Hessian(num_samples=num_samples)
    return Rule(DenseGaussian(init_scale), estimate, plain(learning_rate), "von")


@dataclass(frozen=True, eq=False, kw_only=True)
class VONRecord(VariationalRecord):
    """The record of `von`."""

    methods = ("von",)

    def next_method(self, posterior: Posterior) -> Method:
        return von()
