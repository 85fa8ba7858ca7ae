"""Cold posteriors against the prior's scale, under both kinds of tempering.

A small network classifies scikit-learn's digits, with every weight N(0, alpha^2). A prior that is
too narrow is mended by a cold likelihood, which outweighs it. Cooling the whole posterior cannot do
that, since it keeps the mode where it is. A prior that is too wide is mended by a cold posterior,
which narrows it.
"""

import warnings

import _options
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numpyro_bnn as bnn

SCALES = (0.1, 1.0, 10.0)
TEMPERATURES = (0.001, 0.01, 0.1, 0.3, 1.0, 3.0)


def model(x, alpha, y=None):
    prior = bnn.nn.priors.Gaussian(alpha, fan_in=False)
    logits = bnn.nn.mlp("net", x, [16, 10], activation="tanh", prior=prior)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def main():
    options = _options.parse(__doc__)

    pixels, labels = load_digits(return_X_y=True)
    x, x_held, y, y_held = train_test_split(
        pixels / 16 - 0.3, labels, train_size=300, test_size=600, random_state=0, stratify=labels
    )
    steps = 100 if options.quick else 2000
    method = bnn.methods.mclmc(num_steps=steps, num_chains=2, num_samples=50)
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
    warnings.filterwarnings("ignore", "The best temperature")  # The plot shows the ends.
    for ax, temper in zip(axes, ("likelihood", "posterior"), strict=True):
        for alpha in SCALES:
            sweep = bnn.learn_temperature(
                model,
                jax.random.key(0),
                x,
                alpha,
                y,
                method=method,
                temperatures=TEMPERATURES,
                validation=(x_held, alpha, y_held),
                temper=temper,
            )
            print(f"\nalpha = {alpha}. {sweep}")
            bnn.plots.temperature_sweep(sweep, label=f"alpha = {alpha:g}", ax=ax)
    figure.savefig(options.output / "cold_posteriors.png", dpi=110)


if __name__ == "__main__":
    main()
