"""One script on two real processes, which talk over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import assert_gaussian, fit, linear, linear_posterior, regression_data

import numpyro_bnn as bnn

pytestmark = pytest.mark.slow
X, Y = regression_data(203)


def run_both(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    here = Path(__file__).parent
    environment = {n: x for n, x in os.environ.items() if not n.lower().endswith("_proxy")}
    environment |= {"PYTHONPATH": str(here.parent), "JAX_PLATFORMS": "cpu"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, here / "two_processes.py", str(port), folder]
    processes = [subprocess.Popen([*command, number], env=environment) for number in "01"]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [dict(np.load(folder / f"{number}.npz")) for number in "01"]


def test_two_processes_with_unequal_shares_get_the_posterior_of_all_the_rows(tmp_path):
    first, second = run_both(tmp_path)
    np.testing.assert_equal(first, second)

    assert first["held"] == 102 and first["ok"]
    mean, precision = linear_posterior(X, Y)
    assert_gaussian(first["rows"], mean, precision, "von")
    np.testing.assert_allclose(first["prediction"], X[:5] @ mean, atol=0.03)
    np.testing.assert_array_equal(first["resumed"], first["rows"])

    method = bnn.methods.ensemble(bnn.methods.map_estimate(num_steps=3), num_members=3)
    alone = fit(linear, X, Y, method=method, batch_size=32).distribution.values
    np.testing.assert_allclose(first["members"], alone, atol=1e-4)
