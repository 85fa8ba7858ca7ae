"""Two networks that each saw only some of scikit-learn's digits, merged without their data.

Both start from one posterior on 50 rows. One is then updated on the other digits 0 to 4, and one on
the other digits 5 to 9. `merge` weighs each weight's change by how sure its network is of it.
"""

from dataclasses import replace

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_bnn as bnn


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    x, x_test, y, y_test = _digits.load()
    method = bnn.methods.ivon(num_steps=50 if options.quick else 2000)
    start = bnn.fit(
        _digits.network, key, x[:50], y[:50], method=method, batch_size=32, temperature=0.1
    )
    x, y = x[50:], y[50:]
    first, second, joint = (
        bnn.update(start, key, x[rows], y[rows], method=method, batch_size=128)
        for rows in (y < 5, y >= 5, y >= 0)
    )
    merged = bnn.merge([first, second], clip=True)
    average = (first.distribution.mean + second.distribution.mean) / 2
    posteriors = {
        "start": start,
        "+ digits 0-4": first,
        "+ digits 5-9": second,
        "averaged weights": replace(
            merged, distribution=replace(merged.distribution, mean=average)
        ),
        "merged": merged,
        "+ all the rows": joint,
    }
    groups = {"digits 0-4": y_test < 5, "digits 5-9": y_test >= 5, "all": y_test >= 0}

    figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
    print(f"{'':18}" + "".join(f"{task:>13}" for task in groups))
    for i, (name, posterior) in enumerate(posteriors.items()):
        is_right = posterior.predict(key, x_test, num_samples=100).labels == y_test
        scores = [is_right[rows].mean() for rows in groups.values()]
        print(f"{name:18}" + "".join(f"{score:13.3f}" for score in scores))
        ax.bar(np.arange(3) + 0.14 * (i - 2.5), scores, 0.13, label=name)
    ax.set(xticks=range(3), xticklabels=groups, ylabel="test accuracy")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(options.output / "merging.png", dpi=110)


if __name__ == "__main__":
    main()
