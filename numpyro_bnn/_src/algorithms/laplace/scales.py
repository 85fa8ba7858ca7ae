"""The factors on a prior that maximise the evidence, for weights that stay as they were trained.

In coordinates where the prior is standard normal, let the weights be z, and let the likelihood's
curvature have eigenvalues e. Up to a constant, a factor c on the prior's scale has the log evidence

    -(sum(log(1 + c^2 e)) + sum(z^2) / c^2) / 2.

The weights are taken as the mode under every c. If the mode followed c along the likelihood's
quadratic expansion, the prior of a classifier that separates its rows would shrink to nothing.

Such a classifier's likelihood is flat at its weights and steep a little way off, which the
curvature does not show. Its Gaussian then holds many draws that misfit the training rows, and its
predictions are underconfident. So the factors are lowered together until that misfit is small.
"""

from collections.abc import Iterator

import jax
import numpy as np
from scipy.special import logsumexp

from numpyro_bnn._src.algorithms.laplace.gaussian import joint_structure
from numpyro_bnn._src.curvature import kronecker, matrices
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.curvature.structured import PrecisionBuilder, prior_precision
from numpyro_bnn._src.distributions import Gaussian
from numpyro_bnn._src.model.derived.scaled_sites import factors_of, with_factors
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation.mixture import log_probs
from numpyro_bnn._src.posterior.members import MemberDraws
from numpyro_bnn._src.posterior.pointwise import Pointwise, on_some_rows
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Position

_CANDIDATES = np.geomspace(1e-3, 1e3, 61)
_MAX_MISFIT = 0.05  # By how many nats a label the draws may predict worse than the weights do.
_ROWS, _DRAWS, _TRIALS = 200, 16, 4  # These bound the cost of measuring that.


@compiled
def _prior_gradient(local: Local) -> jax.Array:
    return local.rest_gradient()


def with_best_factors(
    target: Target, point: Position, held: tuple[str, ...], build: PrecisionBuilder
) -> Target:
    """A target from `scaled`, with a factor for each layer and each other site that is not held."""
    by_row = matrices.with_rows(target)
    local = Local(by_row, point, by_row.layout.select(set(point) - set(held)))
    names, factors = target.call.model.sites, np.array(factors_of(target))  # type: ignore[attr-defined]
    prior = prior_precision(local)[0]
    squares = local.layout.unravel(np.asarray(_prior_gradient(local)) ** 2 / prior)
    for sites, values in _spectra(local, build, local.layout.unravel(prior)):
        square = sum(squares[name].sum() for name in sites)
        if square > 0 and np.isfinite(values).all() and values.any():
            factors[[names.index(n) for n in sites if n in names]] *= _best(values, square)
    families = {target.structure.by_name[name].family for name in target.likelihood}
    if families and families <= {*CATEGORICAL, *BERNOULLI}:
        varied = np.isin(names, local.layout.names)
        for _ in range(_TRIALS):
            trial = matrices.with_rows(with_factors(target, jax.device_put(factors)))
            misfit = _misfit(Local(trial, point, local.layout), build)
            if not misfit > 1.25 * _MAX_MISFIT:
                break
            factors[varied] *= (_MAX_MISFIT / misfit) ** (2 / 3)  # It grows about as c^1.5.
    return with_factors(target, jax.device_put(factors))


def _misfit(local: Local, build: PrecisionBuilder) -> float:
    """The NLL of some training labels under the Gaussian, less that under its mean."""
    target = local.target.with_params(local.point)
    structure = joint_structure(local, build(local), None, ())[0]
    gaussian = jax.device_put(Gaussian(target.layout.ravel(local.point), structure))
    share = MemberDraws(Posterior(target, gaussian, kind="laplace"), fixed_key(), _DRAWS // 2)
    sites = [target.structure.by_name[name] for name in target.likelihood]
    forward, vectors, rng_key = share.for_sites(on_some_rows(target, _ROWS), sites)
    center, drawn = np.asarray(forward.center), np.asarray(vectors[:])
    points = Pointwise(target, forward, np.vstack([center, drawn, 2 * center - drawn]), rng_key)
    total = 0.0
    for name, stacked in points.stacked.items():
        each = np.asarray(log_probs(stacked, points.values[name][None]))[:, points.masks[name]]
        total += np.mean(each[0] - logsumexp(each[1:], axis=0, b=1 / _DRAWS))
    return total / len(sites)


def _spectra(
    local: Local, build: PrecisionBuilder, prior: dict[str, np.ndarray]
) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """The sites that share a factor, with their e."""
    factors, others, observed = build.factored(local)
    for layer, pair in factors.items():
        if all(np.isfinite(x).all() for x in pair):
            part, shares = kronecker.with_prior(layer, pair, prior)
            yield layer.sites, shares * np.asarray(part.precision)
    diagonal = np.diag(observed) if observed.ndim == 2 else observed
    for name, place in others.slices.items():
        yield (name,), diagonal[place] / prior[name].ravel()


def _best(values: np.ndarray, square: float) -> float:
    def loss(factor: float) -> float:
        return float(np.sum(np.log1p(factor**2 * values)) + square / factor**2)

    return float(min(_CANDIDATES, key=loss))
