"""Finding wrong labels with one fit, and choosing which rows to label next.

One label in twenty of scikit-learn's digits is changed at random. Such a row has a high loss once
it is left out, and `sensitivity` estimates that loss without a refit.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_bnn as bnn


def main():
    options, key, rng = _options.parse(__doc__), jax.random.key(0), np.random.default_rng(0)
    x, pool, y, _ = _digits.load()
    x, y = (x[:200], y[:200]) if options.quick else (x, y)
    is_flipped = rng.random(len(y)) < 0.05
    noisy = np.where(is_flipped, (y + rng.integers(1, 10, len(y))) % 10, y)
    model = bnn.models.classification(x, noisy, hidden=())
    posterior = bnn.fit(model, key, x, noisy, method=bnn.methods.laplace())
    result = bnn.diagnostics.sensitivity(posterior, key)
    gains = bnn.diagnostics.expected_information(posterior, key, pool)
    print(result, gains, sep="\n")

    figure, axes = plt.subplots(1, 3, figsize=(16, 4.5), layout="constrained")
    bnn.plots.sensitivity(result, ax=axes[0])
    flipped = result.leverage[is_flipped], result.loss[is_flipped]
    axes[0].scatter(*flipped, 60, "none", edgecolors="C3", linewidths=0.7, label="flipped")
    axes[0].legend()
    count = is_flipped.sum()
    for name, order in {
        "left-out loss": np.argsort(-result.loo_loss),
        "sensitivity": result.ranking,
    }.items():
        found = np.cumsum(is_flipped[order])
        print(
            f"By {name}, the first {count} rows hold {found[count - 1]} of {count} flipped labels."
        )
        axes[1].plot(np.arange(len(y)) + 1, found / count, label=f"by {name}")
    axes[1].plot([0, len(y)], [0, 1], "--", color="0.5", label="at random")
    axes[1].set(xlim=(0, 5 * count), xlabel="rows checked", ylabel="share of flipped labels found")
    axes[1].legend()
    bnn.plots.expected_information(gains, ax=axes[2]).set_title("unlabelled rows")
    figure.savefig(options.output / "flipped_labels.png", dpi=110)


if __name__ == "__main__":
    main()
