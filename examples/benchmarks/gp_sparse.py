"""A sparse GP's time for an epoch and its peak memory, on 100,000 rows and on ten times as many.

Each size has a fresh process. The memory is that of a default fit and a prediction of 10,000 rows.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn

NOISE, BATCH = 0.2, 1000
SIDE = np.linspace(-3, 3, 10)
INDUCING = np.stack(np.meshgrid(SIDE, SIDE), axis=-1).reshape(-1, 2)


def model(x, y=None):
    scales = numpyro.param("scales", np.ones(3), constraint=dist.constraints.positive)
    f = bnn.gp.sparse("f", bnn.gp.kernels.RBF(scales[0], scales[1]), x, INDUCING)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(f, scales[2]), obs=y)


def data(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (rows, 2))
    return x, np.sin(x[:, 0]) * np.cos(1.5 * x[:, 1]) + NOISE * rng.normal(size=rows)


def measure(rows, is_whole):
    key, (x, y), (x_test, y_test) = jax.random.key(0), data(rows, 0), data(10_000, 1)

    def fit(method, batch_size):
        started = time.perf_counter()
        posterior = bnn.fit(
            model, key, x, y, method=method, batch_size=batch_size, progress_bar=False
        )
        return posterior, time.perf_counter() - started

    fit(bnn.methods.von(num_steps=1), BATCH)  # Compiles.
    line = (
        f"{rows:9,} rows: {fit(bnn.methods.von(num_steps=rows // BATCH), BATCH)[1]:.2f} s an epoch"
    )
    if is_whole:
        posterior, seconds = fit(None, None)
        prediction = posterior.predict(key, x_test)
        error, covered = (
            bnn.diagnostics.rmse(prediction, y_test),
            bnn.diagnostics.coverage(prediction, y_test),
        )
        line += f"; a default fit {seconds:.0f} s, RMSE {error:.3f} at a noise of {NOISE}"
        line += f", 90% coverage {covered:.3f}"
    return f"{line}; peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    for job in ((rows, True), (10 * rows, False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, *job).result())


if __name__ == "__main__":
    main()
