"""SGHMC in Kronecker eigenbases, on linear models that are declared to be networks."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import fit
from numpyro.infer import MCMC
from scipy import stats

import numpyro_bnn as bnn
from numpyro_bnn import methods
from numpyro_bnn._src.model.derived import standardized

RNG = np.random.default_rng(0)
# The columns are correlated, and their scales span a factor of 100.
X = RNG.normal(size=(600, 12)) @ (np.eye(12) + 0.7) * np.geomspace(0.03, 3, 12)
Y = X @ RNG.normal(size=(12, 10)) + 1 + 0.5 * RNG.normal(size=(600, 10))
DESIGN = np.column_stack([X, np.ones(600)])
KRON = methods.sghmc(precondition="kron", num_steps=10_000)


def layer(x, y=None, is_hierarchical=False):
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 1.0)) if is_hierarchical else 1.0
    prior = dist.Normal(0.0, scale).expand([12, 10]).to_event(2)
    w = numpyro.sample("w", prior, infer={"is_network": True})
    b = numpyro.sample("b", dist.Normal().expand([10]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w + b, 0.5).to_event(1), obs=y)


def assert_exact(draws, temperature=1.0, bias=0.15):
    """Compares each direction of the closed form, from the stiffest to the flattest."""
    precision = DESIGN.T @ DESIGN / 0.25 / temperature + np.eye(13)
    mean = np.linalg.solve(precision, DESIGN.T @ Y / 0.25 / temperature)
    values, axes = np.linalg.eigh(precision)
    errors = np.concatenate([draws["w"], draws["b"][:, None]], axis=1) - mean
    whitened = np.sqrt(values)[:, None] * (axes.T @ errors)
    assert np.abs(whitened.mean(0)).max() < 0.3
    np.testing.assert_allclose(whitened.var(0).mean(1), 1, atol=bias)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "temperature"), [(150, 1.0), (None, 0.25), (32, 1.0)])
def test_the_draws_have_the_closed_form(key, batch_size, temperature):
    posterior = fit(layer, X, Y, method=KRON, batch_size=batch_size, temperature=temperature)
    assert "stiffness" not in posterior.sample_stats  # The usual SGHMC has not stood in.
    # On all the rows the preconditioner follows the chain's swings, as the manual says.
    assert_exact(posterior.sample(key, 400), temperature, 0.15 if batch_size else 0.45)


@pytest.mark.slow
def test_the_kernel_has_it_too(key):
    kernel = bnn.mcmc.SGHMC(layer, batch_size=150, precondition="kron", steps_per_sample=50)
    mcmc = MCMC(kernel, num_warmup=100, num_samples=400, progress_bar=False)
    mcmc.run(key, X, Y)
    assert_exact(mcmc.get_samples(), bias=0.25)


@pytest.mark.slow
def test_a_latent_scale_has_its_posterior_by_quadrature(key):
    x, y = X[:20] / 30, Y[:20] - X[:20] @ np.linalg.lstsq(DESIGN, Y)[0][:12]  # A funnel.
    posterior = fit(layer, x, y, method=KRON, model_kwargs={"is_hierarchical": True})
    logs = np.linspace(-5, 3, 200)
    marginals = (np.exp(2 * s) * x @ x.T + 1 + 0.25 * np.eye(20) for s in logs)
    density = [stats.multivariate_normal(cov=c).logpdf(y.T).sum() for c in marginals]
    weights = np.exp(density - np.max(density) - logs**2 / 2)
    mean = np.average(logs, weights=weights)
    variance = np.average((logs - mean) ** 2, weights=weights)
    found = np.log(posterior.sample(key, 400)["scale"])
    assert found.mean() == pytest.approx(mean, abs=0.6 * variance**0.5)
    assert found.var() == pytest.approx(variance, rel=0.3)


def test_standardised_coordinates_keep_a_tempered_density(key):
    options = {"model_kwargs": {"is_hierarchical": True}, "temper": "posterior"}
    target = bnn.Target.from_model(layer, X[:5], Y[:5], temperature=0.5, **options)
    assert standardized.sites_with_latent_scales(target) == ("w",)
    coordinates = target.init(key) | {"scale": np.float32(0.7)}
    position = coordinates | {"w": np.exp(0.7) * coordinates["w"]}
    found = jax.jit(lambda x: standardized.energy(target, ("w",), x, None))(coordinates)
    np.testing.assert_allclose(found, jax.jit(target.energy)(position) - 120 * 0.7, rtol=1e-5)


def test_options_that_it_would_ignore_are_refused():
    with pytest.raises(ValueError, match="steps of one size"):
        methods.sghmc(precondition="kron", cyclical=True)
