"""A few chosen draws predict as the whole posterior does."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import NOISE, fit, linear, linear_posterior, regression_data
from scipy.special import rel_entr, softmax

import numpyro_bnn as bnn


def test_chosen_draws_keep_the_mean_and_spread_far_better_than_random_ones(key, tmp_path):
    (x, y), new = regression_data(8), regression_data(50, seed=1)[0]
    mean, precision = linear_posterior(x, y)
    draws = np.random.default_rng(0).multivariate_normal(mean, np.linalg.inv(precision), (2, 500))
    posterior = bnn.Posterior(bnn.Target.from_model(linear, x, y), bnn.Draws(draws.astype("f")))
    spread = np.sqrt(np.einsum("ni,ij,nj->n", new, np.linalg.inv(precision), new))

    bnn.save(posterior.thin(key), tmp_path / "few")
    thinned = bnn.load(tmp_path / "few", linear)
    found = thinned.predict(key, new)
    assert found.num_samples <= 32
    assert "that was thinned" in bnn.diagnose(thinned, key).problems[0].advice
    assert (
        np.sqrt(np.mean(((found.mean - new @ mean) / spread) ** 2)) < 0.5 / found.num_samples**0.5
    )
    np.testing.assert_allclose(found.epistemic_std, spread, rtol=0.2)
    np.testing.assert_allclose(found.std, np.hypot(spread, NOISE), rtol=0.15)
    assert posterior.thin(key, new, num_samples=5).distribution.values.shape == (1, 5, 3)


def test_chosen_networks_keep_the_class_probabilities_of_new_rows(key):
    def model(x, y=None):
        logits = bnn.nn.mlp("net", x, [4, 3], activation="tanh")
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(2, 100, 2))
    target = bnn.Target.from_model(model, x, rng.integers(3, size=100))
    draws = rng.normal(rng.normal(size=target.layout.size), 0.4, (1000, target.layout.size))

    def probs(vectors):
        def one(w):
            return np.tanh(new @ w["net.0.w"] + w["net.0.b"]) @ w["net.1.w"] + w["net.1.b"]

        return softmax([one(target.layout.unravel(vector)) for vector in vectors], axis=-1)

    def divergence(part):
        return rel_entr(whole.mean(axis=0), part.mean(axis=0)).sum(axis=-1).mean()

    thinned = bnn.Posterior(target, bnn.Draws(draws[None].astype("f"))).thin(key)
    whole, few = probs(draws), probs(np.asarray(thinned.distribution.values[0]))
    at_random = np.mean([divergence(rng.permutation(whole)[: len(few)]) for _ in range(20)])
    assert len(few) <= 64 and divergence(few) < min(0.003, at_random / 3)
    assert few.var(axis=0).mean() == pytest.approx(whole.var(axis=0).mean(), rel=0.15)
    np.testing.assert_allclose(thinned.predict(key, new).probs, few.mean(axis=0), atol=1e-5)


def test_linearised_draws_are_not_thinned(key):
    with pytest.raises(ValueError, match="lower `num_samples`"):
        fit(linear, *regression_data(), method="laplace").thin(key)
