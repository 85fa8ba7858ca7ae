"""A spectral mixture kernel finds the trend and the seasons of Mauna Loa's CO2, and extends them.

Both GPs fit the monthly means before 1985 and predict the 17 years that follow. Neither is told of
a period. The data is Keeling and Whorf's, as statsmodels ships it; --quick simulates a series.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_bnn as bnn


def load(quick):
    if quick:
        year = np.arange(1978, 1990, 1 / 8)
        noise = 0.3 * np.random.default_rng(0).normal(size=len(year))
        return year, 335 + 1.5 * (year - 1978) + 3 * np.sin(2 * np.pi * year) + noise
    from statsmodels.datasets import co2

    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    return (monthly.index.year + (monthly.index.month - 0.5) / 12).to_numpy(), monthly.to_numpy()


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    year, ppm = load(options.quick)
    seen = year < 1985
    method = bnn.methods.map_estimate(num_steps=50) if options.quick else None

    figure, axes = plt.subplots(2, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
    for kernel, ax in zip(("spectral_mixture", "matern52"), axes, strict=True):
        model = bnn.models.gp_regression(year[seen], ppm[seen], kernel=kernel)
        posterior = bnn.fit(model, key, year[seen], ppm[seen], method=method, progress_bar=False)
        scores = bnn.diagnostics.scores(posterior.predict(key, year[~seen]), ppm[~seen])
        print(f"{kernel}: {posterior}\n{scores}")
        if kernel == "spectral_mixture":
            cycles = posterior.sample(key, 100)["f.frequencies"].mean(axis=0) / year[seen].std()
            print("Cycles a year:", np.round(np.sort(abs(cycles)), 3))
        bnn.plots.predictive_bands(posterior.predict(key, year), year, ax=ax)
        ax.plot(year[seen], ppm[seen], "k.", markersize=2, label="fitted")
        ax.plot(year[~seen], ppm[~seen], "C3.", markersize=2, label="held out")
        ax.set(title=kernel, xlabel="year", ylabel="CO2, ppm")
        ax.label_outer()
        ax.legend(loc="upper left")
    figure.savefig(options.output / "co2.png", dpi=110)


if __name__ == "__main__":
    main()
