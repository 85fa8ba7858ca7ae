"""Quantiles and scores of mixtures of counts, against sums of SciPy's probabilities."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_bnn._src.posterior.evaluation import counts, parts

RNG = np.random.default_rng(0)
MEANS = (np.array([0.01, 0.7, 6.0, 90.0, 300.0]) * RNG.lognormal(0, 0.2, (7, 5))).astype("f")
SIZES, GATES = RNG.uniform(0.8, 5, (7, 1)).astype("f"), RNG.uniform(0, 0.4, (7, 1)).astype("f")
LARGE = (np.array([900.0, 2e4]) * RNG.lognormal(0, 0.01, (7, 2))).astype("f")
GRID, LEVELS = np.arange(30_000)[:, None, None], np.array([0.001, 0.05, 0.5, 0.95])


def hurdle():
    inner = stats.poisson.cdf(GRID, MEANS)
    return GATES + (1 - GATES) * (inner - inner[0]) / (1 - inner[0])


CASES = {
    "poisson": (dist.Poisson, [MEANS], lambda: stats.poisson.cdf(GRID, MEANS)),
    "large": (dist.Poisson, [LARGE], lambda: stats.poisson.cdf(GRID, LARGE)),
    "negative_binomial": (
        dist.NegativeBinomial2,
        [MEANS, SIZES[:, 0]],
        lambda: stats.nbinom.cdf(GRID, SIZES, SIZES / (SIZES + MEANS.astype(float))),
    ),
    "zero_inflated": (
        dist.ZeroInflatedPoisson,
        [GATES[:, 0], MEANS],
        lambda: GATES + (1 - GATES) * stats.poisson.cdf(GRID, MEANS),
    ),
    "hurdle": (dist.HurdlePoisson, [GATES[:, 0], MEANS], hurdle),
}


@pytest.mark.parametrize("name", CASES)
def test_the_recursion_gives_exact_quantiles_and_scores(name):
    family, parameters, cdf = CASES[name]
    stacked, cdf = jax.jit(jax.vmap(family))(*parameters), cdf().mean(axis=1)
    expected = (cdf < LEVELS[:, None, None]).sum(axis=1)
    np.testing.assert_array_equal(counts.quantiles(stacked, cdf.shape[1:], LEVELS), expected)
    for y in (0 * expected[0], expected[2], 500 + expected[3]):
        score = np.sum((cdf - (y <= GRID[:, 0])) ** 2, axis=0)
        np.testing.assert_allclose(counts.crps(stacked, y)[0], score, rtol=1e-3, atol=1e-8)


def test_an_entry_too_wide_for_it_is_still_inverted():
    means = np.array([[3.0, 1e5], [4.0, 2e5]], "f")
    stacked = jax.vmap(dist.NegativeBinomial2)(means, np.array([2.0, 2.0], "f"))
    assert np.isnan(counts.quantiles(stacked, (2,), LEVELS)[0]).tolist() == [False, True]
    found = parts.quantiles(stacked, (2,), LEVELS)[:, None]
    here, before = (
        stats.nbinom.cdf(x, 2, 2 / (2.0 + means.astype(float))).mean(1) for x in (found, found - 1)
    )
    assert np.all((before - 1e-6 < LEVELS[:, None]) & (LEVELS[:, None] <= here + 1e-6))


def test_a_subclass_keeps_its_own_distribution_function():
    class FromOne(dist.Poisson):
        def cdf(self, value):
            return (value >= 1) * super().cdf(jax.numpy.maximum(value - 1, 0))

    found = parts.quantiles(jax.vmap(FromOne)(np.full((2, 1), 6.0, "f")), (1,), LEVELS)
    np.testing.assert_array_equal(found[:, 0], stats.poisson.ppf(LEVELS, 6.0, loc=1))
