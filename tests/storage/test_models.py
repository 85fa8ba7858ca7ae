"""A file loads only into the model that was fitted, and with the arguments of the fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from storage import kinds
from storage.checks import assert_same, fixture, opened, read
from storage.kinds import LABELS, NEW, X, Y, linear, network, observe

import numpyro_bnn as bnn

pytestmark = pytest.mark.usefixtures("unoptimized")


def variant(name="w", size=2, prior=None, gain=1.0, extra=None):
    def model(x, y=None):
        w = numpyro.sample(name, (prior or dist.Normal()).expand([size]).to_event(1))
        observe(numpyro.deterministic("f", gain * x @ w[:2]) + (extra() if extra else 0), y)

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (variant(name="v"), r"lacks the fitted sites \['w'\], and has the sites \['v'\]"),
        (variant(size=3), r"'w' has the shape \(3,\) in the model, but was fitted with \(2,\)"),
        (variant(prior=dist.HalfNormal()), "'w' has the support 'positive'"),
        (variant(extra=lambda: numpyro.sample("b", dist.Normal())), r"\['b'\], which were not"),
        (variant(extra=lambda: numpyro.param("b", 0.0)), r"\['b'\], which were not fitted"),
        (variant(prior=dist.Normal(0, 1.1)), r"sites \['w'\] have other densities"),
        (variant(gain=1.01), r"sites \['y'\] have other densities"),
        (lambda x: None, "do not fit the model's signature"),
        (None, "pass the model that was fitted, 'linear'"),
        ("linear", "`model` must be a NumPyro model"),
    ],
)
def test_another_model_is_refused_with_the_cause(model, message):
    with pytest.raises(ValueError, match=message):
        bnn.load(fixture("von"), model)


def test_a_rewritten_model_is_taken_and_a_changed_one_only_on_request():
    expected = opened("von").distribution
    assert_same(bnn.load(fixture("von"), variant()).distribution, expected)
    changed = bnn.load(fixture("von"), variant(gain=2.0), check_density=False)
    assert_same(changed.distribution, expected)
    assert bnn.load(fixture("von"), bnn.handlers.temper(linear, 3.0)).temperature == 1


def test_another_activation_is_noticed_even_without_the_data():
    with pytest.raises(ValueError, match=r"sites \['y'\] have other densities"):
        bnn.load(fixture("without_data"), lambda x, y: network(x, y, "erf"))


def test_a_param_that_is_a_pytree_must_keep_its_arrays():
    def model(x, y=None):
        features = x @ numpyro.param("net$params", {"weight": jnp.ones(2)})["weight"]
        observe(features * numpyro.sample("w", dist.Normal(1.0, 0.5)), y)

    with pytest.raises(ValueError, match=r"array of shape \(2,\) at \['weight'\], where the fit"):
        bnn.load(fixture("from_svi"), model)


@pytest.mark.parametrize("name", ["from_mcmc", "laplace_low_rank", "dropout"])
def test_sites_may_change_their_order(name):
    found, expected = bnn.load(fixture(name), noise_first), opened(name)
    assert found.target.layout.names[0] == "noise"
    means = [
        x.target.layout.unravel(jax.device_get(x.distribution).mean) for x in (found, expected)
    ]
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6), *means)


def noise_first(x, y=None):
    noise = numpyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    observe(bnn.nn.mlp("net", x, [3, 1], activation="tanh")[:, 0], y, noise)


def test_float64_needs_x64_and_float32_loads_under_it():
    with pytest.raises(ValueError, match=r"fitted in float64.*enable_x64"):
        opened("float64")
    with jax.enable_x64(True):
        narrow, wide = opened("von").distribution, opened("float64").distribution
    assert narrow.mean.dtype == wide.mean.dtype == np.float64
    np.testing.assert_allclose(narrow.mean, wide.mean, rtol=1e-4)


def test_a_file_without_its_data_predicts_and_takes_back_only_that_data(key):
    path = fixture("without_data")
    assert not any(len(X) in array.shape for array in read(path)[1].values())
    bare = bnn.load(path, network)
    whole = bnn.load(path, network, arguments={"x": X.tolist(), "y": pd.Series(Y)})
    assert_same(whole.target.call, opened("ivon").target.call)
    np.testing.assert_array_equal(*(x.predict(key, NEW, num_samples=4).mean for x in (bare, whole)))
    with pytest.raises(ValueError, match=r"left out.*arguments=\{'x': ..., 'y': ...\}"):
        bare.predict(key, num_samples=4)
    for arguments, message in [
        ({"x": X[::-1]}, "`x` has other values than in the fit"),
        ({"y": Y[1:]}, r"`y` has the shape \(23,\), but in the fit it had \(24,\)"),
        ({"y": LABELS}, "`y` is not an array of numbers"),
        ({"z": Y}, r"names \['z'\], but the arguments of the fit are \['x', 'y'\]"),
        ((X, Y), "`arguments` must be a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            bnn.load(path, network, arguments=arguments)


def test_an_argument_that_is_code_must_be_given_back():
    with pytest.raises(ValueError, match=r"lacks the argument `link`, which is code"):
        bnn.load(fixture("arguments"), kinds.with_options)
    with pytest.raises(ValueError, match="other densities"):
        bnn.load(fixture("arguments"), kinds.with_options, arguments={"link": jnp.sin})


def test_columns_are_still_matched_by_name():
    swapped = pd.DataFrame(X, columns=["a", "b"])[["b", "a"]]
    assert_same(bnn.load(fixture("nuts"), linear, arguments={"x": swapped}), opened("nuts"))
    with pytest.raises(ValueError, match=r"was fitted on \['a', 'b'\]"):
        opened("nuts").predict(jax.random.key(0), swapped.rename(columns={"a": "c"}))


def test_a_ready_made_model_takes_its_data_back_as_the_user_has_it(tmp_path):
    path, expected = tmp_path / "posterior", opened("rescaled")
    bnn.save(expected, path, data=False)
    assert_same(bnn.load(path, arguments={"x": X, "y": LABELS}), expected)
    with pytest.raises(ValueError, match=r"`model` is not from `models.classification`"):
        bnn.load(path, linear)


@pytest.mark.slow
def test_a_ready_made_model_with_code_of_its_user_needs_that_but_not_the_data(tmp_path):
    def build(x, y, hidden=(2,)):
        return bnn.models.regression(x, y, hidden=hidden, activation=jnp.sin)

    path, target = tmp_path / "posterior", bnn.Target.from_model(build(X, Y), X, Y)
    posterior = bnn.Posterior(target, bnn.Draws(np.ones((1, 1, target.layout.size), "float32")))
    bnn.save(posterior, path)
    assert_same(bnn.load(path, build(3 * X[:9], Y[:9])), posterior)
    with pytest.raises(ValueError, match="not the `activation` of its model"):
        bnn.load(path)
    with pytest.raises(ValueError, match="has another hidden"):
        bnn.load(path, build(X, Y, (3,)))
