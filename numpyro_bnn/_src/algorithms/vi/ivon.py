"""IVON, the improved variational online Newton method, and its Kronecker-factored form."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from jax.typing import ArrayLike

from numpyro_bnn._src.algorithms.method import Algorithm, Method, taking_padding
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.algorithms.vi.eigenbasis import Eigenbasis
from numpyro_bnn._src.algorithms.vi.estimates import Probe
from numpyro_bnn._src.algorithms.vi.estimates.kronecker import LayerFisher
from numpyro_bnn._src.algorithms.vi.families import DiagonalGaussian
from numpyro_bnn._src.algorithms.vi.families.kronecker import KroneckerGaussian
from numpyro_bnn._src.algorithms.vi.pilot import fit_with_scales
from numpyro_bnn._src.algorithms.vi.rule import Rule
from numpyro_bnn._src.algorithms.vi.rule.checks import VariationalRecord
from numpyro_bnn._src.algorithms.vi.rule.guide import AutoRule
from numpyro_bnn._src.algorithms.vi.rule.method import run_rule
from numpyro_bnn._src.algorithms.vi.steps import SelfTuned
from numpyro_bnn._src.algorithms.vi.von import von
from numpyro_bnn._src.distributions import Dense
from numpyro_bnn._src.model.checks.training import STOCHASTIC
from numpyro_bnn._src.options import Rate, check_choice, check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import gaussian_of
from numpyro_bnn._src.types import Model, Temper

Structure = Literal["diag", "kron"]

_KRONECKER = "ivon (kron)"
_BRIEF = 0.5  # The length of a run that only scores a temperature, relative to that of the fit.
_FEW_VALUES = 200  # Up to this many, `update` can afford a full covariance.


def ivon(
    structure: Structure = "diag",
    *,
    num_steps: int | None = None,
    learning_rate: Rate = SelfTuned.learning_rate,
    beta2: float | None = None,
    init_scale: float | None = None,
    antithetic: bool | None = None,
    start: Start = None,
) -> Method:
    """Fits a Gaussian by the improved variational online Newton method (IVON).

    This is variational inference for networks. Each step takes the gradient at a draw from the
    Gaussian. The product of that gradient and the draw's noise estimates the diagonal of the
    Hessian, a moving average of which is the precision, and the mean takes a Newton step with
    momentum. It works with minibatches and with any prior.

    A diagonal Gaussian understates the variance of correlated values, and underfits a wide network
    at a temperature of 1. With ``structure="kron"`` the Gaussian is instead diagonal in each
    layer's Kronecker eigenbasis, and is fitted by noisy EK-FAC.

    Args:
        structure: The default, "diag", makes all the latent values independent. "kron" keeps the
            correlations within each dense or convolutional layer, at the cost of more memory, and
            is diagonal in the other sites.
        num_steps: The number of steps. The default, None, takes at least 4,000 steps and 30 epochs,
            up to 200,000 steps. With "kron", a network takes 20 epochs and at least 2,000 steps, or
            4,000 if it is small. Raise it if `diagnose` reports that the fit has not converged.
        learning_rate: The longest step of the mean, in posterior standard deviations, by default 3.
            The rate warms up and then decays to zero. Lower it if the loss is erratic. A schedule,
            as optax makes one, replaces the warm-up and decay.
        beta2: The decay of the moving average of the curvature, between 0 and 1. The default, None,
            follows the length of the run, so that even a short run forgets ``init_scale``.
        init_scale: The initial standard deviation. The default, None, is a tenth of each site's
            scale. Lower it if the first draws make the loss infinite.
        antithetic: Whether each step takes two opposite draws, which costs a second gradient and
            removes the noise of minibatches from the curvature. The default, None, does so for up
            to 20,000 latent values.
        start: Where the fit begins: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.

    Returns:
        A `Method` for `fit`. Its posterior holds a `Gaussian`.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 100)
        >>> method = bnn.methods.ivon()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> gaussian = posterior.distribution
        >>> round(float(gaussian.mean[0]), 1), round(float(gaussian.variance()[0]) ** 0.5, 1)
        (2.0, 0.1)

    References:
        Shen et al. (2024), "Variational Learning is Effective for Large Deep Networks",
        https://arxiv.org/abs/2402.17641.

        Bae, Zhang and Grosse (2018), "Eigenvalue Corrected Noisy Natural Gradient",
        https://arxiv.org/abs/1811.12565.
    """
    rule = _rule(structure, learning_rate, beta2, init_scale, antithetic)
    check_count("num_steps", num_steps, optional=True)
    run = partial(run_rule, rule, num_steps)
    with_scales = partial(fit_with_scales, rule, num_steps, run)
    others = (partial(run, fraction=_BRIEF), with_scales) if structure == "kron" else ()
    method = Method(rule.name, Algorithm(run, *others), admits=STOCHASTIC)
    return starting(taking_padding(method), start)


class AutoIVON(AutoRule):
    """A Gaussian that is diagonal, or diagonal in each layer's eigenbasis, fitted by IVON.

    This is the guide of `methods.ivon`, which describes the algorithm. Run it with its own
    optimiser and loss, as in ``SVI(model, guide, guide.optimizer(num_steps), guide.loss())``.

    Args:
        model: A NumPyro model.
        structure: The default, "diag", makes all the latent values independent. "kron" keeps the
            correlations within each dense or convolutional layer, at the cost of more memory, and
            is diagonal in the other sites.
        learning_rate: The longest step of the mean, in posterior standard deviations, by default 3.
            The rate warms up and then decays to zero. Lower it if the loss is erratic. A schedule,
            as optax makes one, replaces the warm-up and decay.
        beta2: The decay of the moving average of the curvature, between 0 and 1. The default, None,
            follows the length of the run, so that even a short run forgets ``init_scale``.
        init_scale: The initial standard deviation. The default, None, is a tenth of each site's
            scale. Lower it if the first draws make the loss infinite.
        antithetic: Whether each step takes two opposite draws, which costs a second gradient and
            removes the noise of minibatches from the curvature. The default, None, does so for up
            to 20,000 latent values.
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
        structure: Structure = "diag",
        batch_size: int | None = None,
        learning_rate: Rate = SelfTuned.learning_rate,
        beta2: float | None = None,
        init_scale: float | None = None,
        antithetic: bool | None = None,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
        prefix: str = "auto",
    ) -> None:
        rule = _rule(structure, learning_rate, beta2, init_scale, antithetic)
        self._setup(model, rule, batch_size, temperature, temper, likelihood, prefix)
        self._options["admits"] = ("noise",)


def _rule(
    structure: Structure,
    learning_rate: Rate,
    beta2: float | None,
    init_scale: float | None,
    antithetic: bool | None,
) -> Rule:
    check_choice("structure", structure, get_args(Structure))
    step = SelfTuned(learning_rate, beta2)
    if structure == "kron":
        estimate = LayerFisher(antithetic=antithetic)
        return Rule(KroneckerGaussian(init_scale), estimate, Eigenbasis(step), _KRONECKER)
    return Rule(DiagonalGaussian(init_scale), Probe(antithetic=antithetic), step, "ivon")


@dataclass(frozen=True, eq=False, kw_only=True)
class IVONRecord(VariationalRecord):
    """The record of `ivon`, with either structure."""

    methods = ("ivon", _KRONECKER)

    def next_method(self, posterior: Posterior) -> Method:
        """IVON again, or VON where a full covariance is needed.

        That is so after a `merge` that kept correlations. And only a full covariance holds both a
        layer's old correlations and its new ones, so a small Kronecker fit goes on with one too.
        """
        gaussian = gaussian_of(posterior, "posterior")
        is_kronecker = posterior.method == _KRONECKER
        is_small = is_kronecker and gaussian.size <= _FEW_VALUES
        if (isinstance(gaussian.structure, Dense) or is_small) and not posterior.target.training:
            return von()
        return ivon("kron" if is_kronecker else "diag")
