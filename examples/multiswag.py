"""Averaging within a basin and across basins, as scikit-learn's digits grow noisy or turn.

SWAG averages within one basin, a deep ensemble over the modes of several, and MultiSWAG does both.
The further the test images are from the training ones, the more the average is worth (Wilson and
Izmailov, 2020). Here the gain comes from the basins: on so few rows the MAP ends with L-BFGS, and
one SWAG is no better than it.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.ndimage

import numpyro_bnn as bnn

TEMPERATURE = 0.01  # At 1 the prior holds so few rows' networks to nearly one function.


def model(x, y=None):
    logits = bnn.nn.mlp("net", x, [32, 32, 10])
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def rotated(x, angle):
    images = x.reshape(-1, 8, 8)
    turned = scipy.ndimage.rotate(images, angle, (1, 2), reshape=False, order=1, cval=x.min())
    return turned.reshape(x.shape)


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    x, x_test, y, y_test = _digits.load()
    steps, members = (60, 2) if options.quick else (2000, 5)
    ensemble, multiswag = (
        bnn.fit(
            model,
            key,
            x,
            y,
            method=bnn.methods.ensemble(method(num_steps=steps), num_members=members),
            batch_size=32,
            temperature=TEMPERATURE,
        )
        for method in (bnn.methods.map_estimate, bnn.methods.swag)
    )
    posteriors = {
        "MAP": (ensemble.members[0], None, "C1--"),
        f"ensemble of {members}": (ensemble, None, "C1o-"),
        "SWAG": (multiswag.members[0], 20, "C0--"),
        f"MultiSWAG of {members}": (multiswag, 20 * members, "C0o-"),
    }
    noise = x.std() * np.random.default_rng(0).normal(size=x_test.shape)
    shifts = {
        "noise over the pixels' spread": {s: x_test + s * noise for s in (0, 0.5, 1, 1.5, 2)},
        "rotation in degrees": {angle: rotated(x_test, angle) for angle in (0, 10, 20, 30, 40)},
    }

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for ax, (shift, inputs) in zip(axes, shifts.items(), strict=True):
        print(f"{'NLL by ' + shift:38}" + "".join(f"{level:7}" for level in inputs))
        for name, (posterior, draws, style) in posteriors.items():
            losses = [
                bnn.diagnostics.nll(posterior.predict(key, rows, num_samples=draws), y_test)
                for rows in inputs.values()
            ]
            print(f"  {name:36}" + "".join(f"{loss:7.3f}" for loss in losses))
            ax.plot(list(inputs), losses, style, label=name)
        ax.set(xlabel=shift, ylabel="test negative log-likelihood")
    axes[0].legend()
    figure.savefig(options.output / "multiswag.png", dpi=110)


if __name__ == "__main__":
    main()
