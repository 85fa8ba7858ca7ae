"""The time and the memory of a default fit of a table of 20 columns, beside CatBoost's.

Each size runs in a process of its own, with no compile cache: a first fit, and then another fold.
"""

import argparse
import multiprocessing
import resource
import time

import jax
import numpy as np
from catboost import CatBoostRegressor
from sklearn.datasets import make_friedman1

import numpyro_bnn as bnn


def ours(x, y, new):
    key = jax.random.key(0)
    posterior = bnn.fit(bnn.models.regression(x, y), key, x, y, progress_bar=False)
    return lambda: posterior.predict(key, new).mean


def catboost(x, y, new):
    fitted = CatBoostRegressor(verbose=0, allow_writing_files=False).fit(x, y)
    return lambda: fitted.predict(new)


def measure(fit, rows):
    seconds = []
    for seed in range(2):
        x, y = make_friedman1(rows + 2000, 20, noise=1.0, random_state=seed)
        started = time.process_time()
        predict = fit(x[:rows], y[:rows], x[rows:])
        seconds.append(time.process_time() - started)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return *seconds, megabytes, np.sqrt(np.mean((predict() - y[rows:]) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    print(f"{'':18}{'first, CPU-s':>14}{'next, CPU-s':>14}{'peak MB':>14}{'RMSE':>14}")
    for rows in parser.parse_args().rows:
        for fit in (ours, catboost):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = pool.apply(measure, (fit, rows))
            print(f"{fit.__name__:10}{rows:8}" + "".join(f"{x:14.2f}" for x in found), flush=True)


if __name__ == "__main__":
    main()
