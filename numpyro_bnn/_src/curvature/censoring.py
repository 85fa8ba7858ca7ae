"""Square roots of the information in censored observations, as in `information`.

The Fisher information would need the time at which each row would have been censored, and the model
knows that only for the rows that were. So these roots read the observed values.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.transforms import AffineTransform, ExpTransform

from numpyro_bnn._src.curvature.information import times_root
from numpyro_bnn._src.model.families import CENSORED, ONE_SIDED_CENSORED, unwrap
from numpyro_bnn._src.model.families.censored import RightCensoredNormal

_LOG_CONCAVE = (dist.Gumbel, dist.Logistic, dist.Normal, dist.SoftLaplace)
_FAR = 15.0  # An infinite end stands at this many scales.
_NARROW = 0.1  # In scales. A narrower interval counts as a point, since its Hessian cancels.


class _Standardized(NamedTuple):
    """``(value - loc) / scale`` follows ``standard``, or that of the log value if ``is_log``."""

    standard: dist.Distribution
    loc: Any
    scale: Any
    is_log: bool

    def __call__(self, value: jax.Array) -> jax.Array:
        value = jnp.log(value) if self.is_log else 1.0 * value
        is_finite = jnp.isfinite(value)
        inside = (jnp.where(is_finite, value, 0) - self.loc) / self.scale
        return jnp.where(is_finite, inside, jnp.where(value > 0, _FAR, -_FAR))


def _standardized(censored: Any) -> _Standardized | None:
    inner = unwrap(censored.base_dist)
    if type(inner) in (dist.Exponential, dist.Weibull):
        minimum = dist.TransformedDistribution(dist.Gumbel(), AffineTransform(0.0, -1.0))
        if type(inner) is dist.Exponential:
            return _Standardized(minimum, -jnp.log(inner.rate), 1.0, True)
        return _Standardized(minimum, jnp.log(inner.scale), 1 / inner.concentration, True)
    is_log = type(inner) in (dist.LogNormal, dist.TransformedDistribution)
    if is_log and [type(x) for x in inner.transforms] != [ExpTransform]:
        return None
    inner = unwrap(inner.base_dist) if is_log else inner
    if type(inner) not in _LOG_CONCAVE:
        return None
    return _Standardized(type(inner)(0.0, 1.0), inner.loc, inner.scale, is_log)


def has_observed_root(base: dist.Distribution) -> bool:
    """Whether `observed_root` serves this unwrapped distribution."""
    return type(base) in (*CENSORED, RightCensoredNormal) and _standardized(base) is not None


def observed_root(base: Any, reference: Any, value: jax.Array) -> list[jax.Array]:
    """Of the observed information, for a log-concave family with a location and a scale.

    Each row's log density is then concave in ``loc / scale`` and ``1 / scale`` (Olsen, 1978), so
    its Hessian in them has a root. At the mode of a linear model this gives the exact Hessian.
    """
    moved, fixed = _standardized(base), _standardized(reference)
    assert moved is not None and fixed is not None
    if isinstance(reference, ONE_SIDED_CENSORED):
        standard = type(reference)(fixed.standard, reference.censored)
        is_point, ends, at = ~reference.censored, [moved(value)], [fixed(value)]
    else:
        flags = reference.left_censored, reference.right_censored
        standard = type(reference)(fixed.standard, *flags)
        ends, at = ([each(value[..., i]) for i in (0, 1)] for each in (moved, fixed))
        is_point = ~flags[0] & ~flags[1] & (at[1] - at[0] < _NARROW)
        ends, at = ([jnp.where(is_point, sum(x) / 2, end) for end in x] for x in (ends, at))
    at = list(jnp.broadcast_arrays(*at, is_point)[:-1])

    def energy(points: list[jax.Array]) -> jax.Array:
        return -jnp.sum(standard.log_prob(jnp.stack(points, -1) if points[1:] else points[0]))

    product = jax.linearize(jax.grad(energy), at)[1]
    hessian = [
        [jnp.nan_to_num(x) for x in product([jnp.full_like(y, i == j) for j, y in enumerate(at)])]
        for i in range(len(at))
    ]
    return [*times_root(hessian, ends), is_point * jnp.log(moved.scale)]


def has_hazard_root(base: dist.Distribution) -> bool:
    """Whether `hazard_root` serves this unwrapped distribution."""
    return type(base) in (*ONE_SIDED_CENSORED, RightCensoredNormal) and not base.support.is_discrete


def hazard_root(base: Any, value: jax.Array) -> list[jax.Array]:
    """The log hazard of each row that is not censored. On the left it is the reversed hazard.

    The squares of its gradients add up to an unbiased estimate of the Fisher information, whatever
    the times of censoring are, since the score is a martingale with those jumps.
    """
    log_hazard = base.base_dist.log_prob(value) - type(base)(base.base_dist, True).log_prob(value)
    return [jnp.where(base.censored, 0.0, log_hazard)]
