"""Checks that a variational fit has reached its optimum.

Where the ELBO is stationary in a coordinate's location and scale, with s its standard deviation,
e its standardised value and g the gradient of the energy,

    E[s g] = 0   and   E[s g e - e^2] = 0.

The first is about the distance to the best mean, in standard deviations. The second is about the
ratio of the variance to the best one, less 1. Both are measured afresh, on the model itself.
Each is judged by its RMS over a site, and then value by value, since a few can hide among many.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import stdtrit

from numpyro_bnn._src.algorithms.vi.rule.factor_checks import displacements
from numpyro_bnn._src.distributions import (
    Blocks,
    Diagonal,
    Distribution,
    Draws,
    Factorized,
    Gaussian,
    Mixture,
)
from numpyro_bnn._src.model.target import Target, gradient_cost
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation import passes
from numpyro_bnn._src.posterior.evaluation.chunks import Positions
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.record import Record
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import split, subkeys
from numpyro_bnn._src.types import Array

_TOLERANCE = 0.25  # The root mean square over a site at which either statistic is reported.
_GROUPS = 8  # Independent groups of draws, whose spread measures a statistic's own noise.
_FALSE_ALARMS = 0.01  # The chance that noise alone makes any single value seem far off.
_AFFORDABLE = 1e8  # The `gradient_cost` up to which the checks use all the rows.
# A draw costs two gradients, so a model of more than `_FEW_VALUES` latent values gets fewer.
_DRAWS, _FEWER_DRAWS, _FEW_VALUES = 1000, 128, 1000
_LEAST_PROGRESS = 0.95  # The fraction of its planned steps that a run must have taken.
_MOST_SKIPPED = 0.01  # The fraction of steps that may have had no finite gradient.
_NOTE = "These checks are of convergence, and not of whether the family holds the posterior."
_RUN_LONGER = "Run more steps or use larger batches, and leave the rates at their defaults."
_USE_THE_HESSIAN = "Squared gradients are not the curvature here. Use `ivon` or `von`."
# The name of each statistic, its problem's code, and the messages for a site and for a few values.
_CHECKS = (
    (
        "mean_error",
        "mean_not_converged",
        "The means of site {!r} are about {:.2g} standard deviations from their optimum.",
        "{} of the means in the sites {} are over a standard deviation from their optimum.",
    ),
    (
        "variance_error",
        "variances_not_learned",
        "The variances of site {!r} were not learned: they miss the curvature by about {:.0%}.",
        "{} of the variances in the sites {} miss the curvature by a factor of over two.",
    ),
)


@compiled
def _full_gradient(target: Target, vector: jax.Array) -> jax.Array:
    position = target.layout.unravel(vector)
    gradient = target.over_rows(lambda batch, _: jax.grad(target.energy)(position, batch))
    return target.layout.ravel(gradient)


@compiled
def _group_mean(
    target: Target,
    vectors: Array,
    mean: Array,
    std: Array,
    anchor: jax.Array | None,
    rng_key: jax.Array,
    fitted: Distribution | None,
) -> jax.Array:
    """Both statistics and e^2, averaged over some draws: shape (3, size).

    ``fitted`` is the Gaussian that they come from, or the mixture that it is part of, or None.
    ``anchor`` is the gradient at the mean on all the rows, or None if a batch has them all. Without
    it the noise of a few rows in many would hide a mean that is far off.
    """
    layout = target.layout
    signs = jnp.array([1.0] if fitted is None else [1.0, -1.0])

    def add(total: jax.Array, inputs: tuple[Array, jax.Array]) -> tuple[jax.Array, None]:
        vector, key = inputs
        batch = target.draw_batch(key)

        def gradient_at(point: Array) -> jax.Array:
            return layout.ravel(jax.grad(target.energy)(layout.unravel(point), batch))

        noise = 0.0 if anchor is None else gradient_at(mean) - anchor

        def statistics(sign: jax.Array) -> jax.Array:
            offset = sign * (vector - mean)
            gradient = gradient_at(mean + offset) - noise
            if isinstance(fitted, Gaussian) and isinstance(fitted.structure, Blocks):
                # Such a family is fitted in its own basis, where its values are independent.
                e, slope = (
                    fitted.structure.whiten(offset),
                    fitted.structure.whiten_gradient(gradient),
                )
                return jnp.stack([slope, e * slope - e**2, e**2])
            square = (offset / std) ** 2
            if isinstance(fitted, Mixture):
                gradient += jax.grad(fitted.log_prob)(mean + offset)
                return jnp.stack([std * gradient, offset * gradient, square])
            return jnp.stack([std * gradient, offset * gradient - square, square])

        return total + jax.vmap(statistics)(signs).mean(axis=0), None

    inputs = vectors, subkeys(rng_key, len(vectors))
    return jax.lax.scan(add, jnp.zeros((3, layout.size)), inputs)[0] / len(vectors)


def _with_cheap_rows(target: Target) -> Target:
    """The target without minibatches, if all of its rows are in memory and affordable."""
    return (
        target
        if gradient_cost(target) > _AFFORDABLE or target.call.sources
        else target.with_all_rows()
    )


def stationarity(
    target: Target, fitted: Distribution, rng_key: jax.Array, count: int
) -> np.ndarray:
    """`_group_mean` by group, with components on a last axis, scaled so that an RMS weighs them."""
    parts: Any = fitted.components if isinstance(fitted, Mixture) else (fitted,)
    weights = fitted.weights if isinstance(fitted, Mixture) else (1.0,)
    (draw_key, *keys), found = split(rng_key, 1 + _GROUPS), []
    target, each = _with_cheap_rows(target), count // _GROUPS
    for part, weight in zip(parts, weights, strict=True):
        mean, own = part.mean, fitted if isinstance(part, Gaussian) else None
        std = np.sqrt(passes.variance(part) if own is None else part.variance())
        anchor = _full_gradient(target, mean) if target.batching and not target.training else None
        vectors = Positions.drawn(part, draw_key, each * _GROUPS)
        means = [
            _group_mean(target, vectors[i * each : (i + 1) * each], mean, std, anchor, key, own)
            for i, key in enumerate(keys)
        ]
        found.append(np.sqrt(np.asarray(weight, float) * len(parts)) * np.stack(means))
    return np.stack(found, axis=-1)


def rms_bias(means: np.ndarray) -> tuple[float, float]:
    """The RMS over a site of the true value under noisy group means, and a lower bound on it."""
    noise = means.var(axis=0, ddof=1) / len(means)
    squared = np.mean(means.mean(axis=0) ** 2 - noise)
    # Coordinates share their draws, so no more than 100 are taken as independent.
    error = np.sqrt(2 * np.mean(noise**2) / min(len(noise), 100))
    return float(np.sqrt(max(squared, 0))), float(np.sqrt(max(squared - 4 * error, 0)))


def _outliers(means: np.ndarray) -> np.ndarray:
    """Which means and which variances are far off, allowing for the number of tests."""
    shifts, ratios = means[:, 0], 1 + means[:, 1] / means[:, 2].clip(min=1e-30)
    groups, size = shifts.shape
    margin = -stdtrit(groups - 1, _FALSE_ALARMS / (4 * size)) / np.sqrt(groups)

    def outside(x: np.ndarray, low: float, high: float) -> np.ndarray:
        center, error = x.mean(axis=0), margin * x.std(axis=0, ddof=1)
        return (center + error < low) | (center - error > high)

    return np.stack([outside(shifts, -1, 1), outside(ratios, 0.5, 2)])


def _check_moments(
    target: Target, fitted: Distribution, rng_key: jax.Array, findings: Findings, of_variances: str
) -> None:
    """Checks the means and the variances. ``of_variances`` is the advice if those are wrong."""
    size = target.layout.size
    count = _DRAWS if size <= _FEW_VALUES else _FEWER_DRAWS
    count = min(count, fitted.num_samples) if isinstance(fitted, Draws) else count
    if count < 8 * _GROUPS:
        findings.flag("unchecked", "There are too few draws to check.", "Raise `num_samples`.")
        return
    means = stationarity(target, fitted, rng_key, count)
    if not np.isfinite(means).all():
        findings.flag(
            "not_finite",
            "The model's gradient is not finite at some draws.",
            "Constrain the sites that must stay in a range, or use a sampler.",
        )
        return

    is_mixture, slices = isinstance(fitted, Mixture), target.layout.slices
    outliers = np.zeros((2, size), bool) if is_mixture else _outliers(means[..., 0])
    for i, (stat, code, message, of_few) in enumerate(_CHECKS):
        site, bias, least = _worst(
            {n: means[:, i, x].reshape(_GROUPS, -1) for n, x in slices.items()}
        )
        findings.stats[stat] = bias
        advice = of_variances if stat == "variance_error" else _RUN_LONGER
        if least > _TOLERANCE:
            findings.flag(code, message.format(site, bias), advice)
        elif outliers[i].any():
            sites = [name for name, part in slices.items() if outliers[i, part].any()]
            findings.flag(code, of_few.format(outliers[i].sum(), sites), advice)
    note = _NOTE
    if is_mixture:
        note += " A mixture holds only the modes that its components started near."
    if isinstance(fitted, Gaussian) and isinstance(fitted.structure, Diagonal):
        note += " A diagonal Gaussian understates the variance of correlated values."
    findings.notes.append(note)


def _worst(means: dict[str, np.ndarray]) -> tuple[str, float, float]:
    """The site that is most surely off, and its `rms_bias`."""
    biases = {name: rms_bias(x) for name, x in means.items()}
    site = max(biases, key=lambda name: biases[name][::-1])
    return site, *biases[site]


def _check_factors(moves: dict[str, np.ndarray], findings: Findings) -> None:
    """Checks the `displacements` of a mean field, which are zero at its optimum."""
    site, bias, least = _worst({name: np.nan_to_num(x, nan=1e6) for name, x in moves.items()})
    findings.stats["factor_error"] = bias
    if least > _TOLERANCE:
        findings.flag(
            "factor_not_converged",
            f"Another step would move the factor of site {site!r} by about {bias:.2g} standard "
            "deviations.",
            _RUN_LONGER,
        )
    findings.notes.append(f"{_NOTE} Factors understate the variance of correlated sites.")


def skipping_faults(progress: np.ndarray | None) -> list[str]:
    """The clause for a run that skipped many of its steps, if this one did."""
    taken, _, skipped = (0, 0, 0) if progress is None else map(int, progress)
    is_sound = skipped <= _MOST_SKIPPED * taken
    return [] if is_sound else [f"{skipped} of {taken} steps had a gradient that was not finite"]


def check_progress(progress: np.ndarray | None, findings: Findings) -> None:
    """Checks the numbers of steps that a run took, planned and skipped, if they are known."""
    if progress is None:
        return
    taken, planned, _ = map(int, progress)
    if taken < _LEAST_PROGRESS * planned:
        findings.flag(
            "stopped_early",
            f"The run took {taken} of the {planned} steps that its optimiser planned.",
            "Let it run to its end. Under `SVI`, give `guide.optimizer` and `svi.run` the same "
            "number of steps.",
        )
    for fault in skipping_faults(progress):
        findings.flag(
            "skipped_steps",
            f"{fault}.",
            "Constrain the sites that must stay in a range, or standardise the inputs.",
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class VariationalRecord(Record):
    """The record of any distribution that was fitted to the ELBO, by a rule or otherwise.

    Attributes:
        progress: The numbers of steps that were taken, planned and skipped.
        empirical_fisher: Whether the curvature came from squared gradients.
        relaxation: The final width of BayesBiNN's relaxation.
    """

    kind = "variational"

    progress: np.ndarray | None = None
    empirical_fisher: bool | None = None
    relaxation: float | None = None

    def faults(self, posterior: Posterior) -> list[str]:
        return skipping_faults(self.progress)

    def check(self, posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
        check_progress(self.progress, findings)
        target, fitted = _with_cheap_rows(posterior.target), posterior.distribution
        if isinstance(fitted, Factorized):
            _check_factors(
                displacements(fitted, self.relaxation, target, rng_key, _GROUPS), findings
            )
        else:
            advice = _USE_THE_HESSIAN if self.empirical_fisher else _RUN_LONGER
            _check_moments(target, fitted, rng_key, findings, advice)
