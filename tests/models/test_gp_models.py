"""The ready-made GP and volatility models, against scikit-learn, NumPy and brute force."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from cases import fit
from numpyro import handlers
from scipy.special import expit, softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as peer

import numpyro_bnn as bnn
from numpyro_bnn import models

pytestmark = pytest.mark.usefixtures("unoptimized")
SLOW = pytest.mark.slow

RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 10, 20))
Y = 50 + 8 * np.sin(T) + (0.3 + 0.3 * T) * RNG.normal(size=20)
T_NEW = np.array([0.5, 4.2, 9.0, 12.0])
RETURNS = np.where(np.isin(np.arange(20), [3, 11]), np.nan, 0.02 * (1 + T) * RNG.normal(size=20))


def unit(t):
    return ((t - T.mean()) / T.std())[:, None]


def softplus(x):
    return np.logaddexp(0, x)


def colored(covariance, whitened):
    """A latent GP's values. Its matrix is factored with the rows in bit-reversed order."""
    order = np.argsort([f"{row:05b}"[::-1] for row in range(20)])
    root = np.linalg.cholesky(covariance[np.ix_(order, order)] + 2.7e-6 * np.eye(20))
    return (root @ whitened)[np.argsort(order)]


def at(model, x, y, values):
    """The posterior whose draws are all the given values of the latent sites."""
    target = bnn.Target.from_model(model, x, y)
    position = jax.jit(target.unconstrain)(values)
    return bnn.Posterior(target, bnn.Draws(target.layout.ravel(position)[None, None]))


def test_exact_regression_of_timestamps_in_a_table_matches_scikit_learn(key):
    other = np.cos(5 * T)
    table = pd.DataFrame({"time": 1.7e9 + 60 * T, "other": other})
    values = {"f.lengthscale": np.array([0.6, 3.0]), "f.amplitude": 1.2, "noise": 0.3}
    posterior = at(models.gp_regression(table, list(Y)), table, Y, values)
    found = posterior.predict(key, pd.DataFrame({"other": 0.1, "time": 1.7e9 + 60 * T_NEW}))

    def features(t, column):
        return np.column_stack([unit(t), (column - other.mean()) / other.std()])

    kernel = 1.2**2 * peer.Matern([0.6, 3.0], nu=2.5) + peer.WhiteKernel(0.301**2)
    expected = GaussianProcessRegressor(kernel, optimizer=None, normalize_y=True)
    mean, std = expected.fit(features(T, other), Y).predict(features(T_NEW, 0.1 + 0 * T_NEW), True)
    np.testing.assert_allclose(found.mean, mean, atol=0.01)
    np.testing.assert_allclose(found.std, std, rtol=1e-3)


@pytest.mark.parametrize("noise", [pytest.param("additive", marks=SLOW), "multiplicative"])
def test_varying_noise_predicts_as_brute_force_does(noise, key):
    whitened, is_product = np.random.default_rng(1).normal(size=20), noise == "multiplicative"
    values = {"f.lengthscale": 0.5, "f.amplitude": 1.1, "h.lengthscale": 0.4, "h.amplitude": 0.9}
    values |= {"noise": 0.3, "h.whitened": whitened} | ({"baseline": 0.4} if is_product else {})
    posterior = at(models.gp_regression(T, Y, kernel="rbf", noise=noise), T, Y, values)
    found = posterior.predict(key, T_NEW, num_samples=4000)

    of_f, of_h = 1.1**2 * peer.RBF(0.5), 0.9**2 * peer.Matern(0.4, nu=1.5)
    h = colored(of_h(unit(T)), whitened)
    given_h = GaussianProcessRegressor(of_h, alpha=3e-6, optimizer=None).fit(unit(T), h)
    h_new = np.random.default_rng(2).normal(*given_h.predict(unit(T_NEW), True), (100_000, 4))
    g, g_new = (0.001 + 0.301 * softplus(x) / np.log(2) for x in (h, h_new))
    gain, gain_new = (g / 0.301, g_new / 0.301) if is_product else (1.0, 1.0)
    baseline = Y.mean() + 0.4 * Y.std() * is_product
    given_y = GaussianProcessRegressor(of_f, alpha=(g / gain) ** 2, optimizer=None)
    mean, std = given_y.fit(unit(T), (Y - baseline) / Y.std() / gain).predict(unit(T_NEW), True)
    means = gain_new * mean + 0 * g_new
    variance = means.var(axis=0) + np.mean((gain_new * std) ** 2 + g_new**2, axis=0)
    errors = (found.mean - baseline - Y.std() * means.mean(axis=0)) / found.std
    np.testing.assert_allclose(errors, 0, atol=0.05)
    np.testing.assert_allclose(found.std**2, Y.var() * variance, rtol=0.1)


def test_a_sparse_fit_with_every_row_inducing_finds_the_exact_gp_of_highest_evidence(key):
    model = models.gp_regression(T, Y, kernel="matern32", num_inducing=100)
    posterior = fit(model, T, Y, method=None)
    assert posterior.method == "von"
    centres, spreads = np.array([0, 0, -1.5]), np.array([1, 1.5, 1.5])

    def exact(logs):
        amplitude, lengthscale, noise = np.exp(logs)
        kernel = amplitude**2 * peer.Matern(lengthscale) + peer.WhiteKernel((noise + 0.001) ** 2)
        return GaussianProcessRegressor(kernel, optimizer=None, normalize_y=True).fit(unit(T), Y)

    def loss(logs):
        return np.sum(((logs - centres) / spreads) ** 2) / 2 - exact(logs).log_marginal_likelihood()

    mean, std = exact(scipy.optimize.minimize(loss, centres).x).predict(unit(T_NEW), True)
    found = posterior.predict(key, T_NEW, num_samples=4000)
    np.testing.assert_allclose((found.mean - mean) / std, 0, atol=0.1)
    np.testing.assert_allclose(found.std**2, std**2, rtol=0.15)


@SLOW
def test_laplace_has_the_curvature_of_a_matern_kernel_that_is_built_row_by_row():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4))
    x, y = (x - x.mean(axis=0)) / x.std(axis=0), np.sin(2 * x[:, 0]) + 0.3 * rng.normal(size=200)
    model = models.gp_regression(x, y, ard=False)
    posterior = fit(model, x, y, method=bnn.methods.laplace(num_steps=200))

    def loss(logs):
        noise, lengthscale, amplitude = np.exp(logs)
        kernel = amplitude**2 * peer.Matern(lengthscale, nu=2.5)
        exact = GaussianProcessRegressor(
            kernel, alpha=(noise + 0.001) ** 2, optimizer=None, normalize_y=True
        )
        penalty = np.sum(((logs - [-1.5, np.log(2), 0]) / [1.5, 1.5, 1]) ** 2) / 2
        return penalty - exact.fit(x, y).log_marginal_likelihood()

    mode, steps = scipy.optimize.minimize(loss, np.zeros(3)).x, 0.01 * np.eye(3)
    slopes = [
        [scipy.optimize.approx_fprime(mode + s * h, loss, 1e-5) for h in steps] for s in (1, -1)
    ]
    variance = np.diag(np.linalg.inv(np.subtract(*slopes) / 0.02))
    np.testing.assert_allclose(posterior.distribution.mean, mode, atol=0.02)
    np.testing.assert_allclose(posterior.distribution.variance(), variance, rtol=0.1)


def sites(model, x, y, values=None):
    """The value of every site, from one compiled run."""

    def run(model, x, y):
        seeded = handlers.seed(handlers.substitute(model.forward, values or {}), 0)
        trace = handlers.trace(seeded).get_trace(x, y)
        found = {name: site["value"] for name, site in trace.items()}
        return found | {"log_prob": trace["y"]["fn"].log_prob(found["y"])}

    return jax.device_get(jax.jit(run)(model, *model.encode(x, y)))


def test_a_sparse_deep_spectral_kernel_with_multiplicative_noise_follows_its_formula():
    options = {"kernel": "spectral_mixture", "num_components": 2, "noise": "multiplicative"}
    model = models.gp_regression(T, Y, hidden=(3,), num_inducing=3, **options)
    s = sites(model, T, Y, {"f.residual": np.zeros(20), "baseline": 0.5})

    def kernel(*pair):
        first, second = (z * expit(z) for z in (x @ s["net.0.w"] + s["net.0.b"] for x in pair))
        lags = ((first[:, None] - second) @ s["net.1.w"])[:, :, None]
        waves = np.cos(2 * np.pi * np.sum(lags * s["f.frequencies"], axis=-1))
        return waves * np.exp(-np.sum((lags / s["f.lengthscales"]) ** 2, -1) / 2) @ s["f.weights"]

    inducing = model.f.inducing
    root = np.linalg.cholesky(kernel(inducing, inducing))
    f = kernel(unit(T), inducing) @ np.linalg.solve(root.T, s["f.whitened"])
    np.testing.assert_allclose(s["f"], f, atol=0.02)
    g = Y.std() * (0.001 + (0.001 + s["noise"]) * softplus(s["h"]) / np.log(2))
    loc = Y.mean() + 0.5 * Y.std() + s["f"] / (0.001 + s["noise"]) * g
    np.testing.assert_allclose(s["log_prob"], scipy.stats.norm.logpdf(Y, loc, g), rtol=1e-3)


def test_a_spectral_mixture_starts_at_the_period_of_the_data():
    t = np.arange(200.0)
    model = models.gp_regression(t, np.sin(2 * np.pi * t / 7), kernel="spectral_mixture")
    start = model.f.start
    assert t.std() / start["frequencies"][start["weights"].argmax()] == pytest.approx(7, rel=0.01)


@pytest.mark.parametrize("names", [("no", "yes"), ("c", "a", "b")])
def test_class_probabilities_match_brute_force(names, key):
    labels = np.array(names)[(T // 2).astype(int) % len(names)]
    whitened = np.random.default_rng(1).normal(size=(20,) if len(names) == 2 else (20, 3))
    values = {"f.lengthscale": 0.3, "f.amplitude": 3.0, "f.whitened": whitened}
    posterior = at(models.gp_classification(T, labels, kernel="matern12"), T, labels, values)
    found = posterior.predict(key, T_NEW, num_samples=8000)

    kernel = 9 * peer.Matern(0.3, nu=0.5)
    f = colored(kernel(unit(T)), whitened)
    given = GaussianProcessRegressor(kernel, optimizer=None).fit(unit(T), f)
    mean, std = given.predict(unit(T_NEW), return_std=True)
    logits = np.random.default_rng(2).normal(mean, std, (50_000, *mean.shape))
    probs = softmax(np.stack([0 * logits, logits], -1) if len(names) == 2 else logits, axis=-1)
    assert list(found.classes) == sorted(names)
    if len(names) == 2:
        learned = bnn.diagnostics.learned_covariance(posterior, key, num_samples=1)
        np.testing.assert_allclose(learned, kernel(unit(T)), atol=1e-3)
    np.testing.assert_allclose(found.probs, probs.mean(axis=0), atol=0.02)
    spread = probs.var(axis=0)[:, 1] if len(names) == 2 else probs.var(axis=0)
    np.testing.assert_allclose(found.epistemic_std**2, spread, rtol=0.2, atol=1e-4)


@pytest.mark.parametrize("warp", ["softplus", pytest.param("exp", marks=SLOW)])
def test_volatility_warps_a_gp_and_passes_over_missing_returns(warp):
    x = np.column_stack([T, np.cos(T)])
    returns = [None if np.isnan(value) else value for value in RETURNS]
    model = models.volatility(x, returns, warp=warp, num_terms=2, num_inducing=0)
    s = sites(model, x, returns)
    kernel = peer.RBF(s["f.lengthscale"])((x - x.mean(axis=0)) / x.std(axis=0))
    f = colored(kernel, s["f.whitened"])
    np.testing.assert_allclose(s["f"], f, atol=0.05)
    terms = np.exp(s["warp.slope"] * s["f"][:, None])
    if warp == "softplus":
        terms = np.log1p(s["warp.bend"] * terms) / np.log1p(s["warp.bend"])
    scale = np.sqrt(np.nanmean(RETURNS**2)) * (0.001 + terms @ s["warp.level"])
    np.testing.assert_allclose(s["volatility"], scale, rtol=1e-4)
    expected = np.nan_to_num(scipy.stats.norm.logpdf(RETURNS, 0, scale))
    np.testing.assert_allclose(s["log_prob"], expected, rtol=1e-3, atol=1e-4)


def garch_variances(omega, alpha, beta, horizon):
    squares, variances = ([np.nanmean(RETURNS**2)] * 3 for _ in range(2))
    for value in [*RETURNS, *[np.nan] * horizon]:
        variance = omega + sum(a * squares[-1 - i] for i, a in enumerate(alpha))
        variances.append(variance + sum(b * variances[-1 - i] for i, b in enumerate(beta)))
        squares.append(variances[-1] if np.isnan(value) else value**2)
    return np.array(variances[3:])


@pytest.mark.parametrize(
    ("alpha", "beta"), [pytest.param([0.4], [], marks=SLOW), ([0.2, 0.1], [0.4, 0.25])]
)
def test_garch_follows_its_recursion_and_never_reads_what_it_predicts(alpha, beta, key):
    days = 1.7e9 + 86400.0 * np.arange(50)
    model = models.garch(days[:20], RETURNS, order=(len(alpha), len(beta)))
    values = {"constant": 0.1, "shares": np.array([*alpha, *beta, 1 - sum(alpha + beta)])}
    scale = np.sqrt(garch_variances(0.1 * np.nanmean(RETURNS**2), alpha, beta, 30))
    posterior, rows = at(model, days[:20], RETURNS, values), [49, 0, 20, 19, 4, 21, 26]
    found = posterior.predict(key, days[rows], np.full(7, 1e3), site="volatility")
    np.testing.assert_allclose(found.mean, scale[rows], rtol=1e-4)
    position = posterior.target.layout.unravel(posterior.distribution.mean)
    likelihood = jax.jit(posterior.target.log_density)(position).log_likelihood
    expected = np.nansum(scipy.stats.norm.logpdf(RETURNS, 0, scale[:20]))
    assert likelihood == pytest.approx(expected, rel=1e-4)
    for x, y in [(days[:10], RETURNS[:10]), (days[:20], 2 * RETURNS), (days[1:21], RETURNS)]:
        with pytest.raises(ValueError, match="not the series that this GARCH model was built with"):
            fit(model, x, y, method=None)


def test_models_of_new_data_share_their_static_part():
    for build in (models.gp_regression, models.volatility, models.garch, models.gp_classification):
        first, second = build(T, np.sign(Y - 50)), build(3 * T**2, np.sign(48 - Y))
        assert jax.tree.structure(first) == jax.tree.structure(second)
        assert all(np.asarray(leaf).dtype.kind == "f" for leaf in jax.tree.leaves(first))


def test_inducing_points_are_automatic_cover_the_inputs_and_are_distinct():
    x = np.random.default_rng(0).normal(size=2000)
    inducing = models.gp_regression(x, np.sin(x)).f.inducing[:, 0]
    assert len(np.unique(inducing)) == 256
    assert np.abs((x[:, None] - x.mean()) / x.std() - inducing).min(axis=1).max() < 0.03
    assert len(models.gp_regression(np.arange(40) % 5, x[:40], num_inducing=9).f.inducing) == 5


@pytest.mark.parametrize(
    ("build", "x", "y", "options", "message"),
    [
        (models.gp_regression, T, Y, {"kernel": "cubic"}, "`kernel` must be one of"),
        (models.gp_regression, T, Y, {"noise": "heteroscedastic"}, "`noise` must be one of"),
        (models.gp_regression, T, Y, {"num_inducing": -1}, "`num_inducing` must be an integer"),
        (models.gp_regression, T, Y, {"hidden": 8}, "hidden must be a sequence"),
        (models.gp_regression, T, RETURNS, {}, "y has nan in row 3"),
        (models.gp_regression, T, np.column_stack([Y, Y]), {}, "takes one column"),
        (models.gp_regression, T, 1e-10 * Y, {}, "Change the units of y"),
        (models.gp_classification, T, ["a"] * 20, {}, "only the class 'a'"),
        (models.gp_classification, T[1:], Y > 50, {}, "x has 19 rows but y has 20"),
        (models.volatility, T, 0 * RETURNS, {}, "no value but zero or NaN"),
        (models.volatility, RETURNS, Y, {}, "x has nan in row 3"),
        (models.volatility, T, np.append(Y[1:], np.inf), {}, "y has inf in row 19"),
        (models.volatility, T, Y, {"warp": "log"}, "`warp` must be one of"),
        (models.garch, T[::-1], Y, {}, "row 1 is not later"),
        (models.garch, T, Y, {"order": (0, 1)}, r"`order\[0\]` must be an integer of at least 1"),
        (models.garch, T, Y, {"order": 1}, "`order` must be two integers"),
    ],
)
def test_bad_input_is_refused(build, x, y, options, message):
    with pytest.raises(ValueError, match=message):
        build(x, y, **options)
