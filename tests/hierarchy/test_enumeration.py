"""Enumerated sites, against brute force over all their values and against NumPyro's own NUTS."""

import functools
import itertools
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import codes, fit
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.util import log_density
from numpyro.ops.indexing import Vindex
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import numpyro_bnn as bnn

RNG, SUMMED = np.random.default_rng(0), {"enumerate": "parallel"}
MOVES = jnp.array([[0.9, 0.1], [0.3, 0.7]])


def means():
    return numpyro.sample("means", dist.Normal(jnp.array([-1.0, 1.0]), 0.5).to_event())


def mixture(y):
    own = means()
    with numpyro.plate("data", len(y)):
        z = numpyro.sample("z", dist.Categorical(jnp.array([0.3, 0.7])), infer=SUMMED)
        numpyro.sample("y", dist.Normal(own[z], 1), obs=y)


def chain(y, future=0):
    own = means()

    def step(last, _):
        z = numpyro.sample("z", dist.Categorical(MOVES[last]), infer=SUMMED)
        numpyro.sample("y", dist.Normal(own[z] + 0.3 * last, 1), obs=_)
        return z, None

    scan(step, 0, y)


def nested(y):
    """A class for the whole data, one for each row, and two answers and a latent value in a row."""
    own, whole = means(), numpyro.sample("whole", dist.Bernoulli(0.4), infer=SUMMED)
    with numpyro.plate("data", len(y), dim=-1):
        z = numpyro.sample("z", dist.Categorical(MOVES[whole]), infer=SUMMED)
        numpyro.sample("size", dist.LogNormal(own[z], 1))
        with numpyro.plate("items", 2, dim=-2), numpyro.handlers.mask(mask=y < 2):
            counts = jnp.stack([y > 0, y > 1]).astype(int)
            numpyro.sample("y", dist.Binomial(2, logits=own[z] + whole), obs=counts)


def two_chains(y):
    """A factorial chain in a plate, which starts from an enumerated site."""
    own = means()

    def step(last, row):
        with numpyro.plate("series", 1):
            a = numpyro.sample("a", dist.Categorical(MOVES[last[0]]), infer=SUMMED)
            b = numpyro.sample("b", dist.Bernoulli(Vindex(MOVES)[last[1], a]), infer=SUMMED)
            numpyro.sample("y", dist.Bernoulli(logits=own[a] + b), obs=row > 0)
        return (a, b), None

    first = numpyro.sample("first", dist.Bernoulli(0.2), infer=SUMMED)
    scan(step, (jnp.atleast_1d(first), jnp.zeros(1, int)), y[:3, None])


def change_point(y):
    own, at = means(), numpyro.sample("at", dist.DiscreteUniform(0, 1), infer=SUMMED)
    numpyro.sample("y", dist.Normal(jnp.where(jnp.arange(len(y)) < 3 * at, *own), 1), obs=y)
    numpyro.factor("bonus", 0.5 * at)


def by_brute_force(model, y, values, names, shapes):
    """Every joint value of the sites, with its log density."""
    sizes = [int(np.prod(shape)) for shape in shapes]
    grid = np.array(list(itertools.product((0, 1), repeat=sum(sizes))))

    def one(row):
        parts = jnp.split(row, np.cumsum(sizes)[:-1])
        own = {n: x.reshape(shape) for n, x, shape in zip(names, parts, shapes, strict=True)}
        return log_density(model, (y,), {}, values | own)[0]

    return grid, np.asarray(jax.jit(jax.vmap(one))(grid))


def at_point(target, position):
    return bnn.Posterior(target, bnn.Draws(target.layout.ravel(position)[None, None]), kind="point")


SLOW = [pytest.param(x, marks=pytest.mark.slow) for x in (nested, two_chains, change_point)]


@pytest.mark.parametrize("model", [mixture, chain, *SLOW])
def test_the_density_the_classes_and_their_joint_draws(model, key):
    y = jnp.array([0.3, -1.2, 2.5, 1.4, -0.2])
    target = bnn.Target.from_model(model, y)
    position, names = target.init(key), target.structure.enumerated
    values = {name: jnp.exp(x) if name == "size" else x for name, x in position.items()}
    shapes = [target.structure.by_name[name].shape for name in names]
    grid, joint = by_brute_force(model, y, values, names, shapes)
    parts = jax.jit(target.log_density)(position)
    assert parts.log_likelihood + parts.log_prior == pytest.approx(logsumexp(joint), abs=1e-4)

    posterior, weights = at_point(target, position), softmax(joint)
    probs = posterior.predict(key, site=names[-1], num_samples=1).probs[..., 1].ravel()
    np.testing.assert_allclose(probs, (weights @ grid)[-len(probs) :], atol=1e-4)
    draws = posterior.sample(key, 4000, sites=names)
    draws = np.hstack([draws[name].reshape(4000, -1) for name in names])
    np.testing.assert_allclose(draws.T @ draws / 4000, grid.T * weights @ grid, atol=0.03)


@pytest.mark.arviz
@pytest.mark.parametrize("model", [mixture, chain])
@pytest.mark.slow
def test_each_point_is_given_all_the_others_for_loo(model, key):
    y = jnp.array([0.3, -1.2, 2.5, 1.4])
    target, values = bnn.Target.from_model(model, y), {"means": jnp.array([-20.0, 1.0])}
    data = bnn.to_arviz(at_point(target, values), key, groups=["log_likelihood"], num_samples=1)
    grid, joint = by_brute_force(model, y, values, ["z"], [(4,)])
    shift = 0.3 * np.pad(grid, ((0, 0), (1, 0)))[:, :-1] * (model is chain)
    each = norm.logpdf(y, np.array([-20.0, 1.0])[grid] + shift)
    expected = logsumexp(joint) - logsumexp(joint[:, None] - each, axis=0)
    np.testing.assert_allclose(data.log_likelihood["y"].values[0, 0], expected, atol=1e-3)


ROWS = np.where(RNG.random(200) < 0.3, -1.5, 1.5) + RNG.normal(size=200)


def on_a_grid(temperature=1.0):
    """The posterior of `mixture`'s means: its points and their weights."""
    points = np.stack(np.meshgrid(np.linspace(-2.5, 0, 60), np.linspace(0.8, 2.2, 60)), -1)
    points = points.reshape(-1, 2)
    each = np.log([0.3, 0.7]) + norm.logpdf(ROWS[:, None, None], points)
    prior = norm.logpdf(points, [-1, 1], 0.5).sum(1)
    return points, softmax(logsumexp(each, -1).sum(0) / temperature + prior), each


def assert_on_grid(posterior, key, temperature=1.0, tolerance=0.1):
    (points, weights, _), draws = on_a_grid(temperature), posterior.sample(key, 4000, sites="means")
    mean = weights @ points
    sd = np.sqrt(weights @ (points - mean) ** 2)
    np.testing.assert_allclose((draws["means"].mean(0) - mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose(draws["means"].std(0) / sd, 1, atol=tolerance)


@functools.cache
def fitted(method="laplace"):
    return fit(mixture, ROWS, method=method)


OTHERS = "von", "nuts", "mclmc", "hmc", "parallel_tempering", "laplace_kron", "ivon_kron"


@pytest.mark.parametrize(
    "method", ["laplace", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_a_mixture_of_two_classes(method, key):
    assert_on_grid(
        fitted(method), key, tolerance=0.1 if method in ("laplace", *OTHERS[:2]) else 0.2
    )


@pytest.mark.parametrize(
    "method", ["ivon", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sgld", "von", "swag"))]
)
def test_a_temperature_and_minibatches_weight_the_summed_out_rows(method, key):
    posterior = fit(mixture, ROWS, method=method, batch_size=50, temperature=2.0)
    assert_on_grid(posterior, key, 2.0, 0.25)


@pytest.mark.slow
def test_a_plate_that_subsamples_scales_outside_the_sum(key):
    def model(y):
        own = means()
        with numpyro.plate("data", len(y), subsample_size=50) as rows:
            z = numpyro.sample("z", dist.Categorical(jnp.array([0.3, 0.7])), infer=SUMMED)
            numpyro.sample("y", dist.Normal(own[z], 1), obs=y[rows])

    target, position = bnn.Target.from_model(model, ROWS), {"means": jnp.array([-1.0, 1.0])}
    rows = (batch := target.draw_batch(key))["data"]
    each = np.log([0.3, 0.7]) + norm.logpdf(ROWS[rows, None], [-1, 1])
    found = target.log_density(position, batch).log_likelihood
    assert found == pytest.approx(4 * logsumexp(each, 1).sum(), rel=1e-5)


def test_the_classes_and_the_density_of_new_rows_survive_saving(key, tmp_path):
    bnn.save(fitted(), tmp_path / "file")
    posterior, (_, weights, each) = bnn.load(tmp_path / "file", mixture), on_a_grid()
    expected = np.einsum("p,rpk->rk", weights, softmax(each, -1))
    np.testing.assert_allclose(posterior.predict(key, site="z").probs, expected, atol=0.02)
    found = posterior.predict(key, ROWS[:7], site="z").probs
    np.testing.assert_allclose(found, expected[:7], atol=0.02)
    found = posterior.predict(key, ROWS[:7]).log_prob(ROWS[:7])
    np.testing.assert_allclose(found, np.log(np.exp(each).sum(-1) @ weights)[:7], atol=0.02)
    assert codes(posterior, key) == set()


@pytest.mark.slow
def test_new_rows_keep_what_the_fit_has_learned_of_a_shared_class(key):
    def model(x, y=None):
        noise = numpyro.sample("noise", dist.LogNormal(0, 0.01))
        sign = numpyro.sample("sign", dist.Bernoulli(0.5), infer=SUMMED)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal((2 * sign - 1) * x, noise), obs=y)

    posterior = fit(model, ROWS, -ROWS, method="map")
    prediction = posterior.predict(key, np.array([3.0]))
    assert (prediction.mean, prediction.std) == pytest.approx((-3, 1), abs=0.05)
    np.testing.assert_allclose(posterior.predict(key, np.array([3.0]), site="sign").probs, [1, 0])
    with pytest.raises(ValueError, match="not a sum over rows"):
        fit(model, ROWS, -ROWS, method="ivon", batch_size=20)


@pytest.mark.slow
def test_a_forecast_goes_on_from_the_last_state(key):
    def model(steps, y=None):
        own = numpyro.sample("own", dist.Normal(jnp.array([-5.0, 5.0]), 0.01).to_event())

        def step(last, value):
            z = numpyro.sample("z", dist.Categorical(MOVES[last]), infer=SUMMED)
            numpyro.sample("y", dist.Normal(own[z], 1), obs=value)
            return z, None

        scan(step, 0, y, length=steps)

    posterior = fit(model, 4, np.array([-5.0, -5.0, 5.0, 5.0]), method="map")
    expected = [np.linalg.matrix_power(MOVES, k)[1] @ np.array([-5, 5]) for k in (1, 2, 3)]
    np.testing.assert_allclose(posterior.forecast(key, 7).mean, expected, atol=0.45)


@pytest.mark.slow
def test_a_class_that_switches_a_rate_off(key):
    def model(y, family):
        rate = numpyro.sample("rate", dist.LogNormal(0, 10))
        with numpyro.plate("data", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(0.5), infer=SUMMED)
            numpyro.sample("y", family(z * rate), obs=y)

    y = np.array([0, 0, 0, 19, 20, 21])
    assert fit(model, y, dist.Poisson, method="map").sample(key, 1)["rate"][
        0
    ].item() == pytest.approx(20, rel=0.03)
    with pytest.raises(ValueError, match="add a small number"):
        bnn.Target.from_model(model, y, lambda mean: dist.NegativeBinomial2(mean, 5.0))
    bnn.Target.from_model(model, y, lambda mean: dist.NegativeBinomial2(mean + 1e-6, 5.0))


@pytest.mark.slow
def test_classes_that_a_rows_entries_share(key):
    def model(y):
        noise = numpyro.sample("noise", dist.LogNormal(0, 1e-3))
        with numpyro.plate("items", y.shape[1]):
            z = numpyro.sample("z", dist.Bernoulli(0.5), infer=SUMMED)
            with numpyro.plate("raters", len(y)):
                numpyro.sample("y", dist.Normal(4.0 * z - 2, noise), obs=y)

    posterior = fit(model, y := np.tile([2.0, -2.0, 2.0], (2, 1)), method="map")
    with pytest.raises(ValueError, match=r"pass `resample=\['z'\]`"):
        posterior.predict(key, -y, site="z")
    assert posterior.predict(key, -y, site="z", resample=["z"]).labels.tolist() == [0, 1, 0]
    np.testing.assert_allclose(posterior.predict(key, y, resample="z").std, 5**0.5, rtol=0.05)


@pytest.mark.arviz
@pytest.mark.slow
def test_a_model_of_param_sites_exports_its_classes_with_and_without_the_data(key):
    def model(y):
        gap = numpyro.param("gap", 5.0)
        with numpyro.plate("data", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(0.3), infer=SUMMED)
            numpyro.sample("y", dist.Normal(gap * z, 1), obs=y)

    posterior = fit(model, np.array([0.0, 9.0, 11.0]), method="map")
    data = bnn.to_arviz(posterior, key, groups=["posterior", "prior"], num_samples=500)
    assert float(posterior.params["gap"]) == pytest.approx(10, abs=0.05)
    np.testing.assert_array_equal(data.posterior["z"].mean(["chain", "draw"]), [0, 1, 1])
    np.testing.assert_allclose(data.prior["z"].mean(["chain", "draw"]), 0.3, atol=0.08)


def stock(model, *args):
    mcmc = MCMC(
        NUTS(model, init_strategy=init_to_median),
        num_warmup=500,
        num_samples=2000,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(1), *args)
    return mcmc


def hidden_markov(y):
    moves = numpyro.sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event())
    own, noise = means(), numpyro.sample("noise", dist.HalfNormal(1))

    def step(last, value):
        z = numpyro.sample("z", dist.Categorical(moves[last]), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(own[z], noise), obs=value)
        return z, None

    scan(step, 0, y)


@pytest.mark.slow
def test_a_hidden_markov_model_agrees_with_stock_nuts(key):
    rng = np.random.default_rng(1)
    y = jnp.asarray(2 * (np.cumsum(rng.random(128) < 0.15) % 2) - 1 + 0.6 * rng.normal(size=128))
    expected = stock(hidden_markov, y).get_samples()
    found = fit(hidden_markov, y, method=None).sample(key, 2000, sites=list(expected))
    for name, x in expected.items():
        error = (found[name].mean(0) - x.mean(0)) / x.std(0)
        np.testing.assert_allclose(error, 0, atol=0.15)
        np.testing.assert_allclose(found[name].std(0) / x.std(0), 1, atol=0.12)


@pytest.mark.slow
@pytest.mark.arviz
def test_experts_under_a_network_agree_with_stock_nuts(key):
    def model(x, y=None):
        logits, slopes = bnn.nn.mlp("gate", x, [4, 2], activation=jnp.tanh), 2 * means()
        with numpyro.plate("data", len(x)):
            z = numpyro.sample(
                "z", dist.Categorical(logits=logits), infer={"enumerate": "parallel"}
            )
            numpyro.sample("y", dist.Normal(slopes[z] * x[:, 0], 0.5), obs=y)

    rng = np.random.default_rng(1)
    x = jnp.asarray(rng.normal(size=(150, 2)))
    y = jnp.where(x[:, 1] > 0, 2, -2) * x[:, 0] + 0.5 * rng.normal(size=150)
    expected = bnn.Posterior.from_mcmc(stock(model, x, y), x, y).predict(key, x[:20], site="z")
    posterior = fit(model, x, y, method=None)
    found = posterior.predict(key, x[:20], site="z")
    np.testing.assert_allclose(found.probs, expected.probs, atol=0.03)
    np.testing.assert_allclose(found.epistemic_std, expected.epistemic_std, atol=0.03)
    assert np.mean(az.loo(bnn.to_arviz(posterior, key), pointwise=True).pareto_k > 0.7) < 0.05
    for method in "laplace_kron", "ivon_kron":
        probs = fit(model, x, y, method=method, batch_size=50).predict(key, x[:20], site="z").probs
        assert np.abs(probs - expected.probs).mean() < 0.1


def test_what_cannot_be_summed_out_is_refused_by_name(monkeypatch):
    def by_group(y):
        own = means()
        with numpyro.plate("groups", 3):
            z = numpyro.sample("z", dist.Bernoulli(0.5), infer=SUMMED)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(own[z[..., np.arange(len(y)) % 3]], 1), obs=y)

    def unbounded(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Poisson(2), infer=SUMMED)), obs=y)

    with pytest.raises(ValueError, match="'y' reads the enumerated site 'z' outside"):
        bnn.Target.from_model(by_group, ROWS)
    with pytest.raises(ValueError, match="'z' cannot be enumerated"):
        bnn.Target.from_model(unbounded, ROWS)
    monkeypatch.setitem(sys.modules, "numpyro.contrib.funsor", None)
    monkeypatch.delattr(numpyro.contrib, "funsor", raising=False)
    with pytest.raises(ValueError, match="pip install funsor"):
        bnn.Target.from_model(mixture, ROWS)
    assert "z" in bnn.Target.from_model(mixture, ROWS, admits=["discrete"]).layout.names


@pytest.mark.slow
def test_label_switching_is_told_from_chains_that_disagree_and_an_order_ends_it(key):
    def model(y, is_ordered):
        prior = dist.Normal(0, 2).expand([2])
        ordered = dist.TransformedDistribution(prior, dist.transforms.OrderedTransform())
        own = numpyro.sample("means", ordered if is_ordered else prior.to_event())
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
        with numpyro.plate("data", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights), infer=SUMMED)
            numpyro.sample("y", dist.Normal(own[z], 1), obs=y)

    method = bnn.methods.nuts(num_chains=8)
    with pytest.warns(UserWarning, match="number the classes differently"):
        posterior = fit(model, ROWS, False, method=method)
    assert codes(posterior, key) == {"label_switching"}
    assert codes(fit(model, ROWS, True, method=method), key) == set()
    values = posterior.distribution.values.copy()
    values[0] += 1
    found = codes(bnn.Posterior(posterior.target, bnn.Draws(values), kind="mcmc"), key)
    assert "r_hat" in found and "label_switching" not in found
