"""JAX's persistent cache holds every program, so a second process compiles none."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, numpy as np, numpyro_bnn as bnn
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
key, x = jax.random.key(0), np.random.default_rng({seed}).normal(size=(40 + {seed}, 2))
y, methods = x[:, 0] + np.sin(9 * x[:, 1]), bnn.methods
for model, method in [
    (bnn.models.gp_regression(x, y), methods.map_estimate(num_steps=20)),
    (bnn.models.regression(x, y, hidden=(4,)), methods.ivon(num_steps=20)),
]:
    posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
    posterior.predict(key, x).mean, posterior.predictor(key, 10)(x[:3])
posterior = bnn.fit(model, key, x[:40], y[:40], method=method, progress_bar=False)
bnn.diagnose(posterior, key), bnn.to_arviz(posterior, key, num_samples=20)
print(events.count("compile_requests_use_cache"), events.count("cache_hits"))
"""


@pytest.mark.slow
def test_a_second_process_with_other_rows_finds_every_program(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def requests_and_hits(seed):
        command = [sys.executable, "-c", PROGRAM.format(seed=seed)]
        return [*map(int, subprocess.check_output(command, env=os.environ | settings).split())]

    assert requests_and_hits(1)[1] < 5
    requests, hits = requests_and_hits(2)
    assert requests == hits > 10
