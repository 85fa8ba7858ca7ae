"""A convolutional network that has seen no other image removes the noise from a photograph.

The network maps fixed random numbers to an image, and is fitted to the noisy pixels alone (Ulyanov,
Vedaldi and Lempitsky, 2018). Its architecture is the prior: it makes edges and smooth regions
easily, and noise only with difficulty. The baseline is a Gaussian blur whose width is chosen by
looking at the clean image, as the network's temperature was.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image

import numpyro_bnn as bnn

NOISE = 0.15


def decoder(code, image=None):
    h = code
    for stage, channels in enumerate((32, 32, 16)):
        h = jax.nn.leaky_relu(bnn.nn.conv(f"conv{stage}", h, channels))
        h = bnn.nn.layer_norm(f"norm{stage}", h, axis=(1, 2))
        h = jax.image.resize(h, (1, 2 * h.shape[1], 2 * h.shape[2], channels), "linear")
    h = jax.nn.leaky_relu(bnn.nn.dense("mix", h[0], 16))
    colors = jax.nn.sigmoid(bnn.nn.dense("colors", h, 3))
    numpyro.sample("image", dist.Normal(colors, NOISE), obs=image)


def photograph(side):
    square = load_sample_image("flower.jpg")[50:306, 120:376] / 255
    return square.reshape(side, 256 // side, side, 256 // side, 3).mean(axis=(1, 3))


def main():
    options, key, rng = _options.parse(__doc__), jax.random.key(0), np.random.default_rng(0)
    side, num_steps = (16, 20) if options.quick else (128, 1200)
    clean = photograph(side)
    noisy = clean + NOISE * rng.normal(size=clean.shape)
    code = rng.normal(size=(1, side // 8, side // 8, 32))

    def psnr(image):
        return -10 * np.log10(np.mean((image - clean) ** 2))

    # At a temperature of 1 a diagonal Gaussian over so many weights blurs the petals away.
    method = bnn.methods.ivon(num_steps=num_steps)
    posterior = bnn.fit(decoder, key, code, noisy, method=method, temperature=0.03)
    prediction = posterior.predict(key, code, num_samples=30)
    blurs = [gaussian_filter(noisy, (width, width, 0)) for width in np.linspace(0.5, 3, 26)]
    images = {"noisy": noisy, "best blur": max(blurs, key=psnr), "network": prediction.mean}

    figure, axes = plt.subplots(1, 4, figsize=(14, 3.9), layout="constrained")
    axes[0].imshow(clean)
    axes[0].set(title="clean", xticks=[], yticks=[])
    for ax, (name, image) in zip(axes[1:], images.items(), strict=True):
        print(f"{name:10} {psnr(image):.1f} dB")
        ax.imshow(image.clip(0, 1))
        ax.set(title=f"{name}: {psnr(image):.1f} dB", xticks=[], yticks=[])
    figure.savefig(options.output / "deep_image_prior.png", dpi=110)


if __name__ == "__main__":
    main()
