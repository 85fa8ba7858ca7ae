"""What every method promises, beyond the right posterior."""

import gc

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import (
    METHODS,
    MINIBATCH,
    OTHERS,
    assert_gaussian,
    each,
    fit,
    linear,
    linear_posterior,
    regression_data,
)
from contract.answers import problem_of
from numpyro.infer import Predictive

import numpyro_bnn as bnn

every_method = each(METHODS)


@every_method
def test_same_key_same_result_with_or_without_a_progress_bar(method, key, capsys):
    problem = problem_of(method)
    model, (x, y) = problem.model, problem.data()
    quiet = fit(model, x, y, method=method).sample(key, 4000)["w"]
    assert capsys.readouterr().err == ""
    loud = bnn.fit(model, key, x, y, method=METHODS[method]).sample(key, 4000)["w"]
    assert "100%" in capsys.readouterr().err
    np.testing.assert_array_equal(quiet, loud)


@pytest.fixture
def only_new_garbage():
    """Keeps `gc.collect` from visiting the millions of objects that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


@every_method
@pytest.mark.usefixtures("only_new_garbage")
def test_refits_and_temperatures_share_one_compile(method, key, compiles):
    problem = problem_of(method)

    def cycle(seed, temperature):
        x, y = problem.data(seed)
        posterior = fit(problem.model, x, y, method=method, seed=seed, temperature=temperature)
        prediction = posterior.predict(key, x)
        if method in OTHERS:
            problem.assert_right(posterior, key, x, y, temperature=temperature)
            return
        mean, precision = linear_posterior(x, y, temperature)
        spread = np.sqrt(np.einsum("ni,ij,nj->n", x, np.linalg.inv(precision), x))
        spread = np.maximum(spread, prediction.epistemic_std)  # The mean is that of 1,000 draws.
        np.testing.assert_allclose((prediction.mean - x @ mean) / spread, 0, atol=0.25)

    cycle(0, 1.0)
    gc.collect()
    compiles.clear()
    arrays = len(jax.live_arrays())
    for seed in range(1, 51 if method == "ivon" else 3):
        cycle(seed, 0.5 + seed % 3)
    gc.collect()
    assert compiles == []
    assert len(jax.live_arrays()) <= arrays


@each(METHODS, core=True)
def test_predictions(method, key):
    problem = problem_of(method)
    new = problem.data(seed=1)[0][:8]
    posterior = fit(problem.model, *problem.data(), method=method)
    prediction = posterior.predict(key, new)

    draws = posterior.sample(key, 4000)
    stock = Predictive(problem.model, draws)(key, new)["y"]
    given = problem.likelihood(np.asarray(draws["w"], float), new)
    # The noise of a class differs from draw to draw, and a rare class is seldom drawn.
    atol = 0.03 if method == "pac_bayes" else 0
    np.testing.assert_allclose(prediction.std, np.std(stock, 0), 0.1, atol)
    aleatoric = prediction.std**2 - prediction.epistemic_std**2
    np.testing.assert_allclose(aleatoric, given.var().mean(0), 1e-3, atol / 3)
    np.testing.assert_allclose(prediction.epistemic_std, given.mean().std(0), 0.1, max(atol, 1e-3))

    found = posterior.predictor(key)(new)
    np.testing.assert_allclose(
        [found.mean, found.std], [prediction.mean, prediction.std], 1e-3, 1e-5
    )

    with_labels = posterior.predict(key, new, np.full(8, np.nan))
    np.testing.assert_array_equal(with_labels.mean, prediction.mean)
    assert np.isfinite(with_labels.sample(key)).all()
    np.testing.assert_allclose(
        posterior.predict(key, new[5:2:-1]).std, prediction.std[5:2:-1], 1e-4
    )


@every_method
def test_bad_data_is_refused_by_its_row_before_any_compile(method, key, compiles):
    problem = problem_of(method)
    x, y = problem.data()
    x[5, 1] = np.nan
    compiles.clear()
    with pytest.raises(ValueError, match="`x` is NaN or infinite in row 5"):
        bnn.fit(problem.model, key, x, y, method=METHODS[method])
    assert compiles == []


def discrete(y):
    with numpyro.plate("data", len(y)):
        switch = numpyro.sample("switch", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(switch, 1), obs=y)


def counted(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("count", dist.Poisson(3.0)), 1), obs=y)


def stateful(y):
    numpyro.primitives.mutable("statistics", {"mean": 0.0})
    numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal()), 1), obs=y)


def per_row(y):
    with numpyro.plate("data", len(y)):
        effect = numpyro.sample("effect", dist.Normal())
        numpyro.sample("y", dist.Normal(effect, 1), obs=y)


def per_row_subsampled(y):
    with numpyro.plate("data", len(y), subsample_size=4) as rows:
        effect = numpyro.sample("effect", dist.Normal())
        numpyro.sample("y", dist.Normal(effect, 1), obs=y[rows])


@every_method
@pytest.mark.parametrize(("model", "site"), [(discrete, "switch"), (stateful, "statistics")])
def test_refuses_by_name_before_any_compile(method, model, site, key, compiles):
    if method in ("mean_field", "bayes_binn"):  # They take a Bernoulli site, but not a count.
        model, site = (counted, "count") if model is discrete else (model, site)
    compiles.clear()
    with pytest.raises(ValueError, match=site):
        bnn.fit(model, key, np.zeros(10), method=METHODS[method])
    assert compiles == []


@each([name for name in MINIBATCH if name != "mean_field"])
@pytest.mark.parametrize(("model", "batch_size"), [(per_row, 4), (per_row_subsampled, None)])
def test_minibatches_refuse_per_row_latents(method, model, batch_size, key, compiles):
    compiles.clear()
    with pytest.raises(ValueError, match="'effect' has a latent value for each row"):
        bnn.fit(model, key, np.zeros(10), method=METHODS[method], batch_size=batch_size)
    assert compiles == []


def test_full_batch_methods_take_per_row_latents(key):
    y = np.linspace(-2, 2, 10)
    posterior = fit(per_row_subsampled, y, method="nuts")
    assert_gaussian(posterior.sample(key, 2000)["effect"], y / 2, 2 * np.eye(10), "nuts")


@pytest.mark.parametrize("method", ["sgld", "ivon", "laplace", "nuts", "von"])
def test_float64_is_respected(method, key):
    x, y = regression_data(8)
    with jax.enable_x64():
        posterior = fit(linear, x, y, method=method, batch_size=4)
        draws = posterior.sample(key, 4000)["w"]
        assert draws.dtype == posterior.predict(key, x).mean.dtype == np.float64
    assert_gaussian(draws, *linear_posterior(x, y), method)
