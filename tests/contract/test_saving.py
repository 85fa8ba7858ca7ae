"""What every method gives can be saved, and comes back whole."""

import pytest
from cases import METHODS, fit, linear, regression_data
from storage.checks import assert_same

import numpyro_bnn as bnn


@pytest.mark.parametrize("method", METHODS)
def test_every_field_comes_back_from_a_file(method, tmp_path):
    posterior = fit(linear, *regression_data(8), method=method)
    bnn.save(posterior, tmp_path / "posterior")
    assert_same(bnn.load(tmp_path / "posterior", linear), posterior)
