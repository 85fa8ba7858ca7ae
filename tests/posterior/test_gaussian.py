"""Each structure against SciPy."""

import numpy as np
import pytest
import scipy.stats

from numpyro_bnn.linalg import Dense, Diagonal, Gaussian

SD = np.array([0.01, 1.0, 30.0])
CORRELATED = (0.9 + 0.1 * np.eye(3)) * np.outer(SD, SD)


@pytest.mark.parametrize(
    ("structure", "covariance"),
    [
        (Diagonal(SD**-2), np.diag(SD**2)),
        (Dense(np.linalg.cholesky(np.linalg.inv(CORRELATED))), CORRELATED),
    ],
)
def test_draws_and_densities_match_the_stated_covariance(structure, covariance, key):
    mean = np.array([1.0, -2.0, 3.0])
    gaussian, reference = (
        Gaussian(mean, structure),
        scipy.stats.multivariate_normal(mean, covariance),
    )
    draws = np.asarray(gaussian.sample(key, 20_000), float)
    np.testing.assert_allclose((np.cov(draws.T) - covariance) / np.outer(SD, SD), 0, atol=0.03)
    np.testing.assert_allclose((draws.mean(0) - mean) / SD, 0, atol=0.03)
    np.testing.assert_allclose(gaussian.covariance(), covariance, rtol=1e-4)
    np.testing.assert_allclose(gaussian.variance(), SD**2, rtol=1e-4)
    np.testing.assert_allclose(gaussian.log_prob(draws[:5]), reference.logpdf(draws[:5]), atol=1e-3)
    np.testing.assert_allclose(gaussian.entropy(), reference.entropy(), atol=1e-4)
