"""`Target` against NumPyro's own densities and against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from cases import CASES, fit, linear, linear_posterior, regression_data, subsampled
from numpyro.infer.util import potential_energy

from numpyro_bnn import Target, handlers
from numpyro_bnn._src.model.dependence import prior_scale_sites

pytestmark = pytest.mark.usefixtures("unoptimized")

X, Y = regression_data(103)
POINT = {"w": jnp.array([0.3, -0.2, 1.0])}


@pytest.mark.parametrize("name", ["constrained", "hierarchical", "mask", "factor", "scan"])
@pytest.mark.parametrize("temper", ["likelihood", "posterior"])
def test_energy_is_numpyros_under_the_temper_handler(name, temper, key):
    case = CASES[name]
    args = jax.tree.map(jnp.asarray, case.args)
    model = case.model if name == "scan" else numpyro.handlers.scope(case.model, "block")
    target = Target.from_model(model, *args, temperature=3.0, temper=temper)
    position = target.init(key)
    expected = jax.jit(lambda z: potential_energy(handlers.temper(model, 3.0, temper), args, {}, z))
    np.testing.assert_allclose(jax.jit(Target.energy)(target, position), expected(position), 1e-5)


def test_the_parts_of_the_density_and_what_each_temperature_touches():
    def model(y):
        scale = numpyro.sample("scale", dist.Exponential(2.0))
        numpyro.factor("penalty", -3 * scale)
        with numpyro.handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Exponential(scale), obs=y)

    u, y = 0.4, 1.5
    scale = np.exp(u)
    likelihood, prior, penalty = 2 * (u - scale * y), np.log(2) - 2 * scale, -3 * scale
    parts = Target.from_model(model, y).log_density({"scale": u})
    np.testing.assert_allclose(parts, (likelihood, prior + penalty, u), rtol=1e-5)
    for options, expected in [
        ({}, likelihood / 4 + prior + penalty),
        ({"temper": "posterior"}, (likelihood + prior + penalty) / 4),
        ({"likelihood": ["y", "penalty"]}, (likelihood + penalty) / 4 + prior),
    ]:
        energy = Target.from_model(model, y, temperature=4, **options).energy({"scale": u})
        stock = potential_energy(handlers.temper(model, 4, **options), (y,), {}, {"scale": u})
        np.testing.assert_allclose([energy, stock], -(expected + u), rtol=1e-5)


def test_the_temper_handler_checks_its_names_and_takes_a_traced_temperature():
    with pytest.raises(ValueError, match=r"\['z'\]"):
        potential_energy(handlers.temper(linear, 2.0, likelihood="z"), (X, Y), {}, POINT)
    traced = jax.jit(lambda t: potential_energy(handlers.temper(linear, t), (X, Y), {}, POINT))
    expected = Target.from_model(linear, X, Y, temperature=2.0).energy(POINT)
    np.testing.assert_allclose(traced(2.0), expected, rtol=1e-5)


def fixed_plate(x, y):
    w = numpyro.sample("w", dist.Normal(0, 2).expand([3]).to_event(1))
    with numpyro.plate("data", 103):
        numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


@pytest.mark.parametrize(
    ("model", "batch_size"),
    [(linear, 1), (linear, 10), (linear, 103), (linear, 500), (fixed_plate, 10), (subsampled, 10)],
)
def test_the_mean_minibatch_gradient_is_the_full_one(model, batch_size, key):
    target = Target.from_model(model, X, Y, batch_size=batch_size, temperature=200.0)
    mean, precision = linear_posterior(X, Y, 200.0)  # So hot that the prior is a large part.

    def gradient(step):
        return jax.grad(target.energy)(POINT, target.draw_batch(key, step))["w"]

    gradients = jax.jit(jax.vmap(gradient))(jnp.arange(20_600))
    np.testing.assert_allclose(gradients.mean(0), precision @ (POINT["w"] - mean), 3e-3, 3e-3)
    assert (gradients.std(0).min() > 1e-2) == (batch_size < 103)


@pytest.mark.parametrize("batch_size", [1, 10, 60, 102])
def test_batches_are_distinct_rows_each_equally_likely(batch_size, key):
    target = Target.from_model(subsampled, X, Y, batch_size=batch_size)
    rows = np.asarray(jax.vmap(target.draw_batch)(jax.random.split(key, 20_000))["data"])
    assert all(len(set(batch)) == batch_size for batch in rows[:200])
    expected = 20_000 * batch_size / 103
    assert np.abs(np.bincount(rows.ravel()) - expected).max() < 4.5 * np.sqrt(expected)


def test_an_argument_with_as_many_entries_as_rows_is_not_sliced(key):
    def model(table, widths, index, y):
        w = numpyro.sample("w", dist.Normal(0, widths))
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(table[index] * w[0], 1), obs=y)

    rng = np.random.default_rng(0)
    args = rng.normal(size=12), 1 + rng.random(12), rng.integers(12, size=12), rng.normal(size=12)
    target = Target.from_model(model, *args, batch_size=3)
    position = {"w": jnp.ones(12)}
    epoch = [target.energy(position, target.draw_batch(key, step)) for step in range(4)]
    np.testing.assert_allclose(np.mean(epoch), potential_energy(model, args, {}, position), 1e-5)


@pytest.mark.parametrize(
    "mix", [lambda x: x - x.mean(0), lambda x: jnp.cumsum(x, 0), lambda x: x / len(x)]
)
def test_rows_that_depend_on_each_other_cannot_be_minibatched(mix):
    with pytest.raises(
        ValueError, match=r"'y' is not a sum over rows.*which arguments are per-row"
    ):
        Target.from_model(lambda x, y: linear(mix(x), y), X, Y, batch_size=10)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (pd.DataFrame(x), pd.Series(y, index=np.arange(len(y)) + 100)),
        lambda x, y: (
            pd.DataFrame(x).astype({0: "Int64", 1: float}),
            pd.Series(y, dtype="Float64"),
        ),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (x.astype(np.int64), y),
        lambda x, y: (jnp.asarray(x), jnp.asarray(y)),
    ],
)
def test_other_containers_give_the_same_density(convert):
    x = np.round(X)
    expected = Target.from_model(linear, x, Y).energy(POINT)
    np.testing.assert_allclose(Target.from_model(linear, *convert(x, Y)).energy(POINT), expected)


@pytest.mark.parametrize("dtype", [float, bool, np.uint8])
def test_labels_of_any_numeric_type(dtype):
    def model(y):
        logits = numpyro.sample("w", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    parts = Target.from_model(model, np.array([0, 1, 1], dtype)).log_density({"w": np.log([1, 3])})
    np.testing.assert_allclose(parts.log_likelihood, np.log(1 / 4 * 9 / 16), rtol=1e-5)


def test_a_model_may_need_the_values_of_its_arguments(key):
    def model(frame, group, sizes, y):
        effect = numpyro.sample("effect", dist.Normal().expand([len(np.unique(group))]))
        numpyro.sample("unused", dist.Normal().expand(sizes))
        numpyro.sample("y", dist.Normal(effect[group] * frame["dose"].to_numpy(), 1), obs=y)

    frame, y = pd.DataFrame({"dose": [1.0, 2.0, 2.0]}), np.array([1.0, 3.0, 5.0])
    posterior = fit(model, frame, np.array([0, 1, 1]), [2, 1], y, method="map")
    np.testing.assert_allclose(posterior.sample(key, 1)["effect"][0], [1 / 2, 16 / 9], rtol=1e-3)


def test_a_refit_sees_a_change_in_what_the_model_closes_over(key):
    settings = {"mean": 1.0, "data": np.zeros(4)}

    def model():
        w = numpyro.sample("w", dist.Normal(settings["mean"], 1))
        numpyro.sample("y", dist.Normal(w, 1), obs=settings["data"])

    for mean, value in [(1.0, 0.0), (6.0, 0.0), (6.0, 1.0)]:
        settings.update(mean=mean, data=np.full(4, value))
        mode = fit(model, method="map").sample(key, 1)["w"]
        np.testing.assert_allclose(mode, (mean + 4 * value) / 5, rtol=1e-3)


def test_a_start_is_found_when_the_support_depends_on_a_latent(key):
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Exponential(1))), obs=y)

    target = Target.from_model(model, np.array([3.0, 40.0]))
    assert target.constrain(target.init(key))["top"] > 40


def test_a_wide_prior_does_not_saturate_the_first_network(key):
    def model():
        numpyro.sample("w", dist.Normal(0, 10).expand([400, 50]))

    np.testing.assert_allclose(Target.from_model(model).init(key)["w"].std(), 0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "expected"), [("hierarchical", ("spread",)), ("constrained", ()), ("scan", ())]
)
def test_prior_scales_are_found(name, expected):
    assert prior_scale_sites(Target.from_model(CASES[name].model, *CASES[name].args)) == expected


def test_a_prior_scale_is_found_under_a_truncation():
    def model():
        width = numpyro.sample("width", dist.HalfNormal())
        numpyro.sample("w", dist.TruncatedNormal(0, width, low=-1.0))

    assert prior_scale_sites(Target.from_model(model)) == ("width",)


def test_a_hinge_is_scaled_only_if_it_reads_the_rows(key):
    def model(x, y):
        w = numpyro.sample("w", dist.Normal())
        numpyro.factor("penalty", -jax.nn.relu(w - 50))
        numpyro.factor("loss", -jnp.sum(jax.nn.relu(w - 50 + 0 * x[:, 0])))
        numpyro.sample("y", dist.Normal(0 * w, 1), obs=y)

    target = Target.from_model(model, X, Y, batch_size=10)
    log_prior = target.log_density({"w": 51.0}, target.draw_batch(key)).log_prior
    np.testing.assert_allclose(log_prior - dist.Normal().log_prob(51.0), -1 - 103, rtol=1e-4)


def test_a_plate_whose_indices_are_not_used(key):
    def model(x, y, subsample_size):
        w = numpyro.sample("w", dist.Normal(0, 2).expand([3]).to_event(1))
        with numpyro.plate("data", len(x), subsample_size=subsample_size):
            numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)

    x, y = regression_data(300)
    variance = fit(model, x, y, 300, method="laplace").distribution.variance()
    np.testing.assert_allclose(variance, np.diag(np.linalg.inv(linear_posterior(x, y)[1])), 1e-3)
    with pytest.raises(ValueError, match="'y' lies in a subsampled plate"):
        Target.from_model(model, x, y, 1)


def test_a_subclass_builds_itself():
    class Own(Target):
        pass

    target = Own.from_model(linear, X, Y, batch_size=10)
    assert type(target) is Own
    assert target.energy(POINT) == Target.from_model(linear, X, Y).energy(POINT)
