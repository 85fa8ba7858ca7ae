"""Kernels and guides under NumPyro's own `MCMC`, `SVI` and `Predictive`."""

import jax
import numpy as np
import numpyro
import pytest
from cases import (
    CASES,
    EMPIRICAL,
    assert_gaussian,
    linear,
    linear_posterior,
    reference_draws,
    regression_data,
)
from contract.answers import assert_linear, problem_of
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

import numpyro_bnn as bnn

pytestmark = pytest.mark.usefixtures("unoptimized")

KERNELS = {
    "nuts": bnn.mcmc.TemperedNUTS,
    "hmc": bnn.mcmc.TemperedHMC,
    "sgld": lambda model, **options: bnn.mcmc.SGLD(model, batch_size=20, **options),
    "sghmc": lambda model, **options: bnn.mcmc.SGHMC(model, batch_size=20, **options),
    "mclmc": bnn.mcmc.MCLMC,
    "parallel_tempering": bnn.mcmc.ParallelTempering,
    "elliptical_slice": bnn.mcmc.EllipticalSlice,
}
GUIDES = {
    "ivon": bnn.vi.AutoIVON,
    "ivon_kron": lambda model, **options: bnn.vi.AutoIVON(model, structure="kron", **options),
    "von": bnn.vi.AutoVON,
    "vogn": bnn.vi.AutoVOGN,
    "ogn": bnn.vi.AutoOGN,
    "gaussian_mixture": bnn.vi.AutoGaussianMixture,
    "mean_field": bnn.vi.AutoMeanField,
    "laplace": bnn.vi.AutoLaplace,
}
X, Y = regression_data()


def run_mcmc(kernel, key, *args, **options):
    mcmc = MCMC(kernel, num_warmup=300, num_samples=1000, progress_bar=False, **options)
    mcmc.run(key, *args)
    return mcmc


def run_svi(guide, key, *args, num_steps=4000, **options):
    svi = SVI(guide.model, guide, guide.optimizer(num_steps), guide.loss())
    return svi, svi.run(key, num_steps, *args, progress_bar=False, **options)


@pytest.mark.parametrize(
    ("name", "chain_method"),
    [(name, how) for name in ("nuts", "sgld") for how in ("sequential", "vectorized", "parallel")]
    + [("hmc", jax.vmap), ("mclmc", "parallel")]
    + [
        pytest.param(name, "vectorized", marks=pytest.mark.slow)
        for name in ("hmc", "sghmc", "mclmc", "parallel_tempering", "elliptical_slice")
    ],
)
def test_chain_methods(name, chain_method, key):
    if chain_method == "parallel" and jax.local_device_count() < 2:
        pytest.skip("needs two devices")
    kernel = KERNELS[name](linear, temperature=4.0, temper="posterior")
    mcmc = run_mcmc(kernel, key, X, Y, num_chains=2, chain_method=chain_method)
    draws = mcmc.get_samples(group_by_chain=True)["w"]
    assert draws.shape == (2, 1000, 3)
    assert not np.allclose(draws[0], draws[1])
    expected = linear_posterior(X, Y, 4.0, "posterior")
    assert_gaussian(mcmc.get_samples()["w"], *expected, name)

    posterior = bnn.Posterior.from_mcmc(mcmc)
    assert (posterior.temperature, posterior.temper) == (4.0, "posterior")
    assert_gaussian(posterior.sample(key, 2000)["w"], *expected, name)


def test_a_second_run_follows_its_data_even_with_traced_arguments():
    key = jax.random.PRNGKey(0)  # A key of the old style.
    mcmc = run_mcmc(KERNELS["sgld"](linear), key, X, Y, jit_model_args=True)
    x, y = regression_data(seed=1)
    mcmc.run(key, x, y=y)
    assert_gaussian(mcmc.get_samples()["w"], *linear_posterior(x, y), "sgld")


def test_warmup_then_run_with_initial_values(key, capsys):
    mcmc = MCMC(bnn.mcmc.TemperedNUTS(linear), num_warmup=300, num_samples=1000, progress_bar=False)
    mcmc.warmup(key, X, Y, init_params={"w": np.zeros(3)})
    mcmc.run(key, X, Y)
    assert_gaussian(mcmc.get_samples()["w"], *linear_posterior(X, Y), "nuts")
    mcmc.print_summary()
    assert "Number of divergences: 0" in capsys.readouterr().out
    with pytest.raises(ValueError, match="init_params"):
        mcmc.warmup(key, X, Y, init_params={"v": np.zeros(3)})


def test_a_kernel_fits_param_sites_and_predictive_uses_them(key):
    case = CASES["param"]
    mcmc = run_mcmc(
        bnn.mcmc.TemperedNUTS(case.model), key, *case.args, num_chains=2, chain_method="vectorized"
    )
    draws = mcmc.get_samples()
    np.testing.assert_allclose(draws["scale"], case.params["scale"], atol=0.02)
    predicted = Predictive(case.model, draws)(key, np.zeros(1))["y"]
    np.testing.assert_allclose(predicted.mean(), case.params["offset"], atol=0.06)


@pytest.mark.parametrize("name", GUIDES)
def test_guides(name, key):
    guide = GUIDES[name](linear, temperature=0.2, batch_size=20)
    svi, result = run_svi(guide, key, X, Y, stable_update=True)
    draws = guide.sample_posterior(key, result.params, sample_shape=(4000,))
    assert_linear(draws["w"], X, Y, name, 0.2)
    predictive = Predictive(
        linear, guide=guide, params=result.params, num_samples=4000, return_sites=["w"]
    )
    assert_linear(predictive(key, X[:3])["w"], X, Y, name, 0.2)
    mean, _ = linear_posterior(X, Y, 0.2)
    np.testing.assert_allclose(guide.median(result.params)["w"], mean, atol=0.01)

    posterior = bnn.Posterior.from_svi(svi, result)
    assert posterior.temperature == 0.2
    assert posterior.target.num_observations == len(X)
    assert_linear(posterior.sample(key, 4000)["w"], X, Y, name, 0.2)
    assert name in EMPIRICAL or bnn.diagnose(posterior, key).ok


@pytest.mark.parametrize("method", ["bayes_binn"])
def test_the_guide_for_binary_weights(method, key):
    problem = problem_of(method)
    x, y = problem.data()
    guide = bnn.vi.AutoBayesBiNN(problem.model, temperature=2.0)
    posterior = bnn.Posterior.from_svi(*run_svi(guide, key, x, y))
    problem.assert_right(posterior, key, x, y, temperature=2.0)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("ivon", "param"),
        pytest.param("ivon", "subsampled", marks=pytest.mark.slow),
        pytest.param("ivon", "scan", marks=pytest.mark.slow),
        ("laplace", "param"),
        pytest.param("laplace", "hierarchical", marks=pytest.mark.slow),
    ],
)
def test_guides_on_model_features(name, feature, key):
    case = CASES[feature]
    posterior = bnn.Posterior.from_svi(*run_svi(GUIDES[name](case.model), key, *case.args))
    draws = posterior.sample(key, 4000)
    for site, expected in reference_draws(feature).items():
        sd = expected.std(0)
        np.testing.assert_allclose((draws[site].mean(0) - expected.mean(0)) / sd, 0, atol=0.3)
        np.testing.assert_allclose(draws[site].std(0) / sd, 1, atol=0.2)
    for site, expected in case.params.items():
        np.testing.assert_allclose(posterior.params[site], expected, atol=0.02)


def test_a_guide_goes_on_from_fitted_params_with_new_data(key):
    guide = bnn.vi.AutoIVON(linear)
    _, first = run_svi(guide, key, X, Y)
    x, y = regression_data(30, seed=1)
    posterior = bnn.Posterior.from_svi(*run_svi(guide, key, x, y, init_params=first.params))
    assert posterior.target.num_observations == 30
    assert_gaussian(posterior.sample(key, 4000)["w"], *linear_posterior(x, y), "ivon")


def test_the_elbo_of_an_exact_guide_is_the_evidence(key):
    guide = bnn.vi.AutoLaplace(linear)
    svi, result = run_svi(guide, key, X, Y)
    elbo = -Trace_ELBO().loss(key, result.params, linear, guide, X, Y)
    np.testing.assert_allclose(elbo, bnn.Posterior.from_svi(svi, result).log_evidence, atol=1e-2)


@pytest.mark.parametrize("name", ["ivon", "laplace"])
def test_a_wrong_pairing_is_an_error(name, key):
    guide, other = GUIDES[name](linear), autoguide.AutoNormal(linear)
    adam, tempered = numpyro.optim.Adam(0.01), bnn.handlers.temper(linear, 2.0)
    for svi, message in [
        (SVI(linear, guide, adam, guide.loss()), "own optimiser"),
        (SVI(linear, guide, adam, Trace_ELBO()), "own loss"),
        (SVI(linear, guide, guide.optimizer(5), Trace_ELBO()), "own loss"),
        (SVI(linear, other, guide.optimizer(5), Trace_ELBO()), "it is the guide"),
        (SVI(linear, other, adam, guide.loss()), "it is the guide"),
        (SVI(tempered, guide, guide.optimizer(5), guide.loss()), "same model"),
    ]:
        with pytest.raises(ValueError, match=message):
            svi.run(key, 5, X, Y, progress_bar=False)


def test_from_a_stock_kernel(key):
    mcmc = run_mcmc(NUTS(bnn.handlers.temper(linear, 4.0)), key, X, Y)
    posterior = bnn.Posterior.from_mcmc(mcmc, X, Y)
    assert posterior.temperature == 4.0
    assert_gaussian(posterior.sample(key, 1000)["w"], *linear_posterior(X, Y, 4.0), "nuts")
    assert bnn.diagnose(posterior, key).ok
    with pytest.raises(ValueError, match="Pass the arguments"):
        bnn.Posterior.from_mcmc(mcmc)
    with pytest.raises(ValueError, match="labels included"):
        bnn.Posterior.from_mcmc(mcmc, X)


def test_from_a_stock_guide_keeps_its_params_and_is_checked(key):
    case = CASES["param"]
    schedule = numpyro.optim.Adam(lambda step: 0.05 * 0.998**step)
    svi = SVI(case.model, autoguide.AutoNormal(case.model), schedule, Trace_ELBO(8))
    result = svi.run(key, 3000, *case.args, progress_bar=False)
    posterior = bnn.Posterior.from_svi(svi, result, *case.args)
    prediction = posterior.predict(key, np.zeros(1))
    np.testing.assert_allclose(prediction.mean, case.params["offset"], atol=0.02)
    np.testing.assert_allclose(prediction.std, case.params["scale"], atol=0.02)
    assert bnn.diagnose(posterior, key).ok

    early = svi.run(key, 5, *case.args, progress_bar=False)
    assert not bnn.diagnose(bnn.Posterior.from_svi(svi, early, *case.args), key).ok
