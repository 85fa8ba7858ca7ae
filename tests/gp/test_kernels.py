"""The ordinary kernels, against scikit-learn, tinygp and float64 formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as sk

from numpyro_bnn import plots
from numpyro_bnn.gp import kernels as ks

pytestmark = pytest.mark.usefixtures("unoptimized")
MATERN = {0.5: ks.Matern12, 1.5: ks.Matern32, 2.5: ks.Matern52}


class Polynomial(ks.Kernel):
    static = ("degree",)

    def __init__(self, offset, degree):
        self.offset, self.degree = offset, degree

    def _matrix(self, x1, x2):
        return (x1 @ x2.T + self.offset) ** self.degree


def periodic(x1, x2, lengthscale, period):
    sines = np.sin(np.pi * (x1[:, None] - x2) / period)
    return np.exp(-2 * np.sum((sines / lengthscale) ** 2, axis=-1))


def mixture(x1, x2, weights, frequencies, lengthscales):
    tau = (x1[:, None] - x2)[:, :, None]
    envelope = np.exp(-0.5 * np.sum((tau / lengthscales) ** 2, axis=-1))
    return envelope * np.cos(2 * np.pi * np.sum(tau * frequencies, axis=-1)) @ weights


def differences(fn, vector, step=1e-5):
    """Central differences of ``fn``, with the coordinates on the last axis."""
    moves = step * np.eye(len(vector))
    return np.stack([(fn(vector + m) - fn(vector - m)) / (2 * step) for m in moves], axis=-1)


@pytest.mark.parametrize("width", [3, 40])
def test_matrices_and_diagonals_match_references(width):
    rng = np.random.default_rng(width)
    x1, x2 = rng.normal(size=(7, width)), rng.normal(size=(5, width))
    x1[1] = x2[0] = x1[0]
    scales = np.sqrt(width) * rng.uniform(1, 2, width)
    parts = np.array([1.0, 0.5]), rng.normal(size=(2, width)) / width, np.outer([1, 3], scales)
    pairs = [
        (ks.RBF(scales, 2.0), 2.0 * sk.RBF(scales)),
        *((kind(scales), sk.Matern(scales, nu=nu)) for nu, kind in MATERN.items()),
        (ks.RationalQuadratic(4.0, alpha=0.7), sk.RationalQuadratic(4.0, 0.7)),
        (ks.Linear(1 / width) + 4, 1 / width * sk.DotProduct(0) + 4),
        (np.float64(3) * ks.RBF(scales) * ks.Constant(0.5), 1.5 * sk.RBF(scales)),
        (ks.Periodic(scales, period=1.3), lambda a, b: periodic(a, b, scales, 1.3)),
        (ks.SpectralMixture(*parts), lambda a, b: mixture(a, b, *parts)),
        (ks.RBF().on_columns([2, 0]), lambda a, b: sk.RBF()(a[:, [2, 0]], b[:, [2, 0]])),
        (ks.Linear().on_columns(slice(1, 3)), lambda a, b: a[:, 1:3] @ b[:, 1:3].T),
        (Polynomial(1.0, 2) * width**-2, lambda a, b: (a @ b.T + 1) ** 2 / width**2),
    ]
    both = jax.jit(lambda kernels, a, b: [(k(a, b), k.diag(a)) for k in kernels])
    found = both([kernel for kernel, _ in pairs], x1, x2)
    for (kernel, reference), (matrix, diagonal) in zip(pairs, found, strict=True):
        assert_allclose(matrix, reference(x1, x2), atol=5e-6, rtol=2e-6, err_msg=repr(kernel))
        assert_allclose(diagonal, np.diag(reference(x1, x1)), rtol=2e-6, err_msg=repr(kernel))


def test_random_kernels_are_symmetric_positive_semidefinite_and_blind_to_other_rows():
    def build(a, b, c):
        rough = ks.Matern12(a) * ks.Periodic(b, period=c) + ks.RationalQuadratic(b, a, c)
        smooth = ks.RBF([a, b]) * ks.Linear(c) + ks.Matern32(b).on_columns([1]) * ks.Matern52(c)
        spectral = ks.SpectralMixture([a, b], [[c, -a], [0, b]], [b, c])
        return [rough, smooth + ks.Constant(a), spectral, ks.ArcSine(a, b, c), ks.NNGP(), ks.NTK()]

    both = jax.jit(lambda kernels, x: [(k(x), k.diag(x), k(x[:7], x[::-3])) for k in kernels])
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(30, 2))[rng.integers(30, size=30)] * rng.lognormal(sigma=2)
        for matrix, diagonal, block in jax.device_get(both(build(*rng.lognormal(size=3)), x)):
            tolerance = 3e-6 * diagonal.max()
            assert_allclose(matrix, matrix.T, atol=tolerance)
            assert_allclose(np.diag(matrix), diagonal, atol=tolerance)
            assert_allclose(block, matrix[:7, ::-3], atol=10 * tolerance)
            assert np.linalg.eigvalsh(matrix.astype(float))[0] > -10 * tolerance


@pytest.mark.parametrize(("nu", "width"), [(0.5, 2), (1.5, 2), (2.5, 2), (2.5, 20)])
def test_matern_derivatives_are_right_at_a_duplicated_point(nu, width):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(3, width)), rng.normal(size=(3, 3))
    x[1] = x[0]
    vector = np.concatenate([np.sqrt(width) * rng.uniform(1, 2, width), x.ravel()])

    def total(vector):
        return jnp.sum(weights * MATERN[nu](vector[:width])(vector[width:].reshape(x.shape)))

    def reference(vector):
        return np.sum(weights * sk.Matern(vector[:width], nu=nu)(vector[width:].reshape(x.shape)))

    direction = rng.normal(size=len(vector))
    if nu == 0.5:  # Its kink has a second derivative only along moves that keep the duplicates.
        direction[2 * width : 3 * width] = direction[width : 2 * width]
    (_, gradient), (slope, curvature) = jax.jit(
        lambda v, t: jax.jvp(jax.value_and_grad(total), (v,), (t,))
    )(vector, direction)
    expected = differences(reference, vector)
    ahead, behind = (differences(reference, vector + s * direction, 1e-5) for s in (1e-4, -1e-4))
    assert_allclose(gradient, expected, atol=1e-5)
    assert_allclose(slope, expected @ direction, atol=1e-5)
    assert_allclose(curvature, (ahead - behind) / 2e-4, atol=2e-3)


def test_large_matrices_and_their_gradients_match_float64():
    rng = np.random.default_rng(0)
    x1, x2, weights = rng.normal(size=(400, 2)), rng.normal(size=(300, 2)), rng.random((400, 300))

    def total(kernel, shift):
        return jnp.mean(weights * kernel(x1 + shift, x2))

    def reference(v):
        waves = mixture(x1 + v[7:], x2, v[:1], v[None, 1:3], v[3]) * periodic(
            x1 + v[7:], x2, v[4], v[6]
        )
        return np.mean(weights * waves * v[5])

    kernel = ks.SpectralMixture([1.5], [[0.1, -0.2]], [2.0]) * ks.Periodic(1.5, 0.7, 3.0)
    point = (kernel, np.array([0.3, 0.1]))
    value, gradient = jax.jit(jax.value_and_grad(total, (0, 1)))(*point)
    vector = np.hstack(jax.tree.leaves(jax.tree.map(np.ravel, point)))
    assert_allclose(value, reference(vector), rtol=1e-4)
    assert_allclose(ravel_pytree(gradient)[0], differences(reference, vector), atol=2e-6, rtol=1e-3)


def test_float32_is_accurate_on_inputs_as_users_have_them():
    rng = np.random.default_rng(0)
    # Bursts of readings seconds apart, over three years.
    seconds = 1_700_000_000 + np.repeat(rng.integers(10**8, size=4), 3) + rng.integers(60, size=12)
    column = (seconds - seconds[0])[:, None].astype(float)
    near = sk.Matern(20.0, nu=0.5)(column)
    for x in (seconds, seconds + 0.25, pd.Series(seconds), seconds.tolist()):
        assert_allclose(ks.Matern12(20.0)(x), near, atol=1e-6)
    assert_allclose(ks.Matern12(20e9)(seconds * 10**9), near, atol=1e-5)
    assert_allclose(jax.jit(ks.Matern12(20.0))(jnp.asarray(seconds)), near, atol=1e-6)

    day = 86164.0905
    expected = sk.ExpSineSquared(0.5, day)(column)
    assert_allclose(ks.Periodic(0.5, period=day)(seconds), expected, atol=5e-6)
    waves = np.ones(1), np.array([[1 / 64]]), np.array([[1e8]])
    assert_allclose(ks.SpectralMixture(*waves)(seconds), mixture(column, column, *waves), atol=5e-6)

    years = 2000 + rng.random((12, 1)) / 10
    assert_allclose(ks.Linear(center=2000)(years), (years - 2000) @ (years - 2000).T, rtol=1e-6)

    pixels = rng.integers(256, size=(6, 28, 28), dtype=np.uint8)
    pixels[1] = pixels[0]
    expected = sk.Matern(3000.0, nu=0.5)(pixels.reshape(6, -1).astype(float))
    for x in (jnp.asarray(pixels), pixels + 1e9):
        assert_allclose(ks.Matern12(3000.0)(x), expected, atol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize("level", [1, 3])
@pytest.mark.parametrize("kernel", MATERN.values())
def test_a_diagonal_survives_the_compiler_fusing_the_scaling_of_the_inputs(kernel, level):
    """A fused multiply-add parts a row from itself by rounding, in some copies of the code."""

    def doubled(lengthscale, x, shift, scale):
        matrix = kernel(lengthscale)((x - shift) * scale)
        return matrix + jnp.diag(jnp.diagonal(matrix))

    rng = np.random.default_rng(0)
    lengthscales, x = rng.uniform(0.5, 2, (3, 1)), rng.uniform(2, 58, (17, 1))
    options = {"xla_backend_optimization_level": level, "xla_llvm_disable_expensive_passes": False}
    program = jax.jit(jax.vmap(doubled, (0, None, None, None)), compiler_options=options)
    matrices = program(lengthscales, x, np.array([3.1]), np.array([0.0731]))
    assert_allclose(np.diagonal(matrices, axis1=1, axis2=2), 2, atol=1e-5)


def test_many_columns_make_no_array_of_pairs_by_columns():
    x = jax.ShapeDtypeStruct((500, 784), jnp.float32)
    gradient = jax.jit(jax.grad(lambda x: ks.RBF(np.ones(784))(x).sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 20 * 4 * 500 * 784


def test_tinygp_kernels_are_accepted_on_either_side():
    tiny = pytest.importorskip("tinygp").kernels
    x = np.linspace(0, 3, 5)
    theirs, ours = tiny.quasisep.Matern32(1.5), ks.Matern32(1.5)
    mixed = [theirs, ours * theirs, tiny.Matern32(1.5) * ours + ours, sum([ours, theirs])]
    kernels = [ks.as_kernel(kernel) for kernel in mixed]
    found = jax.jit(lambda kernels: [(k(x), k.diag(x)) for k in kernels])(kernels)
    one = sk.Matern(1.5, nu=1.5)(x[:, None])
    for (matrix, diagonal), expected in zip(
        found, [one, one**2, one**2 + one, 2 * one], strict=True
    ):
        assert_allclose(matrix, expected, atol=1e-6)
        assert_allclose(diagonal, np.diag(expected), atol=1e-6)


def test_a_kernel_is_a_pytree_of_its_hyperparameters():
    kernel = (ks.RBF(2, 3) + Polynomial(0.5, degree=4)).on_columns(0)
    assert jax.tree.leaves(kernel) == [2.0, 3.0, 0.5]
    assert jax.tree.leaves(jax.tree.map(lambda leaf: -leaf, kernel)) == [-2.0, -3.0, -0.5]
    assert "RBF(lengthscale=2, variance=3) + Polynomial(offset=0.5, degree=4)" in repr(kernel)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ks.RBF(-1.0), "`lengthscale` must be positive"),
        (lambda: ks.RBF(1.0, [1.0, 2.0]), "`variance` must be one number"),
        (lambda: ks.Periodic(period=np.nan), "`period` must be positive"),
        (lambda: -2 * ks.RBF(), "`variance` must be non-negative"),
        (lambda: ks.RBF([1, 2])(np.ones((2, 3))), r"`lengthscale` has shape \(2,\)"),
        (lambda: ks.RBF([1, 2]).diag(np.ones(2)), r"`lengthscale` has shape \(2,\)"),
        (lambda: ks.RBF()(np.ones((2, 3)), np.ones(2)), r"`x1` has shape \(2, 3\) and `x2`"),
        (lambda: ks.RBF()([0.0, np.nan]), "`x1`.*row 1"),
        (lambda: ks.RBF()(["a", "b"]), "`x1` must hold real numbers"),
        (lambda: ks.RBF().on_columns(3)(np.ones((2, 3))), r"`columns` is \[3\]"),
        (lambda: ks.SpectralMixture([1, 1], [1], [1, 1]), "`frequencies` has shape"),
        (lambda: ks.SpectralMixture([1], [1], [1])(np.ones((2, 3))), "`frequencies` has shape"),
        (lambda: ks.SpectralMixture.from_data([1, 2], [1], 2), "`x` has 2 rows and `y` has 1"),
        (lambda: ks.NNGP(activation="tanh"), "`activation` must be one of"),
        (lambda: ks.ConvNNGP()(np.ones((2, 3))), "Reshape flat images"),
        (lambda: ks.ConvNNGP(2, padding="valid")(np.ones((2, 4, 4))), "too small"),
        (lambda: ks.as_kernel(ks.RBF), "is a class"),
        (lambda: ks.as_kernel(sk.RBF()), "`kernel` must be one of"),
        (lambda: plots.covariance(np.eye(3), [1, 2]), "`order_by` must hold one value"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_mixture_from_data_extrapolates_a_trend_and_seasons_across_a_gap():
    rng = np.random.default_rng(0)
    t = np.sort(np.r_[rng.uniform(1990, 1997, 150), rng.uniform(2000, 2010, 200)])[:, None]
    y = (t - 2000) / 2 + np.sin(2 * np.pi * t) + 0.3 * np.cos(4 * np.pi * t)
    past = t[:, 0] < 2007
    noisy = y[past] + 0.1 * rng.normal(size=y[past].shape)
    kernel = ks.SpectralMixture.from_data(t[past], noisy, 5)
    assert_allclose(kernel.frequencies[:3], [0, 1, 2], atol=0.01)
    assert_allclose(kernel.weights[1:3], [0.5, 0.045], rtol=0.2)
    parts = kernel.weights, kernel.frequencies[:, None], kernel.lengthscales[:, None]
    matrix = mixture(t, t[past], *parts)
    mean = matrix[~past] @ np.linalg.solve(matrix[past] + 0.01 * np.eye(past.sum()), noisy)
    assert np.sqrt(np.mean((mean - y[~past]) ** 2)) < 0.15


@pytest.mark.parametrize("frequency", [[0.7, -0.3], [0, 0, 0.7, 0, 0]])
def test_a_mixture_from_data_finds_a_plane_wave(frequency):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (400, len(frequency)))
    y = np.sin(2 * np.pi * x @ frequency) + 0.3 * rng.normal(size=400)
    found = ks.SpectralMixture.from_data(x, y, 3).frequencies[0]
    assert_allclose(found * np.sign(found @ frequency), frequency, atol=0.01)


def test_a_mixture_from_data_takes_a_smooth_draw_for_a_band():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 200, (500, 1))
    y = np.linalg.cholesky(sk.RBF(2.0)(x) + 0.01 * np.eye(500)) @ rng.normal(size=500)
    kernel = ks.SpectralMixture.from_data(x, y, 1)
    assert_allclose([kernel.weights[0], kernel.lengthscales[0] / 2], 1, rtol=0.6)


def test_the_heat_map_is_ordered_by_label():
    labels = np.array(["b", "a", "b", "a", "a"])
    ax = plots.covariance(labels[:, None] == labels, labels)
    groups = np.array([0, 0, 0, 1, 1])
    assert_allclose(ax.images[0].get_array(), groups[:, None] == groups)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "b"]
    assert_allclose(ax.get_xticks(), [1, 3.5])
