"""Boosted trees and a regularised GLM, with their defaults, as predictive distributions.

Each is fitted to four fifths of the training rows first. The other fifth sets its number of trees,
unless it is CatBoost, and its noise. It is then fitted to all the rows.
"""

import lightgbm
import ngboost
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from scipy import optimize, stats
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, PoissonRegressor, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def as_numbers(x, new):
    """Both tables as standardised numbers and indicators."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    indicators = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = (numbers, make_column_selector(dtype_include="number"))
    encoder = make_column_transformer(columns, remainder=indicators).fit(x)
    return encoder.transform(x), encoder.transform(new)


def _with_categories(x, new):
    both = pd.concat([x, new]).rename(columns=str)
    text = list(both.select_dtypes(exclude="number"))
    both[text] = both[text].fillna("").astype("category")
    return both[: len(x)], both[len(x) :], text


def _outputs(fitted, kind, new):
    return fitted.predict_proba(new) if kind == "classes" else fitted.predict(new)


def catboost(kind, x, y, new, trees, y_new):
    x, new, text = _with_categories(x, new)
    options = {"cat_features": text, "verbose": 0, "allow_writing_files": False}
    if kind == "classes":
        return CatBoostClassifier(**options).fit(x, y).predict_proba(new), None
    loss = "Poisson" if kind == "counts" else "RMSE"
    return CatBoostRegressor(loss_function=loss, **options).fit(x, y).predict(new), None


def light_gbm(kind, x, y, new, trees, y_new):
    x, new, _ = _with_categories(x, new)
    options = {"n_estimators": trees or 1000, "verbose": -1}
    options |= {"objective": "poisson"} if kind == "counts" else {}
    model = (lightgbm.LGBMClassifier if kind == "classes" else lightgbm.LGBMRegressor)(**options)
    stop = {"eval_set": [(new, y_new)], "callbacks": [lightgbm.early_stopping(50, verbose=False)]}
    model.fit(x, y, **({} if trees else stop))
    return _outputs(model, kind, new), model.best_iteration_


def ng_boost(kind, x, y, new, trees, y_new):
    x, new = as_numbers(x, new)
    options = {"n_estimators": trees or 1000, "verbose": False, "random_state": 0}
    if kind == "classes":
        model = ngboost.NGBClassifier(ngboost.distns.k_categorical(y.max() + 1), **options)
    else:
        family = ngboost.distns.Poisson if kind == "counts" else ngboost.distns.Normal
        model = ngboost.NGBRegressor(family, **options)
    model.fit(
        x, y, **({} if trees else {"X_val": new, "Y_val": y_new, "early_stopping_rounds": 50})
    )
    found = _outputs(model, kind, new)
    if trees and kind == "numbers":  # It alone has noise that follows the inputs.
        found = np.column_stack([found, model.pred_dist(new).params["scale"]])
    return found, trees or model.best_val_loss_itr + 1


def glm(kind, x, y, new, trees, y_new):
    x, new = as_numbers(x, new)
    model = {
        "classes": LogisticRegressionCV(Cs=20, scoring="neg_log_loss", max_iter=1000),
        "counts": GridSearchCV(PoissonRegressor(), {"alpha": np.logspace(-3, 1, 5)}),
        "numbers": RidgeCV(np.logspace(-6, 4, 41)),
    }[kind]
    return _outputs(model.fit(x, y), kind, new), None


PEERS = {"CatBoost": catboost, "LightGBM": light_gbm, "NGBoost": ng_boost, "GLM": glm}


def _counts(mean, size):
    return stats.nbinom(size, size / (size + mean))


def evaluate(peer, kind, x, y, x_test, y_test):
    """The log density of each test row, with the mean and the 90% interval of numbers."""
    cut, held_out, trees = len(y) * 4 // 5, None, None
    if kind != "classes" or peer in (light_gbm, ng_boost):
        held_out, trees = peer(kind, x[:cut], y[:cut], x[cut:], None, y[cut:])
    found, _ = peer(kind, x, y, x_test, trees, None)
    if kind == "classes":
        return np.log(found[np.arange(len(y_test)), y_test]), None, None
    if kind == "counts":
        size = optimize.minimize_scalar(
            lambda size: -_counts(held_out, size).logpmf(y[cut:]).sum(), bounds=(0.01, 100)
        ).x
        fn = _counts(found, size)
        return fn.logpmf(y_test), found, fn.interval(0.9)
    mean, scale = (
        found.T if found.ndim > 1 else (found, np.sqrt(np.mean((held_out - y[cut:]) ** 2)))
    )
    fn = stats.norm(mean, scale)
    return fn.logpdf(y_test), mean, fn.interval(0.9)
