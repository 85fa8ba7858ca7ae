"""Forecasts of sunspots and of Mauna Loa's CO2, beside those of SARIMA.

An autoregressive network forecasts the yearly sunspot numbers, eleven years ahead of several
dates. A spectral mixture GP forecasts five years of CO2 from the first 204 months. statsmodels
ships both series. With --quick the fits are short and there is one date.
"""

import warnings

import _options
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy.stats import norm
from statsmodels.datasets import co2, sunspots
from statsmodels.tsa.api import SARIMAX

import numpyro_bnn as bnn

LAGS, CYCLE = 9, 11


def autoregression(y, future=0):
    """A line and a small network read the roots of the last nine values."""
    slopes = numpyro.sample("slopes", dist.Normal(0, 0.5).expand([LAGS]).to_event())
    inner = numpyro.sample("inner", dist.Normal(0, 0.5).expand([LAGS + 1, 4]).to_event())
    outer = numpyro.sample("outer", dist.Normal(0, 0.5).expand([4]).to_event())
    level, noise = (
        numpyro.sample("level", dist.Normal()),
        numpyro.sample("noise", dist.HalfNormal()),
    )

    def step(last, _):
        mean = level + last @ slopes + jnp.tanh(jnp.append(last, 1) @ inner) @ outer
        value = numpyro.sample("y", dist.Normal(mean, noise))
        return jnp.append(last[1:], value), None

    with numpyro.handlers.condition(data={"y": y[LAGS:]}):
        scan(step, y[:LAGS], None, length=len(y) - LAGS + future)


def sarima(y, **orders):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return SARIMAX(y, **orders).fit(disp=False)


def by_sarima(fitted, y):
    found = fitted.get_forecast(len(y))
    z = (y - found.predicted_mean) / found.se_mean
    crps = found.se_mean * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    return np.sqrt(np.mean((z * found.se_mean) ** 2)), crps.mean(), np.mean(abs(z) < norm.ppf(0.95))


def by_forecast(forecast, y):
    return [bnn.diagnostics.scores(forecast, y)[name] for name in ("rmse", "crps", "coverage")]


def report(series, scores):
    for name, each in zip(("ours", "SARIMA"), np.mean(scores, axis=0), strict=True):
        print(series, name, "RMSE {:.3f}, CRPS {:.3f}, 90% coverage {:.2f}".format(*each))


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    method = bnn.methods.map_estimate(num_steps=50) if options.quick else None
    figure, (top, bottom) = plt.subplots(2, figsize=(9, 7), layout="constrained")

    year, count = sunspots.load_pandas().data.to_numpy().T
    y, known = (np.sqrt(count) - 6) / 3, 243  # Both fits see the years up to 1942.
    posterior, scores = bnn.fit(autoregression, key, y[:known], method=method), []
    peer = sarima(y[:known], order=(LAGS, 0, 0), trend="c")
    for end in range(known, known + 1 if options.quick else len(y) - CYCLE + 1, CYCLE):
        forecast = posterior.forecast(key, y[:end], model_kwargs={"future": CYCLE})
        later = y[end : end + CYCLE]
        scores.append([by_forecast(forecast, later), by_sarima(peer.apply(y[:end]), later)])
    report("Sunspots", scores)
    bnn.plots.fan_chart(forecast, year[end - 60 : end + CYCLE], y=later, num_paths=3, ax=top)
    top.set(xlabel="year", ylabel="root of the sunspot number, scaled")

    monthly = co2.load_pandas().data["co2"].resample("MS").mean().interpolate()[:264]
    year, ppm = (monthly.index.year + monthly.index.month / 12).to_numpy(), monthly.to_numpy()
    model = bnn.models.gp_regression(year[:204], ppm[:204], kernel="spectral_mixture")
    forecast = bnn.fit(model, key, year[:204], ppm[:204], method=method).forecast(key, year)
    peer = sarima(ppm[:204], order=(1, 1, 1), seasonal_order=(0, 1, 1, 12))
    report("CO2", [[by_forecast(forecast, ppm[204:]), by_sarima(peer, ppm[204:])]])
    bnn.plots.fan_chart(forecast, year[120:], y=ppm[204:], ax=bottom)
    bottom.set(xlabel="year", ylabel="CO2, ppm")
    figure.savefig(options.output / "forecasts.png", dpi=100)


if __name__ == "__main__":
    main()
