"""A Gaussian process fits random labels perfectly, and its evidence shows that it disfavours them.

A growing share of the labels of scikit-learn's digits is redrawn at random (Wilson and Izmailov,
2020). One fixed RBF process regresses the one-hot labels. Its training accuracy stays perfect, so
that says nothing of how it generalises. The evidence uses the same data, and falls with the test
accuracy.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
from numpyro.infer.util import log_density

import numpyro_bnn as bnn


def process(x, y=None):
    kernel = bnn.gp.kernels.RBF(lengthscale=3.0, variance=0.05)
    bnn.gp.marginal("y", kernel, x, 0.02, obs=y, mean=0.1, num_outputs=10)


def main():
    options, key, rng = _options.parse(__doc__), jax.random.key(0), np.random.default_rng(0)
    x, x_test, labels, test_labels = _digits.load()
    size, shares = (60, np.linspace(0, 1, 3)) if options.quick else (1000, np.linspace(0, 1, 11))
    x, labels = x[:size], labels[:size]
    random_labels = rng.integers(10, size=size)

    results = []
    print(f"{'random':>8}{'train':>8}{'test':>8}{'log evidence':>14}")
    for share in shares:
        given = np.where(np.arange(size) < share * size, random_labels, labels)
        y = np.eye(10)[given]
        posterior = bnn.fit(process, key, x, y, progress_bar=False)
        train, test = (
            np.mean(posterior.predict(key, inputs).mean.argmax(axis=1) == truth)
            for inputs, truth in ((x, given), (x_test, test_labels))
        )
        # The model has no latent site, so its density is the evidence.
        evidence = log_density(process, (x, y), {}, {})[0]
        results.append((train, test, evidence))
        print(f"{share:8.0%}{train:8.3f}{test:8.3f}{evidence:14.0f}")

    train, test, evidence = np.transpose(results)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(shares, train, "o-", label="training, on the labels as given")
    left.plot(shares, test, "o-", label="test")
    left.set(xlabel="share of random labels", ylabel="accuracy", ylim=(0, 1.05))
    left.legend()
    right.plot(shares, evidence / size, "o-", color="C2")
    right.set(xlabel="share of random labels", ylabel="log evidence a row")
    figure.savefig(options.output / "random_labels.png", dpi=110)


if __name__ == "__main__":
    main()
