"""MCLMC's tuning, and the default `fit` that rests on it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import CASES, codes, fit, linear, network, regression_data
from scipy.integrate import solve_ivp

import numpyro_bnn as bnn
from numpyro_bnn._src.algorithms.mcmc.mclmc import _update_velocity
from numpyro_bnn._src.fit.default import choose
from numpyro_bnn._src.model.dependence import is_network


def test_the_velocity_update_solves_its_differential_equation():
    rng = np.random.default_rng(0)
    velocity, gradient = rng.normal(size=(2, 9))
    velocity /= np.linalg.norm(velocity)

    def rates(_, state):  # The force, less its part along the velocity; and its work.
        u = state[:-1]
        return np.append(-(gradient - u * (u @ gradient)) / 8, -u @ gradient)

    exact = solve_ivp(rates, (0, 3), np.append(velocity, 0), rtol=1e-8).y[:, -1]
    found = np.append(*_update_velocity(velocity, gradient, 3.0))
    np.testing.assert_allclose(found, exact, atol=1e-4)


SCALES = np.geomspace(1e-3, 1e3, 300)


def unscaled(y):
    w = numpyro.sample("w", dist.Normal(0, 1e4).expand([300]).to_event(1))
    numpyro.sample("y", dist.Normal(w, SCALES).to_event(1), obs=y)


def test_many_unscaled_values_are_tuned_tightly(key):
    posterior = fit(unscaled, 5 * SCALES, method=bnn.methods.mclmc(num_chains=2))
    errors = (posterior.distribution.pooled - 5 * SCALES) / SCALES
    for part in np.split(errors, 6, axis=1):
        assert np.mean(part**2) == pytest.approx(1, abs=0.08)
    report = bnn.diagnose(posterior, key)
    assert report.ok, report
    assert report.stats["energy_variance"] < 1e-3


def test_a_loose_step_on_an_ordinary_model_is_flagged(key):
    method = bnn.methods.mclmc(step_size=2.3, num_steps=2000, num_chains=2)
    assert "step_too_large" in codes(fit(linear, *regression_data(8), method=method), key)


def gaussian_process(x, y):
    scaled = x / numpyro.sample("length", dist.LogNormal())
    kernel = jnp.exp(-jnp.maximum(jnp.sum(scaled**2, 1) - scaled @ scaled.T, 0))
    z = numpyro.sample("z", dist.Normal().expand([len(x)]).to_event(1))
    root = jnp.linalg.cholesky(jnp.eye(len(x)) + 1e-3 * kernel)
    numpyro.sample("y", dist.Normal(root @ z, 1), obs=y)


def factorisation(x, y):
    left = numpyro.sample("left", dist.Normal().expand([3, 2]).to_event(2))
    right = numpyro.sample("right", dist.Normal().expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ left @ right, 1), obs=y)


def equinox_net(x, y):
    net = bnn.nn.equinox_module("net", eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0)))
    numpyro.sample("y", dist.Normal(jax.vmap(net)(x)[:, 0], 1), obs=y)


def traced(model, *args):
    """A target that has been traced but never run, so that nothing compiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("numpyro_bnn._src.model.target.settle_start", lambda target, _: target)
        return bnn.Target.from_model(model, *args, full_batch=True)


@pytest.mark.core
def test_networks_are_told_from_ordinary_models():
    x, y = regression_data(8)
    for model in (network, equinox_net, bnn.models.regression(x, y)):
        assert is_network(traced(model, x, y))
    for model in (linear, gaussian_process, factorisation, bnn.models.regression(x, y, hidden=())):
        assert not is_network(traced(model, x, y))
    assert not is_network(traced(CASES["hierarchical"].model, *CASES["hierarchical"].args))


@pytest.mark.parametrize(
    ("rows", "features", "hidden", "expected"),
    [
        (100, 4, (), "nuts"),
        (100, 4, (8,), "mclmc"),
        (5000, 8, (32, 32), "mclmc"),
        (1_000_000, 4, (32, 32), "sghmc"),
        (5000, 4, (200, 200), "ensemble"),
    ],
)
def test_the_default_follows_the_sizes(rows, features, hidden, expected):
    x, y = regression_data(rows, scales=np.ones(features))
    method, target = choose(traced(bnn.models.regression(x, y, hidden=hidden), x, y), None)
    assert method.name == expected
    assert (target.batching is None) == method.full_batch


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "method"), [(None, "sghmc"), ((16, 16), "mclmc")])
def test_the_default_is_not_overconfident_on_few_precise_rows(key, hidden, method):
    """Like a hull's resistance: a steep curve on a grid, with noise that grows along it."""
    rng = np.random.default_rng(0)
    hulls, speeds = rng.normal(size=(20, 3)), np.linspace(0, 1, 14)
    x = np.array([[*hull, speed] for hull in hulls for speed in speeds])
    curve = 0.2 * np.exp(x[:, 3] * (5.5 + 0.1 * np.tanh(x[:, 0]) + 0.05 * x[:, 1]))
    noise = 0.05 + 0.02 * curve
    y, is_test = curve + noise * rng.normal(size=280), rng.random(280) < 0.35
    model = bnn.models.regression(x[~is_test], y[~is_test], hidden=hidden)
    posterior = bnn.fit(model, key, x[~is_test], y[~is_test], progress_bar=False)
    assert posterior.method == method
    prediction = posterior.predict(key, x[is_test])
    best = dist.Normal(curve, noise).log_prob(y)[is_test].mean()
    assert prediction.log_prob(y[is_test]).mean() > best - 0.4
    assert 0.83 <= bnn.diagnostics.coverage(prediction, y[is_test]) <= 0.99
    first, second = posterior.distribution.values[:2, 0]
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.5  # Each chain is a member of its own.
