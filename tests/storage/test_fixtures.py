"""Files that were written earlier, on either stack, open whole and predict what their fits did."""

import json

import jax
import numpy as np
import pytest
from storage.checks import opened, read
from storage.kinds import FIXTURES, KINDS, NEW, X, Y

import numpyro_bnn as bnn
from numpyro_bnn._src.runtime import sources
from numpyro_bnn._src.storage import container

pytestmark = pytest.mark.usefixtures("unoptimized")
PATHS = sorted(FIXTURES.glob("*/*.safetensors"))
every_file = pytest.mark.parametrize("path", PATHS, ids=lambda x: f"{x.parent.name}-{x.stem}")


def loaded(path):
    if path.stem.startswith("flax"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX.
    return KINDS[path.stem].load(path)


def assert_predicts_as_its_fit(posterior, path):
    expected = {
        k: np.array(x) for k, x in json.loads(path.with_suffix(".json").read_text()).items()
    }
    spread = expected["epistemic_std"]
    # A probability near 0 or 1 has a heavy tail, and needs more draws.
    found = KINDS[path.stem].predict(posterior, 24_000 if spread.ndim > 1 else 2400)
    # These take each of a sampler's draws equally often. A GP's function adds noise of its own.
    is_exact = isinstance(posterior.distribution, bnn.Draws)
    is_exact &= not posterior.target.structure.processes("is_conditional")
    error = 1e-3 if is_exact else 0.1
    if path.stem == "gp_series" and not jax.config.jax_enable_x64:
        # With so little noise, single precision rounds a mean by up to 2e-3 of its spread.
        error = 5e-3
        with jax.enable_x64(True):
            assert_predicts_as_its_fit(loaded(path), path)
    assert np.all(np.abs(found["mean"] - expected["mean"]) <= error * spread + 1e-6)
    np.testing.assert_allclose(found["std"], expected["std"], rtol=error)
    np.testing.assert_allclose(found["epistemic_std"], spread, rtol=1.5 * error, atol=1e-6)


def test_each_kind_has_a_fixture_and_both_stacks_wrote_some():
    assert {path.stem for path in PATHS} == set(KINDS)
    assert {read(path)[0]["written_by"]["jax"][:4] for path in PATHS} >= {"0.10", "0.12"}


@every_file
def test_a_file_opens_into_the_model_that_was_fitted(path):
    with jax.enable_x64(KINDS[path.stem].is_wide):
        posterior = loaded(path)  # This compares the model's densities with the stored ones.
        assert read(path)[0]["check"]["sites"]
        if path.stem in ("laplace_kronecker", "regression", "flax", "gp_marginal"):
            assert_predicts_as_its_fit(posterior, path)


@pytest.mark.slow
@every_file
def test_a_file_predicts_the_same_and_is_saved_again_whole(path, tmp_path, monkeypatch):
    if path.stem == "on_disk":  # Or so few rows would be read into memory.
        monkeypatch.setattr(container, "LARGE_BYTES", 100)
        monkeypatch.setattr(sources, "LOADED_BYTES", 100)
    with jax.enable_x64(KINDS[path.stem].is_wide):
        posterior = loaded(path)
        assert_predicts_as_its_fit(posterior, path)
        bnn.save(posterior, tmp_path / "again", **KINDS[path.stem].saving)
    (old, tensors), (new, others) = read(path), read(tmp_path / "again")
    for part in ("precision", "model", "sites", "posterior"):
        assert new[part] == old[part]
    assert [x.get("value") for x in new["arguments"]] == [x.get("value") for x in old["arguments"]]
    for name in set(tensors) - {"check.point"}:
        np.testing.assert_array_equal(others[name], tensors[name], strict=True)


def test_a_ready_made_model_keeps_its_labels_and_columns(key):
    assert opened("rescaled").model.classes.tolist() == ["höch", "low", "middle"]
    assert opened("classification").model.classes.dtype == bool
    assert opened("regression").model.coords["output"] == ["price", "area"]
    assert "interrupted at 40%" in repr(opened("interrupted"))


@pytest.mark.slow
def test_a_loaded_posterior_is_diagnosed_exported_and_updated(key):
    chains = opened("nuts")
    assert bnn.diagnose(chains, key).stats
    exported = bnn.to_arviz(chains, key)
    np.testing.assert_array_equal(exported.posterior["w"], chains.distribution.values)
    np.testing.assert_array_equal(
        exported.sample_stats["diverging"], chains.sample_stats["diverging"]
    )
    np.testing.assert_allclose(exported.observed_data["y"], Y, atol=1e-6)

    x, y = np.vstack([X, NEW]), np.append(Y, [1.0, 0.0, -1.0])
    held = bnn.update(opened("von"), key, x[24:], y[24:], progress_bar=False).distribution
    covariance = np.linalg.inv(x.T @ x / 0.09 + np.eye(2))
    np.testing.assert_allclose(held.mean, covariance @ x.T @ y / 0.09, atol=1e-3)
    np.testing.assert_allclose(held.covariance(), covariance, rtol=0.02, atol=1e-5)
