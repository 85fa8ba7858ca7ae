"""The paths that only large models take, on a posterior that is known in closed form."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import fit

import numpyro_bnn as bnn

WIDTH = 21_000
SCALES = np.geomspace(0.01, 3, WIDTH)


def means(y):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([WIDTH]).to_event(1))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", dist.Normal(w, SCALES).to_event(1), obs=y)


@pytest.mark.parametrize(
    "method",
    [
        bnn.methods.sgld(num_steps=3000, num_chains=1, num_samples=100),
        pytest.param(
            bnn.methods.sghmc(num_steps=3000, num_chains=1, num_samples=100, precondition="value"),
            marks=pytest.mark.slow,
        ),
        bnn.methods.ivon(num_steps=3000),
        bnn.methods.laplace(num_steps=600),
    ],
    ids=lambda method: method.name,
)
def test_many_weights(method, key):
    rng = np.random.default_rng(0)
    y = rng.normal(size=WIDTH) + SCALES * rng.normal(size=(8, WIDTH))
    precision = 1 + 8 / SCALES**2
    # All the noise of batches of so few rows lies in 7 directions, which would stall SGLD.
    is_chain = method.name in ("sgld", "sghmc")
    posterior = fit(means, y, method=method, batch_size=None if is_chain else 4)
    if is_chain:
        heat = posterior.sample_stats["configurational_temperature"]
        assert np.mean(heat) == pytest.approx(1, abs=0.05)
    standardized = (
        posterior.sample(key, 100)["w"] - y.sum(0) / SCALES**2 / precision
    ) * precision**0.5
    for part in np.split(np.asarray(standardized), 3, axis=1):
        assert np.mean(part**2) == pytest.approx(1, abs=0.15)
