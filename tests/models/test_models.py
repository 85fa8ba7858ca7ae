"""The ready-made models as NumPyro models and as pytrees."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_likelihood
from scipy import special, stats

from numpyro_bnn.models import classification, regression
from numpyro_bnn.nn import priors

RNG = np.random.default_rng(0)
X = 50 + 10 * RNG.normal(size=(40, 2))
Y = 1000 + X @ [3.0, -2.0] + 2 * RNG.normal(size=40)
Z = (X - X.mean(0)) / X.std(0)
KEY = jax.random.key(0)


def pointwise(model, values, x, y):
    return jax.jit(lambda x, y: log_likelihood(model, values, x, y, batch_ndims=0)["y"])(x, y)


@pytest.mark.parametrize("noise", ["constant", "heteroscedastic", "student_t"])
@pytest.mark.parametrize("y", [Y, np.stack([Y, -Y / 100], axis=1)], ids=["one", "two"])
def test_regression_likelihood_is_in_the_users_units(noise, y):
    columns = y.reshape(40, -1)
    width = columns.shape[1]
    w = RNG.normal(size=(2, 2 * width if noise == "heteroscedastic" else width))
    per_output = np.ones(y.shape[1:])
    values = {"net.0.w": w, "net.0.b": w[0], "noise": per_output / 2, "df": 5 * per_output}
    f = Z @ w + w[0]
    relative = np.logaddexp(0, f[:, width:]) if noise == "heteroscedastic" else 0.5
    loc, scale = y.mean(0) + y.std(0) * f[:, :width], y.std(0) * (0.001 + relative)
    family = stats.t(5, loc, scale) if noise == "student_t" else stats.norm(loc, scale)
    got = pointwise(regression(X, y, hidden=(), noise=noise), values, X, y)
    np.testing.assert_allclose(got, family.logpdf(columns).sum(1), rtol=2e-3, atol=2e-3)


def test_traced_labels_are_translated():
    indices, w = np.arange(40) % 3, RNG.normal(size=(2, 3))
    model = classification(X, indices + 1, hidden=())
    values = {"net.0.w": w, "net.0.b": w[0]}
    expected = special.log_softmax(Z @ w + w[0], axis=1)[np.arange(40), indices]
    got = pointwise(model, values, X, np.where(np.arange(40) == 7, 0, indices + 1)[:, None])
    np.testing.assert_array_equal(np.isfinite(got), np.arange(40) != 7)
    np.testing.assert_allclose(np.delete(got, 7), np.delete(expected, 7), atol=1e-4)
    with pytest.raises(ValueError, match="y is a traced array"):
        pointwise(classification(X, list("abcd") * 10), {}, X, indices)


def test_a_constant_target_has_a_proper_likelihood():
    y = np.full(40, 7.1)
    values = {"net.0.w": np.zeros((2, 2)), "net.0.b": np.array([0.0, -100.0])}
    got = pointwise(regression(X, y, hidden=()), values, X, y)
    np.testing.assert_allclose(got, stats.norm(0, 0.001).logpdf(0), rtol=1e-4)


def test_sites_name_their_axes():
    def dims(model):
        found = {}

        def run():
            for name, site in handlers.trace(handlers.seed(model, 0)).get_trace(X).items():
                found[name] = site.get("infer", {}).get("dims")

        jax.eval_shape(run)
        return found

    found = dims(regression(X, X, hidden=[3], noise="student_t", prior={0: priors.ARD()}))
    assert found["net.0.w"] == ("feature", "net.0.out")
    assert found["net.0.w_scale"] == ("feature",)
    assert found["net.1.b"] == found["noise"] == found["df"] == found["y"] == ("output",)
    assert dims(classification(X, Y > 1050, hidden=()))["net.0.w"] == ("feature", "class")


@pytest.mark.parametrize("build", [regression, lambda x, y, **o: classification(x, y > 1050, **o)])
def test_new_data_and_prior_scales_need_no_new_compile(build):
    def model(x, scale):
        prior = {0: priors.Gaussian(scale), "1.w": dist.Normal(0.0, scale)}
        return build(x, Y + scale, hidden=[3], prior=prior)

    first, second = model(X, 1), model(X + 1e6, 2.0)
    assert len({first, second}) == 2
    assert len({jax.tree.structure(first), jax.tree.structure(second)}) == 1
    traces = []

    @jax.jit
    def trace(model):
        traces.append(handlers.seed(model.forward, 0)(Z))

    trace(first)
    trace(second)
    assert len(traces) == 1


def test_stock_mcmc_and_predictive_on_data_frames():
    x, y = pd.DataFrame(X, columns=["a", "b"]), pd.Series(Y)
    model = regression(x, y, hidden=(), noise="constant")
    kernel = NUTS(model, init_strategy=init_to_feasible)
    mcmc = MCMC(kernel, num_warmup=200, num_samples=400, progress_bar=False)

    @jax.jit
    def sample():
        mcmc.run(KEY, x, y)
        return mcmc.get_samples(), Predictive(model, mcmc.get_samples())(KEY, x[["b", "a"]])["y"]

    draws, predictions = jax.device_get(sample())
    design = np.column_stack([X, np.ones(40)])
    least_squares = design @ np.linalg.lstsq(design, Y)[0]
    np.testing.assert_allclose(predictions.mean(0), least_squares, atol=0.6)
    assert draws["noise_scale"].mean() == pytest.approx(np.std(Y - least_squares), rel=0.2)


def test_stock_svi_on_string_labels():
    y = pd.Series(np.where(np.median(Y) < Y, "high", "low"))
    model = classification(X, y, hidden=())

    @jax.jit
    def predict():
        guide = AutoDelta(model, init_loc_fn=init_to_feasible)
        svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
        params = svi.run(KEY, 300, X, y, progress_bar=False).params
        return Predictive(model, guide=guide, params=params, num_samples=200)(KEY, X)["y"].mean(0)

    assert np.mean(model.classes[np.round(predict()).astype(int)] == y) >= 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "normal"}, "noise must be one of"),
        ({"hidden": 50}, "hidden must be a sequence"),
        ({"activation": "swish2"}, "activation must be"),
        ({"prior": {"3": priors.Gaussian()}}, "'3', which matches no parameter of 'net'"),
        ({"prior": 0.5}, "prior must be an instance"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        regression(X, Y, **options)
