"""Double descent over a network's width, on 400 of scikit-learn's digits with 20% random labels.

A network that is only just wide enough to fit the wrong labels has the worst test likelihood, and
wider ones recover. Averaging over weights flattens that peak (Wilson and Izmailov, 2020). The
effective dimension counts the directions that the data determines: most of them up to the peak,
and an ever smaller share beyond it.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn

ROWS, NOISE, TEMPERATURE = 400, 0.2, 0.003  # So cold that the prior lets a network fit the noise.
STYLES = {"MAP": "C1o-", "SWAG": "C0o--", "MultiSWAG": "C0o-", "MAP, training rows": "k:"}


def network(width):
    def model(x, y=None):
        logits = bnn.nn.mlp("net", x, [width, 10])
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    return model


def load():
    x, x_test, y, y_test = _digits.load()
    x_test, y_test = np.vstack([x[ROWS:], x_test]), np.hstack([y[ROWS:], y_test])
    rng = np.random.default_rng(0)
    y = np.where(rng.random(ROWS) < NOISE, rng.integers(10, size=ROWS), y[:ROWS])
    return x[:ROWS], x_test, y, y_test


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    x, x_test, y, y_test = load()
    widths = (4, 8) if options.quick else (2, 3, 5, 8, 12, 20, 40, 100)
    steps, members = (60, 2) if options.quick else (6000, 10)

    def fit(model, method, count):
        method = bnn.methods.ensemble(method(num_steps=steps), num_members=count)
        settings = {"batch_size": 32, "temperature": TEMPERATURE, "progress_bar": False}
        return bnn.fit(model, key, x, y, method=method, **settings)

    def score(posteriors, x, y, draws=None):
        """The error and the NLL, on average over the posteriors."""
        each = [bnn.diagnostics.scores(p.predict(key, x, num_samples=draws), y) for p in posteriors]
        return np.mean([(1 - s["accuracy"], s["nll"]) for s in each], axis=0)

    scores, dimensions = [], []
    print("width" + "".join(f"{name:>20}" for name in STYLES) + "  effective dimension")
    for width in widths:
        model = network(width)
        points = fit(model, bnn.methods.map_estimate, min(members, 3)).members
        multiswag = fit(model, bnn.methods.swag, members)
        row = [
            score(points, x_test, y_test),
            score(multiswag.members, x_test, y_test, 20),
            score([multiswag], x_test, y_test, 20 * members),
            score(points, x, y),
        ]
        size = bnn.diagnostics.effective_dimension(points[0], key, rank=10).effective_dimension
        cells = "".join(f"{error:9.1%}, NLL {nll:5.2f}" for error, nll in row)
        print(f"{width:5}{cells}{size:21.0f}", flush=True)
        scores.append(row)
        dimensions.append((size, points[0].target.layout.size))

    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    for (name, style), curves in zip(STYLES.items(), np.moveaxis(scores, 0, -1), strict=True):
        for ax, curve in zip(axes[:2], curves, strict=True):
            ax.plot(widths, curve, style, label=name)
    effective, weights = np.transpose(dimensions)
    axes[2].plot(widths, weights, "k--", label="weights")
    axes[2].plot(widths, effective, STYLES["MAP"], label="effective dimension of the MAP")
    axes[2].set(ylim=(0, 2 * effective.max()))
    labels = "test error", "test negative log-likelihood", "directions"
    for ax, label in zip(axes, labels, strict=True):
        ax.set(xscale="log", xlabel="hidden units", ylabel=label, ylim=(0, None))
        ax.set_xticks(widths, map(str, widths))
        ax.minorticks_off()
    axes[1].legend()
    axes[2].legend()
    figure.savefig(options.output / "double_descent.png", dpi=110)


if __name__ == "__main__":
    main()
