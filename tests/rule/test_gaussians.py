"""VON and mixtures on targets that are not Gaussian, and posteriors of a loss."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.optimize
from cases import fit
from scipy.stats import norm

import numpyro_bnn as bnn

MEANS, WEIGHTS = np.array([[-4.0, 1.0], [3.0, -2.0]]), np.array([0.25, 0.75])
COVARIANCES = np.array([[[0.5, 0.3], [0.3, 0.4]], [[0.1, -0.05], [-0.05, 0.3]]])


def bimodal():
    w = numpyro.sample("w", dist.Normal(0, 5).expand([2]).to_event(1))
    each = dist.MultivariateNormal(MEANS, COVARIANCES).log_prob(w)
    numpyro.factor("modes", jax.nn.logsumexp(each, b=WEIGHTS) + w @ w / 50)


@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_finds_both_modes_and_their_weights(seed, key):
    posterior = fit(bimodal, method=bnn.methods.gaussian_mixture(), seed=seed)
    draws = np.asarray(posterior.sample(key, 20_000)["w"])
    for mode, part in enumerate((draws[draws[:, 0] < 0], draws[draws[:, 0] > 0])):
        assert len(part) / len(draws) == pytest.approx(WEIGHTS[mode], abs=0.015)
        np.testing.assert_allclose(part.mean(0), MEANS[mode], atol=0.04)
        np.testing.assert_allclose(np.cov(part.T), COVARIANCES[mode], atol=0.03)
    assert bnn.diagnose(posterior, key).ok


def test_von_stays_positive_definite_where_the_hessian_is_not():
    def model():
        w = numpyro.sample("w", dist.Normal(0, 1).expand([3]).to_event(1))
        numpyro.factor("ring", -5 * (w @ w - 9) ** 2)

    for num_steps in (1, 2, 5, 50):
        held = fit(
            model, method=bnn.methods.von(num_steps=num_steps, learning_rate=1.0)
        ).distribution
        assert np.linalg.eigvalsh(np.asarray(held.covariance(), float)).min() > 0
    assert np.linalg.norm(held.mean) == pytest.approx(3, abs=0.3)


VALUES = np.random.default_rng(0).standard_cauchy(40)


def median(values):
    w = numpyro.sample("w", dist.Normal(0, 3))
    with numpyro.plate("data", len(values)):
        numpyro.factor("loss", -jnp.abs(values - w))


@pytest.mark.parametrize("method", ["von", "ivon", "mean_field", "vogn"])
def test_the_posterior_of_a_loss_with_kinks(method):
    def loss(p):
        offsets, sd = VALUES - p[0], np.exp(p[1])
        expected = offsets * (2 * norm.cdf(offsets / sd) - 1) + 2 * sd * norm.pdf(offsets / sd)
        return expected.sum() / 2 + (p[0] ** 2 + sd**2) / 18 - p[1]

    mean, log_sd = scipy.optimize.minimize(loss, [0, 0]).x
    if method == "vogn":  # Each row's gradient is 1 or -1.
        log_sd = -np.log(40 / 2 + 1 / 9) / 2
    posterior = fit(median, VALUES, method=method, likelihood="loss", temperature=2.0)
    draws = posterior.sample(jax.random.key(0), 8000)["w"]
    np.testing.assert_allclose([draws.mean(), np.log(draws.std())], [mean, log_sd], atol=0.06)
