"""A network's prior approaches its Gaussian process as its three hidden layers widen.

The top row has the outputs at two inputs under many prior draws, and the ellipses that hold 50% and
95% of the process. Below, `limit_check` measures what is left of the difference at each width.
"""

import _options
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn

DEPTH, SCALE = 3, 1.0


def network(x, width):
    f = bnn.nn.mlp("net", x, [width] * DEPTH + [16], prior=bnn.nn.priors.Gaussian(SCALE))
    numpyro.sample("y", dist.Normal(f, 0.1))


def ellipses(ax, covariance):
    angle = np.linspace(0, 2 * np.pi, 200)
    circle = np.linalg.cholesky(covariance) @ np.stack([np.cos(angle), np.sin(angle)])
    for mass in (0.5, 0.95):
        ax.plot(*circle * np.sqrt(-2 * np.log(1 - mass)), color="C3")


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    widths, num_samples = ((2, 8), 100) if options.quick else ((2, 4, 8, 16, 32, 64, 128), 10_000)
    shown = widths[::2]
    x = jnp.linspace(-4, 4, 9)[:, None]
    kernel = bnn.gp.kernels.NNGP(DEPTH, weight_scale=SCALE * np.sqrt(2), bias_scale=SCALE)

    figure = plt.figure(figsize=(12, 7), layout="constrained")
    top, bottom = figure.subfigures(2)
    reach = 4 * np.sqrt(kernel.diag(x)[0])
    for ax, width in zip(top.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        prior = bnn.diagnostics.prior_predict(network, key, x, width, num_samples=num_samples)
        ax.plot(*prior.means[:3000, [0, -1], 0].T, ".", ms=2, alpha=0.5)
        ellipses(ax, kernel(x[:: len(x) - 1]))
        ax.set(title=f"width {width}", xlabel="f(-4)", ylabel="f(4)", aspect=1)
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach))

    stats = []
    for width in widths:
        report = bnn.diagnostics.limit_check(
            network, key, x, width, kernel=kernel, num_samples=num_samples
        )
        print(f"Width {width}: {report}")
        stats.append(report.stats)
    panels = {
        "relative error of the covariance": ("covariance_error", "covariance_noise"),
        "excess kurtosis": ("excess_kurtosis", "kurtosis_noise"),
    }
    for ax, (label, (name, noise)) in zip(bottom.subplots(1, 2), panels.items(), strict=True):
        ax.loglog(widths, [abs(each[name]) for each in stats], "o-", label="network")
        ax.loglog(widths, [each[noise] for each in stats], "k:", label="Monte Carlo noise")
        ax.set_xticks(widths, map(str, widths))
        ax.set_xticks([], minor=True)
        ax.set(xlabel="width", ylabel=label)
        ax.legend()
    figure.savefig(options.output / "widening_network.png", dpi=110)


if __name__ == "__main__":
    main()
