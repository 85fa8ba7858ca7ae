"""Every one of scikit-learn's estimator checks on both estimators, and MAPIE around each.

It needs `pip install mapie`. Most checks fit a table of a new shape, so this takes some minutes.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.datasets import make_friedman1
from sklearn.utils.estimator_checks import check_estimator

from numpyro_bnn.sklearn import BNNClassifier, BNNRegressor


def conformal_coverage(estimator):
    x, y = make_friedman1(1500, noise=1.0, random_state=0)
    is_regressor = isinstance(estimator, BNNRegressor)
    y = y if is_regressor else np.digitize(y, [12, 17])
    wrapper = SplitConformalRegressor if is_regressor else SplitConformalClassifier
    fitted = wrapper(estimator, prefit=False).fit(x[:300], y[:300])
    fitted.conformalize(x[300:900], y[300:900])
    if not is_regressor:
        return fitted.predict_set(x[900:])[1][np.arange(600), y[900:], 0].mean()
    low, high = fitted.predict_interval(x[900:])[1][..., 0].T
    return np.mean((low <= y[900:]) & (y[900:] <= high))


def main():
    parser, kinds = argparse.ArgumentParser(description=__doc__), (BNNRegressor, BNNClassifier)
    parser.add_argument("--only", choices=[kind.__name__ for kind in kinds])
    only = parser.parse_args().only
    warnings.simplefilter("ignore")
    for estimator in [kind() for kind in kinds if only in (None, kind.__name__)]:
        results = check_estimator(estimator, on_fail=None)
        print(estimator, dict(Counter(result["status"] for result in results)))
        for result in [result for result in results if result["status"] != "passed"]:
            print(f"  {result['check_name']}: {result['exception']!r}")
        print(f"  MAPIE's 90% sets cover {conformal_coverage(estimator):.3f}", flush=True)


if __name__ == "__main__":
    main()
