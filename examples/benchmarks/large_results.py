"""The time and peak memory of results that are made in chunks. Needs Linux.

Each case has a fresh process, and its time includes compiling. Memory is the most that the process
held above what it had when the call began. Mapped files do not count, as the system can drop them.
"""

import argparse
import importlib
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn


def regression(x, y=None):
    f = bnn.nn.mlp("net", x, [100 if x.shape[1] > 100 else 50, 1])[:, 0]
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(f, 0.5), obs=y)


def gaussian(rows, features):
    """What a fit would give: the values of the weights change neither time nor memory."""
    x = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    target = bnn.Target.from_model(regression, x, x[:, 0])
    ones = np.ones(target.layout.size, np.float32)
    return bnn.Posterior(target, bnn.Gaussian(0 * ones, bnn.linalg.Diagonal(features * ones)))


def on_disk(path, shape):
    array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for part in np.array_split(array.reshape(-1), 100):
        part[:] = np.random.default_rng(0).random(len(part), np.float32) / 10
    return np.load(path, mmap_mode="r")


def exported(posterior, key, **options):
    data = bnn.to_arviz(posterior, key, **options)
    groups = "posterior", "log_likelihood", "posterior_predictive", "prior", "prior_predictive"
    return [x.values for name in groups if hasattr(data, name) for x in data[name].values()]


def predicted(posterior, key, *args, **options):
    prediction = posterior.predict(key, *args, **options)
    return prediction.means, prediction.mean, prediction.std


def wide(call, scale, folder=None):
    posterior, draws = gaussian(100, 998), 2000 // scale
    if folder:
        values = on_disk(folder / "draws.npy", (2, draws // 2, posterior.distribution.size))
        posterior = bnn.Posterior(posterior.target, bnn.Draws(values), kind="mcmc")
    return lambda key: call(posterior, key, num_samples=draws)


def long(call, scale):
    posterior = gaussian(100_000 // scale, 8)
    return lambda key: call(posterior, key, num_samples=1000 // scale)


def from_file(scale, folder):
    posterior, x = gaussian(100, 100), on_disk(folder / "x.npy", (2_000_000 // scale, 100))
    return lambda key: predicted(posterior, key, x, num_samples=10)


CASES = {
    "100,001 weights, 2,000 draws: sample": lambda s, _: wide(bnn.Posterior.sample, s),
    "100,001 weights, 2,000 draws: predict": lambda s, _: wide(predicted, s),
    "100,001 weights, 2,000 draws on disk: predict": lambda s, folder: wide(predicted, s, folder),
    "100,001 weights, 2,000 draws on disk: to_arviz": lambda s, folder: wide(exported, s, folder),
    "100,000 rows, 1,000 draws: predict": lambda s, _: long(predicted, s),
    "100,000 rows, 1,000 draws: to_arviz": lambda s, _: long(exported, s),
    "2,000,000 rows on disk, 10 draws: predict": from_file,
}


def held():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, scale):
    if "arviz" in name:
        importlib.import_module("arviz")
    with tempfile.TemporaryDirectory() as folder:
        work, key = CASES[name](scale, Path(folder)), jax.random.key(0)
        seen, done = [held()], threading.Event()

        def watch():
            while not done.wait(0.005):
                seen.append(held())

        threading.Thread(target=watch, daemon=True).start()
        started = time.perf_counter()
        result = jax.block_until_ready(work(key))
        seconds, peak = time.perf_counter() - started, max(*seen, held()) - seen[0]
        done.set()
    size = sum(x.nbytes for x in jax.tree.leaves(result))
    return f"{name:48}{seconds:8.1f}{size / 1e9:11.2f}{peak / 1e9:9.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two cases, at a tenth of the size")
    quick = parser.parse_args().quick
    print(f"{'':48}{'seconds':>8}{'result GB':>11}{'peak GB':>9}")
    for name in list(CASES)[2::3] if quick else CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, name, 10 if quick else 1).result(), flush=True)


if __name__ == "__main__":
    main()
