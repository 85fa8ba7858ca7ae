"""`diagnose`."""

import jax
import numpy as np

from numpyro_bnn.core.options import as_key
from numpyro_bnn.diagnostics.averages import check_ensemble, check_swag
from numpyro_bnn.diagnostics.chains import check_chains
from numpyro_bnn.diagnostics.findings import Findings
from numpyro_bnn.diagnostics.modes import check_laplace, check_point
from numpyro_bnn.diagnostics.processes import check_processes
from numpyro_bnn.diagnostics.report import Report
from numpyro_bnn.diagnostics.variational import check_variational
from numpyro_bnn.posterior import Draws, Posterior
from numpyro_bnn.posterior.posterior import check_posterior, refreshed

_CHECKS = {
    "mcmc": check_chains,
    "variational": check_variational,
    "laplace": check_laplace,
    "point": check_point,
    "swag": check_swag,
}


def diagnose(posterior: Posterior, rng_key: jax.Array) -> Report:
    """Says whether a fit can be trusted, and what to try if not.

    For chains it checks R-hat and the effective sample size of predictions, divergences and the
    step size. For a variational or Laplace fit it checks that the optimum was reached; draws from
    an approximation are independent whether it was or not, and so prove nothing.
    """
    check_posterior(posterior, "posterior")
    posterior = refreshed(posterior)
    rng_key, held, findings = as_key(rng_key), posterior.distribution, Findings()
    numbers = [held.values if isinstance(held, Draws) else held, posterior.target.params]
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(numbers)):
        findings.flag(
            "not_finite",
            "The posterior holds NaN.",
            "Take smaller steps, and standardise the inputs.",
        )
    elif posterior.kind == "ensemble":
        check_ensemble(posterior, rng_key, findings, diagnose)
        return findings.report(repr(posterior))
    elif "merged" in posterior.details or (posterior.kind == "point" and _has_classes(posterior)):
        findings.flag(
            "unchecked",
            "There is no check for a merged posterior, or for a point with discrete values.",
            "Diagnose each part before a merge, and score held-out rows.",
        )
    elif posterior.kind in _CHECKS:
        _CHECKS[posterior.kind](posterior, rng_key, findings)
    else:
        findings.flag(
            "unchecked",
            f"There is no check of convergence for {posterior.method}.",
            "Compare it with a sampler, or give the posterior a `kind`.",
        )
    if posterior.target.structure.processes():
        check_processes(posterior, rng_key, findings)
    if (rank := posterior.details.get("subspace_rank", held.size)) < held.size:
        findings.notes.append(f"The draws vary in only {rank} of the {held.size:,} directions.")
    if posterior.target.carried is not None:
        findings.notes.append("The prior is an earlier posterior, whose errors this cannot see.")
    if posterior.target.params and posterior.kind != "point":
        names = list(posterior.target.params)
        findings.notes.append(f"The `param` sites {names} are point estimates.")
    return findings.report(repr(posterior))


def _has_classes(posterior: Posterior) -> bool:
    sites = posterior.target.structure.by_name
    return any(sites[name].support == "discrete" for name in posterior.target.layout.names)
