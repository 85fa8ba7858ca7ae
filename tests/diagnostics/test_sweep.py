import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats

import numpyro_bnn as bnn
from numpyro_bnn import diagnostics, models, nn

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X = _rng.normal(size=(30, 3))
Y, LABELS = X @ [3.0, -2.0, 0.0] + _rng.normal(size=30), _rng.integers(3, size=30)


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([3]).to_event(1))
    log_noise = numpyro.sample("log_noise", dist.Normal(0, 0.1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, jnp.exp(log_noise)), obs=y)


def test_a_sweep_compiles_once_and_leaves_the_noise_alone(compiles):
    sweep = diagnostics.scale_sweep(linear, KEY, X, Y, alphas=[100, 0.01, 2], num_samples=400)
    assert compiles.count("jit(_mapped)") == 1
    assert sweep.scaled_sites == ("w",)
    assert sweep.alphas.tolist() == [0.01, 2, 100]
    expected = sweep.alphas * np.linalg.norm(X, axis=1).mean()
    np.testing.assert_allclose(sweep.stats["function_std"], expected, rtol=0.1)
    assert sweep.stats["predictive_std"][0] == pytest.approx(1, rel=0.1)
    verdicts = [line.split()[-1] for line in str(sweep).splitlines()]
    assert verdicts == ["verdict", "too_narrow", "ok", "too_wide"]


def test_a_sweep_equals_the_checks_of_a_model_built_at_that_scale():
    y = np.array(["ant", "bee", "cat"])[LABELS]
    model = models.classification(X, y, hidden=())
    built = models.classification(X, y, hidden=(), prior=nn.priors.Gaussian(0.3))
    (swept,) = diagnostics.scale_sweep(model, KEY, X, y, alphas=[0.3]).reports
    correlation = diagnostics.class_correlation(built, KEY, X, y)
    expected = dict(bnn.prior_check(built, KEY, X, y, num_samples=100).stats)
    expected |= {"within": correlation.within, "between": correlation.between}
    assert swept.stats == pytest.approx(expected, rel=1e-3)

    scaled = pickle.loads(pickle.dumps(diagnostics.scale_prior(model, 0.3, X)))
    found, wanted = (diagnostics.prior_predict(m, KEY, X, num_samples=100) for m in (scaled, built))
    np.testing.assert_allclose(found.log_prob(y), wanted.log_prob(y), rtol=1e-4)


def test_the_rescaled_density_of_each_family_and_inside_scan():
    def model(y, alpha=1.0):
        tau = numpyro.sample("tau", dist.HalfNormal())
        a = numpyro.sample("a", dist.StudentT(3.0, 1.0, alpha * tau))
        b = numpyro.sample("b", dist.MultivariateNormal(jnp.zeros(2), alpha**2 * (jnp.eye(2) + 1)))
        h = nn.layer_norm("norm", b[None], prior=dist.Laplace(0, alpha))

        def step(level, y):
            level = numpyro.sample("level", dist.Normal(level, alpha))
            return level, numpyro.sample("y", dist.Normal(level + a + h.sum()), obs=y)

        scan(step, 0.0, y)

    def draw_and_density(model):
        draw = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(Y)
        values = {name: site["value"] for name, site in draw.items()}
        return values["level"], log_density(model, (Y,), {}, values)[0]

    scaled = diagnostics.scale_prior(model, 0.3, Y)
    found, expected = jax.jit(
        lambda: (draw_and_density(scaled), draw_and_density(lambda y: model(y, 0.3)))
    )()
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)


def test_a_rescaled_model_is_fitted_under_its_new_prior():
    def known_noise(x, y=None):
        w = numpyro.sample("w", dist.Normal().expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ w), obs=y)

    model = diagnostics.scale_prior(bnn.handlers.temper(known_noise, 2.0), 0.2, X)
    posterior = bnn.fit(model, KEY, X, Y, method=bnn.methods.map_estimate(), progress_bar=False)
    mode = np.linalg.solve(X.T @ X / 2 + 25 * np.eye(3), X.T @ Y / 2)
    np.testing.assert_allclose(posterior.predict(KEY, X[:5]).mean, X[:5] @ mode, atol=0.01)


def test_choose_scale_for_numbers():
    alpha = diagnostics.choose_scale(linear, KEY, X, Y + 5, num_samples=400)
    expected = np.sqrt(np.mean((Y + 5) ** 2)) / np.linalg.norm(X, axis=1).mean()
    assert alpha == pytest.approx(expected, rel=0.1)


def test_choose_scale_for_classes():
    def logistic(x):
        w = numpyro.sample("w", dist.Normal(0, 1e3).expand([3]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=x @ w))

    unit = X / np.linalg.norm(X, axis=1, keepdims=True)
    alpha = diagnostics.choose_scale(logistic, KEY, unit, num_samples=2000)
    assert 1e3 * alpha == pytest.approx(special.logit(0.99) / stats.norm.isf(0.1), rel=0.05)


def test_bad_input():
    def volatility(y):
        numpyro.sample("y", dist.Normal(0, jnp.exp(numpyro.sample("h", dist.Normal()))), obs=y)

    for call, message in [
        (lambda: diagnostics.scale_sweep(linear, KEY, X, Y, alphas=[1, 0]), r"`alphas\[1\]`"),
        (lambda: diagnostics.scale_sweep(linear, KEY, X, Y, alphas=2.0), "`alphas`"),
        (lambda: diagnostics.scale_prior(linear, -1, X), "`alpha`"),
        (lambda: diagnostics.scale_prior(linear, 2, X, scaled_sites="v"), r"\['w', 'log_noise'\]"),
        (lambda: diagnostics.scale_prior(volatility, 2, Y), r"\['h'\] in `scaled_sites`"),
        (lambda: diagnostics.choose_scale(volatility, KEY, Y, scaled_sites="h"), "too narrow"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
