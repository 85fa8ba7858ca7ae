"""Do `diagnose` and `prior_check` flag the broken fits, for the right cause, and pass the others?

Neither decides which fits are broken. A fit's means and variances are held to a closed form, to
quadrature or to a long run of NumPyro's own NUTS, and a prior to draws from NumPyro's `Predictive`.
Each seed has its own data.
"""

import argparse
import functools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from _known_posteriors import case
from numpyro.infer import Predictive
from scipy.special import entr, softmax

import numpyro_bnn as bnn
from numpyro_bnn import methods as m

# The largest error of a mean, in standard deviations, and of a variance, as a factor.
RIGHT, WRONG = (0.25, 1.3), (0.5, 1.5)
# The mean entropy of single prior draws, as a share of the most that there could be.
SATURATED, OPEN = 0.1, 0.3

HEALTHY = "healthy"
CAUSES = {
    "step too large": {"step_too_large"},
    "run too short": {"low_ess", "mean_not_converged"},
    "stuck chain": {"stuck_chain", "frozen_chain"},
    "unlearned variances": {"variances_not_learned"},
    "away from a mode": {"not_at_mode"},
    "saturated softmax": {"saturated"},
}


class Fit(NamedTuple):
    """How to make a fit. ``method`` may be a function of the case."""

    case: str
    label: str
    method: Any
    batch_size: int | None = None


def never_starting(method):
    """The first chain stays at its starting point."""

    def run(target, rng_key, progress_bar):
        posterior = method.run(target, rng_key, progress_bar)
        values = np.array(posterior.distribution.values)
        values[0] = target.layout.ravel(target.init(rng_key))
        return replace(posterior, distribution=bnn.Draws(values))

    return replace(method, run=run)


def laplace_off_by(distance, places=slice(None)):
    """Laplace around weights that were trained elsewhere, some standard deviations off."""

    def method(known):
        start = np.array(known.mean)
        start[places] += distance * np.sqrt(known.variance[places])
        return m.laplace(start={"w": start})

    return method


FITS = {
    HEALTHY: [
        Fit("correlated", "nuts", m.nuts()),
        Fit("correlated", "hmc", m.hmc()),
        Fit("correlated", "sgld", m.sgld(), 15),
        Fit("correlated", "elliptical_slice", m.elliptical_slice()),
        Fit("correlated", "von", m.von()),
        Fit("correlated", "laplace", m.laplace()),
        Fit("collinear", "nuts", m.nuts()),
        Fit("collinear", "sgld", m.sgld(), 15),
        Fit("collinear", "laplace", m.laplace()),
        Fit("wide", "mclmc", m.mclmc()),
        Fit("wide", "sghmc", m.sghmc(), 100),
        Fit("wide", "ivon", m.ivon(), 100),
        Fit("wide", "laplace", m.laplace()),
        Fit("logistic", "nuts", m.nuts()),
        Fit("logistic", "mclmc", m.mclmc()),
        Fit("logistic", "ivon", m.ivon()),
        Fit("logistic", "laplace", m.laplace()),
        Fit("logistic", "swag", m.swag(), 30),
        Fit("hierarchical", "mclmc", m.mclmc()),
        Fit("hierarchical", "von", m.von()),
        Fit("network", "nuts", m.nuts()),
        Fit("network", "mclmc", m.mclmc()),
        Fit("network", "sghmc", m.sghmc(), 12),
        Fit("two modes", "parallel_tempering", m.parallel_tempering()),
    ],
    "step too large": [
        Fit("correlated", "nuts, step 0.2", m.nuts(step_size=0.2)),
        Fit("wide", "sghmc, excess 1", m.sghmc(max_excess_variance=1.0, num_steps=10_000), 20),
        Fit("logistic", "mclmc, step 3", m.mclmc(step_size=3.0)),
        Fit("network", "sgld, step 0.05", m.sgld(step_size=0.05, precondition=False), 6),
    ],
    "run too short": [
        Fit("hierarchical", "nuts, 12 steps", m.nuts(num_steps=12)),
        Fit("network", "mclmc, 60 steps", m.mclmc(num_steps=60, num_chains=4)),
        Fit("collinear", "plain sgld, 1,000 steps", m.sgld(num_steps=1000, precondition=False), 15),
        Fit("wide", "ivon, 30 steps", m.ivon(num_steps=30), 100),
        Fit("hierarchical", "von, 2 steps", m.von(num_steps=2)),
    ],
    "stuck chain": [
        Fit("two modes", "nuts, 8 chains", m.nuts(num_chains=8)),
        Fit("correlated", "nuts, one at its start", never_starting(m.nuts())),
        Fit("network", "mclmc, one at its start", never_starting(m.mclmc(num_chains=4))),
    ],
    "unlearned variances": [
        Fit("logistic", "ivon, from too narrow", m.ivon(beta2=0.99999, init_scale=0.07)),
        Fit("logistic", "ivon, from too wide", m.ivon(beta2=0.99999, init_scale=0.2)),
        Fit("wide", "ivon, 3 in 100 too narrow", m.ivon(beta2=0.99999, init_scale=0.025), 100),
    ],
    "away from a mode": [
        Fit("logistic", "laplace, 3 steps", m.laplace(num_steps=3)),
        Fit("network", "laplace, 3 steps", m.laplace(num_steps=3)),
        Fit("correlated", "laplace, all off by 1", laplace_off_by(1)),
        Fit("wide", "laplace, 1 in 100 off by 2", laplace_off_by(2, [50])),
    ],
}
# The sizes of the layers, the scale of the inputs, and the prior.
PRIORS = {
    "healthy prior": [([10], 1, None), ([32, 10], 1, None), ([32, 32, 3], 1, None)],
    "saturated softmax": [
        ([10], 30, None),
        ([32, 10], 1, bnn.nn.priors.Gaussian(fan_in=False)),
        ([32, 32, 3], 1, bnn.nn.priors.Gaussian(3.0)),
    ],
}


def codes(report):
    return {problem.code for problem in report.problems}


@functools.cache
def prior_codes(name, seed):
    known = case(name, seed)
    return codes(bnn.prior_check(known.model, jax.random.key(seed), known.x, known.y))


def make(fit, seed):
    known = case(fit.case, seed)
    method = fit.method if isinstance(fit.method, m.Method) else fit.method(known)
    options = {"method": method, "batch_size": fit.batch_size, "progress_bar": False}
    return bnn.fit(known.model, jax.random.key(seed), known.x, known.y, **options)


def judge_fit(fit, seed):
    """Whether it is right (None if that is unclear), its errors, and the codes that it gets."""
    known, posterior, key = case(fit.case, seed), make(fit, seed), jax.random.key(seed)
    draws = known.read(posterior.sample(key, 6000)).astype(float)
    with np.errstate(all="ignore"):
        shift = np.max(np.abs(draws.mean(axis=0) - known.mean) / np.sqrt(known.variance))
        factor = np.exp(np.max(np.abs(np.log(draws.var(axis=0) / known.variance))))
    is_right, is_near = (shift <= limits[0] and factor <= limits[1] for limits in (RIGHT, WRONG))
    found = codes(bnn.diagnose(posterior, key)) | prior_codes(fit.case, seed)
    errors = f"mean {shift:.2f}, variance {factor:.3g}"
    return bool(is_right) if is_right == is_near else None, errors, found


def classifier(x, features, prior):
    logits = numpyro.deterministic("logits", bnn.nn.mlp("net", x, features, prior=prior))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits))


def judge_prior(features, scale, prior, seed):
    model = functools.partial(classifier, features=features, prior=prior)
    x, key = scale * np.random.default_rng(seed).normal(size=(100, 20)), jax.random.key(seed)
    logits = Predictive(model, num_samples=200)(jax.random.fold_in(key, 1), x)["logits"]
    share = entr(softmax(logits, axis=-1)).sum(axis=-1).mean() / np.log(features[-1])
    is_right = None if SATURATED < share < OPEN else bool(share >= OPEN)
    return is_right, f"entropy {share:.2f}", codes(bnn.prior_check(model, key, x))


def trials(quick):
    for kind, fits in FITS.items():
        for fit in fits:
            if not quick or (fit.case == "logistic" and fit.label.startswith(("ivon", "laplace"))):
                yield kind, f"{fit.case}: {fit.label}", functools.partial(judge_fit, fit)
    for kind, priors in PRIORS.items():
        for prior in priors[:1] if quick else priors:
            yield kind, f"layers {prior[0]}", functools.partial(judge_prior, *prior)


def outcome(kind, is_right, found):
    """The row and the column of the table. A fit that did not turn out as meant is set apart."""
    if is_right is None:
        kind = "neither right nor wrong"
    elif is_right == (kind in CAUSES):
        kind = "meant to break, but right" if is_right else "meant to be healthy, but wrong"
    return kind, "passed" if not found else "cause" if found & CAUSES.get(kind, set()) else "other"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few fits of one model")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    options = parser.parse_args()

    table = defaultdict(Counter)
    for kind, label, judge in trials(options.quick):
        for seed in options.seeds[:1] if options.quick else options.seeds:
            is_right, errors, found = judge(seed)
            row, column = outcome(kind, is_right, found)
            table[row][column] += 1
            print(f"{row:<30} {label:<42} {seed:<4}{errors:<28} {sorted(found)}", flush=True)
    print("\n| Fits | Count | Flagged | With the right cause |")
    for row, counts in table.items():
        total, cause = counts.total(), counts["cause"] if row in CAUSES else ""
        print(f"| {row} | {total} | {total - counts['passed']} | {cause} |")


if __name__ == "__main__":
    main()
