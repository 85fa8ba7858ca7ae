"""The default model and the default `fit` on six UCI regression sets, with no options set.

The data folder holds `uci/<name>.npz` with `x`, `y` and `test_rows`: the 90/10 splits of
Hernández-Lobato and Adams, which are twenty, or five for protein.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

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
    options = parser.parse_args()
    print(f"jax {jax.__version__}\n{'':14}" + "".join(f"{name:>11}" for name in COLUMNS))
    for name in options.sets:
        rows = []
        count = len(np.load(options.data / "uci" / f"{name}.npz")["test_rows"])
        for split in range(count)[options.first :][: options.splits]:
            data = load(options.data, name, split)
            rows.append(timed_row(f"{name} {split}", default_fit, data, split))
        errors = np.std(rows, axis=0) / np.sqrt(max(len(rows) - 1, 1))
        for label, values in ((f"{name} mean", np.mean(rows, axis=0)), ("  its error", errors)):
            print(f"{label:14}" + "".join(f"{x:11.4f}" for x in values), flush=True)


if __name__ == "__main__":
    main()
