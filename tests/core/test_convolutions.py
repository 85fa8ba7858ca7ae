"""Compiled programs convolve with their channels last, which is the fast way on a CPU."""

import re

import jax
import numpy as np
import pytest

from numpyro_bnn._src.runtime import backend
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.rewrites import rewritten_for_cpu


def descend(arrays):
    """Steps in a loop on a strided convolution of PyTorch's layout, and on a grouped one."""
    x, kernels = arrays

    def loss(kernels):
        hidden = jax.lax.conv_general_dilated(x, kernels[0], (2, 1), ((1, 0), (0, 2)))
        options = {"rhs_dilation": (1, 2), "feature_group_count": 2}
        return (
            jax.lax.conv_general_dilated(hidden, kernels[1], (1, 1), "SAME", **options) ** 2
        ).mean()

    def step(_, kernels):
        return jax.tree.map(lambda w, g: w - 1e-3 * g, kernels, jax.jit(jax.grad(loss))(kernels))

    return {"kernels": jax.lax.fori_loop(0, 3, step, kernels)}


@pytest.mark.core
def test_a_loop_of_gradients_has_the_fast_layout_and_the_same_result():
    rng = np.random.default_rng(0)
    x, *kernels = (
        rng.normal(size=s).astype("f4") for s in [(5, 3, 7, 6), (4, 3, 2, 3), (6, 2, 3, 2)]
    )
    text = jax.jit(rewritten_for_cpu(descend)).lower((x, kernels)).as_text()
    layouts = set(re.findall(r"convolution\(.*dim_numbers = (.*?), window", text))
    assert layouts == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
    found, expected = compiled(descend)((x, kernels)), descend((x, kernels))
    for one, other, start in zip(found["kernels"], expected["kernels"], kernels, strict=True):
        np.testing.assert_allclose(one - start, other - start, rtol=1e-3, atol=1e-5)


def test_a_large_sum_keeps_its_precision(monkeypatch):
    monkeypatch.setattr(backend, "has_fast_sums", lambda: False)
    x = np.random.default_rng(0).random((4, 900, 32), np.float32)
    program = jax.jit(rewritten_for_cpu(lambda x: (x**2).sum()))
    assert "dot_general" in program.lower(x).as_text()
    np.testing.assert_allclose(program(x), np.sum(x.astype(float) ** 2), rtol=1e-6)
