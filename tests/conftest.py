import os

# Two devices, so that parallel chains really run in parallel. This must come before JAX starts.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")

import jax
import pytest


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def _compile_log():
    log = []

    def listen(event, duration, **kwargs):
        if event == "/jax/core/compile/backend_compile_duration":
            log.append(kwargs.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    return log


@pytest.fixture
def compiles(_compile_log):
    """The names of the programs compiled since the list was last cleared."""
    _compile_log.clear()
    return _compile_log
