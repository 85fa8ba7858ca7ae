"""The ready-made networks, with no options, against boosted trees and a GLM on real tables.

The data folder holds `tables/<name>.csv`. Each table is cut into five folds at random, and each
fold is predicted from the others. The peers need `pip install catboost lightgbm ngboost lifelines`.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from _table_peers import PEERS, as_numbers, evaluate
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import numpyro_bnn as bnn
from numpyro_bnn._src.diagnostics.calibration.survival import brier_of_curves

OTHER_COUNTS = ["nvisits", "ovisits", "novisits", "emergency", "hospital"]
#: The target, its kind, and the columns to drop.
TABLES = {
    "ames": ("Sale_Price", "numbers", []),
    "credit_data": ("Status", "classes", []),
    "attrition": ("Attrition", "classes", []),
    "meats": ("fat", "numbers", ["water", "protein"]),
    "nmes1988": ("visits", "counts", OTHER_COUNTS),
    "wvs": ("poverty", "classes", []),
}
ORDER = ["Too Little", "About Right", "Too Much"]
KEY = jax.random.key(0)


def folds(count):
    order = np.random.default_rng(0).permutation(count)
    return [(order[~np.isin(order, test)], test) for test in np.array_split(order, 5)]


def ours(build, kind, x, y, x_test, y_test):
    prediction = bnn.fit(build(x, y), KEY, x, y, progress_bar=False).predict(KEY, x_test)
    if kind == "classes":
        return prediction.log_prob(y_test), None, None
    return prediction.log_prob(y_test), prediction.mean, prediction.interval(0.9)


def compare(name, methods, x, y):
    """Prints each method's scores, with the standard error of its NLL's gap to the first's."""
    print(f"{name:12}{'NLL':>9}{'gap':>17}{'RMSE':>10}{'90% cover':>11}{'CPU-s':>7}")
    parts, first = folds(len(y)), None
    y_test = np.concatenate([y[test] for _, test in parts])
    for label, method in methods.items():
        started = time.process_time()
        found = [method(x.iloc[train], y[train], x.iloc[test], y[test]) for train, test in parts]
        seconds, nll = (time.process_time() - started) / 5, -np.concatenate([x[0] for x in found])
        first = nll if first is None else first
        gap, error = np.mean(nll - first), np.std(nll - first) / np.sqrt(len(nll))
        rest = " " * 21
        if found[0][1] is not None:
            mean, (low, high) = (np.concatenate([x[i] for x in found], axis=-1) for i in (1, 2))
            inside = np.mean((low <= y_test) & (y_test <= high))
            rest = f"{np.sqrt(np.mean((mean - y_test) ** 2)):10.5g}{inside:11.3f}"
        line = f"  {label:10}{nll.mean():9.4f}{gap:+9.4f} ±{error:.4f}{rest}{seconds:7.1f}"
        print(line, flush=True)


def table(folder, name, peers):
    target, kind, dropped = TABLES[name]
    x = pd.read_csv(folder / "tables" / f"{name}.csv").drop(columns=dropped)
    y = x.pop(target)
    build = partial(bnn.models.regression, family="negative_binomial")
    if name == "wvs":
        y, build = y.map(ORDER.index), bnn.models.ordinal
    elif kind == "classes":
        y, build = pd.factorize(y, sort=True)[0], bnn.models.classification
    elif kind == "numbers":
        build = bnn.models.regression
    methods = {"ours": partial(ours, build, kind)}
    methods |= {label: partial(evaluate, PEERS[label], kind) for label in peers}
    compare(name, methods, x, np.asarray(y))


def cancer():
    """Half of scikit-learn's breast cancer rows, of which a tenth are malignant."""
    x, is_benign = load_breast_cancer(return_X_y=True)
    rng = np.random.default_rng(0)
    rows = [rng.permutation(np.flatnonzero(is_benign == c))[:n] for c, n in ((1, 268), (0, 30))]
    rows = np.concatenate(rows)

    def logistic(x, y, x_test, y_test):
        x, x_test = as_numbers(x, x_test)
        log_probs = LogisticRegression().fit(x, y).predict_log_proba(x_test)
        return log_probs[np.arange(len(y_test)), y_test], None, None

    methods = {"ours": partial(ours, bnn.models.classification, "classes"), "logistic": logistic}
    compare("cancer", methods, pd.DataFrame(x[rows]), 1 - is_benign[rows])


def gbsg(folder):
    frame = pd.read_csv(folder / "tables" / "gbsg.csv").drop(columns="pid")
    x, scores = frame.drop(columns=["rfstime", "status"]), []
    for train, test in folds(len(frame)):
        data = x.iloc[train], frame.rfstime.iloc[train], frame.status.iloc[train]
        days, seen = frame.rfstime.to_numpy(float)[test], frame.status.to_numpy(bool)[test]
        posterior = bnn.fit(bnn.models.survival(*data), KEY, *data, progress_bar=False)
        own = bnn.diagnostics.scores(posterior.predict(KEY, x.iloc[test]), days, event=seen)
        cox = CoxPHFitter().fit(frame.iloc[train], "rfstime", "status")
        grid = np.linspace(*np.quantile(days, [0.1, 0.9]), 50)
        curves = cox.predict_survival_function(x.iloc[test], grid).to_numpy().T
        index = concordance_index(days, -cox.predict_partial_hazard(x.iloc[test]), seen)
        brier = brier_of_curves(curves, grid, days, seen)
        scores.append([[own["concordance"], own["integrated_brier"]], [index, brier]])
    print(f"{'gbsg':12}{'concordance':>13}{'integrated Brier':>18}")
    for label, (index, brier) in zip(("ours", "Cox"), np.mean(scores, axis=0), strict=True):
        print(f"  {label:10}{index:13.4f}{brier:18.4f}", flush=True)


def main():
    parser, names = argparse.ArgumentParser(description=__doc__), [*TABLES, "cancer", "gbsg"]
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds tables/")
    parser.add_argument("--sets", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn|lightgbm|ngboost")
    for name in options.sets:
        if name in TABLES:
            table(options.data, name, options.peers)
        else:
            cancer() if name == "cancer" else gbsg(options.data)


if __name__ == "__main__":
    main()
