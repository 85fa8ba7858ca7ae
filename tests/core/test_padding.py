"""Data of other sizes meets compiled code, and no result depends on the rows that are added."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import NOISE, assert_gaussian, fit, linear, linear_posterior, regression_data
from gp_cases import X_NEW, X, Y, conditional, rbf
from scipy.special import softmax
from scipy.stats import gumbel_r, multivariate_normal

import numpyro_bnn as bnn
from numpyro_bnn._src.model.derived.padded import padded_size, padding_of
from numpyro_bnn._src.model.target import read_model


def test_thirty_sizes_in_a_row_need_at_most_two_programs_and_few_more_rows():
    sizes = np.array([padded_size(n) for n in range(1, 70_000)])
    assert all(len(set(sizes[i : i + 30])) <= 2 for i in range(0, len(sizes), 7))
    added = sizes - np.arange(1, 70_000)
    assert added.min() == 0 and np.all(added < np.maximum(32, sizes / 16))


@pytest.mark.parametrize(
    ("method", "batch_size"),
    [("laplace", None), ("ivon", 20), pytest.param("nuts", None, marks=pytest.mark.slow)],
)
def test_a_grown_table_compiles_nothing_and_has_its_own_posterior(
    method, batch_size, key, compiles
):
    x, y = regression_data(64)
    for size in (50, 51, 64):
        posterior = fit(linear, x[:size], y[:size], method=method, batch_size=batch_size)
        prediction = posterior.predict(key, x[: size - 15])
        prediction.interval(), bnn.diagnostics.scores(prediction, y[: size - 15])
        assert size == 50 or compiles == []
        draws = posterior.sample_unconstrained(key, 4000)
        assert_gaussian(draws, *linear_posterior(x[:size], y[:size]), method)
        assert posterior.target.call.data.keys() == {"x", "y"}
        assert posterior.target.num_observations == size and prediction.shape == (size - 15,)
        compiles.clear()


@pytest.mark.parametrize("temper", ["likelihood", "posterior"])
def test_a_temperature_weighs_only_the_real_rows(temper, key):
    x, y = regression_data(50)
    posterior = fit(linear, x, y, method="laplace", temperature=0.25, temper=temper)
    draws = posterior.sample_unconstrained(key, 4000)
    assert_gaussian(draws, *linear_posterior(x, y, 0.25, temper), "laplace")


def far_from_zero(x, y=None):
    scale = numpyro.sample("scale", dist.LogNormal())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Gumbel(500.0, scale), obs=y)


def whole_event(x, y=None):
    scale = numpyro.sample("scale", dist.LogNormal())
    numpyro.sample("y", dist.Gumbel(500 + 0 * x, scale).to_event(1), obs=y)


def censored(x, y=None):
    scale = numpyro.sample("scale", dist.LogNormal())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.LeftCensoredDistribution(dist.Gumbel(500.0, scale), x > 1), obs=y)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (far_from_zero, "laplace"),
        pytest.param(whole_event, "ivon", marks=pytest.mark.slow),
        pytest.param(censored, "laplace", marks=pytest.mark.slow),
    ],
)
def test_a_density_that_overflows_at_zero_is_not_taken_there(model, method, key):
    y, logs = np.random.default_rng(0).gumbel(500, 1.4, 100), np.linspace(-1, 2, 600)
    weights = softmax(gumbel_r.logpdf(y[:, None], 500, np.exp(logs)).sum(axis=0) - logs**2 / 2)
    mean = weights @ logs
    draws = fit(model, np.zeros(100), y, method=method).sample_unconstrained(key, 4000)
    assert draws.mean() == pytest.approx(mean, abs=0.02)
    assert draws.var() == pytest.approx(weights @ (logs - mean) ** 2, rel=0.3)


@pytest.mark.slow
def test_the_copies_do_not_turn_the_axes_of_kronecker_ivon(key):
    """Sorted rows make the copied ones unlike the rest."""

    def model(x, y=None):
        f = bnn.nn.dense("layer", x, 2, prior=dist.Normal(), bias=False)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal(f, 0.5).to_event(1), obs=y)

    x = np.linspace(0, 3, 48)[:, None] ** np.arange(3)
    y = np.random.default_rng(0).normal(size=(48, 2))
    draws = fit(model, x, y, method=bnn.methods.ivon("kron")).sample_unconstrained(key, 40_000)
    precision = np.kron(np.eye(3) + x.T @ x / 0.5**2, np.eye(2))
    np.testing.assert_allclose(np.linalg.eigvals(precision @ np.cov(draws.T)).real, 1, atol=0.1)


def test_an_exact_gp_keeps_its_evidence_and_predictions_as_it_grows(key, compiles):
    def model(x, y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 1e-3))
        bnn.gp.marginal("y", bnn.gp.kernels.RBF(0.8, 1.5), x, 0.3, obs=y, mean=mean)

    for size in (11, 12, 30):
        x, y = X[:size], Y[:size]
        posterior = fit(model, x, y, method="laplace")
        prediction, (mean, covariance) = posterior.predict(key, X_NEW), conditional(y, old=x)
        np.testing.assert_allclose(prediction.mean, mean, atol=1e-3)
        np.testing.assert_allclose(prediction.epistemic_std**2, np.diag(covariance), atol=1e-3)
        evidence = multivariate_normal.logpdf(y, cov=rbf(x, x) + 0.3**2 * np.eye(size))
        assert posterior.log_evidence == pytest.approx(evidence, abs=0.01)
        assert size == 11 or compiles == []
        compiles.clear()


def written(features=lambda x: x, prior=lambda x: 2.0, start=lambda x: 1.0):
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, prior(x)).expand([3]).to_event(1))
        scale = NOISE * numpyro.param("scale", start(x))
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal(features(x) @ w, scale), obs=y)

    return model


def with_kernel(lengthscale):
    return lambda x, y: bnn.gp.marginal("y", bnn.gp.kernels.RBF(lengthscale(x)), x, 0.3, obs=y)


def indexed(features):
    return written(lambda x: features(x)[jnp.arange(len(x))])


def reversed_by_loop(x):
    rows = jnp.arange(len(x))
    return x[jax.lax.while_loop(lambda i: i[0] == 0, lambda i: i[::-1], rows)]


def swapped_in_scan(x):
    rows = jnp.arange(len(x))
    return x[jax.lax.scan(lambda i, _: ((x[:, 0] > 0).astype(int), None), rows, length=2)[0]]


def by_row(x):
    return x - x.mean()


class Scaled(bnn.gp.kernels.Kernel):
    static = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def _matrix(self, x1, x2):
        return self.scale() * x1 @ x2.T


class Standardized(bnn.gp.kernels.Kernel):
    def _matrix(self, x1, x2):
        return x1 @ x2.T / x2.var()


READ_THEIR_ROWS = {
    "mean": written(lambda x: x - x.mean(0)),
    "last": written(lambda x: x - x[-1]),
    "position": written(lambda x: x * jnp.linspace(0, 1, len(x))[:, None]),
    "cumulative": written(lambda x: jnp.cumsum(x, 0)),
    "orthogonal": written(lambda x: jnp.linalg.qr(x)[0]),
    "orthogonal, by row number": indexed(lambda x: jnp.linalg.qr(x)[0]),
    "a column that the others choose": written(
        lambda x: x * x[jnp.arange(len(x)), jnp.linalg.qr(x)[0].argmax(axis=1), None]
    ),
    "row numbers out of place": written(
        lambda x: x[jnp.broadcast_to(jnp.arange(len(x)), (3, len(x))).reshape(x.shape), 0]
    ),
    "row numbers beside others": written(
        lambda x: x[jnp.column_stack([jnp.arange(len(x)), jnp.full(len(x), -1)])].sum(axis=1)
    ),
    "a window from each row": written(
        lambda x: jax.vmap(lambda i: jax.lax.dynamic_slice(x, (i, 0), (2, 3)))(
            jnp.arange(len(x))
        ).sum(axis=1)
    ),
    "row numbers from a loop": written(reversed_by_loop),
    "row numbers from a scan": written(swapped_in_scan),
    "sorted": written(lambda x: jnp.sort(x, 0)),
    "branch": written(lambda x: jnp.sin(x) if len(x) < 25 else jnp.cos(x)),
    "power": written(lambda x: x ** (len(x) // 10)),
    "columns": written(lambda x: jnp.tile(x, 3)[:, len(x) // 10 : len(x) // 10 + 3]),
    "blocks": written(lambda x: x * jnp.repeat(jnp.array([1.0, 2.0]), len(x) // 2)[:, None]),
    "named": written(jax.jit(by_row)),
    "count": written(prior=lambda x: len(x) ** -0.5),
    "spread": written(prior=lambda x: x.std()),
    "start": written(start=lambda x: x.std()),
    "kernel": with_kernel(lambda x: x.std()),
    "kernel's closure": lambda x, y: bnn.gp.marginal("y", Scaled(lambda: x.std()), x, 0.3, obs=y),
    "kernel's formula": lambda x, y: bnn.gp.marginal("y", 2 * Standardized(), x, 0.3, obs=y),
    "kernel's count": with_kernel(lambda x: 10 / len(x)),
}


@pytest.mark.parametrize("name", READ_THEIR_ROWS)
def test_a_model_that_would_notice_is_not_padded(name):
    def pads(model):
        return padding_of(read_model(model, regression_data(20), None).target) is not None

    assert pads(with_kernel(lambda x: 1.0) if "kernel" in name else indexed(jnp.tanh))
    assert not pads(READ_THEIR_ROWS[name])


@pytest.mark.parametrize(
    "family",
    [
        lambda f: dist.NegativeBinomial2(jnp.exp(f), 2.0),
        lambda f: dist.TruncatedNormal(f, low=0.0),
    ],
)
def test_likelihoods_with_special_functions_are_padded(family):
    def model(x, y):
        numpyro.sample("y", family(numpyro.sample("w", dist.Normal()) * x), obs=y)

    data = np.zeros(20), np.ones(20)
    assert padding_of(read_model(model, data, None).target) is not None


def test_a_column_may_be_chosen_for_each_row():
    model = written(lambda x: x * x[jnp.arange(len(x)), x.argmax(axis=1), None])
    assert padding_of(read_model(model, regression_data(20), None).target) is not None


def test_a_users_kernel_that_treats_rows_alone_is_padded():
    def model(x, y):
        bnn.gp.marginal("y", Scaled(lambda: 2.0) + bnn.gp.kernels.RBF(), x, 0.3, obs=y)

    assert padding_of(read_model(model, regression_data(20), None).target) is not None


@pytest.mark.filterwarnings("ignore:The prediction of site")
def test_new_rows_that_interact_are_not_padded_either(key):
    x, y = regression_data(20)
    posterior = fit(lambda x, y=None: linear(x - x.mean(0), y), x, y, method="map")
    expected = (x[:5] - x[:5].mean(0)) @ posterior.distribution.mean
    np.testing.assert_allclose(posterior.predict(key, x[:5]).mean, expected, atol=1e-5)


@pytest.mark.parametrize("repeat", [jnp.repeat, jnp.tile])
def test_groups_that_follow_the_row_number_take_no_minibatches(repeat):
    def model(x, y=None):
        means = numpyro.sample("means", dist.Normal().expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(repeat(means, len(x) // 3) + x[:, 0], 1), obs=y)

    with pytest.raises(ValueError, match="`batch_size` cannot be used"):
        bnn.Target.from_model(model, *regression_data(60), batch_size=6)


@pytest.mark.parametrize("settings", [types.SimpleNamespace(), types.ModuleType("settings")])
def test_a_global_that_changes_after_many_predictions_is_still_seen(settings, key):
    settings.gain = np.ones(1, "f")

    def model(x, y=None):
        linear(x * settings.gain, y)

    x, y = regression_data(20)
    posterior = fit(model, x, y, method="map")
    first, _ = (posterior.predict(key, x[:3]).mean for _ in range(2))
    settings.gain[:] = 2
    with pytest.warns(UserWarning, match="The model has changed"):
        np.testing.assert_allclose(posterior.predict(key, x[:3]).mean, 2 * first, rtol=1e-5)
