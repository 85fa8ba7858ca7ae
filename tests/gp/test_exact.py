"""`gp.marginal`, against scikit-learn and brute force."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from cases import codes, fit
from gp_cases import NOISE, X_NEW, X, Y, conditional, rbf
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as peer

import numpyro_bnn as bnn
from numpyro_bnn import gp
from numpyro_bnn._src.gp import cholesky as _cholesky
from numpyro_bnn.gp.kernels import RBF, Kernel, Matern52

pytestmark = pytest.mark.usefixtures("unoptimized")


def fixed(x, y=None):
    gp.marginal("y", RBF(0.8, 1.5), x, NOISE, obs=y)


def test_mean_variance_and_evidence_match_scikit_learn_in_float64(key):
    def model(x, y=None):
        gp.marginal("y", Matern52(np.array([0.7, 2.0]), 1.5), x, NOISE, obs=y)

    rng = np.random.default_rng(0)
    x, x_new, y = rng.normal(size=(50, 2)), rng.normal(size=(7, 2)), rng.normal(size=(50, 3))
    kernel = 1.5 * peer.Matern([0.7, 2.0], nu=2.5)
    expected = GaussianProcessRegressor(kernel, alpha=NOISE**2, optimizer=None).fit(x, y)
    mean, std = expected.predict(x_new, return_std=True)
    with jax.enable_x64():
        posterior = fit(model, x, y, method=None)
        prediction = posterior.predict(key, x_new)
        np.testing.assert_allclose(prediction.mean, mean, atol=1e-9)
        np.testing.assert_allclose(prediction.epistemic_std**2, std**2, atol=1e-9)
        np.testing.assert_allclose(prediction.std**2, std**2 + NOISE**2, atol=1e-9)
        upper = prediction.epistemic_interval(0.9)[1]
    np.testing.assert_allclose(upper, scipy.stats.norm.ppf(0.95, mean, std), atol=1e-6)
    assert posterior.log_evidence == pytest.approx(expected.log_marginal_likelihood(), abs=1e-9)


def test_the_evidence_is_maximised_over_param_sites(key):
    def model(x, y=None):
        positive = {"constraint": dist.constraints.positive}
        scales = numpyro.param("scales", np.ones(3), **positive)
        gp.marginal("y", RBF(scales[0], scales[1]), x, scales[2], obs=y)

    expected = GaussianProcessRegressor(1.0 * peer.RBF() + peer.WhiteKernel()).fit(X[:, None], Y)
    posterior = fit(model, X, Y, method=None)
    assert posterior.log_evidence == pytest.approx(expected.log_marginal_likelihood(), abs=1e-3)
    std = expected.predict(X_NEW[:, None], return_std=True)[1]
    np.testing.assert_allclose(posterior.predict(key, X_NEW).std, std, rtol=0.01)
    assert not codes(posterior, key)


def unknown_lengthscale(x, y=None):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(0, 0.5))
    with numpyro.plate("data", len(x)):
        gp.marginal("y", RBF(lengthscale, 1.5), x, NOISE, obs=y, mean=0.5)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("method", [pytest.param(None, marks=pytest.mark.slow), "laplace"])
def test_predictions_and_loo_integrate_over_the_kernel(method, key):
    import arviz

    logs = np.linspace(-2, 2, 200)
    covariances = [rbf(X, X, np.exp(x)) + NOISE**2 * np.eye(len(X)) for x in logs]

    def log_joint(rows):
        normal = scipy.stats.multivariate_normal.logpdf
        each = [normal(Y[rows] - 0.5, cov=c[np.ix_(rows, rows)]) for c in covariances]
        return np.array(each) + scipy.stats.norm.logpdf(logs, 0, 0.5)

    rows = np.arange(len(X))
    weights = scipy.special.softmax(joint := log_joint(rows))
    if method:  # The parabola at the mode.
        near = slice(joint.argmax() - 1, joint.argmax() + 2)
        weights = scipy.special.softmax(np.polyval(np.polyfit(logs[near], joint[near], 2), logs))
    means, variances = zip(*(conditional(Y - 0.5, np.exp(x)) for x in logs), strict=True)
    mean = weights @ np.array(means)
    variance = weights @ (np.diagonal(variances, axis1=1, axis2=2) + (means - mean) ** 2)

    posterior = fit(unknown_lengthscale, X, Y, method=method)
    assert posterior.method == ("laplace (dense)" if method else "nuts")
    draws = np.log(posterior.sample(key, 2000)["lengthscale"])
    assert draws.var() == pytest.approx(weights @ logs**2 - (weights @ logs) ** 2, rel=0.25)
    prediction = posterior.predict(key, X_NEW)
    np.testing.assert_allclose((prediction.mean - 0.5 - mean) / variance**0.5, 0, atol=0.1)
    if not method:  # By default a predicted variance has a Monte Carlo error of up to 4%.
        np.testing.assert_allclose(prediction.epistemic_std**2, variance, rtol=0.2)
        longer = fit(unknown_lengthscale, X, Y, method=bnn.methods.nuts(num_steps=4000))
        prediction = longer.predict(key, X_NEW, num_samples=8000)
    np.testing.assert_allclose(prediction.epistemic_std**2, variance, rtol=0.1)
    assert not codes(posterior, key)

    data = bnn.to_arviz(posterior, key)
    loo = arviz.loo(data, pointwise=True)
    found = np.asarray(loo.loo_i if hasattr(loo, "loo_i") else loo.elpd_i)
    for row in (0, 11):
        expected = -np.log(weights @ np.exp(log_joint(np.delete(rows, row)) - joint))
        assert found[row] == pytest.approx(expected, abs=0.06)
    assert np.std(data.posterior_predictive["y"].values.mean((0, 1)) - Y) < NOISE
    assert data.prior_predictive["y"].values.var() == pytest.approx(1.5 + NOISE**2, rel=0.15)


def test_labels_are_ignored_and_joint_draws_have_the_covariance(key):
    posterior = fit(fixed, X, Y, method=None)
    mean, covariance = conditional(Y)
    np.testing.assert_allclose(posterior.predict(key, X_NEW, 9 + X_NEW).mean, mean, atol=1e-4)
    np.testing.assert_allclose(posterior.predict(key).mean, conditional(Y, new=X)[0], atol=1e-4)
    functions = posterior.predict(key, X_NEW, joint=True, num_samples=4000).means
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((np.cov(functions.T) - covariance) / np.outer(sd, sd), 0, atol=0.1)
    prior = bnn.diagnostics.prior_predict(fixed, key, X_NEW, num_samples=4000)
    np.testing.assert_allclose(np.cov(prior.means.T), rbf(X_NEW, X_NEW), atol=0.15)
    assert bnn.prior_check(fixed, key, X, Y).ok


def test_a_deep_kernel_is_conditioned_on_the_features_of_the_training_rows(key):
    def model(x, y=None):
        features = bnn.nn.mlp("net", x[:, None], [4, 1], prior=bnn.nn.priors.PointEstimate())
        features = numpyro.deterministic("features", features[:, 0])
        gp.marginal("y", RBF(0.8, 1.5), features, NOISE, obs=y)

    posterior = fit(model, X, Y, method=bnn.methods.map_estimate(num_steps=200))
    old, new = (posterior.predict(key, x, site="features").mean for x in (X, X_NEW))
    mean, covariance = conditional(Y, old=old, new=new)
    prediction = posterior.predict(key, X_NEW)
    np.testing.assert_allclose(prediction.mean, mean, atol=1e-3)
    np.testing.assert_allclose(prediction.epistemic_std**2, np.diag(covariance), rtol=0.01)
    learned = bnn.diagnostics.learned_covariance(posterior, key, X_NEW)
    np.testing.assert_allclose(learned, rbf(new, new), atol=1e-4)


def test_derivatives_of_the_density_match_those_through_a_plain_factor(monkeypatch):
    monkeypatch.setattr(_cholesky, "_BLOCK", 7)

    def ours(p):
        def model():
            gp.marginal("y", RBF(p[0]), X, p[1] * (1 + X**2), obs=Y, mean=p[2])

        return log_density(model, (), {}, {})[0]

    def plain(p):
        matrix = jnp.exp(-((X[:, None] - X) ** 2) / (2 * p[0] ** 2))
        return dist.MultivariateNormal(p[2], matrix + jnp.diag(p[1] * (1 + X**2)) ** 2).log_prob(Y)

    with jax.enable_x64():
        point = jnp.array([0.7, 0.3, 0.2])
        found, expected = (jax.jit(jax.jacfwd(jax.value_and_grad(f)))(point) for f in (ours, plain))
        np.testing.assert_allclose(np.vstack(found), np.vstack(expected), rtol=1e-8)


class Indefinite(Kernel):
    """Its least eigenvalue is about minus ``deficit``."""

    def __init__(self, deficit):
        self.deficit = deficit

    def _matrix(self, x1, x2):
        return RBF()(x1, x2) - self.deficit * (x1 == x2.T)


def test_jitter_grows_is_reported_and_ends_in_an_error(key):
    def model(x, deficit, y=None):
        gp.marginal("y", Indefinite(deficit), x, 0.0, obs=y)

    x = np.linspace(0, 1, 60)
    for deficit, low, high, more in [(0.0, 1e-7, 1e-4, set()), (2e-3, 2e-3, 1e-2, {"jitter"})]:
        posterior = fit(model, x, deficit, np.sin(x), method=None)
        report = bnn.diagnose(posterior, key)
        assert low < report.stats["jitter"] <= high
        assert {problem.code for problem in report.problems} == {"noise_raised"} | more
        np.testing.assert_allclose(
            posterior.predict(key, x[1:] - 0.01, deficit).mean, np.sin(x[1:] - 0.01), atol=0.03
        )
    with pytest.raises(ValueError, match=r"GP 'y'.*not positive definite even with.* 0\.01"):
        fit(model, x, 0.1, np.sin(x), method=None)
    with pytest.raises(ValueError, match="not positive definite"):
        numpyro.handlers.seed(model, 0)(x, 0.1)
    fitted = fit(unknown_lengthscale, X, Y, method="map")
    with pytest.raises(ValueError, match="GP 'y' is not finite"):
        replace(fitted, distribution=bnn.Draws(np.full((1, 1, 1), np.nan))).predict(key, X_NEW)


def test_rounded_inputs_are_reported(key):
    with pytest.warns(UserWarning, match="`x` lies so far from zero"):
        posterior = fit(fixed, 1e7 + X, Y, method=None)
    assert "inputs_too_coarse" in codes(posterior, key)

    def of_milliseconds(x, y=None):
        fixed((x - 1.7e12) / 1e10, y)

    stamps, new = ((1.7e12 + 1e10 * x).astype(np.int64) for x in (X, X_NEW))
    found = fit(of_milliseconds, stamps, Y, method=None).predict(key, new)
    np.testing.assert_allclose(found.mean, conditional(Y)[0], atol=1e-3)


def test_what_an_exact_gp_cannot_do_is_refused(key):
    def subsampled(x, y):
        with numpyro.plate("data", len(x), subsample_size=10) as rows:
            unknown_lengthscale_in_plate(x[rows], y[rows])

    def unknown_lengthscale_in_plate(x, y):
        gp.marginal("y", RBF(numpyro.param("lengthscale", 1.0)), x, NOISE, obs=y)

    def scanned(x, y):
        scan(lambda _, row: (None, gp.marginal("y", RBF(), x, NOISE, obs=row)), None, y[None])

    with pytest.raises(ValueError, match="'y' ties all the rows together"):
        fit(unknown_lengthscale, 1e3 * X, Y, method="ivon", batch_size=10)
    with pytest.raises(ValueError, match="'y' ties all the rows together"):
        fit(subsampled, X, Y, method="map")
    with pytest.raises(ValueError, match="inside `scan`"):
        fit(scanned, X, Y, method="map")
    with pytest.raises(ValueError, match=r"`obs` of the GP 'y' has shape \(29,\)"):
        fit(fixed, X, Y[1:], method=None)
    with pytest.raises(ValueError, match="ties all the rows together"):
        bnn.update(fit(unknown_lengthscale, X, Y, method="laplace"), key, X, Y)


def test_a_new_row_of_many_columns_does_not_depend_on_the_other_new_rows(key):
    def model(x, y=None):
        gp.marginal("y", RBF(lengthscale=4.0, variance=1.0), x, 0.1, obs=y)

    x = np.random.default_rng(0).normal(size=(50, 20))
    posterior, x_new = fit(model, x[:10], x[:10, 0], method="map"), x[10:].copy()
    usual = posterior.predict(key, x_new).mean
    x_new[-1] = 1e4
    np.testing.assert_allclose(posterior.predict(key, x_new).mean[:-1], usual[:-1], atol=1e-5)
