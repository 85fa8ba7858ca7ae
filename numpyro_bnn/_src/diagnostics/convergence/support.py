"""The check that predictions keep to the range in which the targets lie."""

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.model.derived.rescaled import original
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.families import is_real
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation import mixture
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.posterior.pointwise import Pointwise, on_some_rows

_UNBOUNDED = (*mixture.WITH_CDF, dist.MixtureSameFamily)
_ROWS, _DRAWS = 500, 64  # These limit the cost of the check.
_LEAST_MASS = 0.02
_LEAST_ROWS = 8  # That fall outside by the predictions. With fewer, none may do so by chance.


def check_support(posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
    """Adds a likelihood that reaches below zero, or above one, although no target does."""
    target = posterior.target
    if len(target.likelihood) != 1 or target.structure.processes("is_integrated"):
        return
    site = target.structure.by_name[target.likelihood[0]]
    y = target.call.data.get(site.source or "")
    if site.family not in _UNBOUNDED or site.masked or not isinstance(y, np.ndarray | jax.Array):
        return
    if (y := np.asarray(y, float)).size <= _LEAST_ROWS or not y.min() >= 0 or not np.ptp(y):
        return
    is_count = np.all(y == np.floor(y))
    low, high = -0.5 * is_count, 1.0 if y.max() <= 1 and not is_count else np.inf
    forward, outside = on_some_rows(target, _ROWS), []
    for share in shares(posterior, rng_key, _DRAWS):
        points = Pointwise(target, *share.for_sites(forward, [site]))
        stacked, shape = points.stacked[site.name], points.values[site.name].shape
        if not is_real(stacked):
            return
        ends = np.multiply.outer([low, min(high, np.finfo(np.float32).max)], np.ones(shape))
        below, within = np.asarray(mixture.cdfs(stacked, shape, ends))
        outside.append(np.mean(below + (1 - within) * np.isfinite(high)))
    findings.stats["mass_outside"] = mass = float(np.mean(outside))
    if mass > max(_LEAST_MASS, _LEAST_ROWS / y.size):
        what, family, own = _family_for(y, bool(is_count))
        advice = f"Observe site {site.name!r} with `dist.{own}`."
        if isinstance(original(posterior.model), EncodedModel):
            advice = f'Build the model with `models.regression(x, y, family="{family}")`.'
        if not is_count and (y.min() == 0 or y.max() == high):
            advice += " First move each target at the bound inwards by half the resolution."
        place = "below zero" if np.isinf(high) else "below zero or above one"
        findings.flag(
            "impossible_values",
            f"The targets are {what}, but {mass:.0%} of the predictions' mass lies {place}.",
            advice,
        )


def _family_for(y: np.ndarray, is_count: bool) -> tuple[str, str, str]:
    """What the targets are, and their family by our name and by NumPyro's."""
    if is_count:
        return "counts", "negative_binomial", "NegativeBinomial2"
    if y.max() <= 1:
        return "proportions", "beta", "BetaProportion"
    return "never negative", "gamma", "Gamma"
