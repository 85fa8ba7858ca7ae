"""Segmentation of CamVid with a small U-Net: entropy maps, and the NLL of the labelled pixels.

One network is trained with AdamW, and MultiSWAG trains three of its own. To suit two cores, the
images have 72 x 96 pixels, and the network works at half of that.
"""

import _plain
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from flax import linen

import numpyro_bnn as bnn

FILE, CLASSES, BATCH = "camvid_small.npz", 11, 8  # The label 11 marks an unlabelled pixel.


class UNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        def layer(x, width, stride=1):
            return linen.relu(linen.GroupNorm(4)(linen.Conv(width, (3, 3), stride)(x)))

        fine = layer(x, 16, 2)
        middle = layer(fine, 32, 2)
        x = layer(layer(middle, 48, 2), 48)
        for skip in middle, fine:
            x = linen.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = layer(x + skip, skip.shape[-1])
        return linen.ConvTranspose(CLASSES, (2, 2), (2, 2))(x)


def load(folder):
    with np.load(folder / FILE) as file:
        return [
            (file[f"{part}_images"] / np.float32(64) - 2, file[f"{part}_labels"].astype(np.int32))
            for part in ("train", "val", "test")
        ]


def likelihood(logits, y):
    return dist.Categorical(logits=logits).mask(True if y is None else y < CLASSES).to_event(2)


def init(x):
    return jax.jit(UNet().init)(jax.random.key(0), x[:1])


def train(data, num_steps):
    def loss(variables, state, key, x, y):
        each = optax.softmax_cross_entropy_with_integer_labels(
            UNet().apply(variables, x), y % CLASSES
        )
        return jnp.mean(each, where=y < CLASSES), None

    optimizer = optax.adamw(_plain.schedule(1e-2, num_steps))
    return _plain.train(loss, init(data[0]), None, optimizer, data, num_steps, BATCH)[0]


def make_model(variables):
    def model(x, y=None):
        logits = bnn.nn.flax_module("net", UNet(), variables)(x)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", likelihood(logits, y), obs=y)

    return model


def plot(images, labels, probs):
    figure, axes = plt.subplots(
        len(images), 4, figsize=(11, 2.1 * len(images)), layout="constrained"
    )
    classes = {"cmap": "tab20", "vmin": 0, "vmax": 19, "interpolation": "nearest"}
    for row, image, label, each in zip(axes, images, labels, probs, strict=True):
        row[0].imshow((image + 2) / 4)
        row[1].imshow(np.ma.masked_equal(label, CLASSES), **classes)
        row[2].imshow(each.argmax(-1), **classes)
        shown = row[3].imshow(-(each * np.log(each + 1e-12)).sum(-1), vmin=0, vmax=2, cmap="magma")
    for ax, title in zip(axes[0], ("image", "labels", "prediction", "entropy"), strict=True):
        ax.set_title(title)
    for ax in axes.ravel():
        ax.set_axis_off()
    figure.colorbar(shown, ax=axes[:, 3], label="nats")
    return figure


def main():
    options = _plain.parse(__doc__, FILE, steps=1000)
    (x, y), _, (x_test, y_test) = load(options.data)
    variables, key = train((x, y), options.steps), jax.random.key(0)
    method = bnn.methods.ensemble(bnn.methods.swag(num_steps=2 * options.steps), num_members=3)
    posterior = bnn.fit(make_model(init(x)), key, x, y, method=method, batch_size=BATCH)
    forward = jax.jit(lambda x: jax.nn.softmax(UNet().apply(variables, x)))
    results = {
        "AdamW": _plain.in_batches(forward, x_test),
        "MultiSWAG": posterior.predict(key, x_test, num_samples=18).probs,
    }
    for name, probs in results.items():
        _plain.report(name, _plain.scores(probs[y_test < CLASSES], y_test[y_test < CLASSES]))
    shown = slice(None, None, len(x_test) // 3 + 1)
    figure = plot(x_test[shown], y_test[shown], results["MultiSWAG"][shown])
    figure.savefig(options.output / "camvid.png", dpi=90)


if __name__ == "__main__":
    main()
