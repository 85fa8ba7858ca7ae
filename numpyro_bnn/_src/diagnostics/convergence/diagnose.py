"""`diagnose`: a record's own check of convergence, and the checks that every fit shares."""

from dataclasses import replace

import jax
import numpy as np

from numpyro_bnn._src.diagnostics.convergence.processes import check_processes
from numpyro_bnn._src.diagnostics.convergence.support import check_support
from numpyro_bnn._src.diagnostics.convergence.underfit import (
    check_prior_and_confidence,
    has_discrete_sites,
)
from numpyro_bnn._src.model.minibatches import try_minibatched
from numpyro_bnn._src.options import as_key
from numpyro_bnn._src.posterior import Draws, Posterior
from numpyro_bnn._src.posterior.evaluation import passes
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.posterior import check_posterior, refreshed
from numpyro_bnn._src.posterior.report import Problem, Report
from numpyro_bnn._src.runtime.compiled import briefly
from numpyro_bnn._src.runtime.noise import fold_in

_BATCH_SIZE = 256  # Data that stays on disk is checked in batches, since it may not fit in memory.


@briefly()
def diagnose(posterior: Posterior, rng_key: jax.Array) -> Report:
    """Checks whether a fit has converged and suits its data, and says what to try if not.

    For a sampler it checks R-hat and the effective sample size of the predictions, the divergences
    and the step size. For a variational or Laplace fit it checks that the optimum was reached,
    because draws from an approximation are independent whether or not it has converged. For a
    network it also checks whether the prior is far too narrow or too wide for the data, and whether
    the class probabilities are underconfident. If the targets are counts, amounts or proportions,
    it checks that the predictions keep to their range.

    A report without problems does not show that an approximation has the right shape, or that the
    posterior has no other mode. Its ``notes`` list such limits.

    Args:
        posterior: The fit to check, from any method.
        rng_key: A JAX key, which chooses the draws that are checked.

    Returns:
        A `diagnostics.Report`. Print it, or read its ``ok``, ``problems``, ``stats`` and ``notes``.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> method = bnn.methods.laplace()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> bnn.diagnose(posterior, key).ok
        True

        Three steps of optimisation do not reach the mode:

        >>> method = bnn.methods.map_estimate(num_steps=3)
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> [problem.code for problem in bnn.diagnose(posterior, key).problems]
        ['not_at_mode']
    """
    check_posterior(posterior, "posterior")
    posterior, rng_key = _prepared(posterior), as_key(rng_key)
    findings = _convergence(posterior, rng_key)
    if posterior.record.interrupted is not None:
        findings.problems = _after_interruption(posterior.record.interrupted, findings.problems)
    elif not any(problem.code == "not_finite" for problem in findings.problems):
        check_prior_and_confidence(posterior, rng_key, findings)
        check_support(posterior, rng_key, findings)
    return findings.report(repr(posterior))


def _prepared(posterior: Posterior) -> Posterior:
    """The posterior with a target that can be traced again, and evaluated on all its data."""
    posterior = refreshed(posterior)
    if posterior.target.call.sources and posterior.target.batching is None:
        return replace(posterior, target=try_minibatched(posterior.target, _BATCH_SIZE))
    return posterior


def _convergence(posterior: Posterior, rng_key: jax.Array) -> Findings:
    """Runs the record's own check where it applies, and adds what the model itself implies."""
    record, target, findings = posterior.record, posterior.target, Findings()
    if _has_nan(posterior):
        findings.flag(
            "not_finite",
            "The posterior holds NaN.",
            "Take smaller steps, and standardise the inputs.",
        )
    elif record.is_ensemble and posterior.members:
        _check_members(posterior.members, rng_key, findings)
        record.check(posterior, rng_key, findings)
        return findings  # The rest has been done for each member.
    elif record.merged is not None or (record.is_point and has_discrete_sites(target)):
        findings.flag(
            "unchecked",
            "There is no check for a merged posterior, or for a point with discrete values.",
            "Diagnose each part before a merge, and score held-out rows.",
        )
    else:
        record.check(posterior, rng_key, findings)
    if target.structure.processes():
        check_processes(posterior, rng_key, findings)
    size = target.layout.size
    if (rank := record.subspace_rank or size) < size:
        findings.notes.append(f"The draws vary in only {rank} of the {size:,} directions.")
    if target.earlier is not None:
        findings.notes.append("The prior is an earlier posterior, whose errors this cannot see.")
    if (params := target.fitted_params) and not record.is_point:
        findings.notes.append(f"The `param` sites {list(params)} are point estimates.")
    if record.stopped is not None:
        findings.notes.append(f"A callback has kept the fit as it was at step {record.stopped:,}.")
    return findings


def _check_members(members: tuple[Posterior, ...], rng_key: jax.Array, findings: Findings) -> None:
    """Adds each kind of problem that any member has, and each statistic's mean over them."""
    each = [
        _convergence(_prepared(member), fold_in(rng_key, i)) for i, member in enumerate(members)
    ]
    for name in each[0].stats:
        findings.stats[name] = float(np.mean([own.stats.get(name, np.nan) for own in each]))
    problems = [(i, problem) for i, own in enumerate(each) for problem in own.problems]
    for code in dict.fromkeys(problem.code for _, problem in problems):
        numbers, found = zip(*((i, x) for i, x in problems if x.code == code), strict=True)
        findings.flag(code, f"In the members {list(numbers)}: {found[0].message}", found[0].advice)
    if not members[0].record.is_point:
        findings.notes += dict.fromkeys(note for own in each for note in own.notes)


def _after_interruption(fraction: float, problems: list[Problem]) -> list[Problem]:
    """Puts the interruption first, since it may be the cause of all the rest."""
    first = Problem(
        "interrupted",
        f"The fit was interrupted at {min(fraction, 0.99):.0%} of its run.",
        "Run it again. With `checkpoint=`, the same call resumes where it stopped.",
    )
    others = [
        replace(x, advice=f"Finish the fit first. If this remains: {x.advice}")
        for x in problems
        if x.code != "stopped_early"
    ]
    return [first, *others]


def _has_nan(posterior: Posterior) -> bool:
    distribution = posterior.distribution
    numbers = jax.tree.leaves(
        [None if isinstance(distribution, Draws) else distribution, posterior.target.params]
    )
    return any(np.isnan(x).any() for x in numbers) or (
        isinstance(distribution, Draws) and passes.has_nan(distribution)
    )
