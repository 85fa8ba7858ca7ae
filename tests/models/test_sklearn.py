"""The estimators in scikit-learn. `examples/benchmarks/estimator_checks.py` runs all its checks."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from numpyro_bnn import methods
from numpyro_bnn.sklearn import BNNClassifier, BNNRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=90), "town": ["p", "q", None] * 30, "id": range(90)})
Y = 2 * X.a + (X.town == "q") + 0.3 * RNG.normal(size=90)
LINEAR = {"hidden": (), "method": methods.laplace(), "random_state": 0}
WITHOUT_A_FIT = [
    "estimator_cloneable",
    "estimator_tags_renamed",
    "valid_tag_types",
    "estimator_repr",
    "mixin_order",
    "no_attributes_set_in_init",
    "estimators_unfitted",
    "do_not_raise_errors_in_init_or_set_params",
    "parameters_default_constructible",
    "get_params_invariance",
    "set_params",
    "requires_y_none",
    "fit1d",
    "complex_data",
    "estimators_empty_data_messages",
    "supervised_y_no_nan",
]


@pytest.mark.parametrize("estimator", [BNNRegressor(), BNNClassifier()], ids=repr)
def test_scikit_learns_checks_that_need_no_fit(estimator):
    for name in WITHOUT_A_FIT:
        getattr(estimator_checks, f"check_{name}")(type(estimator).__name__, estimator)


@pytest.mark.slow
def test_a_regressor_has_the_intervals_of_least_squares():
    x, weights = X[["a", "town"]], np.arange(90) % 4
    fitted = BNNRegressor(noise="constant", **LINEAR).fit(x, Y, sample_weight=weights)
    design = np.column_stack([x.a, x.town == "p", x.town == "q", x.town.isna()])
    root = np.sqrt(weights)
    expected = design @ np.linalg.lstsq(root[:, None] * design, root * Y)[0]
    noise = np.sqrt(np.average((Y - expected) ** 2, weights=weights))
    mean, std = fitted.predict(x[["town", "a"]], return_std=True)
    np.testing.assert_allclose(mean, expected, atol=0.03)
    np.testing.assert_allclose(std, noise, rtol=0.12)
    np.testing.assert_allclose(np.diff(fitted.predict_interval(x))[:, 0], 3.29 * std, rtol=0.01)
    assert fitted.feature_names_in_.tolist() == ["a", "town"]
    rows = np.repeat(np.arange(90), weights)[::-1]
    copied = BNNRegressor(noise="constant", **LINEAR).fit(x.iloc[rows], Y.iloc[rows])
    copied.set_params(method=None)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(copied)).predict(x), mean)


@pytest.mark.slow
def test_a_classifier_is_searched_in_a_pipeline_by_two_processes():
    drop = make_column_transformer(("drop", ["id"]), remainder="passthrough")
    pipeline = make_pipeline(drop.set_output(transform="pandas"), BNNClassifier(random_state=0))
    method, labels = (
        methods.sghmc(precondition="kron", num_steps=600),
        np.where(Y > 0, "up", "down"),
    )
    grid = {"bnnclassifier__method": [method]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, labels)
    assert search.best_score_ > 0.85 and search.classes_.tolist() == ["down", "up"]
    assert np.mean((search.predict_proba(X)[:, 1] > 0.5) == (Y > 0)) > 0.9
