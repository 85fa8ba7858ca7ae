"""A predictor is a pure function, which JAX can transform and export."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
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

    for found in (np.load(paths[2]), predictor(rows)):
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
