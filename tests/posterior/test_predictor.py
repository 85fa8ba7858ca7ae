"""A predictor is a pure function, which JAX can transform and export."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from cases import NOISE, fit, linear, linear_posterior, regression_data
from storage.kinds import FIXTURES, KINDS, NEW, mixed

import numpyro_bnn as bnn

X, Y = regression_data()
PATHS = sorted(FIXTURES.glob("*/*.safetensors"))
ALONE = """
import sys, jax, numpy as np
function = jax.export.deserialize(open(sys.argv[1], "rb").read())
found = function.call(np.load(sys.argv[2]))
np.savez(sys.argv[3], **found)
assert not {"numpyro", "numpyro_bnn"} & set(sys.modules)
"""


def loaded(name):
    return KINDS[name].load(next(path for path in PATHS if path.stem == name))


def test_moments_and_gradients_are_those_of_the_closed_form(key, compiles):
    predictor = fit(linear, X, Y, method="laplace").predictor(key, 20_000)
    (mean, precision), row = linear_posterior(X, Y), jnp.array([2.0, -1.0, 3.0])
    covariance = np.linalg.inv(precision)
    std = np.sqrt(row @ covariance @ row + NOISE**2)

    @jax.jit
    def slopes(predictor, rows):
        def of_row(row):
            found = predictor(row[None])
            return {"mean": found.mean, "std": found.std}

        return jax.vmap(jax.jacobian(of_row))(rows)

    found = slopes(predictor, row[None])
    np.testing.assert_allclose(found["mean"].ravel(), mean, atol=0.01)
    np.testing.assert_allclose(found["std"].ravel(), covariance @ row / std, rtol=0.1, atol=1e-3)
    np.testing.assert_allclose(predictor(row[None]).std, std, rtol=0.02)

    other = fit(linear, X[:-3], Y[:-3], method="laplace").predictor(key, 20_000)
    rows = row[None]
    compiles.clear()
    assert not np.array_equal(slopes(other, rows)["mean"], found["mean"]) and compiles == []


def test_bad_inputs_are_refused_by_their_cause(key):
    def grouped(group, y=None):
        effect = numpyro.sample("effect", dist.Normal().expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(effect[group], 1), obs=y)

    def per_row(y):
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("own", dist.Normal()), 1), obs=y)

    def at_zero(model, *data):
        target = bnn.Target.from_model(model, *data)
        return bnn.Posterior(target, bnn.Draws(np.zeros((1, 2, target.layout.size), "f")))

    with pytest.raises(ValueError, match="index 3 from `group` in row 1"):
        at_zero(grouped, np.arange(60) % 3, Y).predictor(key)(np.array([0, 3]))
    with pytest.raises(ValueError, match="'own' has a latent value for each training row"):
        at_zero(per_row, Y).predictor(key)
    predictor = at_zero(linear, X, Y).predictor(key)
    with pytest.raises(ValueError, match="NaN or infinite in row 0"):
        predictor(np.full((2, 3), np.nan))
    with pytest.raises(ValueError, match="'w' was fitted with shape"):
        jax.jit(predictor)(X[:, :2])
    with pytest.raises(ValueError, match="Give it the model's inputs"):
        predictor()
    assert not hasattr(predictor(X), "probs")


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("path", PATHS, ids=lambda x: f"{x.parent.name}-{x.stem}")
def test_every_kind_of_posterior_has_one_that_agrees_with_predict(path, key):
    kind = KINDS[path.stem]
    if not kind.new or kind.is_wide:
        return
    if path.stem.startswith("flax"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX.
    posterior, kwargs = kind.load(path), kind.new_kwargs or {}
    is_random = bool(posterior.target.structure.processes())
    count, error = (2000, 0.15) if is_random else (12, 1e-3)
    found = posterior.predictor(key, count)(*kind.new, **kwargs)
    expected = posterior.predict(key, *kind.new, num_samples=count, model_kwargs=kwargs)
    assert np.all(
        abs(found.mean - expected.mean)
        <= error * expected.epistemic_std + 1e-5 * abs(expected.mean) + 1e-6
    )
    np.testing.assert_allclose(found.std, expected.std, rtol=error)
    np.testing.assert_allclose(found.epistemic_std, expected.epistemic_std, error, 1e-6)
    if expected.is_classification:
        np.testing.assert_allclose(found.probs, expected.probs, atol=error / 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table_default", "gp_regression_default", "laplace_kronecker"])
def test_an_exported_file_predicts_any_number_of_rows_with_jax_alone(name, key, tmp_path):
    predictor, table = loaded(name).predictor(key, 50), mixed(NEW) if "table" in name else NEW
    rows = predictor.encode(table)
    shape = jax.export.symbolic_shape(f"rows, {rows.shape[1]}")
    exported = jax.export.export(jax.jit(predictor))(jax.ShapeDtypeStruct(shape, rows.dtype))
    paths = [tmp_path / x for x in ("function", "rows.npy", "found.npz")]
    paths[0].write_bytes(exported.serialize())
    np.save(paths[1], rows)
    subprocess.run([sys.executable, "-c", ALONE, *paths], check=True)

    for found in (np.load(paths[2]), predictor(rows), predictor(np.asarray(rows))):
        for name, expected in predictor(table).items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The prediction of site")
def test_rows_that_interact_are_exported_only_in_a_fixed_number(key):
    predictor = fit(lambda x, y=None: linear(x - x.mean(0), y), X, Y, method="map").predictor(key)
    export = jax.export.export(jax.jit(predictor))
    with pytest.raises(ValueError, match="for a fixed number of rows"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), "f"))
    rows = X[:4].astype("f")
    np.testing.assert_allclose(export(rows).call(rows).mean, predictor(rows).mean, atol=1e-5)


def exported(predictor, *shapes):
    scope = jax.export.SymbolicScope()
    shapes = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(x, scope=scope), "f") for x in shapes]
    return jax.export.export(jax.jit(predictor))(*shapes)


def with_weights(model, *data):
    """The posterior that is sure of the weights 1, 2 and 3."""
    draws = bnn.Draws(np.array([[[1, 2, 3]] * 2], "f"))
    return bnn.Posterior(bnn.Target.from_model(model, *data), draws)


LOOPS = {
    "associative_scan": lambda x: jax.lax.associative_scan(jnp.add, x),
    "fori_loop": lambda x: jax.lax.fori_loop(1, len(x), lambda i, z: z.at[i].add(z[i - 1] / 2), x),
    "count": lambda x: x * jax.lax.scan(lambda n, r: (n + (r > 0),) * 2, 0, x[:, 0])[1][:, None],
    "any": lambda x: x * jnp.any(x[:, 0] > 0),
    "map": lambda x: jax.lax.map(jnp.tanh, x),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The prediction of site")
@pytest.mark.parametrize("name", LOOPS)
def test_a_trial_decides_where_the_program_leaves_a_doubt(name, key):
    predictor = with_weights(lambda x, y=None: linear(LOOPS[name](x), y), X, Y).predictor(key)
    if name == "map":
        found = exported(predictor, "rows, 3").call(X.astype("f"))
        np.testing.assert_allclose(found.mean, np.tanh(X) @ [1, 2, 3], atol=1e-5)
    else:
        with pytest.raises(ValueError, match="for a fixed number of rows"):
            exported(predictor, "rows, 3")


@pytest.mark.slow
def test_other_refusals_of_a_trace_name_their_cause(key):
    def model(x, z, count=3, y=None):
        with numpyro.plate("columns", count):
            w = numpyro.sample("w", dist.Normal())
        numpyro.deterministic("total", jnp.sum(x @ w))
        numpyro.sample("y", dist.Normal(x @ w + z[0], 1), obs=y)

    posterior, z = with_weights(model, X, np.zeros(2), 3, Y), np.zeros(2)
    with pytest.raises(ValueError, match="does not have the rows first"):
        exported(posterior.predictor(key, site="total"), "rows, 3", "2")
    with pytest.raises(ValueError, match="Only the number of rows"):
        exported(predictor := posterior.predictor(key), "rows, 3", "others")
    with pytest.raises(ValueError, match=r"tracing \['count'\].*`static_argnums`"):
        jax.jit(predictor)(X, z, 3)
    found = jax.jit(predictor, static_argnums=2)(X, z, 3)
    np.testing.assert_allclose(found.mean, X @ [1, 2, 3], atol=1e-5)


@pytest.mark.slow
def test_a_changed_closure_and_a_nan_are_not_passed_over(key):
    settings = {"shift": 9.0}
    posterior = with_weights(lambda x, y=None: linear(jnp.log(x + settings["shift"]), y), X, Y)
    predictor = posterior.predictor(key)
    with pytest.warns(UserWarning, match="site 'y' has NaN"):
        predictor(X - 20)
    settings["shift"] = 10.0
    with pytest.warns(UserWarning, match="The model has changed"):
        np.testing.assert_allclose(predictor(X).mean, np.log(X + 10) @ [1, 2, 3], rtol=1e-5)


@pytest.mark.slow
def test_encode_warns_of_what_float32_cannot_hold_and_its_advice_helps(key, recwarn):
    def predictor_for(x):
        model = bnn.models.regression(x, Y, hidden=())
        target = bnn.Target.from_model(model, x, Y)
        draws = bnn.Draws(np.full((1, 2, target.layout.size), 0.5, "f"))
        return bnn.Posterior(target, draws).predictor(key)

    times = 1.7e9 + 10 * X
    with pytest.warns(UserWarning, match="Column 0 .* Subtract a constant"):
        predictor_for(times[:, :1]).encode(times[:1, :1])
    predictor, x = predictor_for(times[:, :1] - 1.7e9), times[:, :1] - 1.7e9
    found = jax.jit(predictor)(predictor.encode(x))
    np.testing.assert_allclose(found.mean, predictor(x).mean, atol=1e-4)
    assert not [x for x in recwarn if "far from zero" in str(x.message)]


def test_encode_orders_the_columns_of_each_table_in_a_dict(key):
    def model(inputs, y=None):
        linear(jnp.asarray(inputs["table"]) + inputs["shift"][:, None], y)

    table = pd.DataFrame(np.asarray(X), columns=list("abc"))
    target = bnn.Target.from_model(model, {"table": table, "shift": np.zeros(len(X))}, Y)
    predictor = bnn.Posterior(target, bnn.Draws(np.array([[[1, 2, 3]] * 2], "f"))).predictor(key)
    rows = predictor.encode({"table": table[list("cab")][:2], "shift": [1.0, 2.0]})
    expected = X[:2] @ np.array([1, 2, 3]) + np.array([6, 12])
    np.testing.assert_allclose(jax.jit(predictor)(rows).mean, expected, rtol=1e-5)
