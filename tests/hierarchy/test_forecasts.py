"""`forecast`, against the Kalman filter and the closed forms of autoregressions."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import fit, linear_posterior
from numpyro.contrib.control_flow import scan
from statsmodels.tsa.api import UnobservedComponents

import numpyro_bnn as bnn

RNG = np.random.default_rng(0)
Y = np.cumsum(RNG.normal(size=30)) + 0.5 * RNG.normal(size=30)
AHEAD = {"future": 6}
METHODS = ["laplace", *(pytest.param(name, marks=pytest.mark.slow) for name in ("von", "nuts"))]


def autoregression(y, future=0):
    w = numpyro.sample("w", dist.Normal(0, 2).expand([2]).to_event())

    def step(last, _):
        value = numpyro.sample("y", dist.Normal(w @ last, 0.5))
        return jnp.stack([value, last[0]]), value

    with numpyro.handlers.condition(data={"y": y[2:]}):
        values = scan(step, y[1::-1], None, length=len(y) - 2 + future)[1]
    if future:
        numpyro.deterministic("total", values[-future:].sum())


@functools.cache
def fitted(method="laplace"):
    return fit(autoregression, Y, method=method)


def simulated(history):
    rng = np.random.default_rng(1)
    mean, precision = linear_posterior(np.stack([Y[1:-1], Y[:-2]], 1), Y[2:])
    w = rng.multivariate_normal(mean, np.linalg.inv(precision), 50_000).T
    paths = list(history[-2:])
    for _ in range(6):
        paths.append(w[0] * paths[-1] + w[1] * paths[-2] + 0.5 * rng.normal(size=50_000))
    return np.array(paths[2:])


def assert_matches(prediction, mean, covariance, key):
    sd, paths = np.sqrt(np.diag(covariance)), prediction.sample(key, 3000)
    for found in (prediction.mean, prediction.std), (paths.mean(0), paths.std(0)):
        np.testing.assert_allclose((found[0] - mean) / sd, 0, atol=0.1)
        np.testing.assert_allclose(found[1] / sd, 1, atol=0.1)
    np.testing.assert_allclose(np.corrcoef(paths.T), covariance / np.outer(sd, sd), atol=0.07)


@pytest.mark.parametrize("method", METHODS)
def test_an_autoregression(method, key):
    paths, prediction = simulated(Y), fitted(method).forecast(key, Y, model_kwargs=AHEAD)
    assert_matches(prediction, paths.mean(1), np.cov(paths), key)
    assert set(bnn.diagnostics.scores(prediction, paths[:, 0])) >= {"nll", "crps", "coverage"}


@pytest.mark.slow
def test_an_autoregression_goes_on_from_any_history(key):
    paths = simulated(history := np.append(Y, [9.0, 10.0]))
    prediction = fitted().forecast(key, history, model_kwargs=AHEAD)
    assert_matches(prediction, paths.mean(1), np.cov(paths), key)


@pytest.mark.parametrize("call", ["predict", "forecast"])
def test_a_deterministic_site_that_only_a_forecast_has(call, key):
    totals = simulated(Y).sum(0)
    prediction = getattr(fitted(), call)(key, Y, model_kwargs=AHEAD, site="total")
    assert prediction.mean == pytest.approx(totals.mean(), abs=0.1 * totals.std())
    assert prediction.std == pytest.approx(totals.std(), rel=0.1)


def scanned_level(y, future=0):
    def step(last, _):
        level = numpyro.sample("level", dist.Normal(last, 1))
        numpyro.sample("y", dist.Normal(level, 0.5))
        return level, None

    with numpyro.handlers.condition(data={"y": y}):
        scan(step, 0.0, None, length=len(y) + future)


def walking_level(time, y=None):
    level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, len(time)))
    with numpyro.plate("data", len(time)):
        numpyro.sample("y", dist.Normal(level, 0.5), obs=y)


def by_kalman_filter():
    model = UnobservedComponents(Y, "llevel")
    model.initialize_known(np.zeros(1), np.ones((1, 1)))
    found = model.filter([0.25, 1.0]).get_forecast(6)
    variances = found.var_pred_mean - 0.25
    return found.predicted_mean, np.minimum.outer(variances, variances)


@pytest.mark.parametrize("method", METHODS)
def test_a_local_level_in_a_scan(method, key):
    (mean, covariance), posterior = by_kalman_filter(), fit(scanned_level, Y, method=method)
    prediction = posterior.forecast(key, Y, model_kwargs=AHEAD)
    assert_matches(prediction, mean, covariance + np.eye(6) / 4, key)
    level = posterior.forecast(key, Y, model_kwargs=AHEAD, site="level")
    assert_matches(level, mean, covariance, key)
    for history in np.append(Y, 0.0), Y + 1:
        with pytest.raises(ValueError, match="Fit the model to the history that you have"):
            posterior.forecast(key, history, model_kwargs=AHEAD)


@pytest.mark.parametrize("labels", [(), (Y,)])
@pytest.mark.slow
def test_a_local_level_as_a_random_walk(labels, key):
    mean, covariance = by_kalman_filter()
    posterior = fit(walking_level, np.arange(30), Y, method="laplace")
    prediction = posterior.forecast(key, np.arange(36), *labels)
    assert_matches(prediction, mean, covariance + np.eye(6) / 4, key)
    with pytest.raises(ValueError, match="must begin with that data"):
        posterior.forecast(key, np.arange(30, 66), *labels)


@pytest.mark.slow
def test_a_series_with_gaps_and_several_rows_in_a_step(key):
    def model(month, y=None):
        level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, int(month.max()) + 1))
        with numpyro.plate("data", len(month)):
            known = None if y is None else ~jnp.isnan(y)
            numpyro.sample("y", dist.Normal(level[month], 0.5), obs=y, obs_mask=known)

    month, y = np.arange(64) // 2, np.stack([Y, np.nan * Y], 1).ravel()
    posterior, (mean, covariance) = fit(model, month[:60], y, method="laplace"), by_kalman_filter()
    level = posterior.forecast(key, month, site="level")
    assert_matches(level, mean[:2], covariance[:2, :2], key)
    np.testing.assert_allclose(posterior.forecast(key, month).mean, mean[:4], atol=0.15)


@pytest.mark.slow
def test_an_exact_gp_draws_whole_paths(key):
    def model(time, y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 2))
        bnn.gp.marginal("y", bnn.gp.kernels.RBF(lengthscale=4.0), time, 0.5, y, mean=mean)

    time = np.arange(36.0)
    whole = 4 + np.exp(-((time[:, None] - time) ** 2) / 32) + np.eye(36) / 4
    gain = np.linalg.solve(whole[:30, :30], whole[:30, 30:]).T
    posterior = fit(model, time[:30], Y, method="laplace")
    covariance = whole[30:, 30:] - gain @ whole[:30, 30:]
    assert_matches(posterior.forecast(key, time, Y), gain @ Y, covariance, key)


@pytest.mark.slow
def test_series_side_by_side_with_their_steps_last(key):
    def model(steps, y=None):
        with numpyro.plate("series", 2):
            drift = numpyro.sample("scale", dist.LogNormal(0, 1e-3))
            numpyro.sample("y", dist.GaussianRandomWalk(drift, steps), obs=y)

    y = np.stack([Y, -Y])
    prediction = fit(model, 30, y, method="map").forecast(key, 33)
    np.testing.assert_allclose(prediction.mean, np.tile(y[:, -1:], 3), atol=0.2)
    np.testing.assert_allclose(prediction.std, np.sqrt([[1, 2, 3]] * 2), rtol=0.1)


@pytest.mark.slow
def test_a_recurrent_network_of_counts(key):
    def model(y, future=0):
        w = numpyro.sample("w", dist.Normal(0, 0.5).expand([5, 4]).to_event())
        v = numpyro.sample("v", dist.Normal(0, 1).expand([4]).to_event())

        def step(state, _):
            count = numpyro.sample("y", dist.Poisson(jnp.exp(2 + state @ v)))
            return jnp.tanh(jnp.append(state, jnp.log1p(count) - 2) @ w), None

        with numpyro.handlers.condition(data={"y": y}):
            scan(step, jnp.zeros(4), None, length=len(y) + future)

    y = np.random.default_rng(0).poisson(np.tile([3, 20], 50))
    prediction = fit(model, y, method="laplace").forecast(key, y, model_kwargs={"future": 2})
    np.testing.assert_allclose(prediction.mean, [3, 20], rtol=0.15)
    paths = prediction.sample(key)
    np.testing.assert_allclose(paths.mean(0), prediction.mean, rtol=0.1)
    np.testing.assert_allclose(paths.std(0), prediction.std, rtol=0.1)


def test_the_fan_chart_continues_the_history(key):
    prediction = fitted().forecast(key, Y, model_kwargs=AHEAD)
    ax = bnn.plots.fan_chart(prediction, np.arange(2000, 2010), y=np.zeros(6), num_paths=2)
    lines = {line.get_label(): line.get_xydata().T for line in ax.lines}
    np.testing.assert_allclose(lines["history"], [np.arange(2000, 2004), Y[-4:]], rtol=1e-6)
    np.testing.assert_allclose(lines["mean"], [np.arange(2004, 2010), prediction.mean])
    edge = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert edge.max() == pytest.approx(prediction.interval(0.95)[1].max())
    with pytest.raises(ValueError, match=r"what `Posterior\.forecast` returns"):
        bnn.plots.fan_chart(fitted().predict(key, site="total", model_kwargs={"y": Y} | AHEAD))


@pytest.mark.slow
def test_a_ready_made_series_keeps_its_trend(key):
    rng = np.random.default_rng(1)
    time = np.arange(100) / 8
    y = 3 * time + np.sin(2 * np.pi * time) + 0.1 * rng.normal(size=100)
    model = bnn.models.gp_regression(time[:50], y[:50], kernel="spectral_mixture", num_components=2)
    prediction = fit(model, time[:50], y[:50], method="map").forecast(key, time, y[:50])
    assert bnn.diagnostics.rmse(prediction, y[50:]) < 0.3


def test_a_call_without_a_future_is_refused(key):
    with pytest.raises(ValueError, match="no steps past the values that it observes"):
        fitted().forecast(key, Y)
