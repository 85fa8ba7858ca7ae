"""How many directions the data determines, and how far the posterior has shrunk along each."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.curvature import matrices, spectrum
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.curvature.structured import prior_precision
from numpyro_bnn._src.distributions import Draws, Gaussian
from numpyro_bnn._src.model.dependence import prior_scale_sites
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import require_latents
from numpyro_bnn._src.options import as_key, check_count, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import center_of, check_posterior, refreshed
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Position


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """The result of `effective_dimension`. `plots.spectrum` draws it.

    Attributes:
        effective_dimension: The sum of v / (1 + v) over all the eigenvalues v.
        error: The standard error of that sum, which comes from estimating the part beyond
            ``eigenvalues``.
        eigenvalues: The largest eigenvalues, in decreasing order. Each is the ratio of the data's
            precision to the prior's in one direction. If many lie close together, some are skipped
            here, but ``effective_dimension`` still counts them.
        directions: A row for each eigenvalue with its direction, in the order of ``target.layout``.
            Its length is one prior standard deviation.
    """

    effective_dimension: float
    error: float
    eigenvalues: np.ndarray
    directions: np.ndarray

    @property
    def contraction(self) -> np.ndarray:
        """The fraction of the prior's variance that the data removes along each direction."""
        return self.eigenvalues / (1 + self.eigenvalues)

    def __repr__(self) -> str:
        error = f" +- {self.error:.2g}" if self.error else ""
        return (
            f"Spectrum(effective dimension {self.effective_dimension:.4g}{error} of "
            f"{self.directions.shape[1]:,}, largest eigenvalue {self.eigenvalues[0]:.3g})"
        )


def _prior_width(local: Local, regularization: float | None) -> np.ndarray:
    if regularization is not None:
        return np.full(local.layout.size, regularization**-0.5)
    precision, is_flat = prior_precision(local)
    if is_flat or matrices.is_coupled(local):
        raise ModelError(
            "The prior is flat or ties values together, so it gives them no scale of their own. "
            "Non-centre the model, or for `effective_dimension` pass `regularization`."
        )
    return precision**-0.5


def _local(posterior: Posterior, point: Position) -> Local:
    target = matrices.with_rows(refreshed(posterior).target)
    varied = set(target.layout.names) - set(prior_scale_sites(target))
    require_latents(target, "A curvature")
    return Local(target, dict(point), target.layout.select(varied))


def effective_dimension(
    posterior: Posterior,
    rng_key: jax.Array,
    *,
    rank: int = 100,
    regularization: float | None = None,
) -> Spectrum:
    """Counts the directions in weight space that the data determine.

    The count is the sum of v / (1 + v) over the eigenvalues v of the tempered likelihood's
    Gauss-Newton matrix, with weights measured in prior standard deviations. The Lanczos method
    finds the largest eigenvalues, and random probe vectors estimate what the others add. Sites that
    set the scale of a prior are held at their fitted values.

    Args:
        posterior: A point estimate, or a Gaussian posterior at whose mean the curvature is taken.
        rng_key: A JAX key for the probe vectors.
        rank: The number of eigenvalues and directions to return. The default is 100. A higher rank
            leaves less to estimate, and takes more time and memory.
        regularization: One precision to use for every weight in place of the prior's, as is needed
            if the prior is flat or has correlations. It is relative to the loss summed over rows,
            so multiply a weight decay for the mean loss by the number of rows. By default the prior
            is used.

    Returns:
        A `Spectrum` with the ``effective_dimension``, and the largest eigenvalues with their
        directions.

    References:
        Maddox, Benton and Wilson, "Rethinking Parameter Counting in Deep Models: Effective
            Dimensionality Revisited", 2020. https://arxiv.org/abs/2003.02139
    """
    check_count("rank", rank)
    check_positive("regularization", regularization, optional=True)
    rng_key, local = as_key(rng_key), _local(posterior, center_of(posterior, "posterior"))
    scale, layout = _prior_width(local, regularization), local.target.layout
    values, vectors = spectrum.eigenpairs(local, scale, rank, with_rest=False)
    if not np.isfinite(values).all():
        raise ModelError("The curvature is not finite at the posterior's mean.")
    values, rest, error = np.maximum(values, 0), 0.0, 0.0
    if len(values) < local.layout.size:
        values, vectors = values[:rank], vectors[:rank]
        rest, error = spectrum.remaining_dimension(local, scale, vectors, rng_key)
    directions = np.zeros((len(values[:rank]), layout.size), local.vector.dtype)
    directions[:, layout.indices(local.layout.names)] = scale * vectors[:rank]
    return Spectrum(float(np.sum(values / (1 + values)) + rest), error, values[:rank], directions)


@compiled
def _variances(gaussian: Gaussian, covectors: np.ndarray) -> jax.Array:
    return jnp.sum(gaussian.structure.whiten_gradient(jnp.asarray(covectors)) ** 2, axis=-1)


def contraction(posterior: Posterior, rng_key: jax.Array, directions: ArrayLike) -> np.ndarray:
    """Measures how much narrower the posterior is than the prior, along given directions.

    `Spectrum.contraction` predicts the same quantity from the curvature, whereas this measures it
    on the posterior itself.

    Args:
        posterior: Any posterior but a point estimate.
        rng_key: A JAX key, which chooses the draws if the posterior is not a single Gaussian.
        directions: One direction or a row for each, in the order of ``target.layout``, such as
            ``Spectrum.directions``. Their lengths do not matter.

    Returns:
        For each direction, one minus the ratio of the posterior variance to the prior variance. It
        is 1 where the data determine the weights, 0 where the posterior is as wide as the prior,
        and negative where it is wider.

    References:
        Maddox, Benton and Wilson, "Rethinking Parameter Counting in Deep Models: Effective
            Dimensionality Revisited", 2020. https://arxiv.org/abs/2003.02139
    """
    check_posterior(posterior, "posterior")
    distribution, layout, rng_key = posterior.distribution, posterior.target.layout, as_key(rng_key)
    if posterior.record.is_point:
        raise ValueError("A point estimate has no variance. Use `Spectrum.contraction`.")
    rows = np.asarray(directions, float)
    if rows.ndim not in (1, 2) or rows.shape[-1] != layout.size or not np.isfinite(rows).all():
        raise ValueError(f"`directions` must be finite rows of {layout.size}, got {rows.shape}.")
    local = _local(
        posterior, posterior.target.params | layout.unravel(np.asarray(distribution.mean))
    )
    indices, scale = layout.indices(local.layout.names), _prior_width(local, None)
    whitened = rows[..., indices] / scale
    if not np.all(lengths := np.linalg.norm(whitened, axis=-1, keepdims=True)):
        raise ValueError("`directions` has a row that moves no value but a prior's scale.")
    covectors = np.zeros(rows.shape, local.vector.dtype)
    covectors[..., indices] = whitened / lengths / scale
    if isinstance(distribution, Gaussian):
        return 1 - np.asarray(_variances(distribution, covectors))
    count = (
        len(distribution.pooled)
        if isinstance(distribution, Draws)
        else posterior.default_num_samples
    )
    draws = np.asarray(posterior.sample_unconstrained(rng_key, count))
    return 1 - np.var(draws @ covectors.T, axis=0, ddof=1, dtype=float)
