"""A large array is not copied, and gives the same fit as a copy would."""

import pickle

import numpy as np
import pytest
from cases import fit, regression_data, subsampled
from cases import linear as model

import numpyro_bnn as bnn
from numpyro_bnn._src.model.derived import padded
from numpyro_bnn._src.runtime import sources


@pytest.fixture
def data(monkeypatch):
    """Inputs that count as large, and that begin at no multiple of 64 bytes."""
    monkeypatch.setattr(sources, "BORROWED_BYTES", 2000)
    monkeypatch.setattr(padded, "_MOST_NUMBERS", 0)
    x, y = regression_data(200)
    memory = np.empty(x.size + 16, "f")
    held = memory[(16 - memory.ctypes.data) % 64 // 4 :][: x.size].reshape(x.shape)
    held[...] = x
    return held, y


def test_the_fit_shares_the_array_and_refuses_its_rows_once_they_change(data, key, tmp_path):
    (x, y), options = data, {"method": "ivon", "batch_size": 50}
    posterior, copied = fit(model, x, y, **options), fit(model, x.astype(float), y, **options)
    assert np.shares_memory(np.asarray(posterior.target.call.data["x"]), x)
    np.testing.assert_allclose(posterior.distribution.mean, copied.distribution.mean, atol=1e-5)
    bnn.save(posterior, tmp_path / "whole")
    others = bnn.load(tmp_path / "whole", model), pickle.loads(pickle.dumps(posterior))
    original, expected = x.copy(), posterior.predict(key).mean

    x[:, 1] = 0
    np.testing.assert_allclose(posterior.predict(key, original).mean, expected, atol=1e-5)
    for use in (lambda: posterior.predict(key), lambda: bnn.save(posterior, tmp_path / "lost")):
        with pytest.raises(ValueError, match="`x` has been written to"):
            use()
    x[...] = original
    for each in (posterior, *others):
        np.testing.assert_allclose(each.predict(key).mean, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sgld", "laplace_kron", "swag", "map", None])
def test_methods_and_tools_take_it(data, method, key):
    x, y = data
    options = {"method": method, "batch_size": 50, "temperature": "learn" if method == "map" else 1}
    posterior = fit(subsampled if method == "swag" else model, x, y, **options)
    np.testing.assert_allclose(posterior.distribution.mean, np.linalg.lstsq(x, y)[0], atol=0.1)
    bnn.diagnose(posterior, key)
    exported = bnn.to_arviz(posterior, key, num_samples=20)
    np.testing.assert_array_equal(exported.constant_data["x"], x)
