"""A network's decision boundary as its weights move along directions of much or little contraction.

The data determines only a few directions of the weights. A step along those redraws the boundary,
while a step of the same length along the others leaves it almost where it was.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import make_moons

import numpyro_bnn as bnn

STEP = 0.5  # In prior standard deviations.
DIRECTIONS, MOVES = 5, 12


def model(x, y=None):
    logits = bnn.nn.mlp("net", x, [16, 16, 1], activation="tanh")[:, 0]
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def main():
    options, key, rng = _options.parse(__doc__), jax.random.key(0), np.random.default_rng(0)
    x, y = make_moons(100 if options.quick else 250, noise=0.15, random_state=0)
    x = (x - x.mean(0)) / x.std(0)
    method = bnn.methods.map_estimate(num_steps=200 if options.quick else None)
    mode = bnn.fit(model, key, x, y, method=method, progress_bar=False)
    spectrum = bnn.diagnostics.effective_dimension(mode, key, rank=mode.target.layout.size)
    print(spectrum)

    side = np.linspace(-2.5, 2.5, 100)
    grid = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    fitted = mode.predict(key, grid).mean.reshape(len(side), -1)
    figure, (left, *axes) = plt.subplots(1, 3, figsize=(13, 4.2), layout="constrained")
    bnn.plots.spectrum(spectrum, ax=left).set(xlim=(0, 60))
    groups = {"much": slice(DIRECTIONS), "little": slice(-DIRECTIONS, None)}
    for ax, (name, group) in zip(axes, groups.items(), strict=True):
        mixes = rng.normal(size=(MOVES, DIRECTIONS))
        mixes /= np.linalg.norm(mixes, axis=1, keepdims=True)
        weights = mode.distribution.mean + STEP * mixes @ spectrum.directions[group]
        moved = bnn.Posterior(mode.target, bnn.Draws(weights[None]))
        for probs in moved.predict(key, grid).means:
            ax.contour(side, side, probs.reshape(fitted.shape), [0.5], colors="C2", alpha=0.6)
        ax.contour(side, side, fitted, [0.5], colors="black", linestyles="dashed")
        ax.scatter(*x.T, c=np.where(y, "C1", "C0"), s=10)
        ax.plot([], "k--", label="at the mode")
        ax.plot([], "C2", label=f"after a step of {STEP} prior standard deviations")
        ax.legend(loc="upper left")

        share = spectrum.contraction[group].mean()
        changed = np.mean((moved.predict(key, x).means > 0.5) != mode.predict(key, x).labels)
        ax.set_title(f"{name} contraction: {share:.0%} of the variance removed")
        print(f"{name} contraction ({share:.3f}): a step changes {changed:.1%} of the labels")
    figure.savefig(options.output / "contraction.png", dpi=110)


if __name__ == "__main__":
    main()
