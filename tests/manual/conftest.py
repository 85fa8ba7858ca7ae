import jax
import matplotlib.pyplot as plt
import pytest


@pytest.fixture
def as_a_user(tmp_path, monkeypatch, unoptimized):
    """Runs in an empty folder, and takes back what a script may leave in the process."""
    monkeypatch.chdir(tmp_path)
    is_x64 = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", is_x64)
    plt.close("all")
