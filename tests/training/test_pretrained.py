"""Frozen weights, priors around a module's own values, and fits that start from them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from cases import fit
from training.frameworks import KEY, library

import numpyro_bnn as bnn
from numpyro_bnn import methods, nn
from numpyro_bnn._src import options
from numpyro_bnn._src.curvature.kronecker import factorable, layers_of
from numpyro_bnn._src.curvature.mode import Search
from numpyro_bnn._src.fit.default import choose
from numpyro_bnn._src.model import base
from numpyro_bnn._src.model.target import gradient_cost
from numpyro_bnn._src.posterior.evaluation import mapping
from numpyro_bnn.nn.priors import Frozen, Gaussian

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3)).astype("f4")
TRAINED = {
    "body": {"w": jnp.asarray(RNG.normal(size=(3, 5000)) / 2, jnp.float32)},
    "neck": {"w": jnp.asarray(RNG.normal(size=(5000, 2)) / 50, jnp.bfloat16)},
    "head": {"w": jnp.array([1.0, -2.0])},
}


def features(weights, x):
    return jnp.tanh(x @ weights["body"]["w"]) @ weights["neck"]["w"]


FEATURES = np.asarray(features(TRAINED, X))
Y = (FEATURES @ [1.5, -1.0] + RNG.normal(size=100)).astype("f4")
PRIOR = {"*": Frozen(), "head": Gaussian(0.1, loc="init")}


def model_of(weights, prior=PRIOR):
    def model(x, y=None):
        drawn = nn.parameters("net", weights, prior=prior)
        numpyro.sample("y", dist.Normal(features(drawn, x) @ drawn["head"]["w"], 1), obs=y)

    return model


@pytest.fixture(scope="module")
def posterior():
    return fit(model_of(TRAINED), X, Y, method="laplace")


def test_a_head_on_frozen_weights_has_the_posterior_of_a_prior_at_its_own_values(posterior):
    covariance = np.linalg.inv(FEATURES.T @ FEATURES + np.eye(2) / 0.01)
    mean = covariance @ (FEATURES.T @ Y + np.array([1.0, -2.0]) / 0.01)
    assert posterior.target.layout.names == ("net.head.w",) and not posterior.params
    np.testing.assert_allclose(posterior.distribution.mean, mean, atol=2e-3)
    np.testing.assert_allclose(posterior.distribution.covariance(), covariance, rtol=0.02)
    np.testing.assert_allclose(posterior.predict(KEY, X[:5]).mean, FEATURES[:5] @ mean, atol=0.05)


def test_frozen_weights_are_arguments_of_the_program_and_are_held_once(posterior):
    target = posterior.target
    closed = jax.make_jaxpr(lambda target: target.energy(target.init(KEY)))(target)
    assert all(np.size(x) < 1000 for x in closed.consts)
    held = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(target.call)}
    assert {TRAINED[name]["w"].unsafe_buffer_pointer() for name in ("body", "neck")} <= held


def test_a_file_holds_their_hashes_alone(posterior, tmp_path):
    bnn.save(posterior, path := tmp_path / "fit")
    assert path.stat().st_size < 20_000  # The weights take 80,000 bytes.
    copied = bnn.load(path, model_of(jax.tree.map(np.array, TRAINED)))
    np.testing.assert_allclose(copied.predict(KEY).mean, posterior.predict(KEY).mean, atol=1e-5)
    nudged = TRAINED | {"body": {"w": TRAINED["body"]["w"].at[0, 0].add(1e-6)}}
    with pytest.raises(ValueError, match=r"frozen weights \['net.body.w'\].*check_density=False"):
        bnn.load(path, model_of(nudged))
    assert bnn.load(path, model_of(nudged), check_density=False).method == posterior.method


def test_changed_frozen_weights_meet_no_old_program():
    weights = jax.tree.map(np.array, TRAINED)
    posterior = fit(model_of(weights), X, Y, method=methods.map_estimate(num_steps=3))
    weights["body"]["w"][:] = 0
    with pytest.warns(UserWarning, match="The model has changed"):
        np.testing.assert_array_equal(posterior.predict(KEY, X).mean, 0)


def test_patterns_choose_the_adapters_and_the_longest_wins():
    block = {"w": X, "lora_a": X, "lora_b": X}
    prior = {"*": Frozen(), "*.lora_*": Gaussian(), "blocks.*.query.lora_b": Frozen()}
    with numpyro.handlers.seed(rng_seed=0), numpyro.handlers.trace() as sites:
        nn.parameters("n", {"blocks": [{"query": block, "value": block}]}, prior=prior)
    ends = "query.lora_a", "value.lora_a", "value.lora_b"
    assert list(sites) == [f"n.blocks.0.{end}" for end in ends]
    with pytest.raises(ValueError, match=r"'\*.lora_c\*', which matches no parameter"):
        nn.parameters("n", block, prior={"*.lora_c*": Frozen()})


@pytest.mark.parametrize("prior", [Frozen(), Gaussian(loc="init")])
def test_a_layer_of_ours_has_no_values_to_keep(prior):
    with pytest.raises(ValueError, match=r"'n.w' has none.*nn.parameters"):
        nn.dense("n", X, 2, prior=prior)


def test_bfloat16_weights_are_fitted_in_float32():
    def model(x, y=None):
        w = nn.parameters("net", {"w": jnp.zeros(2, jnp.bfloat16)})["w"]
        assert w.dtype == jnp.bfloat16
        numpyro.sample("y", dist.Normal((x.astype(w.dtype) @ w).astype(float), 1), obs=y)

    held = fit(model, FEATURES, Y, method="ivon", batch_size=25).distribution
    precision = FEATURES.T @ FEATURES + np.eye(2)
    assert held.mean.dtype == np.float32
    np.testing.assert_allclose(held.mean, np.linalg.solve(precision, FEATURES.T @ Y), atol=0.04)
    np.testing.assert_allclose(held.variance(), 1 / np.diag(precision), rtol=0.25)


def two_modes(y):
    """The modes near 3 and -3 are far apart, and the model's own start is in the second."""
    numpyro.sample(
        "y",
        dist.Normal(numpyro.sample("w", dist.Normal(0, 9), infer={"init": -3.0}) ** 2, 0.3),
        obs=y,
    )


@pytest.mark.parametrize(
    "name",
    [
        "ivon",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("nuts", "mclmc", "sgld", "von", "ogn", "mean_field")
        ),
    ],
)
def test_a_method_stays_in_the_basin_of_its_start(name):
    method = getattr(methods, name)(start={"w": 3.0})
    posterior = fit(two_modes, np.full(20, 9.0), method=method)
    assert posterior.sample(KEY, 100)["w"].mean() == pytest.approx(3, abs=0.1)
    assert not posterior.target.start.given


def test_every_method_that_iterates_takes_a_start():
    factories = [getattr(methods, name) for name in methods.__all__ if name.islower()]
    without = {f.__name__ for f in factories if "start" not in inspect.signature(f).parameters}
    assert without == {"ensemble", "pac_bayes"}  # Its members take one; its bound allows none.
    with pytest.raises(ValueError, match="""or "init"; got 'own'"""):
        methods.ivon(start="own")


SMALL = {"w": RNG.normal(size=(3, 4)).astype("f4"), "v": 2 * RNG.normal(size=(4, 1)).astype("f4")}
TARGETS = (np.tanh(X @ SMALL["w"]) @ SMALL["v"])[:, 0] + 0.1 * RNG.normal(size=100)


def small_network(x, y=None):
    drawn = nn.parameters("net", SMALL)
    numpyro.sample("y", dist.Normal((jnp.tanh(x @ drawn["w"]) @ drawn["v"])[:, 0], 0.1), obs=y)


def unstarted(x, y):
    numpyro.sample("y", dist.Normal(nn.dense("n", x, 1, bias=False)[:, 0]), obs=y)


def test_laplace_keeps_a_modules_weights_or_says_that_it_has_trained_them_again():
    method = methods.laplace(last_layer=True, start="init")
    kept = fit(small_network, X, TARGETS, method=method, prior_scale=0.1)  # Far narrower than they.
    for name, value in kept.target.layout.unravel(kept.distribution.mean).items():
        np.testing.assert_array_equal(value, SMALL[name[4:]])
    method = methods.laplace(last_layer=True, num_steps=300)
    with pytest.warns(UserWarning, match='seem to be trained already.*start="init"'):
        fit(small_network, X, TARGETS, method=method)
    with pytest.raises(ValueError, match=r"no starting values to the sites \['n.w'\]"):
        fit(unstarted, X, TARGETS, method=methods.laplace(start="init"))


@pytest.mark.parametrize("site", ["net.v", "net.w"])
def test_the_draws_of_some_sites_share_the_rest_of_the_network(site, monkeypatch):
    posterior = fit(small_network, X, TARGETS, method=methods.laplace(sites=[site], start="init"))
    shapes, run = [], mapping._mapped
    monkeypatch.setattr(mapping, "_mapped", lambda *xs: shapes.append(xs[2].shape) or run(*xs))
    found = posterior.predict(KEY, X, num_samples=4000)
    assert {width for _, width in shapes} == {SMALL[site[4:]].size}

    def forward(weights):
        own = SMALL | {site[4:]: weights.reshape(SMALL[site[4:]].shape)}
        return (jnp.tanh(X @ own["w"]) @ own["v"])[:, 0]

    weights = jnp.ravel(SMALL[site[4:]])
    jacobian = np.asarray(jax.jacobian(forward)(weights), float)
    draws = np.reshape(posterior.sample(KEY, 4000, sites=[site])[site], (4000, -1))
    variance = np.einsum("ri,ij,rj->r", jacobian, np.cov(draws.T), jacobian)
    np.testing.assert_allclose(found.std**2 - 0.01, variance, rtol=0.15)
    np.testing.assert_allclose(found.mean, forward(weights), atol=0.1 * variance.max() ** 0.5)


def convolved(x):
    filters = numpyro.sample("w", dist.Normal().expand([16, 3, 3, 3]).to_event())
    return jax.lax.conv(x, filters, (2, 2), "SAME").mean(axis=(1, 2, 3))


def under_a_frozen_layer(x):
    body = nn.parameters("body", {"w": np.ones((768, 100), "f4") / 768}, prior=Frozen())
    return nn.dense("head", jnp.tanh(x.reshape(len(x), -1) @ body["w"]), 1)[:, 0]


def recurrent(x):
    w = numpyro.sample("w", dist.Normal(0, 0.2).expand([16, 16]).to_event())
    steps = jnp.moveaxis(x.reshape(len(x), 48, 16), 1, 0)
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), steps[0], steps)[0].mean(1)


@pytest.mark.parametrize(
    ("network", "each"),
    [(convolved, 432 * 8 * 8), (under_a_frozen_layer, 76_800 + 100), (recurrent, 256 * 48)],
)
def test_the_cost_of_a_gradient_counts_every_use_of_a_weight(network, each):
    def model(x, y):
        mean = network(x)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal(mean), obs=y)

    x = np.random.default_rng(0).normal(size=(10_000, 3, 16, 16)).astype("f4")
    target = bnn.Target.from_model(model, x, x[:, 0, 0, 0])
    assert gradient_cost(target) == each * len(x)
    method, batched = choose(target, None)
    assert not method.full_batch and not Search(batched, False, 1000).sees_all_rows


def test_members_with_a_start_are_not_shuffled():
    method = methods.map_estimate(num_steps=1, learning_rate=1e-6, start="init")
    posterior = fit(small_network, X, TARGETS, method=methods.ensemble(method, num_members=2))
    np.testing.assert_allclose(posterior.sample(KEY, 2)["net.w"], [SMALL["w"]] * 2, atol=1e-3)


def test_embeddings_attention_and_adapters_are_layers_but_group_effects_are_not():
    def model(tokens, y=None):
        h = nn.attention("mix", nn.embedding("words", tokens, 7, 4), 2)
        h += nn.dense("b", nn.dense("a", h, 2, bias=False), 4, bias=False)
        effects = numpyro.sample("effects", dist.Normal().expand([7, 2]).to_event(2))
        logits = nn.dense("head", h.mean(axis=1), 2) + effects[tokens[:, 0]]
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    target = bnn.Target.from_model(model, RNG.integers(7, size=(9, 5)), np.zeros(9, int))
    found = {layer.weight.removesuffix(".w"): layer.shape for layer in layers_of(target)}
    mix = {f"mix.{part}": (4, 4) for part in ("query", "key", "value", "out")}
    assert found == {"words": (7, 4), **mix, "a": (4, 2), "b": (2, 4), "head": (4, 2)}


def test_an_embeddings_factors_are_exact_under_a_linear_head():
    def model(tokens, y=None):
        mean = nn.dense("head", nn.embedding("words", tokens, 5, 3), 2, bias=False)
        numpyro.sample("y", dist.Normal(mean, 0.5).to_event(1), obs=y)

    tokens, y = RNG.integers(5, size=40), RNG.normal(size=(40, 2))
    start = {"words.w": RNG.normal(size=(5, 3)), "head.w": (head := RNG.normal(size=(3, 2)))}
    posterior = fit(model, tokens, y, method=methods.laplace("kron", start=start, sites="words"))
    exact = np.kron(np.diag(np.bincount(tokens)), head @ head.T) / 0.25 + np.eye(15) / 2
    found = posterior.distribution.covariance()[:15, :15]
    np.testing.assert_allclose(found, np.linalg.inv(exact), rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_the_scale_for_kept_weights_maximises_the_evidence(temperature):
    """Two columns are empty, so their weights keep the variance of the prior."""
    x = np.pad(RNG.normal(size=(30, 8)), ((0, 0), (0, 2))).astype("f4")
    y = x @ RNG.normal(0, 5, size=(10, 2)) + RNG.normal(size=(30, 2))
    trained = np.linalg.lstsq(x, y)[0]

    def model(x, y=None):
        w = nn.parameters("net", {"w": trained}, prior=Gaussian(fan_in=False))["w"]
        numpyro.sample("y", dist.Normal(x @ w).to_event(1), obs=y)

    def evidence(scale):
        covariance = scale**2 * x @ x.T + temperature * np.eye(30)
        return scipy.stats.multivariate_normal.logpdf(y.T, cov=covariance).sum()

    method = methods.laplace("kron", start="init")
    posterior = fit(model, x, y, method=method, prior_scale="learn", temperature=temperature)
    best = max(np.geomspace(0.5, 50, 100), key=evidence)
    np.testing.assert_allclose(posterior.distribution.mean, trained.ravel(), rtol=1e-5)
    assert posterior.distribution.variance()[-1] == pytest.approx(best**2, rel=0.3)


def test_the_widest_layer_gets_no_factors_if_memory_is_short(monkeypatch):
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(nn.mlp("net", x, [2, 1])[:, 0]), obs=y)

    layers = layers_of(target := bnn.Target.from_model(model, np.ones((4, 100)), np.ones(4)))
    assert len(factorable(layers, target.layout.names)) == 2
    monkeypatch.setattr(options, "memory_limit", lambda: 100_000)
    assert [x.weight for x in factorable(layers, target.layout.names)] == ["net.1.w"]


def test_the_adapters_of_keras_give_its_outputs_and_are_layers():
    keras = library("keras")
    heads = keras.layers.EinsumDense("ab,bcd->acd", (2, 4), "tanh", bias_axes="cd")
    module = keras.Sequential([keras.Input((3,)), heads, keras.layers.Flatten()])
    module.add(head := keras.layers.Dense(1))
    for layer in heads, head:
        layer.enable_lora(2, lora_alpha=3, b_initializer="glorot_uniform")

    def model(x, y=None):
        numpyro.sample("y", dist.Normal(nn.keras_module("net", module)(x)[:, 0]), obs=y)

    target, expected = bnn.Target.from_model(model, X, Y), np.asarray(module(X))[:, 0]
    found = target.terms(target.init(KEY))["y"].fn.loc
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert sorted(x.shape for x in layers_of(target)) == [(2, 1), (2, 4), (3, 4), (8, 2)]
    np.testing.assert_array_equal(np.asarray(module(X))[:, 0], expected)


def test_a_large_networks_other_sites_share_the_passes_of_its_factors(monkeypatch):
    def model(x, y=None):
        gain = numpyro.sample("gain", dist.Normal().expand([3]).to_event())
        numpyro.sample("y", dist.Normal(nn.dense("net", x * gain, 1, bias=False)[:, 0], 0.5), obs=y)

    monkeypatch.setattr(base, "_LARGE_NETWORK", 0)
    x, w = RNG.normal(size=(2000, 3)), np.array([1.0, 2.0, 0.5])
    method = methods.laplace("kron", start={"gain": np.ones(3), "net.w": w[:, None]})
    variance = fit(model, x, x @ w, method=method, batch_size=4).distribution.variance()[:3]
    np.testing.assert_allclose(1 / variance, 1 + np.sum((x * w / 0.5) ** 2, axis=0), rtol=0.2)


def test_a_large_network_is_checked_on_every_row_but_run_on_few(monkeypatch):
    def model(x, y=None):
        numpyro.sample("y", dist.Gamma(jnp.exp(nn.dense("net", x, 1)[:, 0])), obs=y)

    monkeypatch.setattr(base, "_LARGE_NETWORK", 0)
    y = np.where(np.arange(100) == 77, -1.0, 1.0)
    with pytest.raises(ValueError, match=r"outside the support.*row 77"):
        bnn.Target.from_model(model, X, y, batch_size=10)


def test_a_classifier_that_separates_its_rows_keeps_its_confidence_and_gains_a_variance():
    y, w = np.arange(60) % 3, 8 * np.eye(3, dtype="f4")

    def model(x, y=None):
        numpyro.sample("y", dist.Categorical(logits=x @ nn.parameters("net", {"w": w})["w"]), obs=y)

    method = methods.laplace(start="init")
    posterior = fit(model, np.eye(3)[y], y, method=method, prior_scale="learn")
    nll = bnn.diagnostics.nll(posterior.predict(KEY, np.eye(3)[y]), y)
    assert 0.005 < nll < 0.15  # The weights alone have 0.0007.


def test_the_advice_for_an_underconfident_laplace_on_kept_weights_helps():
    y, w = np.arange(60) % 6, 8 * np.eye(6, dtype="f4")

    def model(x, y=None):
        numpyro.sample("y", dist.Categorical(logits=x @ nn.parameters("net", {"w": w})["w"]), obs=y)

    def advice(scale):
        posterior = fit(
            model, np.eye(6)[y], y, method=methods.laplace(start="init"), prior_scale=scale
        )
        return [
            x.advice for x in bnn.diagnose(posterior, KEY).problems if x.code == "underconfident"
        ]

    (found,) = advice(30.0)
    assert 'prior_scale="learn"' in found and "temperature" not in found
    assert advice("learn") == []
