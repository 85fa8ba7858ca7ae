"""The kernels of infinite networks, against their formulas and against wide finite networks."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

from numpyro_bnn import diagnostics, nn
from numpyro_bnn.gp import kernels as ks

X = np.random.default_rng(0).normal(size=(5, 3)) * [[0.3], [1], [1], [2], [4]]


def recursion(x, depth, activation, weight_scale, bias_scale):
    """The NNGP and the NTK by the textbook's formulas, in float64."""
    covariance = tangent = weight_scale**2 * x @ x.T / x.shape[1] + bias_scale**2
    for _ in range(depth):
        a = np.diag(covariance)
        if activation == "relu":
            bound = np.sqrt(np.outer(a, a))
            t = np.arccos(np.clip(covariance / bound, -1, 1))
            t[t < 1e-7] = 0
            value = bound * (np.sin(t) + (np.pi - t) * np.cos(t)) / (2 * np.pi)
            slope = (np.pi - t) / (2 * np.pi)
        else:
            both = np.outer(1 + 2 * a, 1 + 2 * a)
            value = 2 / np.pi * np.arcsin(2 * covariance / np.sqrt(both))
            slope = 4 / np.pi / np.sqrt(both - 4 * covariance**2)
        covariance = weight_scale**2 * value + bias_scale**2
        tangent = covariance + weight_scale**2 * slope * tangent
    return np.stack([covariance, tangent])


def wide_network(x, is_relu, width, outputs):
    def activation(h):  # Chosen by a traced flag, so that both share one compile.
        return jnp.where(is_relu, jax.nn.relu(h), jax.lax.erf(h))

    f = nn.mlp("net", x, [width, width, outputs], activation=activation)
    numpyro.sample("y", dist.Normal(f, 0.5))


@pytest.mark.usefixtures("unoptimized")
def test_the_arcsine_kernel_matches_its_reference_value_and_holds_on_years():
    assert_allclose(ks.ArcSine()([0.7], [1.5]), 0.5403, atol=5e-5)
    expected = recursion(np.array([[2000.0], [2000.5]]), 1, "erf", 1.0, 1.0)[0, 0, 1] - 1
    assert_allclose(ks.ArcSine()([2000.0], [2000.5]), expected, atol=1e-6)


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_values_and_slopes_match_the_recursion_at_close_and_equal_inputs(activation):
    x = np.vstack([X, X[1], X[2] + 1e-3])
    move = np.random.default_rng(1).normal(size=x.shape)
    move[5] = move[1]

    def moved(step):
        return x + step * move, 4, activation, 1.3 + step, 0.4 - step

    def matrices(step):
        x, *options = moved(step)
        kernels = ks.NNGP(*options), ks.NTK(*options)
        return jnp.stack([kernel(x) for kernel in kernels]), kernels[1].diag(x)

    (values, diagonal), (slopes, _) = jax.jit(lambda s: jax.jvp(matrices, (s,), (1.0,)))(0.0)
    expected = recursion(*moved(0))
    assert_allclose(values, expected, rtol=1e-5, atol=1e-6)
    assert_allclose(diagonal, np.diag(expected[1]), rtol=1e-5)
    expected = (recursion(*moved(1e-6)) - recursion(*moved(-1e-6))) / 2e-6
    assert_allclose(slopes, expected, rtol=2e-3, atol=1e-3)


@pytest.mark.usefixtures("unoptimized")
def test_gradients_are_finite_at_zero_and_opposite_inputs_with_no_bias():
    x = np.array([[0.0], [1.0], [1.0], [-2.0]])
    gradient = jax.jit(jax.grad(lambda k, x: k(x).sum(), (0, 1)))(ks.NTK(2, bias_scale=0.0), x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    # With no bias the kernel is proportional to the sixth power of the weights' scale.
    expected = 6 * recursion(x[1:], 2, "relu", 2**0.5, 0.0)[1].sum() / 2**0.5
    assert_allclose(gradient[0].weight_scale, expected, rtol=1e-3)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_wide_networks_under_the_default_prior_have_the_default_kernels(key, activation):
    given, kernel = (X, float(activation == "relu")), ks.NNGP(2, activation)
    report = diagnostics.limit_check(
        wide_network, key, *given, 96, 64, kernel=kernel, num_samples=400
    )
    assert report.stats["covariance_error"] < 3 * report.stats["covariance_noise"] < 0.07

    keys = jax.random.split(key, 6)
    draws = np.array([diagnostics.empirical_ntk(wide_network, k, *given, 768, 4) for k in keys])
    expected = ks.NTK(2, activation)(X)
    noise = np.linalg.norm(draws.std(axis=0, ddof=1)) / np.sqrt(len(draws))
    assert (
        np.linalg.norm(draws.mean(axis=0) - expected) < 3 * noise < 0.1 * np.linalg.norm(expected)
    )


def test_a_wide_convolutional_network_has_the_convolutional_kernel(key):
    images = np.random.default_rng(0).normal(size=(4, 6, 5, 2)) * 3
    images[1] = np.roll(images[0], 1, axis=0) / 2

    def model(x):
        for layer in "ab":
            x = jax.nn.relu(nn.conv(layer, x, 32, stride=2))
        numpyro.deterministic("f", nn.dense("out", x.reshape(len(x), -1), 64))

    kernel = ks.ConvNNGP(2, stride=2)
    report = diagnostics.limit_check(model, key, images, kernel=kernel, num_samples=400, site="f")
    assert report.stats["covariance_error"] < 3 * report.stats["covariance_noise"] < 0.07


@pytest.mark.usefixtures("unoptimized")
def test_the_convolutional_kernel_in_blocks_is_a_mean_of_dense_kernels_over_patches():
    images = np.random.default_rng(0).integers(256, size=(21, 32, 32), dtype=np.uint8)
    images[20] = images[0]
    patches = np.lib.stride_tricks.sliding_window_view(images, (2, 2), axis=(1, 2))
    patches = np.moveaxis(patches.reshape(21, -1, 4), 1, 0).astype(float)
    expected = np.mean([recursion(patch, 1, "relu", 1.2, 0.5)[0] for patch in patches], axis=0)
    kernel = ks.ConvNNGP(1, "relu", 1.2, 0.5, kernel_size=2, padding="valid")
    assert_allclose(kernel(images), expected, rtol=1e-5)
    assert_allclose(kernel(images, images[:3]), expected[:, :3], rtol=1e-5)
    assert_allclose(kernel.diag(images), np.diag(expected), rtol=1e-5)


def test_the_check_tells_a_wrong_kernel_and_heavy_tails_from_noise(key):
    def model(x, df):
        with numpyro.plate("weights", 3):
            w = numpyro.sample("w", dist.StudentT(df, 0, jnp.sqrt(1 - 2 / df)))
        numpyro.sample("y", dist.Bernoulli(logits=x @ w))

    def check(df, matrix):
        return diagnostics.limit_check(model, key, X, df, kernel=matrix, num_samples=4000)

    exact = X @ X.T
    gaussian = check(1000.0, exact)
    assert gaussian.ok
    noise = np.sqrt((np.sum(exact**2) + np.trace(exact) ** 2) / 4000) / np.linalg.norm(exact)
    assert_allclose(gaussian.stats["covariance_noise"], noise, rtol=0.1)
    assert [problem.code for problem in check(1000.0, 1.3 * exact).problems] == ["covariance"]
    assert [problem.code for problem in check(5.0, exact).problems] == ["non_gaussian"]
    found = diagnostics.prior_covariance(model, key, X, 1000.0, num_samples=4000)
    assert np.linalg.norm(found - exact) < 3 * noise * np.linalg.norm(exact)
    with pytest.raises(ValueError, match=r"`kernel` must give a matrix of shape \(5, 5\)"):
        check(5.0, np.eye(3))


@pytest.mark.usefixtures("unoptimized")
def test_the_empirical_ntk_is_the_product_of_jacobians(key):
    def model(x, y=None):
        scale = numpyro.sample("scale", dist.HalfNormal())
        w = numpyro.sample("w", dist.Normal(0, scale).expand([3, 2]).to_event(2))
        logits = jnp.tanh(x @ w) + numpyro.param("b", jnp.zeros(2))
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    values = {"scale": 0.5, "w": X[:3, :2] / 2}
    slopes = 1 - np.tanh(X @ values["w"]) ** 2
    found = diagnostics.empirical_ntk(model, key, X, np.zeros(5, int), values=values)
    assert_allclose(found, 0.25 * (X @ X.T) * (slopes @ slopes.T) / 2 + 1, rtol=1e-4)
    found = diagnostics.empirical_ntk(model, key, X, values=values, prior_scaled=False, output=1)
    assert_allclose(found, (X @ X.T) * np.outer(slopes[:, 1], slopes[:, 1]) + 1, rtol=1e-4)
    with pytest.raises(ValueError, match="`values` has 'v'"):
        diagnostics.empirical_ntk(model, key, X, values={"v": 1.0})
