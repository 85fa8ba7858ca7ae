"""What each training row has done to a posterior, and what each new one would do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.diagnostics.generalization.outputs import (
    RowOutputs,
    information,
    rebuild,
    row_outputs,
)
from numpyro_bnn._src.distributions import Diagonal, Factorized, Gaussian
from numpyro_bnn._src.model.checks.data import non_finite_error
from numpyro_bnn._src.model.dependence import moving_observations
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, castable, mask_of
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation import mixture
from numpyro_bnn._src.posterior.evaluation.forward import on_training_data
from numpyro_bnn._src.posterior.inputs.binding import bind_inputs, choose_site
from numpyro_bnn._src.posterior.posterior import check_posterior, refreshed
from numpyro_bnn._src.runtime.compiled import compiled

_MAX_LEVERAGE = 0.95  # Leaving a row out divides by one minus its leverage, so that stays below 1.


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """The result of `sensitivity`. Each array has an entry for each training row.

    A row that is masked out has zeros.

    Attributes:
        scores: How far leaving the row out would move its own prediction. This is the absolute
            change in the mean, summed over outputs, or in the probabilities, summed over classes.
        loss: The row's negative log-likelihood at the posterior mean of its outputs.
        loo_loss: The estimate of that loss if the row had been left out of the fit.
        leverage: The fraction of the posterior precision of the row's outputs that comes from the
            row itself, summed over its outputs.
    """

    scores: np.ndarray
    loss: np.ndarray
    loo_loss: np.ndarray
    leverage: np.ndarray

    @property
    def ranking(self) -> np.ndarray:
        """The indices of the rows, from the most sensitive to the least."""
        return np.argsort(-self.scores, kind="stable")

    def __repr__(self) -> str:
        return (
            f"Sensitivity({len(self.scores):,} rows, mean loss {self.loss.mean():.4g} and "
            f"{self.loo_loss.mean():.4g} left out, most sensitive {self.ranking[:5].tolist()})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Information:
    """The result of `expected_information`.

    Attributes:
        scores: For each row, the mutual information between its label and the latent sites, in
            nats.
    """

    scores: np.ndarray

    @property
    def ranking(self) -> np.ndarray:
        """The indices of the rows, from the most informative to the least."""
        return np.argsort(-self.scores, kind="stable")

    def __repr__(self) -> str:
        return f"Information({len(self.scores):,} rows, best {self.ranking[:5].tolist()})"


def sensitivity(
    posterior: Posterior,
    rng_key: jax.Array,
    *,
    site: str | None = None,
    num_samples: int | None = None,
) -> Sensitivity:
    """Estimates what leaving out each training row would change, without fitting again.

    Use it to find the rows that the fit depends on most, which may be unusual or mislabelled. By
    the memory-perturbation equation, leaving a row out moves its outputs by ``V e / T``. Here V is
    the posterior covariance of those outputs, e is the gradient of the row's loss in them, and T is
    the temperature. If the posterior represents correlations, V is corrected to leave the row out,
    which makes the result exact for linear regression.

    Args:
        posterior: Any posterior but a point estimate.
        rng_key: A JAX key, which chooses the draws that estimate V.
        site: The observed site. It is needed only if the model has several.
        num_samples: The number of draws that estimate V. By default V is computed exactly for a
            Gaussian over at most 1,000 values, and otherwise the number is that of
            `Posterior.predict`.

    Returns:
        A `Sensitivity` with the ``scores`` of the rows and their ``ranking``.

    References:
        Nickl, Xu, Tailor, Möllenhoff and Khan, "The Memory Perturbation Equation: Understanding
            Model's Sensitivity to Data", 2023. https://arxiv.org/abs/2310.19273
    """
    check_posterior(posterior, "posterior")
    check_count("num_samples", num_samples, optional=True)
    posterior, distribution = refreshed(posterior), posterior.distribution
    target, chosen = posterior.target, choose_site(posterior.target.structure, site)
    if chosen.name in moving_observations(target):
        raise ModelError(f"The value observed at site {chosen.name!r} must be data.")
    forward = on_training_data(target)
    outputs = row_outputs(posterior, forward, chosen, as_key(rng_key), num_samples)
    structure = distribution.structure if isinstance(distribution, Gaussian) else None
    is_diagonal = isinstance(distribution, Factorized) or isinstance(structure, Diagonal)
    return Sensitivity(*jax.device_get(_leave_out(target, chosen.name, outputs, not is_diagonal)))


@compiled
def _leave_out(
    target: Target, name: str, outputs: RowOutputs, corrects: bool
) -> tuple[jax.Array, ...]:
    term, (base, mean, covariance) = target.terms(target.init(jax.random.key(0)))[name], outputs
    shape = target.structure.by_name[name].shape
    batch_shape, mask = shape[: len(shape) - base.event_dim], mask_of(term.fn)
    mask = jnp.broadcast_to(True if mask is None else mask, batch_shape)
    stand_in = base.support.feasible_like(jnp.zeros(shape))
    value = jnp.where(mask.reshape(batch_shape + (1,) * base.event_dim), term.value, stand_in)
    weight = jnp.broadcast_to(term.weight, shape[: len(shape) - term.fn.event_dim])
    by_row = mask.reshape(shape[0], -1)
    power = target.power(name) * (
        weight.reshape(shape[0], -1).mean(axis=1) if weight.ndim else weight
    )
    covariance *= (power * by_row.any(axis=1))[:, None, None]

    def losses(flat: jax.Array) -> jax.Array:
        each = rebuild(base, shape, flat).log_prob(castable(base, value))
        return -jnp.sum(jnp.where(by_row, each.reshape(by_row.shape), 0.0), axis=1)

    def prediction(flat: jax.Array) -> jax.Array:
        stacked = jax.tree.map(lambda x: x[None], rebuild(base, shape, flat))
        means = mixture.moments(stacked, shape)[0].reshape(shape[0], -1)
        return jnp.hstack([means, 1 - means]) if isinstance(base, BERNOULLI) else means

    with jax.default_matmul_precision("highest"):
        fisher = information(base, value, mean)
        shift = covariance @ jax.grad(lambda flat: losses(flat).sum())(mean)[..., None]
        hat = covariance @ fisher
        if corrects:
            # An approximate posterior may credit a row with more than all of its outputs.
            largest = _eigenvalues(covariance, fisher)[:, -1:, None]
            kept = jnp.eye(mean.shape[1]) - hat / jnp.maximum(largest / _MAX_LEVERAGE, 1)
            shift = jnp.linalg.solve(kept, shift)
    moved = mean + shift[..., 0]
    scores = jnp.sum(jnp.abs(prediction(moved) - prediction(mean)), axis=1)
    return scores, losses(mean), losses(moved), jnp.trace(hat, axis1=1, axis2=2)


def _eigenvalues(covariance: jax.Array, fisher: jax.Array) -> jax.Array:
    """Those of the product of two positive semi-definite matrices, in rising order."""
    values, axes = jnp.linalg.eigh(fisher)
    root = axes * jnp.sqrt(jnp.maximum(values, 0))[:, None]
    return jnp.maximum(jnp.linalg.eigvalsh(root.mT @ covariance @ root), 0)


def expected_information(
    posterior: Posterior,
    rng_key: jax.Array,
    *args: Any,
    site: str | None = None,
    num_samples: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Information:
    """Ranks unlabelled rows by how much their labels would reveal about the latent sites.

    Use it to choose which rows to label next. For classes the score is
    `Prediction.mutual_information`. Otherwise it is ``log det(I + V F) / 2``, where V is the
    posterior covariance of a row's outputs and F is their Fisher information. That is exact for
    linear regression. Each row is scored on its own, so the best few may be much alike.

    Args:
        posterior: Any posterior but a point estimate.
        rng_key: A JAX key, which chooses the posterior draws.
        *args: The model's arguments at the candidate rows, as for `Posterior.predict`.
        site: The observed site. It is needed only if the model has several.
        num_samples: The number of posterior draws. The default is that of `Posterior.predict`,
            except that V is computed exactly for a Gaussian over at most 1,000 values.
        model_kwargs: The model's keyword arguments. By default there are none.

    Returns:
        An `Information` with the ``scores`` of the rows and their ``ranking``.

    References:
        Houlsby, Huszár, Ghahramani and Lengyel, "Bayesian Active Learning for Classification and
            Preference Learning", 2011. https://arxiv.org/abs/1112.5745
    """
    check_posterior(posterior, "posterior")
    check_count("num_samples", num_samples, optional=True)
    posterior = refreshed(posterior)
    family = choose_site(posterior.target.structure, site).family
    if family in CATEGORICAL + BERNOULLI and not posterior.record.is_point:
        each = posterior.predict(
            rng_key, *args, site=site, num_samples=num_samples, model_kwargs=model_kwargs
        ).mutual_information
        return Information(each.reshape(len(each), -1).sum(axis=1))
    inputs = bind_inputs(posterior.target, args, model_kwargs, site)
    outputs = row_outputs(posterior, inputs.forward, inputs.site, as_key(rng_key), num_samples)
    scores = np.asarray(_gains(outputs, inputs.site.shape))
    if inputs.doubtful and not np.isfinite(scores).all():
        raise non_finite_error(*next(iter(inputs.doubtful.items())))
    return Information(scores)


@compiled
def _gains(outputs: RowOutputs, shape: tuple[int, ...]) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        fisher = information(outputs.base, jnp.zeros(shape), outputs.mean)
        return jnp.sum(jnp.log1p(_eigenvalues(outputs.covariance, fisher)), axis=1) / 2
