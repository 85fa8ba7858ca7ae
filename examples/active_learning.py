"""Chooses which inputs to label next: those about which the posterior is least sure.

A GP and a network each start from a few rows of a function of two inputs. Every round climbs the
gradient of the predictor's `epistemic_std`, labels the input that it reaches, and fits again.
"""

import _options
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from bayesian_optimization import SURROGATES, maximize

import numpyro_bnn as bnn

FIRST_ROWS = 8


def function(x):
    return np.sin(7 * x[:, 0]) * np.cos(4 * x[:, 1]) + 2 * (x[:, 0] - 0.5) * x[:, 1]


def uncertainty(predictor, x, _):
    return jnp.log(predictor(x).epistemic_std)


def learn(surrogate, is_active, rounds, seed=0):
    """The labelled inputs, and the test error before each round and after the last."""
    (model, method), key, rng = (
        SURROGATES[surrogate],
        jax.random.key(seed),
        np.random.default_rng(seed),
    )
    x, test, errors = rng.random((FIRST_ROWS, 2)), rng.random((500, 2)), []
    for _ in range(rounds + 1):
        posterior = bnn.fit(model, key, x, function(x), method=method, progress_bar=False)
        predictor, candidates = posterior.predictor(key, num_samples=256), rng.random((256, 2))
        errors.append(np.sqrt(np.mean((np.asarray(predictor(test).mean) - function(test)) ** 2)))
        new = maximize(uncertainty, predictor, candidates, None) if is_active else candidates[0]
        x = np.vstack([x, new])
    return x[:-1], errors


def main():
    options = _options.parse(__doc__)
    rounds = 1 if options.quick else 24
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 60)] * 2), axis=-1)
    values = function(grid.reshape(-1, 2)).reshape(60, 60)
    right.contourf(*grid.T.swapaxes(1, 2), values, 20, cmap="Greys", alpha=0.5)
    print(f"Test RMSE after {FIRST_ROWS + rounds} labels")
    for name, color in zip(SURROGATES, ("C0", "C1"), strict=True):
        for how, style in (("at random", "--"), ("least sure", "-")):
            x, errors = learn(name, how == "least sure", rounds)
            print(f"{name:10}{how:12}{errors[-1]:6.3f}")
            labels = FIRST_ROWS + np.arange(rounds + 1)
            left.semilogy(labels, errors, style, color=color, label=f"{name}, {how}")
        right.scatter(*x[FIRST_ROWS:].T, color=color, label=f"Chosen by the {name}", clip_on=False)
    right.scatter(*x[:FIRST_ROWS].T, color="black", marker="x", label="First rows")
    right.set(xlabel="First input", ylabel="Second input")
    right.legend(loc="upper left", bbox_to_anchor=(1.02, 1))
    left.set(xlabel="Labelled rows", ylabel="Test RMSE")
    left.legend()
    figure.savefig(options.output / "active_learning.png", dpi=110)


if __name__ == "__main__":
    main()
