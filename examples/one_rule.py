"""One rule and many algorithms, on logistic regression with two weights.

Each panel is a choice of family, estimate and step. The grey contours are the exact posterior,
which is skewed since the classes are nearly separable. The blue ones hold 50% and 90% of the fit.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn
from numpyro_bnn.vi import Rule, estimates, families, steps

RULES = {
    "gradient descent": Rule(
        families.FixedGaussian(), estimates.Gradient(delta=True), steps.Plain(0.1)
    ),
    "RMSprop": Rule(
        families.DiagonalGaussian(1.0, square_root=True),
        estimates.SquaredGradient(),
        steps.Plain(0.01, curvature_rate=0.1),
    ),
    "Newton, and so Laplace": Rule(
        families.DenseGaussian(), estimates.Hessian(delta=True), steps.Plain(1.0)
    ),
    "OGN": Rule(families.DiagonalGaussian(), estimates.GaussNewton(delta=True), steps.SelfTuned()),
    "VOGN": Rule(families.DiagonalGaussian(), estimates.GaussNewton(), steps.SelfTuned()),
    "IVON": Rule(families.DiagonalGaussian(), estimates.Probe(), steps.SelfTuned()),
    "VON": Rule(families.DenseGaussian(), estimates.Hessian()),
    "a mixture": Rule(families.GaussianMixture(4), estimates.Hessian()),
}


def model(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, 3).expand([2]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def draw_contours(ax, grid, log_density, **style):
    density = np.exp(log_density - log_density.max())
    ordered = np.sort(density.ravel())[::-1]
    levels = ordered[np.searchsorted(np.cumsum(ordered) / ordered.sum(), [0.9, 0.5])]
    ax.contour(grid[..., 0], grid[..., 1], density, levels, **style)


def main():
    options, rng = _options.parse(__doc__), np.random.default_rng(4)
    x = rng.multivariate_normal([0, 0], [[1, -0.6], [-0.6, 1]], 30)
    y = x @ [2.5, 4] + rng.logistic(size=30) > 0
    grid = np.stack(np.meshgrid(np.linspace(-1, 7, 200), np.linspace(-1, 9, 200)), axis=-1)
    exact = -np.logaddexp(0, (1 - 2 * y) * (grid @ x.T)).sum(-1) - np.sum(grid**2, -1) / 18
    log_mass = exact - jax.nn.logsumexp(exact)

    figure, axes = plt.subplots(
        2, 4, figsize=(14, 7), sharex=True, sharey=True, layout="constrained"
    )
    for ax, (name, rule) in zip(axes.flat, RULES.items(), strict=True):
        method = bnn.methods.learning_rule(rule, num_steps=20 if options.quick else 2000)
        posterior = bnn.fit(model, jax.random.key(0), x, y, method=method, progress_bar=False)
        draw_contours(ax, grid, exact, colors="0.7")
        ax.plot(*posterior.distribution.mean, "o", color="C0")
        if posterior.kind != "point":
            log_q = np.asarray(posterior.distribution.log_prob(grid))
            draw_contours(ax, grid, log_q, colors="C0")
            log_q = log_q - jax.nn.logsumexp(log_q)
            name += f": KL {np.sum(np.exp(log_q) * (log_q - log_mass)):.3f}"
        ax.set_title(name)
        print(name)
    figure.supxlabel("w[0]")
    figure.supylabel("w[1]")
    figure.savefig(options.output / "one_rule.png", dpi=100)


if __name__ == "__main__":
    main()
