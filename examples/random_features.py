"""An untrained convolutional network's features make a better kernel than the pixels do.

One draw from the prior of two convolutions with pooling turns each image into features. The same
RBF Gaussian process then regresses one-hot labels on those, and on the pixels, with its
hyperparameters chosen by the evidence. The images are scikit-learn's digits, or MNIST by `--data`.
"""

from itertools import product

import _options
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from sklearn.datasets import load_digits

import numpyro_bnn as bnn

# Lengthscales, variances and noise scales.
GRID = np.array(list(product((0.7, 1, 1.4, 2, 3), (0.025, 0.05, 0.1, 0.2, 0.4), (0.01, 0.05))))


def load(folder):
    if folder is None:
        digits = load_digits()
        return digits.images[..., None] / 16, digits.target
    with np.load(folder / "mnist_test.npz") as file:
        return file["images"][..., None] / 255, file["labels"]


def convolutions(images):
    size = 5 if images.shape[1] > 8 else 3
    prior = {"b": dist.Normal(0, 0.1)}
    h = images
    for layer, channels in enumerate((32, 64)):
        h = jax.nn.relu(bnn.nn.conv(f"conv{layer}", h, channels, size, prior=prior))
        h = bnn.nn.avg_pool(h) if size == 5 or layer else h
    return h.reshape(len(h), -1)


def process(x, hyperparameters, y=None):
    lengthscale, variance, noise = hyperparameters
    kernel = bnn.gp.kernels.RBF(lengthscale, variance)
    bnn.gp.marginal("y", kernel, x, noise, obs=y, mean=0.1, num_outputs=10)


@jax.jit
def log_evidences(x, y):
    """The model has no latent site, so its density is the evidence."""
    return jax.lax.map(lambda each: log_density(process, (x, each, y), {}, {})[0], GRID)


def main():
    options, key = _options.parse(__doc__, "mnist_test.npz"), jax.random.key(0)
    sizes, num_test = ((30,), 50) if options.quick else ((50, 150, 500), 1250)
    images, labels = load(options.data)
    rows = np.random.default_rng(0).permutation(len(images))[: sizes[-1] + num_test]
    images, labels = images[rows], labels[rows]

    network = jax.jit(lambda batch: numpyro.handlers.seed(convolutions, key)(batch))
    features = jnp.concatenate([network(batch) for batch in np.split(images, len(images) // 10)])
    inputs = {"pixels": images.reshape(len(images), -1), "random features": np.asarray(features)}

    figure, (errors_ax, evidence_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    print(f"{'':16}{'rows':>6}{'test error':>12}{'log evidence a row':>20}")
    for name, x in inputs.items():
        x = x / np.sqrt(x[: sizes[0]].var(axis=0).sum())  # So that one grid suits both.
        errors, evidences = [], []
        for size in sizes:
            y = np.eye(10)[labels[:size]]
            found = log_evidences(x[:size], y)
            best = GRID[found.argmax()]
            posterior = bnn.fit(process, key, x[:size], best, y, progress_bar=False)
            guesses = posterior.predict(key, x[-num_test:], best).mean.argmax(axis=1)
            errors.append(np.mean(guesses != labels[-num_test:]))
            evidences.append(found.max() / size)
            print(f"{name:16}{size:6}{errors[-1]:12.3f}{evidences[-1]:20.2f}")
        errors_ax.semilogx(sizes, errors, "o-", label=name)
        evidence_ax.semilogx(sizes, evidences, "o-", label=name)
    for ax, label in ((errors_ax, "test error"), (evidence_ax, "log evidence a row")):
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.set(xlabel="training images", ylabel=label)
        ax.legend()
    errors_ax.set_ylim(bottom=0)
    figure.savefig(options.output / "random_features.png", dpi=110)


if __name__ == "__main__":
    main()
