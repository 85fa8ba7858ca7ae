"""From a prior check to ArviZ, on scikit-learn's digits.

One small convolutional network is fitted by MAP, IVON, tempered SGLD and Laplace. The script prints
held-out scores and diagnostics, and saves its plots and an ArviZ file.
"""

import time
import warnings

import _options
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numpyro_bnn as bnn

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces version 1.
    import arviz as az

TEMPERATURE = 0.2  # Clean labels favour a cold likelihood; this one was chosen on training rows.


def network(x, y=None):
    features = jax.nn.relu(bnn.nn.max_pool(bnn.nn.conv("conv", x, 16)))
    logits = bnn.nn.dense("out", features.reshape(len(x), -1), 10)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def check_prior(key, x, y, output):
    """Returns the network with a prior of a sensible scale."""
    alpha = bnn.diagnostics.choose_scale(network, key, x, y)
    model = bnn.diagnostics.scale_prior(network, alpha, x, y)
    print(f"The prior's scale is {alpha:.2f}.\n{bnn.prior_check(model, key, x, y)}\n")

    figure, axes = plt.subplots(1, 3, figsize=(16, 4.5), layout="constrained")
    bnn.plots.scale_sweep(bnn.diagnostics.scale_sweep(network, key, x, y), ax=axes[0])
    bnn.plots.prior_draws(bnn.diagnostics.prior_predict(model, key, x), ax=axes[1])
    bnn.plots.class_correlation(bnn.diagnostics.class_correlation(model, key, x, y), ax=axes[2])
    figure.savefig(output / "prior.png", dpi=110)
    return model


def compare(posteriors, key, x_test, y_test, output):
    """Prints held-out scores, and plots each fit's trace and calibration."""
    figure, axes = plt.subplots(2, len(posteriors), figsize=(16, 8), layout="constrained")
    print(f"\n{'':8}{'T':>5}{'accuracy':>10}{'NLL':>8}{'Brier':>8}{'ECE':>8}")
    for (name, posterior), (top, bottom) in zip(posteriors.items(), axes.T, strict=True):
        prediction = posterior.predict(key, x_test)
        s = bnn.diagnostics.scores(prediction, y_test)
        print(
            f"{name:8}{posterior.temperature:5.1f}{s['accuracy']:10.3f}"
            f"{s['nll']:8.3f}{s['brier']:8.3f}{s['ece']:8.3f}"
        )
        bnn.plots.training_trace(posterior, ax=top).set_title(name)
        bnn.plots.reliability(prediction, y_test, num_bins=8, ax=bottom)
    figure.savefig(output / "fits.png", dpi=110)


def inspect_in_arviz(posterior, key, output):
    data = bnn.to_arviz(posterior, key, num_samples=200)
    print("\nArviZ on SGLD's output biases. Weights mix far worse than predictions do.")
    print(az.summary(data, var_names=["out.b"]).head(3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The printed table repeats the Pareto k warning.
        print(az.loo(data, pointwise=True))
    data.to_netcdf(str(output / "sgld.nc"))


def main():
    options = _options.parse(__doc__)
    started, key = time.perf_counter(), jax.random.key(0)

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 8, 8, 1) / 8 - 0.6
    x, x_test, y, y_test = train_test_split(
        images, labels, test_size=0.2, random_state=0, stratify=labels
    )
    steps, structure = 1000, None
    if options.quick:
        x, y, steps, structure = x[:200], y[:200], 20, "diag"
    model = check_prior(key, x, y, options.output)

    methods = {
        "MAP": (bnn.methods.map_estimate(num_steps=steps), 1.0),
        "IVON": (bnn.methods.ivon(num_steps=6 * steps), TEMPERATURE),
        "SGLD": (bnn.methods.sgld(num_steps=5 * steps, num_chains=2), TEMPERATURE),
        "Laplace": (bnn.methods.laplace(structure, num_steps=steps), TEMPERATURE),
    }
    posteriors = {
        name: bnn.fit(model, key, x, y, method=method, temperature=temperature, batch_size=128)
        for name, (method, temperature) in methods.items()
    }
    for name in ("IVON", "SGLD", "Laplace"):
        print(f"\n{bnn.diagnose(posteriors[name], key)}")
    inspect_in_arviz(posteriors["SGLD"], key, options.output)
    compare(posteriors, key, x_test, y_test, options.output)
    print(f"\nDone in {time.perf_counter() - started:.0f} s. The plots are in {options.output}/.")


if __name__ == "__main__":
    main()
