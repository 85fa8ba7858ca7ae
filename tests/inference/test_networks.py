"""Layers, foreign modules and ready-made models through `fit`."""

import equinox as eqx
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import assert_gaussian, fit, flax_network, linear, linear_posterior, regression_data
from numpyro.contrib.module import nnx_module

import numpyro_bnn as bnn
from numpyro_bnn.nn import priors

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (300, 2))
F = np.sin(2 * X[:, 0])
Y = F + 0.1 * RNG.normal(size=300)


def regression_on(net):
    def model(x, y=None):
        mean, noise = net(x)[:, 0], numpyro.sample("noise", dist.HalfNormal(1))
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def mlp(prior, width=16):
    return lambda x: bnn.nn.mlp("net", x, [width, 1], activation="tanh", prior=prior)


EQUINOX = eqx.nn.MLP(2, 1, 16, 1, jax.nn.tanh, key=jax.random.key(0))
NETS = {
    "ard": mlp(priors.ARD()),
    "hierarchical": mlp(priors.Hierarchical()),
    "partly_bayesian": mlp({"0": priors.PointEstimate()}, width=6),  # A wider one overfits.
    "flax": lambda x: bnn.nn.flax_module("net", flax_network(2))(x),
    "equinox": lambda x: jax.vmap(bnn.nn.equinox_module("net", EQUINOX))(x),
    "stock_flax_params": lambda x: nnx_module("net", flax_network(2))(x),
}


@pytest.mark.parametrize(
    ("net", "method"),
    [
        pytest.param("ard", "laplace", marks=pytest.mark.slow),
        pytest.param("hierarchical", "map", marks=pytest.mark.slow),
        pytest.param("hierarchical", "ivon", marks=pytest.mark.slow),
        ("partly_bayesian", "sgld"),
        ("flax", "laplace"),
        ("equinox", "ivon"),
        ("stock_flax_params", "ivon"),
    ],
)
def test_networks_learn_a_curve_and_its_noise(net, method, key):
    if "flax" in net:
        flax_network(2)
    posterior = fit(regression_on(NETS[net]), X[:200], Y[:200], method=method)
    prediction = posterior.predict(key, X[200:])
    assert np.sqrt(np.mean((prediction.mean - F[200:]) ** 2)) < 0.08
    assert np.median(prediction.std) == pytest.approx(0.11, rel=0.25)
    if net == "ard":
        used, unused = np.median(posterior.sample(key, 100)["net.0.w_scale"], axis=0).ravel()
        assert used > 5 * unused


@pytest.mark.slow
def test_ready_made_models_predict_in_the_users_units_and_labels(key, compiles):
    y = 5000 + 300 * Y
    model = bnn.models.regression(X[:200], y[:200], noise="student_t", hidden=(16,))
    prediction = fit(model, X[:200], y[:200, None], method="laplace").predict(key, X[200:])
    lower, upper = prediction.interval(0.9)
    assert 0.8 <= np.mean((lower < y[200:]) & (y[200:] < upper)) <= 0.98
    assert prediction.log_prob(y[200:]).mean() > -5.2  # The true model scores -4.8.

    for rows in (slice(0, 100), slice(100, 200)):
        compiles.clear()
        labels = np.where(X[:, 0] > 0, "right", "left")
        model = bnn.models.classification(X[rows], labels[rows], hidden=(8,))
        prediction = fit(model, X[rows], labels[rows], method="ivon").predict(key, X[200:])
        assert np.mean(prediction.labels == labels[200:]) > 0.9
        assert set(prediction.sample(key).ravel()) == {"left", "right"}
    assert compiles == []


def test_fit_chooses_a_method_and_says_which(key):
    x, y = regression_data(8)
    posterior = bnn.fit(linear, key, x, y, progress_bar=False)
    assert "nuts" in repr(posterior)
    assert_gaussian(posterior.sample(key, 2000)["w"], *linear_posterior(x, y), "nuts")


def test_a_users_own_method(key):
    def newton(target, rng_key, progress_bar):
        def energy(vector):
            return target.energy(target.layout.unravel(vector))

        start = target.layout.ravel(target.init(rng_key))
        hessian = jax.hessian(energy)(start)
        mean = start - np.linalg.solve(hessian, jax.grad(energy)(start))
        return bnn.Posterior(
            target, bnn.Gaussian(mean, bnn.linalg.Dense(np.linalg.cholesky(hessian)))
        )

    x, y = regression_data(8)
    posterior = fit(linear, x, y, method=bnn.methods.Method("newton", newton), temperature=3)
    assert_gaussian(posterior.sample(key, 4000)["w"], *linear_posterior(x, y, 3), "newton")
    assert [problem.code for problem in bnn.diagnose(posterior, key).problems] == ["unchecked"]
