"""Simulation-based calibration of the library's own methods, and of a sampler broken on purpose.

Each method meets the same simulated data sets. It runs with its defaults, but NUTS and MCLMC with
fewer chains. The stochastic-gradient samplers and SWAG take half of the rows in a batch.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn
from numpyro_bnn import methods

ROWS, BATCH = 16, 8


def network(x, y=None):
    f = bnn.nn.mlp("net", x, [4, 1], activation="tanh")[:, 0]
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(f, 0.3), obs=y)


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, 0.3), obs=y)


def counting_twice(method):
    """The mistake of a likelihood that is scaled wrongly. It halves what variance the data sets."""

    def run(target, rng_key, progress_bar):
        cold = replace(target, temperature=np.asarray(target.temperature / 2))
        return method.run(cold, rng_key, progress_bar)

    return replace(method, name=f"{method.name} that counts the data twice", run=run)


CORRELATED = np.linalg.cholesky(0.7 + 0.3 * np.eye(3))
MODELS = {
    "network": (network, np.linspace(-2, 2, ROWS)[:, None], np.linspace(-4, 4, 10)[:, None]),
    "linear": (linear, np.random.default_rng(0).normal(size=(ROWS, 3)) @ CORRELATED.T, np.eye(3)),
}
METHODS = {
    "nuts": methods.nuts(num_chains=1),
    "mclmc": methods.mclmc(num_chains=4),
    "sghmc": methods.sghmc(),
    "sgld": methods.sgld(),
    "broken": counting_twice(methods.mclmc(num_chains=4)),
    "von": methods.von(),
    "ivon": methods.ivon(),
    "laplace": methods.laplace(),
    "swag": methods.swag(),
    "ensemble": methods.ensemble(),
}
BATCHED = ("sghmc", "sgld", "swag")


def calibrate(model_name, name, count, seed):
    model, x, new = MODELS[model_name]
    return bnn.diagnostics.sbc(
        model,
        jax.random.key(seed),
        x,
        np.zeros(ROWS),
        method=METHODS[name],
        num_simulations=count,
        new_args=(new,),
        batch_size=BATCH if name in BATCHED else None,
        progress_bar=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="10 simulations of two methods")
    parser.add_argument("--model", choices=MODELS, default="network")
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plots", type=Path, help="a folder for the rank plots")
    options = parser.parse_args()

    print("| Method | p | Error, training inputs | Error, new inputs | Problems | Draws | CPU s |")
    for name in options.methods or (("mclmc", "ivon") if options.quick else METHODS):
        started = time.process_time()
        count = 10 if options.quick else options.simulations
        result = calibrate(options.model, name, count, options.seed)
        stats, codes = result.stats, ", ".join(x.code for x in result.problems) or "none"
        errors = [stats[f"mean of y, {where} inputs: error"] for where in ("training", "new")]
        print(
            f"| {name} | {stats['p_value']:.2g} | {errors[0]:.2f} | {errors[1]:.2f} | {codes} | "
            f"{stats['draws']:.0f} | {time.process_time() - started:.0f} |",
            flush=True,
        )
        if options.plots:
            options.plots.mkdir(parents=True, exist_ok=True)
            ax = bnn.plots.ranks(result)
            ax.set_title(result.title)
            ax.figure.savefig(options.plots / f"{options.model}_{name}.png")


if __name__ == "__main__":
    main()
