"""Cold posteriors against the prior's scale, under both kinds of tempering.

A small network classifies scikit-learn's digits, with every weight N(0, alpha^2). A prior that is
too narrow is mended by a cold likelihood, which outweighs it. Cooling the whole posterior cannot do
that, since it keeps the mode where it is. A prior that is too wide is mended by a cold posterior,
which narrows it.
"""

import warnings

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist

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
    x, x_held, y, y_held = _digits.load(60 if options.quick else 300)
    steps, scales = (100, SCALES[1:2]) if options.quick else (2000, SCALES)
    temperatures = TEMPERATURES[-3:] if options.quick else TEMPERATURES
    method = bnn.methods.mclmc(num_steps=steps, num_chains=2, num_samples=50)
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
    warnings.filterwarnings("ignore", "The best temperature")  # The plot shows the ends.
    for ax, temper in zip(axes, ("likelihood", "posterior"), strict=True):
        for alpha in scales:
            sweep = bnn.learn_temperature(
                model,
                jax.random.key(0),
                x,
                alpha,
                y,
                method=method,
                temperatures=temperatures,
                validation=(x_held, alpha, y_held),
                temper=temper,
            )
            print(f"\nalpha = {alpha}. {sweep}")
            bnn.plots.temperature_sweep(sweep, label=f"alpha = {alpha:g}", ax=ax)
    figure.savefig(options.output / "cold_posteriors.png", dpi=110)


if __name__ == "__main__":
    main()
