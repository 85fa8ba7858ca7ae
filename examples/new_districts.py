"""A network with an effect for each district predicts districts that it has never seen.

The data is the 1988 Bangladesh Fertility Survey (Huq and Cleland, 1990). Each fifth of the
districts is held out in turn. Without --data, the answers are simulated.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnn as bnn

FILE = "contraception.csv"


def load(folder):
    if folder is None:
        rng = np.random.default_rng(0)
        x, district = rng.normal(size=(300, 2)), np.arange(300) % 20
        return x, district, (x[:, 0] + rng.normal(size=20)[district] > rng.logistic(size=300)) * 1
    table = pd.read_csv(folder / FILE)
    x = pd.get_dummies(table[["age", "livch", "urban"]], drop_first=True).to_numpy(float)
    return (
        (x - x.mean(0)) / x.std(0),
        pd.factorize(table.district)[0],
        (table.use == "Y").to_numpy(int),
    )


def make_model(num_districts, has_effects):
    def model(x, district, y=None):
        logits = bnn.nn.mlp("net", x, [8, 1])[:, 0]
        if has_effects:
            scale = numpyro.sample("scale", dist.HalfNormal(1))
            with numpyro.plate("districts", num_districts):
                logits += numpyro.sample("effect", dist.Normal(0, scale))[district]
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    return model


def main():
    options, key = _options.parse(__doc__, FILE), jax.random.key(0)
    (x, district, y), num_folds = load(options.data), 2 if options.quick else 5
    method = bnn.methods.ivon(num_steps=100) if options.quick else None
    fold = np.random.default_rng(0).permutation(district.max() + 1)[district] % num_folds
    by_row, by_district = np.zeros((2, len(y))), np.zeros((2, district.max() + 1))
    for held in (fold == i for i in range(num_folds)):
        # The fitted districts are numbered from 0, and the new ones follow them.
        order = [*np.unique(district[~held]), *np.unique(district[held])]
        number, count = np.argsort(order)[district], len(np.unique(district[~held]))
        for i, extend in enumerate([(), "districts"]):
            model = make_model(count, has_effects=bool(extend))
            posterior = bnn.fit(model, key, x[~held], number[~held], y[~held], method=method)
            prediction = posterior.predict(key, x[held], number[held], extend=extend)
            by_row[i, held] = prediction.log_prob(y[held])
            each = np.log(np.where(y[held], prediction.means, 1 - prediction.means), dtype=float)
            for own in np.unique(district[held]):
                by_district[i, own] = np.log(np.exp(each[:, district[held] == own].sum(1)).mean())

    for i, name in enumerate(["Without district effects", "With them"]):
        alone, together = -by_row[i].mean(), -by_district[i].sum() / len(y)
        print(f"{name}: NLL a row {alone:.4f}; with each district's rows together {together:.4f}")
    figure, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
    ax.scatter(np.bincount(district), by_district[1] - by_district[0], s=16)
    ax.axhline(0, color="gray", linewidth=0.8)
    ax.set(xlabel="women in the held-out district", ylabel="gain from the effects, nats a district")
    figure.savefig(options.output / "new_districts.png", dpi=100)


if __name__ == "__main__":
    main()
