"""Checks that a fit which has converged also suits its data."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.curvature import kronecker, matrices
from numpyro_bnn._src.curvature.information import location_precision
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.distributions import Draws, Gaussian
from numpyro_bnn._src.jaxpr.layers import Layer
from numpyro_bnn._src.model.dependence import has_latent_scales
from numpyro_bnn._src.model.derived.scaled_sites import default_sites
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, unwrap
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.posterior.pointwise import Pointwise, on_some_rows
from numpyro_bnn._src.posterior.report import Problem
from numpyro_bnn._src.runtime.compiled import compiled

_MIN_LAYER_SIZE = 32  # The prior of a smaller layer is taken to be what its author intends.
_MIN_ROWS = 30  # Fewer rows say too little about the prior's scale.
_MAX_CHAINS = 8  # The last draw of at most this many chains measures the size of the weights.
# A prior is too narrow or too wide if MacKay's update would multiply its scale by these factors.
_NARROW_FACTOR, _WIDE_FACTOR = 1.5, 0.4
# A smaller slope of the log marginal likelihood in the log scale is not worth a report.
_MIN_SLOPE, _MIN_SLOPE_PER_ROW = 8.0, 0.02
# A wide prior does no harm while the data determine fewer values than this for each row.
_MIN_DETERMINED_PER_ROW = 0.1
_MAX_UNDERCONFIDENCE = 0.05  # How far accuracy may exceed confidence, beyond two standard errors.
_MAX_UNDERCONFIDENCE_IN_SAMPLE = 0.2  # The same without weights, where training rows flatter a fit.
_MAX_LOG_SPREAD = 1.0  # The standard deviation of a typical row's log weights, if they are used.
_CONFIDENCE_ROWS, _CONFIDENCE_DRAWS = 500, 64  # These limit the cost of measuring confidence.


def check_prior_and_confidence(
    posterior: Posterior, rng_key: jax.Array, findings: Findings
) -> None:
    """Adds a prior that does not suit the data, and underconfidence, before all other problems."""
    target, learned = posterior.target, posterior.record.learned or ()
    sizes = [part.stop - part.start for part in target.layout.slices.values()]
    is_first_fit = target.earlier is None and posterior.record.merged is None
    if max(sizes, default=0) < _MIN_LAYER_SIZE or target.structure.processes() or not is_first_fit:
        return
    if has_discrete_sites(target):
        return
    own, is_fixed = (
        Findings(findings.stats),
        "prior_scale" not in learned and not has_latent_scales(target),
    )
    if is_fixed and posterior.temperature == 1 and target.num_observations >= _MIN_ROWS:
        _check_prior((posterior.members or [posterior])[0], own)
    if "temperature" not in learned:
        _check_confidence(posterior, rng_key, own, is_fixed)
    # On its own, a wider prior can leave a Laplace fit less confident than it was.
    if len(own.problems) == 2:
        own.problems[0] = replace(own.problems[0], advice=own.problems[1].advice)
    if own.problems:  # A longer run would converge to the same poor predictions.
        later = [
            replace(x, advice=f"If this remains after that: {x.advice}") for x in findings.problems
        ]
        findings.problems = [*own.problems, *later]


def has_discrete_sites(target: Target) -> bool:
    """Whether any latent site is discrete."""
    return any(target.structure.by_name[name].support == "discrete" for name in target.layout.names)


@compiled
def _prior_moments(target: Target, vector: jax.Array, names: tuple[str, ...]) -> dict[str, tuple]:
    """By site, the prior's precision and the squared distance from its centre in those units."""
    terms, found = target.terms(target.layout.unravel(vector)), {}
    for name in names:
        prior, value = unwrap(terms[name].fn), terms[name].value
        if (precision := location_precision(prior)) is not None:
            precision = jnp.broadcast_to(precision, value.shape)
            found[name] = precision, jnp.sum(precision * (value - prior.loc) ** 2)
    return found


def _check_prior(posterior: Posterior, findings: Findings) -> None:
    """Compares each layer's squared size with the number of its values that the data determine.

    The two are equal at the maximum of the marginal likelihood.
    """
    target, distribution = matrices.with_rows(posterior.target), posterior.distribution
    if not isinstance(distribution, Gaussian | Draws):
        return
    names = default_sites(target.call, target.structure)
    is_sample = isinstance(distribution, Draws) and not posterior.record.is_point
    vectors = (
        distribution.values[:_MAX_CHAINS, -1]
        if isinstance(distribution, Draws)
        else [distribution.mean]
    )
    moments = [jax.device_get(_prior_moments(target, jnp.asarray(x), names)) for x in vectors]
    layers = kronecker.factorable(kronecker.layers_of(target), tuple(moments[0]))
    layers = tuple(x for x in layers if np.prod(x.shape) >= _MIN_LAYER_SIZE)
    point = target.params | target.layout.unravel(np.asarray(vectors[0]))
    precisions, found = {name: x[0] for name, x in moments[0].items()}, []
    for layer, pair in kronecker.factors(Local(target, point, target.layout), layers)[0].items():
        if all(np.isfinite(x).all() for x in pair):
            parts = kronecker.with_prior(layer, pair, precisions)[1]
            squares = np.mean([sum(x[name][1] for name in layer.sites) for x in moments])
            margin = 0.0
            if is_sample:  # A draw holds the prior's own variance in every other direction.
                squares = squares - np.sum(1 - parts)
                margin = 3 * np.sqrt(2 * parts.size / len(vectors))  # Three standard errors.
            found.append(
                _scale_factor(layer, squares, margin, parts.sum(), target.num_observations)
            )
    # Weights that were given, and not fitted, may be small for other reasons than the data.
    if problems := [x for x in found if x[1] and (x[0] > 1 or posterior.history is not None)]:
        narrow = [x for x in problems if x[0] > 1]
        factor, problem = max(narrow or problems, key=lambda x: abs(np.log(x[0])))
        findings.stats["prior_scale_step"] = factor
        findings.problems.append(problem)  # type: ignore[arg-type]


def _scale_factor(
    layer: Layer, squares: float, margin: float, determined: float, rows: int
) -> tuple[float, Problem | None]:
    """MacKay's factor on a layer's scale, as near to 1 as ``margin`` allows, and any problem."""
    squares = float(np.clip(determined, squares - margin, squares + margin))
    ratio = (max(squares, 0) + 1) / (determined + 1)
    factor, slope = float(np.sqrt(ratio)), abs(squares - determined)
    is_wide = factor < _WIDE_FACTOR and determined > _MIN_DETERMINED_PER_ROW * rows
    if slope < max(_MIN_SLOPE, _MIN_SLOPE_PER_ROW * rows) or not (
        is_wide or factor > _NARROW_FACTOR
    ):
        return factor, None
    fault, side = ("wide", "at most") if is_wide else ("narrow", "at least")
    message = (
        f"The prior of site {layer.weight!r} is too {fault} for the data: the evidence favours "
        f"{side} {factor:.2g} times its scale."
    )
    return factor, Problem(f"prior_too_{fault}", message, 'Pass `prior_scale="learn"` to `fit`.')


def _check_confidence(
    posterior: Posterior, rng_key: jax.Array, findings: Findings, has_fixed_prior: bool
) -> None:
    """Compares accuracy with confidence, with each row left out by importance weights."""
    target = posterior.target
    sites = [target.structure.by_name[name] for name in target.likelihood]
    if len(sites) != 1 or sites[0].family not in (*CATEGORICAL, *BERNOULLI):
        return
    name, forward, parts = sites[0].name, on_some_rows(target, _CONFIDENCE_ROWS), []
    for share in shares(posterior, rng_key, _CONFIDENCE_DRAWS):
        points = Pointwise(target, *share.for_sites(forward, sites))
        probs, labels = np.asarray(points.stacked[name].probs, float), points.values[name]
        if sites[0].family in BERNOULLI:
            probs = np.stack([1 - probs, probs], axis=-1)
        if probs.shape[1:-1] != labels.shape or points.kept[name].shape != labels.shape:
            return
        parts.append(probs[:, points.kept[name]])
    probs, labels = np.concatenate(parts), labels[points.kept[name]].astype(int)
    weights = 1 / np.maximum(probs[:, np.arange(len(labels)), labels], 1e-6)
    # Draws that misfit their own rows, as a wide Laplace approximation's do, give useless weights.
    is_weighted = np.median(np.log(weights).std(axis=0)) < _MAX_LOG_SPREAD
    weights = weights if is_weighted else np.ones_like(weights)
    weights = np.minimum(weights, np.sqrt(len(weights)) * weights.mean(axis=0))
    left_out = np.einsum("dr,drc->rc", weights / weights.sum(axis=0), probs)
    is_right, confidence = left_out.argmax(axis=1) == labels, left_out.max(axis=1)
    findings.stats["underconfidence"] = gap = float(np.mean(is_right - confidence))
    limit = _MAX_UNDERCONFIDENCE if is_weighted else _MAX_UNDERCONFIDENCE_IN_SAMPLE
    if gap > limit + 2 * np.std(is_right - confidence) / np.sqrt(len(labels)):
        line = 'prior_scale="learn", ' * has_fixed_prior + 'temperature="learn"'
        # A colder likelihood moves the mode of separable rows, and leaves its curvature as low.
        line += ', temper="posterior"' * posterior.record.is_linearized
        advice = f"Pass `{line}` to `fit`."
        if posterior.record.is_linearized and posterior.history is None:
            # The weights were kept, and have seen any rows that a search for T would hold out.
            value = '`prior_scale="learn"`' if has_fixed_prior else "a smaller `prior_scale`"
            advice = (
                f"Pass {value} to `fit`. If this remains, the network is itself underconfident."
            )
        findings.flag(
            "underconfident",
            f"The fit is right on {is_right.mean():.0%} of the rows, but its mean confidence is "
            f"only {confidence.mean():.0%}.",
            advice,
        )
