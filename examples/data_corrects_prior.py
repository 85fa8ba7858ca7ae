"""How 10, 100 and 1,000 rows correct a prior whose draws favour one class.

Under a wide prior each network gives nearly all of scikit-learn's digits to a class of its own,
though the average over networks is uniform. A few rows are enough to undo that. The plot shows
single draws: each bar is one network's class probabilities, averaged over held-out images.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn


def model(x, y=None):
    logits = bnn.nn.mlp("net", x, [16, 16, 10], prior=bnn.nn.priors.Gaussian(3.0))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    _, x_test, _, y_test = _digits.load()
    predictions = {"prior": bnn.diagnostics.prior_predict(model, key, x_test)}
    method = bnn.methods.mclmc(num_steps=100 if options.quick else 3000, num_chains=4)
    for rows in (10,) if options.quick else (10, 100, 1000):
        x, _, y, _ = _digits.load(rows)
        posterior = bnn.fit(model, key, x, y, method=method)
        predictions[f"{rows:,} rows"] = posterior.predict(key, x_test, num_samples=200)

    figure, axes = plt.subplots(
        1, len(predictions), figsize=(17, 4.5), sharey=True, layout="constrained"
    )
    print(f"{'':12}{'top class':>10}{'accuracy':>10}{'NLL':>8}")
    for ax, (name, prediction) in zip(axes, predictions.items(), strict=True):
        share = prediction.means.mean(axis=1).max(axis=-1).mean()
        scores = bnn.diagnostics.scores(prediction, y_test)
        print(f"{name:12}{share:10.2f}{scores['accuracy']:10.3f}{scores['nll']:8.3f}")
        bnn.plots.prior_draws(prediction, num_draws=12, ax=ax)
        ax.set_title(f"{name}: a draw's top class gets {share:.0%}")
        if ax is not axes[-1]:
            ax.get_legend().remove()
    figure.savefig(options.output / "data_corrects_prior.png", dpi=110)


if __name__ == "__main__":
    main()
