"""A few chosen draws predict as the whole posterior does."""

import numpy as np
import pytest
from cases import NOISE, fit, linear, linear_posterior, regression_data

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


def test_linearised_draws_are_not_thinned(key):
    with pytest.raises(ValueError, match="lower `num_samples`"):
        fit(linear, *regression_data(), method="laplace").thin(key)
