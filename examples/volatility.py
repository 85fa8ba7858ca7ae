"""Gaussian copula process volatility against GARCH(1, 1), where the truth is known and where not.

TRIG has the volatility sin(t) cos(t²) + 1, so each model's variance can be scored against the true
one. On daily DEM/GBP returns both fit all but the last 60 days, and forecast those. Without --data,
simulated returns stand in for them. The copula process smooths: its volatility on a day reads the
returns before and after it, where GARCH reads only those before.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import lfilter

import numpyro_bnn as bnn

HORIZON = 60


def fit_both(key, t, y, quick):
    copula = bnn.models.volatility(t, y, num_inducing=12 if quick else None)
    method = bnn.methods.ivon(num_steps=300) if quick else None
    return {
        name: bnn.fit(model, key, t, y, method=method, progress_bar=False)
        for name, model in {"GARCH(1, 1)": bnn.models.garch(t, y), "copula process": copula}.items()
    }


def draw(ax, t, name, volatility, color):
    ax.plot(t, volatility.mean, color=color, linewidth=1.2, label=f"{name}, with 90%")
    ax.fill_between(t, *volatility.epistemic_interval(0.9), color=color, alpha=0.25, linewidth=0)


def trig(key, ax, options):
    t = np.linspace(0, 4, 201)
    truth, errors = np.sin(t) * np.cos(t**2) + 1, []
    for seed in range(1 if options.quick else 6):
        y = truth * np.random.default_rng(seed).normal(size=len(t))
        fits = fit_both(key, t, y, options.quick)
        found = {name: fit.predict(key, t, site="volatility") for name, fit in fits.items()}
        errors.append([np.mean((v.mean**2 - truth**2) ** 2) for v in found.values()])
        print(f"TRIG, seed {seed}: squared error of the variance", np.round(errors[-1], 3))
        if seed == 0:
            ax.plot(t, abs(y), ".", color="0.6", markersize=3, label="|y|")
            ax.plot(t, truth, "k--", label="truth")
            for (name, volatility), color in zip(found.items(), ("C1", "C0"), strict=True):
                draw(ax, t, name, volatility, color)
    garch, copula = np.mean(errors, axis=0)
    print(f"Mean: GARCH {garch:.3f}, copula process {copula:.3f}, ratio {copula / garch:.2f}")
    ax.set(title="TRIG, seed 0", xlabel="t", ylabel="volatility")


def load_returns(options):
    count = 201 + HORIZON if options.quick else None  # As many as TRIG's, so one program fits both.
    if options.data:
        return "DEM/GBP", np.loadtxt(options.data / "dem2gbp.csv", skiprows=1)[:count]
    shocks = np.random.default_rng(0).normal(size=(2, count or 600))
    return "Simulated returns", 0.4 * np.exp(lfilter([0.1], [1, -0.98], shocks[0])) * shocks[1]


def returns(key, ax, options):
    title, y = load_returns(options)
    t, shown = np.arange(len(y), dtype=float), slice(-500, None)
    past, future = slice(None, -HORIZON), slice(-HORIZON, None)
    fits = fit_both(key, t[past], y[past], options.quick)
    ax.plot(t[shown], abs(y[shown]), ".", color="0.6", markersize=3, label="|y|")
    print(f"{title}: squared error of the variance against y², and log-likelihood of the forecast")
    for (name, fit), color in zip(fits.items(), ("C1", "C0"), strict=True):
        errors = (fit.predict(key, t, site="volatility").mean ** 2 - y**2) ** 2
        score = fit.predict(key, t[future]).log_prob(y[future]).mean()
        print(
            f"{name:16} historical {errors[past].mean():.3f}, forecast "
            f"{errors[future].mean():.3f}, {score:.3f}"
        )
        draw(ax, t[shown], name, fit.predict(key, t[shown], site="volatility"), color)
    ax.axvline(t[-HORIZON], color="k", linestyle=":", label="forecast begins")
    ax.set(title=title, xlabel="day", ylabel="volatility, %")


def main():
    options, key = _options.parse(__doc__, data="dem2gbp.csv"), jax.random.key(0)
    figure, axes = plt.subplots(2, figsize=(10, 7), layout="constrained")
    for part, ax in zip((trig, returns), axes, strict=True):
        part(key, ax, options)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(options.output / "volatility.png", dpi=110)


if __name__ == "__main__":
    main()
