"""Warnings of calls that leave out what a fit needs or was given."""

import functools
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import fit
from numpyro.contrib.control_flow import scan

X = np.random.default_rng(0).normal(size=20)


@pytest.fixture(autouse=True)
def _warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def line(x, y=None, noise=0.5, width=1.0, center=None):
    slope = numpyro.sample("slope", dist.Normal(0, width))
    center = x.mean() if center == "own" else 0.0
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(slope * (x - center), noise), obs=y)


@functools.cache
def fitted(**kwargs):
    return fit(line, X, 2 * X, method="laplace", model_kwargs=kwargs)


def test_a_default_in_the_place_of_an_argument_of_the_fit(key):
    posterior = fitted(noise=3.0, width=2.0)
    with pytest.warns(UserWarning, match="The fit was given `noise`, but"):
        posterior.predict(key, X)
    assert posterior.predict(key, X, model_kwargs={"noise": 3.0}).std.min() >= 3
    fitted(noise=0.5, width=2.0).predict(key, X)  # Neither changes the prediction.


def test_a_prediction_that_depends_on_the_other_rows(key):
    posterior, kwargs = fitted(center="own"), {"center": "own"}
    posterior.predict(key, X, model_kwargs=kwargs)
    with pytest.warns(UserWarning, match="depends on the other rows.*mean over the rows"):
        posterior.predict(key, X + 1, model_kwargs=kwargs)
    fitted(noise=0.5, width=2.0).predict(key, X + 1)


def test_a_fit_without_its_targets():
    with pytest.warns(UserWarning, match="no observed site.*such as 'y'"):
        fit(line, X[:3], method="map")


def test_a_history_that_is_discarded_and_the_advice_to_forecast(key):
    def model(y, future=0):
        def step(last, _):
            value = numpyro.sample("y", dist.Normal(phi * last, 0.1))
            return value, value

        phi = numpyro.sample("phi", dist.Normal(0.9, 0.001))
        with numpyro.handlers.condition(data={"y": y[1:]}):
            scan(step, y[0], None, length=len(y) - 1 + future)

    y = np.linspace(0, 3, 10, dtype="f4")
    posterior = fit(model, y, method="laplace")
    with pytest.warns(UserWarning, match="history that it was given is discarded"):
        posterior.predict(key, y, model_kwargs={"future": 1})
    found = posterior.forecast(key, y, model_kwargs={"future": 1}).mean
    assert found == pytest.approx([2.7], abs=0.03)
