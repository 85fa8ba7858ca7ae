"""`fit` with no options against NumPyro's NUTS, on posteriors whose geometry is hard.

Both run four chains of 500 draws after 500 of warm-up. The ESS is that of the worst latent value,
and it is divided by the gradients of those draws. Seconds cover the whole fit, with its compiles.
"""

import argparse
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy.stats import rankdata

import numpyro_bnn as bnn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 30))
Y = X[:, :3] @ [2.0, -1.5, 1.0] + RNG.normal(size=100)
SERIES = 10 + np.cumsum(0.1 + 0.2 * RNG.normal(size=72)) + np.tile([2, 0, -1, -1], 18)
SERIES += 0.3 * RNG.normal(size=72)


def funnel():
    log_variance = numpyro.sample("log_variance", dist.Normal(0, 3))
    with numpyro.plate("values", 9):
        numpyro.sample("x", dist.Normal(0, jnp.exp(log_variance / 2)))


def eight_schools():
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    scale = numpyro.sample("scale", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        effect = numpyro.sample("effect", dist.Normal(mean, scale))
        errors = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])
        numpyro.sample(
            "y", dist.Normal(effect, errors), obs=jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12])
        )


def noncentered_schools():
    numpyro.handlers.reparam(eight_schools, {"effect": LocScaleReparam(0)})()


def horseshoe(is_centered=True):
    overall = numpyro.sample("overall", dist.HalfCauchy(1))
    with numpyro.plate("features", X.shape[1]):
        scale = overall * numpyro.sample("own", dist.HalfCauchy(1))
        weights = numpyro.sample("weights", dist.Normal(0, scale if is_centered else 1))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(X @ (weights * (1 if is_centered else scale)), noise), obs=Y)


def noncentered_horseshoe():
    horseshoe(is_centered=False)


def holt_winters():
    rates = numpyro.sample("rates", dist.Beta(1, 1).expand([3]).to_event())
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    level = numpyro.sample("level", dist.Normal(10, 5))
    trend = numpyro.sample("trend", dist.Normal(0, 1))
    seasons = numpyro.sample("seasons", dist.Normal(0, 2).expand([4]).to_event())

    def step(state, y):
        level, trend, seasons = state
        error = y - level - trend - seasons[0]
        numpyro.sample("y", dist.Normal(y - error, noise), obs=y)
        changes = rates[0] * error, rates[0] * rates[1] * error, (1 - rates[0]) * rates[2] * error
        seasons = jnp.append(seasons[1:], seasons[0] + changes[2])
        return (level + trend + changes[0], trend + changes[1], seasons), None

    scan(step, (level, trend, seasons), jnp.asarray(SERIES))


def local_level():
    scale, noise = numpyro.sample("scales", dist.HalfNormal(1).expand([2]).to_event())

    def step(last, y):
        level = numpyro.sample("level", dist.Normal(last, scale))
        numpyro.sample("y", dist.Normal(level, noise), obs=y)
        return level, None

    scan(step, 0.0, jnp.asarray(0.5 * X[:, 0] + np.linspace(0, 1, 100)))


def correlated_features():
    weights = numpyro.sample("weights", dist.Normal(0, 10).expand([60]).to_event())
    numpyro.sample("y", dist.Normal((3 + X.reshape(50, 60)) @ weights, 0.3), obs=Y[:50])


def many_sites():
    weights = jnp.stack([numpyro.sample(f"w{i}", dist.Normal(0, 1)) for i in range(200)])
    numpyro.sample("y", dist.Normal(weights, 1), obs=X.ravel()[:200])


def many_hierarchical_sites():
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    weights = jnp.stack([numpyro.sample(f"w{i}", dist.Normal(0, scale)) for i in range(199)])
    numpyro.sample("y", dist.Normal(weights, 0.7), obs=X.ravel()[:199])


def ours(model, key):
    return bnn.fit(model, key, progress_bar=False)


def stock(model, key):
    options = {"num_chains": 4, "chain_method": "parallel", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=500, **options)
    mcmc.run(key, extra_fields=["num_steps"])
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def main():
    models = (
        funnel,
        eight_schools,
        noncentered_schools,
        horseshoe,
        noncentered_horseshoe,
        holt_winters,
        local_level,
    )
    models = {
        x.__name__: x for x in (*models, correlated_features, many_sites, many_hierarchical_sites)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--fits", nargs="+", choices=["ours", "stock"], default=["ours", "stock"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    numpyro.set_host_device_count(4)
    warnings.simplefilter("ignore")
    for name in options.models:
        for fit in [x for x in (ours, stock) if x.__name__ in options.fits]:
            start = time.perf_counter()
            found = fit(models[name], jax.random.key(options.seed))
            seconds = time.perf_counter() - start
            found = found if fit is ours else bnn.Posterior.from_mcmc(found)
            values, stats = found.distribution.values, found.sample_stats
            ranks = rankdata(np.vstack(values), axis=0).reshape(values.shape)
            ess = np.abs(effective_sample_size(ranks)).min()
            print(
                f"{name:24} {fit.__name__:6} {stats['diverging'].sum():4} divergences, "
                f"ESS {ess:5.0f}, {1000 * ess / stats['num_steps'].sum():7.2f} in 1,000 gradients, "
                f"first value {values[..., 0].mean():.2f} +- {values[..., 0].std():.2f}, "
                f"{seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
