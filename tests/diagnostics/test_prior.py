import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import numpyro_bnn as bnn
from numpyro_bnn import diagnostics, models, nn

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X, Y, LABELS = _rng.normal(size=(40, 4)), _rng.normal(size=40), _rng.integers(3, size=40)


def codes(report):
    return [problem.code for problem in report.problems]


def classifier(x, y=None, prior=None):
    logits = nn.mlp("net", x, [300, 3], prior=prior)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def linear(x, y=None, scale=0.5, bias=0.0, noise=0.5):
    w = numpyro.sample("w", dist.Normal(0, scale).expand([x.shape[1]]).to_event(1))
    f = numpyro.deterministic("f", x @ w + bias)
    with numpyro.plate("data", len(x), subsample_size=5) as rows:
        numpyro.sample("y", dist.Normal(f[rows], noise), obs=None if y is None else y[rows])


def test_prior_predict_has_the_closed_form_with_or_without_labels():
    prediction = diagnostics.prior_predict(linear, KEY, X, Y, num_samples=4000)
    np.testing.assert_allclose(np.cov(prediction.means.T), 0.25 * X @ X.T, atol=0.25)
    np.testing.assert_allclose(prediction.std**2, 0.25 * (X**2).sum(axis=1) + 0.25, rtol=0.1)
    assert not np.isclose(prediction.sample(KEY), Y).all(axis=1).any()
    unlabelled = diagnostics.prior_predict(linear, KEY, X, num_samples=4000)
    np.testing.assert_allclose(unlabelled.means, prediction.means, atol=1e-6)


def test_classification_verdicts():
    def check(scale):
        prior = nn.priors.Gaussian(scale, fan_in=False)
        return bnn.prior_check(classifier, KEY, X, model_kwargs={"prior": prior})

    assert check(0.2).ok
    assert codes(check(1.0)) == ["saturated"]
    assert "choose_scale" in str(check(1.0))
    assert codes(check(1e-3)) == ["too_narrow"]
    assert codes(check(1e20)) == ["non_finite"]
    default = bnn.prior_check(classifier, KEY, X, LABELS)
    assert default.ok
    assert default.stats["uniformity"] > 0.98
    assert codes(bnn.prior_check(classifier, KEY, 1e-4 * X, LABELS)) == ["flat"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"scale": 30.0}, ["too_wide"]),
        ({"scale": 1e-3}, ["too_narrow"]),
        ({"bias": 20.0}, ["off_center"]),
        ({"noise": 100.0}, ["noise_too_wide"]),
        ({"scale": 0.08, "noise": 0.01}, ["too_narrow"]),
    ],
)
def test_regression_verdicts(options, expected):
    options = {"scale": 0.5, "bias": 0.0, "noise": 0.5} | options
    report = bnn.prior_check(linear, KEY, X, Y, model_kwargs=options)
    assert codes(report) == expected
    assert report.stats["data_std"] == pytest.approx(Y.std())
    spread = options["scale"] * np.linalg.norm(X, axis=1).mean()
    assert report.stats["function_std"] == pytest.approx(spread, rel=0.15)


def test_ready_made_models_pass_in_the_users_units():
    y = np.stack([1e4 + 300 * Y, 1e-3 * X[:, 0]], axis=1)
    model = models.regression(50 * X, y, hidden=())
    assert bnn.prior_check(model, KEY, 50 * X, y).ok
    assert bnn.prior_check(model, KEY, 50 * X).ok
    (problem,) = bnn.prior_check(model, KEY, 50 * X, y + np.array([0, 1])).problems
    assert problem.code == "off_center"
    assert "output 1" in problem.message
    names = np.array(["ant", "bee", "cat"])[LABELS]
    assert bnn.prior_check(models.classification(X, names), KEY, X, names).ok


def test_dominance_and_saturation_of_a_shared_logit():
    def coin(y):
        logit = numpyro.sample("logit", dist.Normal(0, 4))
        numpyro.sample("y", dist.Bernoulli(logits=logit), obs=y)

    y = LABELS > 0
    expected = 2 * integrate.quad(lambda t: special.expit(t) * stats.norm.pdf(t, 0, 4), 0, 50)[0]
    found = diagnostics.class_dominance(coin, KEY, y, num_samples=4000)
    assert found == pytest.approx(expected, abs=0.01)
    report = bnn.prior_check(coin, KEY, y, num_samples=4000)
    assert report.ok
    saturation = 2 * stats.norm.sf(special.logit(0.99), 0, 4)
    assert report.stats["saturation"] == pytest.approx(saturation, abs=0.02)


def test_params_factors_discrete_latents_masks_and_two_sites():
    def model(x, y, counts):
        w = numpyro.param("w", lambda key: jax.random.normal(key, (4,)))
        on = numpyro.sample("on", dist.Bernoulli(0.5))
        numpyro.factor("penalty", -(w @ w))
        with numpyro.handlers.mask(mask=~jnp.isnan(y)):
            numpyro.sample("y", dist.Normal(on * x @ w / 2), obs=y)
        numpyro.sample("counts", dist.Poisson(jnp.exp(on * x[:, 0])), obs=counts)

    y = np.where(LABELS > 0, Y, np.nan)
    with pytest.raises(ValueError, match=r"`site`.*'y', 'counts'"):
        bnn.prior_check(model, KEY, X, y, LABELS)
    report = bnn.prior_check(model, KEY, X, y, LABELS, site="y")
    assert report.stats["data_std"] == pytest.approx(np.nanstd(y))
    assert "'penalty'" in report.notes[0]
    assert "'w'" in report.notes[1]
    means = diagnostics.prior_predict(model, KEY, X, y, LABELS, site="y").means
    assert len(np.unique(means, axis=0)) == 2  # One value of the param, switched on and off.


@pytest.mark.parametrize(
    "flat",
    [
        lambda: dist.ImproperUniform(dist.constraints.real, (), ()),
        lambda: dist.Normal().mask(False),
    ],
)
def test_an_improper_prior_is_refused_by_name(flat):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", flat())), obs=y)

    with pytest.raises(ValueError, match="'level' has an improper prior"):
        bnn.prior_check(model, KEY, Y)


def test_bad_input():
    def loss_only(x, y):
        w = numpyro.sample("w", dist.Normal().expand([4]).to_event(1))
        numpyro.factor("loss", -abs(x @ w - y).sum())

    holed = np.where(np.arange(40)[:, None] == 7, np.nan, X)
    for call, message in [
        (lambda: bnn.prior_check(classifier, KEY, holed), "`x` is NaN or infinite in row 7"),
        (lambda: bnn.prior_check(classifier, KEY, X, LABELS + 1), "whole numbers from 0 to 2"),
        (lambda: bnn.prior_check(classifier, KEY, X, LABELS[:, None]), r"\(40, 1\)"),
        (lambda: bnn.prior_check(classifier, KEY, X, site="z"), "`site`.*'y'"),
        (lambda: bnn.prior_check(classifier, KEY, X, num_samples=1), "`num_samples`"),
        (lambda: bnn.prior_check(classifier, X, LABELS), "`rng_key`"),
        (lambda: bnn.prior_check(loss_only, KEY, X, Y), "no observed site"),
        (lambda: diagnostics.class_dominance(linear, KEY, X, Y), "holds no classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
