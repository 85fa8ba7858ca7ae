"""An exact GP's evidence and its gradient, beside tinygp and GPJax (`pip install tinygp gpjax`).

The kernel is an RBF with a lengthscale for each feature. Ours is the energy of a whole NumPyro
model. The libraries take turns, and each keeps its best time.
"""

import argparse
import time
import warnings

import gpjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import tinygp

import numpyro_bnn as bnn


def model(x, y=None):
    scales = jnp.exp(numpyro.param("logs", jnp.zeros(x.shape[1] + 2)))
    bnn.gp.marginal("y", bnn.gp.kernels.RBF(scales[2:], scales[1]), x, scales[0], obs=y)


def with_tinygp(logs, x, y):
    scales = jnp.exp(logs)
    kernel = scales[1] * tinygp.kernels.ExpSquared()
    return tinygp.GaussianProcess(kernel, x / scales[2:], diag=scales[0] ** 2).log_probability(y)


def with_gpjax(logs, x, y):
    scales = jnp.exp(logs)
    kernel = gpjax.kernels.RBF(lengthscale=scales[2:], variance=scales[1])
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)
    joint = prior * gpjax.likelihoods.Gaussian(obs_stddev=scales[0])
    return gpjax.objectives.conjugate_mll(joint, gpjax.Dataset(x, y[:, None]))


def compare(rows, width):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(rows, width)))
    y = jnp.sin(x.sum(axis=1)) + 0.3 * rng.normal(size=rows)
    logs, target = (
        jnp.log(jnp.array([0.3, 1.0] + [1.5] * width)),
        bnn.Target.from_model(model, x, y),
    )
    jobs = {
        "ours": (lambda logs, target: -target.energy({"logs": logs}), target),
        "tinygp": (with_tinygp, x, y),
        "GPJax": (with_gpjax, x, y),
    }
    programs = {name: jax.jit(jax.value_and_grad(job[0])) for name, job in jobs.items()}
    best, results = dict.fromkeys(jobs, np.inf), {}
    for _ in range(4):
        for name, program in programs.items():
            started = time.perf_counter()
            results[name] = np.hstack(program(logs, *jobs[name][1:]))
            best[name] = min(best[name], time.perf_counter() - started)
    for name, seconds in best.items():
        gap = np.abs(results[name] - results["ours"]).max() / np.abs(results["ours"]).max()
        ratio = seconds / best["ours"]
        print(f"{x.dtype} d={width} {name:7}{seconds:7.3f} s, {ratio:4.1f} x ours, gap {gap:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    rows = parser.parse_args().rows
    warnings.filterwarnings("ignore", module="gpjax")
    for is_double in (False, True):
        with jax.enable_x64(is_double):
            for width in (1, 8):
                compare(rows, width)


if __name__ == "__main__":
    main()
