"""The angle of a rotated face, by a deep kernel, a plain network, and an RBF kernel on pixels.

Faces are turned by up to 90 degrees either way, cropped so that no empty corner shows the angle,
and shrunk to 28x28. Thirty people train and ten others test. The deep kernel is a sparse GP on two
features of a convolutional network, and both are trained together on the bound on the evidence.

`olivetti.npz` holds `images` (400, 64, 64) and `person`, of AT&T Laboratories Cambridge's faces;
scikit-learn's `fetch_olivetti_faces` downloads them. Without `--data` the faces are synthetic.
"""

import _options
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import ndimage

import numpyro_bnn as bnn

DEGREES = 52.0  # The standard deviation of the angles.
POINT = bnn.nn.priors.PointEstimate()


def positive(name, start):
    return numpyro.param(name, start, constraint=dist.constraints.positive)


def features(x):
    x = jax.nn.standardize(x, axis=(1, 2))
    return bnn.nn.lenet("net", x, 2, channels=(8, 16), hidden=(128,), prior=POINT)


def observe(f, y):
    with numpyro.plate("data", len(f)):
        numpyro.sample("y", dist.Normal(f, positive("noise", 0.5)), obs=y)


def network(x, y=None):
    observe(bnn.nn.dense("head", features(x), 1, prior=POINT)[:, 0], y)


def deep_kernel(x, y=None):
    # Bounded features stay among the inducing points, which can then be a fixed grid.
    side = np.linspace(-1, 1, 6)
    inducing = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    kernel = bnn.gp.kernels.RBF(positive("lengthscale", 1.0), positive("variance", 1.0))
    observe(bnn.gp.sparse("f", kernel, jnp.tanh(features(x)), inducing), y)


def pixel_kernel(x, y=None):
    kernel = bnn.gp.kernels.RBF(positive("lengthscale", 30.0), positive("variance", 1.0))
    bnn.gp.marginal("y", kernel, x, positive("noise", 0.2), obs=y)


def synthetic_faces(rng):
    """Dark spots for the eyes and the mouth, on a texture of each person's own."""
    rows, columns = np.mgrid[:64, :64]
    faces = []
    for _ in range(40):
        spots = np.array([[22, 20], [22, 44], [48, 32]]) + 2 * rng.normal(size=(3, 2))
        face = -sum(np.exp(-((rows - r) ** 2 + (columns - c) ** 2) / 40) for r, c in spots)
        face += 4 * ndimage.gaussian_filter(rng.normal(size=(64, 64)), 4)
        faces += [face + 0.1 * rng.normal(size=face.shape) for _ in range(10)]
    return np.array(faces), np.repeat(np.arange(40), 10)


def rotated(faces, count, rng, varied=False):
    """``count`` images, and their angles in units of `DEGREES`.

    ``varied`` mirrors half the faces, and shifts, stretches and blotches each a little.
    """
    angles, side = rng.uniform(-90, 90, count), np.linspace(-22, 22, 28)
    grid, images = np.stack(np.meshgrid(side, side, indexing="ij")), []
    smooth = ndimage.gaussian_filter(faces, (0, 0.6, 0.6))
    for i, angle in enumerate(np.radians(angles)):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        center = np.full((2, 1, 1), 31.5)
        if varied:
            turn *= np.exp(0.08 * rng.normal(size=(2, 1))) * [[1], [rng.choice([-1, 1])]]
            center += 2.5 * rng.normal(size=(2, 1, 1))
        places = center + np.tensordot(turn, grid, 1)
        images.append(
            ndimage.map_coordinates(smooth[i % len(faces)], places, order=1, mode="nearest")
        )
    images = np.array(images)
    if varied:
        blotches = ndimage.gaussian_filter(rng.normal(size=images.shape), (0, 2.5, 2.5))
        strength = rng.random((count, 1, 1)) * images.std(axis=(1, 2), keepdims=True)
        images += strength * blotches / blotches.std()
    return images.astype(np.float32), angles / DEGREES


def fit_pixels(key, x, y, num_steps):
    """Tunes the kernel on 1,000 rows, and then conditions it on all of them."""
    method = bnn.methods.map_estimate(num_steps=num_steps)
    tuned = bnn.fit(pixel_kernel, key, x[:1000], y[:1000], method=method)
    return bnn.fit(numpyro.handlers.substitute(pixel_kernel, tuned.params), key, x, y)


def main():
    options, key = _options.parse(__doc__, data="olivetti.npz"), jax.random.key(0)
    rng = np.random.default_rng(0)
    if options.data:
        with np.load(options.data / "olivetti.npz") as file:
            faces, person = file["images"], file["person"]
    else:
        faces, person = synthetic_faces(rng)
    is_test = np.isin(person, rng.choice(np.unique(person), 10, replace=False))
    faces = (faces - faces[~is_test].mean()) / faces[~is_test].std()
    rows, num_steps = (120, 10) if options.quick else (12_000, 3000)
    training = rng.permutation(faces[~is_test])
    (x, y), plain = rotated(training, rows, rng, varied=True), rotated(training, rows, rng)
    x_test, y_test = rotated(faces[is_test], rows // 6, rng)

    point = bnn.methods.map_estimate(num_steps=num_steps)
    von = bnn.methods.von(num_steps=num_steps)
    posteriors = {
        "RBF on pixels": fit_pixels(key, x, y, min(num_steps, 100)),
        "network": bnn.fit(network, key, x, y, method=point, batch_size=64),
        "deep kernel": bnn.fit(deep_kernel, key, x, y, method=von, batch_size=64),
    }
    unvaried = fit_pixels(key, *plain, min(num_steps, 100)).predict(key, x_test)
    print(f"RBF on unvaried pixels: RMSE {DEGREES * bnn.diagnostics.rmse(unvaried, y_test):.2f}")

    figure, axes = plt.subplots(2, 3, figsize=(12, 7.5), layout="constrained")
    for ax, (name, posterior) in zip(axes[0], posteriors.items(), strict=True):
        prediction = posterior.predict(key, x_test)
        error = DEGREES * bnn.diagnostics.rmse(prediction, y_test)
        covered = bnn.diagnostics.coverage(prediction, y_test)
        print(f"{name:14} RMSE {error:5.2f} degrees, 90% interval covers {covered:.2f}")
        ax.plot(DEGREES * y_test, DEGREES * prediction.mean, ".", markersize=3, alpha=0.5)
        ax.axline((0, 0), slope=1, color="gray", linewidth=1)
        ax.set(title=f"{name}: RMSE {error:.1f}°", xlabel="angle", ylabel="predicted angle")
    order = np.argsort(y_test[:300])
    shown = x_test[order[np.linspace(0, len(order) - 1, 16).astype(int)]]
    axes[1, 0].imshow(shown.reshape(4, 4, 28, 28).swapaxes(1, 2).reshape(112, 112), cmap="gray")
    axes[1, 0].set(title="test faces, by angle", xticks=[], yticks=[])
    for ax, name in zip(axes[1, 1:], ("RBF on pixels", "deep kernel"), strict=True):
        matrix = bnn.diagnostics.learned_covariance(posteriors[name], key, x_test[:300])
        bnn.plots.covariance(matrix, np.round(DEGREES * y_test[:300]), ax=ax)
        ax.set(title=f"covariance: {name}", xlabel="angle", ylabel="angle")
    figure.savefig(options.output / "face_orientation.png", dpi=110)


if __name__ == "__main__":
    main()
