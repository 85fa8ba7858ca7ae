"""Methods on a density that is NaN outside a ball, and samplers from a huge first step."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import SAMPLERS, codes, fit, linear, regression_data

import numpyro_bnn as bnn


def ball(radius):
    w = numpyro.sample("w", dist.Normal().expand([3]).to_event(1))
    numpyro.factor("wall", 0 * jnp.sqrt(radius**2 - w @ w))


# As in the contract suite, the less common samplers run with the slow tests.
COMMON = ("nuts", "mclmc", "sgld", "sghmc")


@pytest.mark.parametrize(
    "method", [pytest.param(x, marks=() if x in COMMON else pytest.mark.slow) for x in SAMPLERS]
)
def test_a_wall_is_counted_and_the_chain_goes_on(method, key):
    posterior = fit(ball, 2.5, method=method)
    squares = np.sum(posterior.distribution.pooled**2, axis=1)
    assert squares.max() <= 2.5**2
    free = np.random.default_rng(0).chisquare(3, 100_000)
    found = codes(posterior, key)
    assert "divergences" in found
    assert "frozen_chain" not in found
    assert squares.mean() == pytest.approx(free[free < 2.5**2].mean(), rel=0.2)


@pytest.mark.parametrize("factory", [bnn.methods.sgld, bnn.methods.sghmc, bnn.methods.mclmc])
def test_a_huge_step_recovers_and_is_reported(factory, key):
    method = factory(step_size=1e4, num_steps=4000, num_warmup=0, num_chains=1)
    posterior = fit(linear, *regression_data(8), method=method)
    late = posterior.distribution.pooled[250:]
    assert np.abs(late).max() < 100
    assert late.std(axis=0).min() > 0.01
    assert "divergences" in codes(posterior, key)


@pytest.mark.slow
@pytest.mark.parametrize("as_members", [False, True])
def test_fit_warns_of_a_variational_run_that_skips_its_steps(as_members):
    method = bnn.methods.ivon(num_steps=500)
    method = bnn.methods.ensemble(method, num_members=2) if as_members else method
    with pytest.warns(UserWarning, match="steps had a gradient that was not finite"):
        fit(ball, 1.0, method=method)
