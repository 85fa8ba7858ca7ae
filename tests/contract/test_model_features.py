"""Every method against every feature of a NumPyro model."""

import jax
import numpy as np
import pytest
from cases import CASES, METHODS, MINIBATCH, fit, reference_draws

import numpyro_bnn as bnn

# Minibatch methods get minibatches wherever a model has rows to split.
BATCH_SIZES = {name: 16 for name in CASES if name not in ("scan", "subsampled")}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_matches_stock_nuts(name, method, key):
    case = CASES[name]
    batch_size = BATCH_SIZES.get(name) if method in MINIBATCH else None
    posterior = fit(case.model, *case.args, method=method, batch_size=batch_size)
    draws = jax.device_get(posterior.sample(key, 4000))

    # These posteriors are nearly uncorrelated, so mean-field methods are held to them too. A mode
    # of a skewed posterior is not its mean.
    mean_tol = {"map": 0.5, "laplace": 0.3, "laplace_diag": 0.3}.get(method, 0.2)
    for site, expected in reference_draws(name).items():
        sd = expected.std(0)
        offset = (draws[site].mean(0) - expected.mean(0)) / sd
        np.testing.assert_allclose(offset, 0, atol=mean_tol, err_msg=site)
        np.testing.assert_allclose(draws[site].std(0) / sd, method != "map", atol=0.2, err_msg=site)
    for site, expected in case.params.items():
        np.testing.assert_allclose(posterior.params[site], expected, atol=0.02)
        np.testing.assert_allclose(draws[site], expected, atol=0.02)

    report = bnn.diagnose(posterior, key)
    assert report.ok, report
