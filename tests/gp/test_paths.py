"""A predictor's draws of a GP are whole functions, with the covariance of the closed form."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import fit
from gp_cases import NOISE, X_NEW, X, Y, conditional

import numpyro_bnn as bnn
from numpyro_bnn.gp import kernels

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
PLANE, NEW = RNG.uniform(-2, 2, (25, 2)), RNG.uniform(-2.5, 2.5, (6, 2))
NEW[1] = NEW[0] + 0.2
KERNELS = {
    "sum": 0.5 * kernels.Matern32([0.7, 2.0]) + kernels.Linear(0.3).on_columns(0),
    "rbf": kernels.RBF(1.5),
    "matern12": kernels.Matern12(1.0, 2.0),
    "matern52": kernels.Matern52(3.0),
    "rational_quadratic": kernels.RationalQuadratic(0.8, 1.0, 0.7),
    "product": kernels.Periodic([1.0, 2.0], period=[1.5, 3.0]) * kernels.RBF(4.0),
    "spectral": kernels.SpectralMixture([1.0, 0.3], [[0.2, 0.0], [0.5, 0.3]], [2.0, 1.0]),
    "no_spectrum": kernels.ArcSine(),
}


def at(model, x, y, *values, **options):
    """The posterior whose draws are the given unconstrained values."""
    draws = bnn.Draws(np.array(values or [[]], np.float32)[None])
    return bnn.Posterior(bnn.Target.from_model(model, x, y), draws, **options)


def assert_draws_have(draws, mean, covariance, tolerance):
    """In every direction, so that a difference of close rows is right too."""
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=0.07)
    np.testing.assert_allclose(np.cov(whitened), np.eye(len(mean)), atol=tolerance)


@pytest.mark.parametrize("shares", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(
    "name", [x if x == "sum" else pytest.param(x, marks=slow) for x in KERNELS]
)
def test_draws_have_the_conditional_covariance(name, shares, key):
    """With little noise, most of that comes from frequencies that the prior seldom has."""
    kernel, y = KERNELS[name], np.sin(PLANE).sum(axis=1)

    def model(x, y=None):
        scale = numpyro.sample("scale", dist.LogNormal())
        bnn.gp.marginal("y", kernel if shares else scale * kernel, x, 0.05, obs=y)

    draws = at(model, PLANE, y, [0.0]).predictor(key, 4000)(NEW).means

    with jax.enable_x64():
        wide = copy.deepcopy(kernel)  # JAX keeps its narrow copies of the arrays that it has seen.
        old, across, new = (np.asarray(wide(*x)) for x in ([PLANE], [PLANE, NEW], [NEW]))
    gain = np.linalg.solve(old + 0.05**2 * np.eye(len(old)), across).T
    assert_draws_have(np.asarray(draws), gain @ y, new - gain @ across, 0.2 if shares else 0.12)


def exact(x, y=None):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal())
    bnn.gp.marginal("y", kernels.RBF(lengthscale, 1.5), x, NOISE, obs=y)


def test_a_draw_is_one_smooth_function_on_any_grid(key):
    predictor = at(exact, X, Y, [np.log(0.8)], kind="point").predictor(key)
    found, (mean, covariance) = predictor(X_NEW), conditional(Y)
    np.testing.assert_allclose(found.mean, mean, atol=1e-4)
    np.testing.assert_allclose(found.epistemic_std**2, np.diag(covariance), rtol=0.25)
    np.testing.assert_allclose(found.std**2, np.diag(covariance) + NOISE**2, rtol=0.25)

    others = predictor(np.array([0.29, 5.0, 0.3, 0.31])).means
    np.testing.assert_allclose(others[:, 2], found.means[:, 4], atol=1e-4)
    slopes = jax.jacfwd(lambda x: predictor(x[None]).means[:, 0])(jnp.array(0.3))
    np.testing.assert_allclose(slopes, (others[:, 3] - others[:, 0]) / 0.02, atol=0.01)


class Brownian(kernels.Kernel):
    def _matrix(self, x1, x2):
        return jnp.minimum(x1[:, :1], x2[:, 0])


@slow
def test_a_kernel_is_not_asked_beyond_its_domain(key):
    def model(x, y=None):
        bnn.gp.marginal("y", Brownian(), x, 0.1, obs=y)

    x, new = np.linspace(0.05, 1, 20), np.array([0.02, 0.33, 0.62, 1.2])
    draws = at(model, x, np.sin(5 * x)).predictor(key, 4000)(new).means
    across = np.minimum.outer(new, x)
    gain = across @ np.linalg.inv(np.minimum.outer(x, x) + 0.1**2 * np.eye(20))
    covariance = np.minimum.outer(new, new) - gain @ across.T
    assert_draws_have(np.asarray(draws), gain @ np.sin(5 * x), covariance, 0.2)


@slow
@pytest.mark.parametrize("placeholder", [np.nan, -1e9])
@pytest.mark.filterwarnings("ignore:`x` lies so far")
def test_a_masked_row_may_hold_anything(placeholder, key):
    def model(x, noise, y=None):
        with numpyro.handlers.mask(mask=True if y is None else ~jnp.isnan(y)):
            bnn.gp.marginal("y", kernels.RBF(0.8, 1.5), x, noise, obs=y)

    data = np.r_[placeholder, X], np.r_[np.nan, np.full(len(X), NOISE)], np.r_[np.nan, Y]
    predictor = fit(model, *data, method=None).predictor(key, 4000)
    draws = predictor(X_NEW, np.full(len(X_NEW), NOISE)).means
    assert_draws_have(np.asarray(draws), *conditional(Y), 0.2)


@slow
def test_each_draw_has_its_own_hyperparameters(key):
    posterior = at(exact, X, Y, [np.log(0.3)], [np.log(2.0)])
    found = posterior.predictor(key, 4000)(X_NEW)
    (first, a), (second, b) = conditional(Y, 0.3), conditional(Y, 2.0)
    covariance = (a + b) / 2 + np.outer(first - second, first - second) / 4
    assert_draws_have(np.asarray(found.means), (first + second) / 2, covariance, 0.12)


@slow
@pytest.mark.parametrize("kind", ["latent", "sparse"])
@pytest.mark.parametrize("method", ["von", "laplace"])
def test_whitened_processes_give_the_closed_form_too(kind, method, key):
    def model(x, y=None):
        inducing = [np.linspace(-3, 3, 16)] * (kind == "sparse")
        f = getattr(bnn.gp, kind)("f", kernels.RBF(0.8, 1.5), x, *inducing)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal(f, NOISE), obs=y)

    draws = fit(model, X, Y, method=method).predictor(key, 4000, site="f")(X_NEW).means
    assert_draws_have(np.asarray(draws), *conditional(Y), 0.2)
