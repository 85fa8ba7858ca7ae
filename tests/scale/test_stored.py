"""Data that stays on disk."""

from itertools import pairwise

import jax
import numpy as np
import pytest
from cases import assert_gaussian, fit, linear, linear_posterior, regression_data, subsampled

import numpyro_bnn as bnn
from numpyro_bnn._src import options
from numpyro_bnn._src.runtime import sources

X, Y = regression_data(3000, correlation=0.0)
SGLD = bnn.methods.sgld(num_steps=200, num_chains=1, num_samples=5)


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Puts an array in a file, on a machine whose memory does not hold `X`."""
    monkeypatch.setattr(sources, "LOADED_BYTES", 1000)
    monkeypatch.setattr(sources, "PART_BYTES", 10_000)
    monkeypatch.setattr("numpyro_bnn._src.model.base._NUMBERS_AT_ONCE", 500 * 64)
    monkeypatch.setattr("numpyro_bnn._src.model.derived.padded._MOST_NUMBERS", 0)
    monkeypatch.setattr(options, "memory_limit", lambda: X.size * 4 - 1)

    def write(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    return write


def test_a_fit_from_disk_is_the_closed_form(mapped, key, compiles):
    for sign in (1, -1):
        compiles.clear()
        posterior = fit(linear, mapped(X), mapped(sign * Y), method="von", batch_size=100)
        assert_gaussian(posterior.sample(key, 1000)["w"], *linear_posterior(X, sign * Y), "von")
    assert not compiles


@pytest.mark.slow
def test_a_models_own_plate_reads_the_rows_that_batch_size_does(mapped):
    found = fit(subsampled, mapped(X), mapped(Y), method=SGLD)
    expected = fit(linear, X, Y, method=SGLD, batch_size=100)
    np.testing.assert_allclose(found.distribution.values, expected.distribution.values, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "laplace_kron"])
def test_sums_over_all_the_rows_read_them_in_parts(mapped, method, key):
    posterior = fit(linear, mapped(X), mapped(Y), method=method, batch_size=100)
    draws = posterior.sample(key, 1000)["w"]
    assert_gaussian(draws, *linear_posterior(X, Y), method)


def test_a_method_that_needs_every_row_is_refused(mapped):
    with pytest.raises(ValueError, match=r"shape \(3000, 3\) would take.*`batch_size`"):
        fit(linear, mapped(X), mapped(Y), method="nuts")


def test_a_bad_row_on_disk_is_named(mapped):
    x = X.copy()
    x[2501, 1] = np.nan
    with pytest.raises(ValueError, match="`x` is NaN or infinite in row 2501"):
        fit(linear, mapped(x), Y, method=SGLD, batch_size=100)
    assert "1 (missing)" in bnn.models.regression(mapped(x), Y).coords["feature"]
    with pytest.raises(ValueError, match="x has inf in row 2501, column 1"):
        bnn.models.regression(mapped(np.nan_to_num(x, nan=np.inf)), Y)
    with pytest.raises(ValueError, match="int32 cannot hold, such as 1099511627776"):
        fit(linear, mapped(np.full(X.shape, 2**40)), Y, method=SGLD, batch_size=100)


@pytest.mark.slow
def test_a_ready_made_model_standardises_rows_as_it_reads_them(mapped, key):
    x, found = X + np.array([1e9, 0, -5]), []
    for inputs in (x, mapped(x)):
        model = bnn.models.regression(inputs, Y, hidden=(), noise="constant")
        method = bnn.methods.ivon(num_steps=100)
        found.append(fit(model, inputs, Y, method=method, batch_size=100).predict(key, x[:3]))
    np.testing.assert_allclose(model.x_scaler.inverse_std, 1 / X.std(axis=0), rtol=1e-6)
    np.testing.assert_allclose(found[0].mean, found[1].mean, atol=1e-3)
    np.testing.assert_allclose(found[0].std, found[1].std, rtol=1e-3)


@pytest.mark.slow
def test_held_out_rows_stay_on_disk(mapped, key):
    settings = {"method": SGLD, "batch_size": 100, "temperatures": [1.0], "progress_bar": False}
    found = bnn.learn_temperature(linear, key, mapped(X), mapped(Y), **settings)
    assert isinstance(found.posterior.target.call.data["x"], sources.Stored)
    expected = bnn.learn_temperature(linear, key, X, Y, **settings)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


def test_rows_from_disk_keep_64_bits(mapped):
    with jax.enable_x64():
        stored = sources.Stored.of(mapped(X))
        found = jax.jit(lambda x, rows: x[rows])(stored, np.array([7, 2999]))
    np.testing.assert_array_equal(found, X[[7, 2999]])


def test_batches_of_any_sizes_become_arrays(tmp_path):
    edges = [0, 1, 1, 700, 3000]
    batches = ((X[a:b], list(Y[a:b])) for a, b in pairwise(edges))
    x, y = bnn.data.from_batches(batches, 3000, directory=tmp_path)
    assert isinstance(x, np.memmap) and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, Y)
    np.testing.assert_array_equal(bnn.data.from_batches([X[:5], X[5:9]], 9), X[:9])
    found = bnn.data.from_batches([{"x": X[:2], "y": Y[:2]}, {"y": Y[2:4], "x": X[2:4]}], 4)
    np.testing.assert_array_equal(found["y"], Y[:4])


def _for_ever():
    while True:
        yield X[:4]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([X[:4]], "has 4 rows, but `num_rows` is 10"),
        ([], "has 0 rows"),
        (_for_ever(), "more rows than `num_rows`, 10, by batch 2"),
        ([(X[:5], Y[:4])], r"equally many rows.*\(5, 3\), \(4,\)"),
        ([X[:5], X[:5, :2]], r"batch 1 has rows of shape \(2,\)"),
        ([np.arange(5), Y[:5]], "type float64, but those of the first batch"),
        ([(X[:5], Y[:5]), (X[:5],)], "Batch 1 has"),
        ([np.array(["a"] * 10)], "not numeric"),
        (3, "must be iterable"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(ValueError, match=message):
        bnn.data.from_batches(batches, 10)
