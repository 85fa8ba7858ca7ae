"""A curve of low loss between two networks that were fitted apart to scikit-learn's digits.

The straight line between them crosses a ridge, and a curve with one bend goes round it (Garipov et
al., 2018). The networks on the curve predict as well as its ends, and not in the same way.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn


def model(x, y=None):
    logits = bnn.nn.mlp("net", x, [32, 32, 10])
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    x, x_test, y, y_test = _digits.load()
    steps = 60 if options.quick else 4000
    method = bnn.methods.ensemble(bnn.methods.map_estimate(num_steps=steps), num_members=2)
    fits = bnn.fit(model, key, x, y, method=method, batch_size=128, temperature=0.03)
    curve = bnn.diagnostics.mode_connectivity(*fits.members, key, num_steps=steps)

    t = np.linspace(0, 1, 5)
    labels = [curve.at(place).predict(key, x_test).labels for place in t]
    rows = {
        "t": t,
        "training loss on the line": curve.loss(t, straight=True),
        "training loss on the curve": curve.loss(t),
        "test loss on the line": curve.loss(t, x_test, y_test, straight=True),
        "test loss on the curve": curve.loss(t, x_test, y_test),
        "test accuracy on the curve": [np.mean(found == y_test) for found in labels],
        "labels unlike the first fit's": [np.mean(found != labels[0]) for found in labels],
    }
    for name, values in rows.items():
        print(f"{name:30}" + "".join(f"{value:8.3f}" for value in values))

    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    bnn.plots.curve_loss(curve, ax=axes[0])
    bnn.plots.loss_surface(curve, resolution=7 if options.quick else 41, ax=axes[1])
    figure.savefig(options.output / "mode_connectivity.png", dpi=110)


if __name__ == "__main__":
    main()
