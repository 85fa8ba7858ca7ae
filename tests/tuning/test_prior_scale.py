"""`fit(prior_scale=...)`, against a linear model's evidence and on a network that underfits."""

import functools
import json
from dataclasses import replace

import equinox
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import NOISE, PRIOR, assert_gaussian, codes, fit, linear, regression_data
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits, make_classification

import numpyro_bnn as bnn

methods, priors = bnn.methods, bnn.nn.priors
X = regression_data(240, correlation=0.3, scales=np.ones(40))[0]
RNG = np.random.default_rng(1)
Y = X @ (0.1 * RNG.normal(size=40)) + NOISE * RNG.normal(size=240)  # The prior is 20 times as wide.


def exact(x, y, factor, temperature=1.0):
    variance = NOISE**2 * temperature
    precision = x.T @ x / variance + np.eye(x.shape[1]) / (factor * PRIOR) ** 2
    return np.linalg.solve(precision, x.T @ y / variance), precision


def best_factor(x, y):
    def loss(log):
        covariance = (PRIOR * np.exp(log)) ** 2 * x @ x.T + NOISE**2 * np.eye(len(y))
        return log**2 / 2 - multivariate_normal(cov=covariance).logpdf(y)

    return np.exp(minimize_scalar(loss, bounds=(-6, 2)).x)


@functools.cache
def half(i):
    return fit(linear, X[i::2], Y[i::2], method="laplace", prior_scale="learn")


def test_a_number_multiplies_the_scale(key):
    posterior = fit(linear, X[::2], Y[::2], method="laplace", prior_scale=0.01)
    assert_gaussian(posterior.sample(key, 4000)["w"], *exact(X[::2], Y[::2], 0.01), "laplace")
    assert "values, prior scale x 0.01)" in repr(posterior)
    assert "prior_too_narrow" in codes(posterior, key)


@pytest.mark.parametrize("method", ["laplace", "ivon_kron"])
def test_the_learned_factor_maximises_the_evidence(method, key):
    x, y = X[::2], Y[::2]
    posterior = fit(linear, x, y, method=method, prior_scale="learn")
    factor = posterior.prior_scales["w"]
    assert factor == pytest.approx(best_factor(x, y), rel=0.05)
    assert_gaussian(posterior.sample(key, 4000)["w"], *exact(x, y, factor), method)
    assert "learned prior scale" in repr(posterior)
    assert not codes(posterior, key)


def test_a_prior_that_is_far_too_wide_is_named(key):
    assert "prior_too_wide" in codes(fit(linear, X[::2], Y[::2], method="laplace"), key)


@pytest.mark.arviz
def test_a_file_and_an_export_say_what_was_learned(tmp_path, key):
    bnn.save(half(0), tmp_path / "fit")
    loaded = bnn.load(tmp_path / "fit", linear)
    assert (repr(loaded), loaded.prior_scales) == (repr(half(0)), half(0).prior_scales)
    attrs = bnn.to_arviz(loaded, key, groups=["posterior"]).posterior.attrs
    assert attrs["learned"] == "prior_scale"
    assert json.loads(attrs["prior_scales"]) == loaded.prior_scales


def test_an_update_keeps_the_learned_prior(key):
    updated = bnn.update(half(0), key, X[1::2], Y[1::2], progress_bar=False)
    expected = exact(X, Y, half(0).prior_scales["w"])
    assert_gaussian(updated.sample(key, 4000)["w"], *expected, "laplace")
    assert "learned prior scale" in repr(updated)


def test_a_merge_divides_out_each_learned_prior_and_temperature(key):
    parts = [
        fit(linear, X[i::2], Y[i::2], method="laplace", prior_scale=factor, temperature=heat)
        for i, (factor, heat) in enumerate([(0.01, 0.25), (0.04, 1.0)])
    ]
    with pytest.raises(ValueError, match="same `temperature`"):
        bnn.merge(parts)
    learned = {"learned": ("prior_scale", "temperature")}
    merged = bnn.merge([replace(part, details=part.details | learned) for part in parts])
    assert (merged.prior_scales["w"], merged.temperature) == pytest.approx((0.02, 0.5))
    assert_gaussian(merged.sample(key, 4000)["w"], *exact(X, Y, 0.02, 0.5), "laplace")


def rate(counts):
    numpyro.sample("counts", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=counts)


def test_bad_settings_are_refused():
    for options in ({"prior_scale": "auto"}, {"prior_scale": 0}, {"temperature": "Learn it"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            fit(linear, X, Y, method="laplace", **options)
    with pytest.raises(ValueError, match="nothing to rescale"):
        fit(rate, np.arange(5), method="laplace", prior_scale="learn")


PIXELS, LABELS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(LABELS))
TRAIN, TEST = ORDER[:500], ORDER[-500:]


def digits(x, y=None, prior=None):
    logits = bnn.nn.mlp("net", x, [32, 10], prior=prior)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def on_digits(method, model=digits, unit=1 / 16, **options):
    """A posterior and its held-out log loss."""
    x, y = unit * PIXELS[TRAIN], LABELS[TRAIN]
    posterior = fit(model, x, y, method=method, batch_size=128, **options)
    prediction = posterior.predict(jax.random.key(1), unit * PIXELS[TEST], num_samples=100)
    return posterior, bnn.diagnostics.nll(prediction, LABELS[TEST])


@pytest.mark.slow
def test_an_underfit_network_is_flagged_and_the_advice_helps(key):
    check = bnn.prior_check(digits, key, PIXELS[TRAIN] / 16, LABELS[TRAIN])
    assert [x.code for x in check.problems] == ["too_narrow"]
    fixed, before = on_digits("ivon_kron")
    first, second, *_ = bnn.diagnose(fixed, key).problems
    assert (first.code, second.code) == ("prior_too_narrow", "underconfident")
    assert (
        'prior_scale="learn"' in first.advice and 'prior_scale="learn"' in check.problems[0].advice
    )
    assert 'prior_scale="learn", temperature="learn"' in second.advice
    learned, after = on_digits("ivon_kron", prior_scale="learn")
    assert after < 2 / 3 * before
    assert "prior_too_narrow" not in codes(learned, key)
    for unit in (1 / 400, 2.0):
        assert on_digits("ivon_kron", unit=unit, prior_scale="learn")[1] < 1.2 * after


@pytest.mark.slow
def test_the_advice_on_underconfidence_helps_and_ends_in_a_clean_report(key):
    before = on_digits("ivon_kron", prior_scale="learn")[1]
    cold, after = on_digits("ivon_kron", prior_scale="learn", temperature="learn")
    assert after < 0.8 * before
    assert cold.target.num_observations == len(TRAIN) and not codes(cold, key)


@pytest.mark.slow
def test_the_advice_on_a_trained_network_keeps_its_weights(key):
    trained = on_digits("map", prior_scale=8.0)[0]
    method = methods.laplace("kron", start=trained)
    fixed, before = on_digits(method)
    advice = {x.code: x.advice for x in bnn.diagnose(fixed, key).problems}["not_at_mode"]
    assert 'prior_scale="learn"' in advice and "Raise" not in advice
    learned = on_digits(method, prior_scale="learn")[0]
    np.testing.assert_allclose(learned.distribution.mean, trained.distribution.mean, atol=1e-6)
    assert not codes(learned, key) & {"not_at_mode", "prior_too_narrow"}
    assert before < 0.5


@pytest.mark.slow
def test_a_wide_laplace_approximation_is_found_underconfident_and_the_advice_helps(key):
    def head(x, y=None):
        numpyro.sample("y", dist.Categorical(logits=bnn.nn.dense("head", x, 10)), obs=y)

    rng, y = np.random.default_rng(0), np.arange(400) % 10
    x = rng.normal(size=(10, 60))[y] + rng.normal(size=(400, 60))
    wide, cold = (
        fit(head, x[:200], y[:200], method="laplace_kron", prior_scale=20.0, **options)
        for options in ({}, {"temperature": "learn", "temper": "posterior"})
    )
    advice = {x.code: x.advice for x in bnn.diagnose(wide, key).problems}["underconfident"]
    assert 'temperature="learn", temper="posterior"' in advice
    before, after = (bnn.diagnostics.nll(p.predict(key, x[200:]), y[200:]) for p in (wide, cold))
    assert after < before / 2


HIERARCHICAL = functools.partial(digits, prior=priors.Hierarchical())


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        methods.sghmc(num_steps=4000, num_chains=2),
        methods.map_estimate(),
        methods.laplace("kron"),
        methods.ogn(),
        methods.mc_dropout(),
    ],
    ids=lambda method: method.name,
)
def test_a_hierarchical_prior_widens_under_every_kind_of_method(method, key):
    posterior, nll = on_digits(method, HIERARCHICAL)
    draws = posterior.sample(key, 50)
    assert np.median(draws["net.0.w_scale"] * draws["net.1.w_scale"]) > 2.5
    if posterior.kind == "laplace":  # Its linearised draws are underconfident under a wide prior.
        posterior = bnn.Posterior(
            posterior.target, bnn.Draws(posterior.distribution.mean[None, None])
        )
        nll = bnn.diagnostics.nll(posterior.predict(key, PIXELS[TEST] / 16), LABELS[TEST])
    assert nll < 0.3


@pytest.mark.slow
def test_ard_finds_the_columns_that_matter(key):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 40))
    y = 2 * x[:, 0] + x[:, 1] ** 2 + rng.normal(size=600)
    model = bnn.models.regression(x[:300], y[:300], prior=priors.ARD(), noise="constant")
    posterior = fit(model, x[:300], y[:300], method="ivon_kron")
    scales = np.median(posterior.sample(key, 50)["net.0.w_scale"], axis=0)
    assert scales[:2].min() > 2 * scales[2:].max()
    assert bnn.diagnostics.rmse(posterior.predict(key, x[300:]), y[300:]) < 1.25


def test_a_ready_made_classifier_learns_only_its_default_prior():
    x, y = PIXELS[:50], LABELS[:50]
    assert bnn.models.classification(x, y).learns_prior
    assert not bnn.models.classification(x, y, prior=priors.Gaussian()).learns_prior


def test_a_rare_value_is_not_magnified():
    x = np.random.default_rng(0).normal(size=(2000, 3))
    x[:, 0] = np.arange(2000) == 7
    scaled = bnn.models.regression(x, x[:, 1], hidden=()).x_scaler.on_host(x)
    assert scaled[7, 0] == pytest.approx(6)
    np.testing.assert_allclose(scaled[:, 1:].std(axis=0), 1)
    scaler = bnn.models.classification(PIXELS[TRAIN], LABELS[TRAIN]).x_scaler
    assert abs(scaler.on_host(np.full((1, 64), 16.0))).max() < 4


def by_hand(x, y=None):
    first = numpyro.sample("first", dist.Normal(np.zeros((64, 32)), 0.1))
    last = numpyro.sample("last", dist.Laplace(np.zeros((32, 10)), 0.1))
    numpyro.sample("y", dist.Categorical(logits=jax.nn.relu(x @ first) @ last), obs=y)


def in_equinox():
    module = equinox.nn.MLP(64, 10, 32, 1, key=jax.random.key(0))

    def model(x, y=None):
        logits = jax.vmap(bnn.nn.equinox_module("net", module))(x)
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    return model


@pytest.mark.slow
@pytest.mark.parametrize(("make", "method"), [(lambda: by_hand, "ivon_kron"), (in_equinox, "map")])
def test_scales_are_learned_however_the_network_is_written(make, method):
    posterior, nll = on_digits(method, make(), prior_scale="learn")
    assert 3 < max(posterior.prior_scales.values()) < 50
    assert nll < 0.3


@pytest.mark.slow
def test_the_scales_stay_bounded_on_rows_that_the_network_separates():
    def convolutional(x, y=None):
        features = jax.nn.relu(bnn.nn.max_pool(bnn.nn.conv("conv", x.reshape(-1, 8, 8, 1), 16)))
        logits = bnn.nn.dense("out", features.reshape(len(x), -1), 10)
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    x, y = PIXELS[ORDER[:1400]] / 16, LABELS[ORDER[:1400]]
    posterior = fit(convolutional, x, y, method="ivon_kron", batch_size=128, prior_scale="learn")
    assert 3 < max(posterior.prior_scales.values()) < 30, posterior.prior_scales


@pytest.mark.slow
@pytest.mark.parametrize("prior", [None, priors.Hierarchical()])
def test_scales_do_not_collapse_on_few_noisy_rows(prior, key):
    """A random forest gets 70% of these rows right, and a linear model about 56%."""
    x, y = make_classification(2500, 12, n_informative=6, n_classes=3, flip_y=0.1, random_state=0)
    model = bnn.models.classification(x[:500], y[:500], hidden=(32, 32), prior=prior)
    method = bnn.methods.mclmc(num_steps=3000, num_chains=1)
    prediction = fit(model, x[:500], y[:500], method=method).predict(key, x[500:])
    assert bnn.diagnostics.accuracy(prediction, y[500:]) > 0.65


@pytest.mark.slow
def test_the_factor_on_a_correlated_prior_is_near_the_evidences_best():
    rng, covariance = np.random.default_rng(0), 0.95 ** abs(np.arange(30)[:, None] - np.arange(30))
    x, root = rng.normal(size=(40, 30)), np.linalg.cholesky(covariance)
    y = x @ root @ rng.normal(size=30) + 2 * rng.normal(size=40)

    def smooth(x, y=None):
        w = numpyro.sample("w", dist.MultivariateNormal(np.zeros(30), scale_tril=root))
        numpyro.sample("y", dist.Normal(x @ w, 2.0), obs=y)

    def evidence(factor):
        return multivariate_normal(cov=factor**2 * x @ covariance @ x.T + 4 * np.eye(40)).logpdf(y)

    factor = fit(smooth, x, y, method="laplace", prior_scale="learn").prior_scales["w"]
    assert evidence(factor) > max(map(evidence, np.geomspace(0.1, 10, 50))) - 1


@pytest.mark.slow
def test_a_layers_precision_and_a_bounded_scale_stay_finite(key):
    def model(x, y=None):
        scales = (
            numpyro.sample("precision", dist.Gamma(2.0, 2.0)) ** -0.5,
            numpyro.sample("bounded", dist.Uniform(0.0, 0.3)),
        )
        for i, scale in enumerate(scales):
            w = numpyro.sample(f"w{i}", dist.Normal(np.zeros((x.shape[1], 12)), scale))
            x = jax.numpy.tanh(x @ w + numpyro.sample(f"b{i}", dist.Normal(np.zeros(12), 1)))
        mean = x @ numpyro.sample("last", dist.Normal(np.zeros(12), 0.5))
        numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)

    x = np.random.default_rng(0).normal(size=(100, 2))
    y = np.sin(2 * x[:, 0]) + x[:, 1] / 2
    posterior = fit(model, x, y, method="ivon_kron")
    assert 0.1 < np.median(posterior.sample(key, 50)["bounded"]) < 0.3
    assert bnn.diagnostics.rmse(posterior.predict(key, x), y) < 0.3 * y.std()
