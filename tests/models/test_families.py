"""The likelihoods of the ready-made networks, against SciPy and statsmodels."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from cases import codes, fit
from numpyro.infer.util import log_density, log_likelihood
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import numpyro_bnn as bnn
from numpyro_bnn import models
from numpyro_bnn.nn.priors import Gaussian

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2))
Z, LINE = (X - X.mean(0)) / X.std(0), X @ [0.5, -0.3]
COUNTS, AMOUNTS = RNG.poisson(np.exp(LINE)), RNG.gamma(3, np.exp(LINE))
SHARES, GRADES = (
    special.expit(np.log(AMOUNTS) - 1),
    np.digitize(3 * LINE + RNG.logistic(size=200), [-1, 0, 2]),
)
EVENTS = RNG.random(200) < 0.7
GLM = {"hidden": (), "prior": Gaussian(10.0)}


def pointwise(model, values, *args):
    return log_likelihood(model, values, *args, batch_ndims=0)["y"]


@pytest.mark.parametrize(
    ("family", "y", "reference"),
    [
        ("poisson", COUNTS, lambda m, k: stats.poisson(m)),
        ("negative_binomial", COUNTS, lambda m, k: stats.nbinom(k, k / (k + m))),
        ("gamma", AMOUNTS, lambda m, k: stats.gamma(k, scale=m / k)),
        ("lognormal", AMOUNTS, lambda m, k: stats.lognorm(k**-0.5, scale=m)),
        ("beta", SHARES, lambda m, k: stats.beta(k * (1 + m), k * (1 + 1 / m))),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_family_has_scipys_density_and_refuses_what_it_cannot_give(family, y, reference):
    model = models.regression(X, y, family=family, hidden=(), noise="constant")
    values = {"net.0.w": np.array([[0.4], [0.2]]), "net.0.b": np.array([0.1]), "noise": 0.499}
    mean, std = model.y_scaler
    fn = reference(np.exp(mean + std * (Z @ [0.4, 0.2] + 0.1)), (0.5 * std) ** -2)
    expected = fn.logpmf(y) if y is COUNTS else fn.logpdf(y)
    np.testing.assert_allclose(pointwise(model, values, X, y), expected, rtol=1e-3, atol=1e-3)
    wrong = np.where(np.arange(200) == 3, -1, y)
    for use in (lambda: models.regression(X, wrong, family=family), lambda: model.encode(X, wrong)):
        with pytest.raises(ValueError, match=f"-1.0 in row 3, but the {family} family"):
            use()


def test_a_weight_is_a_number_of_copies():
    model, weights = models.regression(X, LINE, hidden=()), np.arange(200) % 3
    values, rows = {"net.0.w": np.eye(2) / 3, "net.0.b": np.ones(2)}, np.repeat(range(200), weights)
    weighted = log_density(model, (X, LINE, weights), {}, values)[0]
    assert weighted == pytest.approx(log_density(model, (X[rows], LINE[rows]), {}, values)[0])
    for bad, message in ((-weights, "-1.0 in row 1"), (0 * weights, "zero"), (weights[1:], "199")):
        with pytest.raises(ValueError, match=message):
            model.encode(X, LINE, bad)


def test_the_order_of_classes_comes_from_their_type_or_the_user():
    order, y = ["low", "fair", "high"], ["fair", "high", "low", "low"]
    typed = pd.Categorical(y, order, ordered=True)
    for given in (typed, pd.Series(typed), pl.Series(y, dtype=pl.Enum(order))):
        assert models.ordinal(X[:4], given).encode_targets(y).tolist() == [1, 2, 0, 0]
    assert models.ordinal(X[:4], y, order=[*order, "top"]).classes[-1] == "top"
    with pytest.raises(ValueError, match="no order of their own"):
        models.ordinal(X[:4], y)
    with pytest.raises(ValueError, match="'high' in row 1"):
        models.ordinal(X[:4], y, order=order[:2])
    with pytest.raises(ValueError, match="must be a list"):
        models.ordinal(X[:4], y, order=set(order))


def test_a_censored_time_counts_however_long_it_is():
    model = models.survival(X, AMOUNTS, EVENTS, hidden=())
    values, (mean, std) = {"net.0.w": np.zeros((2, 1)), "net.0.b": np.zeros(1)}, model.y_scaler
    fn, time = stats.lognorm(0.1 * std, scale=np.exp(mean)), 10 * AMOUNTS
    found = pointwise(model, values | {"noise": 0.099}, X, time, EVENTS)
    expected = np.where(EVENTS, fn.logpdf(time), fn.logsf(time))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_bad_times_and_events_are_refused():
    for time, event, message in [
        (AMOUNTS * EVENTS, EVENTS, "time has 0.0 in row"),
        (AMOUNTS, EVENTS + 1, "event has 2 in row"),
        (AMOUNTS, EVENTS[1:], "event has 199"),
        (AMOUNTS, 0 * EVENTS, "every time is censored"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.survival(X, time, event)
    with pytest.raises(ValueError, match="needs `event`"):
        models.survival(X, AMOUNTS, EVENTS).encode(X, AMOUNTS)


@pytest.mark.slow
def test_a_weighted_poisson_fit_has_the_errors_of_statsmodels(key, tmp_path):
    weights, design = np.arange(200) % 5, sm.add_constant(X)
    model = models.regression(X, COUNTS, family="poisson", **GLM)
    posterior = fit(model, X, COUNTS, method="laplace", model_kwargs={"weights": weights})
    bnn.save(posterior, tmp_path / "file")
    prediction = bnn.load(tmp_path / "file", arguments={"weights": weights}).predict(key, X[:5])
    reference = sm.GLM(COUNTS, design, sm.families.Poisson(), freq_weights=weights).fit()
    expected = reference.get_prediction(design[:5])
    np.testing.assert_allclose(prediction.mean, expected.predicted_mean, rtol=0.02)
    np.testing.assert_allclose(prediction.epistemic_std, expected.se_mean, rtol=0.12)


@pytest.mark.slow
def test_a_linear_ordinal_model_is_ordered_logistic_regression(key):
    names = np.array(["d", "c", "b", "a"])
    model = models.ordinal(X, names[GRADES], order=names, **GLM)
    prediction = fit(model, X, names[GRADES], method="laplace").predict(key, X)
    expected = OrderedModel(GRADES, X, distr="logit").fit(method="bfgs", disp=False).predict()
    np.testing.assert_allclose(prediction.probs, expected, atol=0.03)
    cumulative = prediction.probs.cumsum(1)
    np.testing.assert_allclose(prediction.cdf("c"), cumulative[:, 1])
    assert prediction.quantile(0.5).tolist() == names[(cumulative < 0.5).sum(1)].tolist()


@pytest.mark.slow
def test_censored_times_do_not_shorten_the_survival_curves(key):
    rng = np.random.default_rng(1)
    x = pd.DataFrame({"arm": rng.choice(["a", "b"], 600), "age": rng.normal(size=600)})
    loc = 5.0 + (x.arm == "b")
    true, end = np.exp(loc + 0.5 * rng.normal(size=600)), rng.uniform(50, 600, 600)
    time, event = np.minimum(true, end), true <= end
    posterior = fit(models.survival(x, time, event), x, time, event, method=None)
    prediction, times = posterior.predict(key, x), np.array([100.0, 250.0, 400.0])
    expected = stats.norm.sf(np.log(times), loc.to_numpy()[:, None], 0.5)
    assert np.abs(prediction.survival(times) - expected).mean() < 0.03
    scores = bnn.diagnostics.scores(prediction, time, event=event)
    assert list(scores) == ["nll", "concordance", "integrated_brier"]
    assert bnn.diagnostics.scores(posterior.predict(key, x, time, event), time) == scores
    with pytest.raises(ValueError, match="may be censored"):
        bnn.diagnostics.scores(prediction, time)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "family"), [(COUNTS, "negative_binomial"), (AMOUNTS, "gamma"), (SHARES**3, "beta")]
)
def test_diagnose_names_the_family_that_keeps_to_the_targets_range(key, y, family):
    options = {"hidden": (), "noise": "constant"}
    normal = fit(models.regression(X, y, **options), X, y, method="laplace")
    (problem,) = bnn.diagnose(normal, key).problems
    assert problem.code == "impossible_values" and f'family="{family}"' in problem.advice
    better = fit(models.regression(X, y, family=family, **options), X, y, method="laplace")
    assert "impossible_values" not in codes(better, key)
    nll = [bnn.diagnostics.nll(fitted.predict(key, X), y) for fitted in (normal, better)]
    assert nll[1] < nll[0] - 0.05


@pytest.mark.slow
def test_the_default_learns_a_table_and_is_less_sure_of_a_new_category(key):
    rng = np.random.default_rng(2)
    x = pd.DataFrame(rng.normal(size=(600, 6)), columns=list("abcdef"))
    x["town"], x["a"] = rng.choice(list("pqrs"), 600), np.exp(2 * x.a)
    mean = np.log(x.a) / 2 + x.b * x.c + x.town.map({"p": -1, "q": 1, "r": 0, "s": 2})
    y = mean + 0.3 * rng.normal(size=600)
    posterior = fit(models.regression(x[:400], y[:400]), x[:400], y[:400], method=None)
    prediction = posterior.predict(key, x[400:])
    scores = bnn.diagnostics.scores(prediction, y[400:])
    assert scores["rmse"] < 0.42 and 0.84 < scores["coverage"] < 0.96
    errors = (prediction.mean - mean[400:]) / prediction.epistemic_std
    assert 0.7 < np.std(errors) < 1.35
    unseen = posterior.predict(key, x[400:].assign(town="z"))
    assert np.median(unseen.std) > 2 * np.median(prediction.std)
    importance = bnn.diagnostics.column_importance(posterior, key, x[400:], y[400:])
    assert set(importance.columns[:4]) == {"a", "b", "c", "town"}


@pytest.mark.slow
def test_a_gp_is_less_sure_of_a_new_category(key):
    x = pd.DataFrame({"a": X[:80, 0], "town": list("pqrs") * 20})
    y = np.sin(x.a) + x.town.map({"p": -1, "q": 1, "r": 0, "s": 2}) + 0.1 * X[:80, 1]
    posterior = fit(models.gp_regression(x, y), x, y, method="map")
    seen, unseen = (posterior.predict(key, rows).std for rows in (x, x.assign(town="z")))
    assert np.median(seen) < 0.15 and np.median(unseen) > 0.5


@pytest.mark.slow
def test_a_mixture_follows_two_branches(key):
    rng = np.random.default_rng(3)
    x = rng.uniform(1, 2, 500)
    y = x * rng.choice([-1, 1], 500) + 0.1 * rng.normal(size=500)
    posterior = fit(models.regression(x, y, noise="mixture"), x, y, method=None)
    prediction = posterior.predict(jax.random.key(1), [1.5])
    np.testing.assert_allclose(prediction.quantile([0.25, 0.75])[:, 0], [-1.5, 1.5], atol=0.08)
    assert np.diff(prediction.cdf([[-1.0], [1.0]])[:, 0]) < 0.02
