"""`pac_bayes`: a bound on a classifier's true error that needs no held-out rows."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import rel_entr

from numpyro_bnn._src.algorithms.vi import bounds
from numpyro_bnn._src.algorithms.vi.pac_bayes import PacBayesRecord
from numpyro_bnn._src.distributions import Gaussian
from numpyro_bnn._src.model.derived.rescaled import Rescaled, original
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import minibatched
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import as_key, check_count, check_fraction
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import check_posterior, gaussian_of, refreshed
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import subkey

_ROWS_PER_DRAW = 32  # A few random rows estimate a draw's error without bias, and cheaply.
# The part of the failure probability that pays for estimating the training error from draws. At the
# default confidence it is 0.01 of 0.035, which leaves Dziugaite and Roy's 0.025 for the bound.
_MONTE_CARLO_FRACTION = 2 / 7
_BISECTIONS = 50  # These narrow the interval from 0 to 1 to about the precision of float64.


@dataclass(frozen=True, repr=False)
class Certificate:
    """The result of `pac_bayes`: an upper bound on a stochastic classifier's true error.

    The bound is for the classifier that draws new weights for each prediction. It does not apply to
    the Bayesian model average.

    Attributes:
        bound: The bound on the true error, in the kl-inverse form.
        mcallester: The looser bound in McAllester's square-root form, capped at 1.
        confidence: The probability, over the data and the draws, that both bounds hold.
        train_error: The error on the training rows, as estimated from draws.
        train_error_bound: An upper limit on the training error that allows for Monte Carlo error.
        kl: The KL divergence of the posterior from the prior, in nats.
        prior_scale: The factor on the model's prior standard deviations that the bound uses.
        chance: The error of always guessing the most common training label.
    """

    bound: float
    mcallester: float
    confidence: float
    train_error: float
    train_error_bound: float
    kl: float
    prior_scale: float
    chance: float

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no better than guessing."""
        return self.bound >= self.chance

    def __repr__(self) -> str:
        return (
            f"Certificate(error <= {self.bound:.3f} with probability {self.confidence:g}"
            f"{', vacuous' * self.vacuous}; McAllester {self.mcallester:.3f}, training error "
            f"{self.train_error:.3f}, KL {self.kl:,.0f})"
        )


def kl_inverse(error: float, budget: float) -> float:
    """The largest p whose binary KL divergence from ``error`` is within ``budget``, rounded up."""
    low, high = error, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_within = rel_entr(error, middle) + rel_entr(1 - error, 1 - middle) <= budget
        low, high = (middle, high) if is_within else (low, middle)
    return high


@compiled
def _errors(
    target: Target, name: str, gaussian: Gaussian, rng_key: jax.Array, count: int
) -> jax.Array:
    """Independent values from 0 to 1 whose expectation is the training error."""

    def error(i: jax.Array) -> jax.Array:
        key = subkey(rng_key, i)
        position = target.layout.unravel(gaussian.sample(subkey(key, 0), 1)[0])
        return bounds.classify(target, name, position, target.draw_batch(subkey(key, 1)))[0]

    return jax.lax.map(error, jnp.arange(count))


@compiled
def _variance_and_log_det(gaussian: Gaussian) -> tuple[jax.Array, jax.Array]:
    return gaussian.variance(), gaussian.structure.log_det()


def pac_bayes(
    posterior: Posterior,
    rng_key: jax.Array,
    *,
    confidence: float = 0.965,
    num_samples: int = 10_000,
    tune_scale: bool | None = None,
) -> Certificate:
    """Computes a PAC-Bayes bound on a classifier's true error, from its training data alone.

    The bound holds only if the rows are independent draws from one distribution, and the model was
    written without looking at them. The dependences that can be detected are refused: ``param``
    sites, priors that are learned or computed from the data, the standardisation of a ready-made
    model, and a prior from `scale_prior`.

    Args:
        posterior: A Gaussian posterior over the weights. `methods.pac_bayes` fits the one that
            minimises the bound. Its draws go through the model itself, and never the linearised
            model.
        rng_key: A JAX key, which chooses the draws.
        confidence: The probability that the bound holds. The default is 0.965.
        num_samples: The number of draws that estimate the training error, each on 32 random rows.
            The default is 10,000, and more draws tighten the bound.
        tune_scale: Whether to use the multiple of the prior's scale that gives the best bound, and
            to pay for that choice with a union bound. True also allows a prior from `scale_prior`.
            By default it is on only for a posterior from `methods.pac_bayes`.

    Returns:
        A `Certificate` with the ``bound`` and the terms that it is made of.

    Raises:
        ValueError: No bound would hold for this model or posterior. The message says why.

    References:
        Dziugaite and Roy, "Computing Nonvacuous Generalization Bounds for Deep (Stochastic) Neural
            Networks with Many More Parameters than Training Data", 2017.
            https://arxiv.org/abs/1703.11008
    """
    check_posterior(posterior, "posterior")
    check_fraction("confidence", confidence)
    check_count("num_samples", num_samples)
    target, record = refreshed(posterior).target, posterior.record
    prior_mean = record.prior_mean if isinstance(record, PacBayesRecord) else None
    gaussian, is_tuned = gaussian_of(posterior, "posterior"), prior_mean is not None
    model, args, kwargs = target.call.unpack()
    if is_tuned and tune_scale is False:
        raise ValueError("`methods.pac_bayes` tunes the prior's scale: leave `tune_scale` on.")
    if isinstance(model, Rescaled):
        if not tune_scale or is_tuned:
            raise ModelError(
                "The prior comes from `scale_prior`, whose factor may have been tuned on the same "
                "data. Pass `tune_scale=True`, or give `methods.pac_bayes` the unscaled model."
            )
        own = Target.from_model(original(model), *args, model_kwargs=kwargs, full_batch=True)
        target = replace(own, earlier=target.earlier)
    name, rows = bounds.label_site(target), target.num_observations
    if record.merged is not None:
        raise ValueError("A merged posterior keeps only the first part's rows. Certify each part.")
    target = minibatched(target, min(_ROWS_PER_DRAW, rows - 1))  # Refuses rows that interact.

    mean, variance = (
        np.asarray(target.layout.ravel(x), float) for x in bounds.prior_moments(target)
    )
    own_variance, log_det = (np.asarray(x, float) for x in _variance_and_log_det(gaussian))
    offset = np.asarray(gaussian.mean, float) - (mean if prior_mean is None else prior_mean)
    distance, size = np.sum((own_variance + offset**2) / variance), gaussian.size
    delta, index, factor = (1 - confidence) * (1 - _MONTE_CARLO_FRACTION), None, np.ones(1)
    if tune_scale or is_tuned:
        index = np.arange(1, 40 * bounds.DENSITY)
        factor = bounds.WIDEST * np.exp(-index / bounds.DENSITY)
    kl = (distance / factor - size + size * np.log(factor) + np.log(variance).sum() - log_det) / 2
    kl = np.maximum(kl, 0) + 1e-6 * abs(log_det) / 2  # What float32 may have lost of it.
    budgets = bounds.budget(kl, index, rows, delta)
    if not np.isfinite(budgets).all():
        raise ValueError("The posterior's KL divergence from the prior is not finite.")
    best = int(np.argmin(budgets))

    errors = _errors(target, name, gaussian, as_key(rng_key), int(num_samples))
    error = float(np.mean(np.asarray(errors), dtype=float))
    limit = kl_inverse(error, math.log(2 / (1 - confidence - delta)) / num_samples)
    labels = np.asarray(_labels(target, name))
    return Certificate(
        bound=kl_inverse(limit, budgets[best]),
        mcallester=min(limit + math.sqrt(budgets[best] / 2), 1.0),
        confidence=confidence,
        train_error=error,
        train_error_bound=limit,
        kl=float(kl[best]),
        prior_scale=math.sqrt(factor[best]),
        chance=float(1 - np.unique(labels, return_counts=True)[1].max() / labels.size),
    )


@compiled
def _labels(target: Target, name: str) -> jax.Array:
    return target.terms(target.init(jax.random.key(0)))[name].value
