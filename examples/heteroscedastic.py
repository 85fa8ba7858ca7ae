"""Three models of the noise in a GP, on the acceleration of a head in a motorcycle crash.

Additive noise is y ~ N(f, g²), and multiplicative noise y ~ N(baseline + f g, g²), where f is a GP
and g the softplus of another. `az.compare` ranks them and constant noise by leave-one-out, and
four-fold cross-validation checks it. Without --data, a simulated crash stands in.
"""

import _options
import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_bnn as bnn

NOISES = ("constant", "additive", "multiplicative")


def load(options):
    if options.data:
        return np.loadtxt(options.data / "mcycle.csv", delimiter=",", skiprows=1).T
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(2, 58, 30 if options.quick else 130))
    swell = np.exp(-(((t - 26) / 10) ** 2))
    return t, 100 * swell * np.sin((t - 27) / 3.5) + (2 + 30 * swell) * rng.normal(size=len(t))


def fit(key, t, y, noise, quick=False):
    method = bnn.methods.ivon(num_steps=300) if quick else None
    model = bnn.models.gp_regression(t, y, noise=noise)
    return bnn.fit(model, key, t, y, method=method, progress_bar=False)


def compare(key, t, y, options):
    noises = NOISES[:2] if options.quick else NOISES
    figure, axes = plt.subplots(1, len(noises), figsize=(13, 4), sharey=True, layout="constrained")
    grid, exported = np.linspace(t.min(), t.max(), 200), {}
    count = 50 if options.quick else 1000
    for noise, ax in zip(noises, axes, strict=True):
        posterior = fit(key, t, y, noise, options.quick)
        if not options.quick:
            print(bnn.diagnose(posterior, key))
        exported[noise] = bnn.to_arviz(posterior, key, num_samples=count)
        prediction = posterior.predict(key, grid, num_samples=count)
        bnn.plots.predictive_bands(prediction, grid, data=(t, y), ax=ax)
        ax.set(title=f"{noise} noise", xlabel="time after impact, ms", ylabel="acceleration, g")
        ax.label_outer()
    figure.savefig(options.output / "heteroscedastic.png", dpi=110)
    print(az.compare(exported).to_string())


def held_out(key, t, y, noise):
    folds, scores = np.random.default_rng(0).permutation(len(t)) % 4, np.zeros(len(t))
    for held in (folds == fold for fold in range(4)):
        posterior = fit(key, t[~held], y[~held], noise)
        scores[held] = posterior.predict(key, t[held]).log_prob(y[held])
    return scores


def main():
    options, key = _options.parse(__doc__, data="mcycle.csv"), jax.random.key(0)
    t, y = load(options)
    compare(key, t, y, options)
    if options.quick:
        return
    print("Held-out log-likelihood a row, and its gain over constant noise with a standard error")
    scores = {noise: held_out(key, t, y, noise) for noise in NOISES}
    for noise, own in scores.items():
        gain = own - scores["constant"]
        error = gain.std(ddof=1) / np.sqrt(len(t))
        print(f"{noise:15} {own.mean():7.3f} {gain.mean():+7.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
