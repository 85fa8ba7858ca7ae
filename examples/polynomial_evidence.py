"""The evidence chooses among polynomials of degree 1, 3 and very many, on rows from a cubic.

A line cannot explain the rows. A polynomial of degree 30 can, but its prior is spread over so many
other data sets that it gives these rows less probability than the cubic's does. Laplace is exact
here, since each model is linear in its weights.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn

NOISE = 0.2


def model(terms, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand(terms.shape[1:]).to_event())
    with numpyro.plate("data", len(terms)):
        numpyro.sample("y", dist.Normal(terms @ weights, NOISE), obs=y)


def main():
    options, key, rng = _options.parse(__doc__), jax.random.key(0), np.random.default_rng(0)
    x, grid = np.linspace(-0.95, 0.95, 20), np.linspace(-1, 1, 200)
    y = 3 * x**3 - 1.5 * x + NOISE * rng.normal(size=len(x))
    terms = np.polynomial.legendre.legvander
    shown = (1, 3, 30)
    degrees = shown if options.quick else (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30)
    method = bnn.methods.laplace("dense", num_steps=200)
    posteriors = {
        degree: bnn.fit(model, key, terms(x, degree), y, method=method, progress_bar=False)
        for degree in degrees
    }

    figure, axes = plt.subplots(1, 4, figsize=(14, 3.6), layout="constrained")
    for ax, degree in zip(axes, shown, strict=False):
        prediction = posteriors[degree].predict(key, terms(grid, degree))
        ax.fill_between(grid, *prediction.interval(0.9), alpha=0.25, label="90% interval")
        ax.plot(grid, prediction.mean, label="mean")
        ax.plot(x, y, "k.", label="rows")
        evidence = posteriors[degree].log_evidence
        ax.set(title=f"degree {degree}: log evidence {evidence:.1f}", xlabel="x", ylim=(-2.5, 2.5))
    axes[0].legend(loc="upper left")

    print(f"{'degree':>6}{'log evidence':>14}")
    for degree, posterior in posteriors.items():
        print(f"{degree:6}{posterior.log_evidence:14.1f}")
    evidences = np.array([posterior.log_evidence for posterior in posteriors.values()])
    axes[3].plot(degrees, evidences, marker="o")
    best = degrees[evidences.argmax()]
    axes[3].set(title=f"the evidence chooses degree {best}", xlabel="degree", ylabel="log evidence")
    figure.savefig(options.output / "polynomial_evidence.png", dpi=110)


if __name__ == "__main__":
    main()
