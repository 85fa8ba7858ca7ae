"""The default model and the default `fit` on six UCI regression sets, with no options set.

The data folder holds `uci/<name>.npz` with `x`, `y` and `test_rows`: the 90/10 splits of
Hernández-Lobato and Adams, which are twenty, or five for protein. With `--nuts`, NumPyro's NUTS
then runs on the same model, one chain on each core, for ten times as long as the default fit took.
"""

import argparse
import multiprocessing
import os
import time
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import NUTS, init_to_value

import numpyro_bnn as bnn

NAMES = ("concrete", "energy", "yacht", "wine-red", "kin8nm", "protein")
COLUMNS = ("log-lik", "RMSE", "90% cover", "seconds")


def load(folder, name, split):
    data = np.load(folder / "uci" / f"{name}.npz")
    is_test = np.isin(np.arange(len(data["y"])), data["test_rows"][split])
    return data["x"][~is_test], data["y"][~is_test], data["x"][is_test], data["y"][is_test]


def evaluate(posterior, x_test, y_test):
    prediction, scores = posterior.predict(jax.random.key(0), x_test), bnn.diagnostics
    return [
        -scores.nll(prediction, y_test),
        scores.rmse(prediction, y_test),
        scores.coverage(prediction, y_test, level=0.9),
    ]


def default_fit(x, y, seed):
    return bnn.fit(bnn.models.regression(x, y), jax.random.key(seed), x, y, progress_bar=False)


def nuts_chain(x, y, seed, seconds):
    """A chain that stops when its time is up. Warm-up takes half of the transitions it affords."""
    deadline, key = time.perf_counter() + seconds, jax.random.key(seed)
    model = bnn.models.regression(x, y)
    target = bnn.Target.from_model(model, x, y)
    # It starts as the default does, which suits a network better than NumPyro's own start.
    start = target.init(key)
    strategy = init_to_value(values=target.constrain(start))

    gradient = jax.jit(jax.grad(target.energy))
    jax.block_until_ready(gradient(start))
    started = time.perf_counter()
    jax.block_until_ready([gradient(start) for _ in range(200)])
    full_tree = 1023 * (time.perf_counter() - started) / 200
    num_warmup = max(int((deadline - time.perf_counter()) / full_tree / 2), 1)

    kernel = NUTS(model, init_strategy=strategy)
    state = kernel.init(key, num_warmup, None, (x, y), {})
    step, draws = jax.jit(lambda state: kernel.sample(state, (x, y), {})), []
    while time.perf_counter() < deadline:
        state = step(state)
        draws.append(np.asarray(target.layout.ravel(state.z)))
    return np.array(draws[min(num_warmup, len(draws) * 3 // 4) :])


def nuts_fit(x, y, seed, seconds):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        chains = pool.starmap(nuts_chain, [(x, y, seed * cores + i, seconds) for i in range(cores)])
    length = min(map(len, chains))
    target = bnn.Target.from_model(bnn.models.regression(x, y), x, y)
    return bnn.Posterior(target, bnn.Draws([chain[-length:] for chain in chains]), method="NUTS")


def timed_row(label, fit, data, *options):
    started = time.perf_counter()
    posterior = fit(*data[:2], *options)
    row = [time.perf_counter() - started]
    row = evaluate(posterior, *data[2:]) + row
    print(f"{label:14}" + "".join(f"{x:11.4f}" for x in row) + f"  {posterior}", flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds uci/")
    parser.add_argument("--sets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--splits", type=int, default=20, help="how many of the splits to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--nuts", action="store_true", help="also run NUTS for ten times as long")
    options = parser.parse_args()
    print(f"jax {jax.__version__}\n{'':14}" + "".join(f"{name:>11}" for name in COLUMNS))
    for name in options.sets:
        rows = []
        count = len(np.load(options.data / "uci" / f"{name}.npz")["test_rows"])
        for split in range(count)[options.first :][: options.splits]:
            data = load(options.data, name, split)
            rows.append(timed_row(f"{name} {split}", default_fit, data, split))
            if options.nuts:
                timed_row("  NUTS", nuts_fit, data, split, 10 * rows[-1][-1])
        errors = np.std(rows, axis=0) / np.sqrt(max(len(rows) - 1, 1))
        for label, values in ((f"{name} mean", np.mean(rows, axis=0)), ("  its error", errors)):
            print(f"{label:14}" + "".join(f"{x:11.4f}" for x in values), flush=True)


if __name__ == "__main__":
    main()
