"""Two networks that each learned a task of their own, merged without their data.

Both start from one posterior on upright digits. One is then updated on digits mirrored left to
right, and the other on digits turned upside down. `merge` weighs each weight's change by how sure
its task is of it; averaging the two networks' weights does not.
"""

from dataclasses import replace

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_bnn as bnn

TASKS = {"upright": (), "mirrored": (2,), "upside down": (1,)}


def flipped(x, task):
    return np.flip(x.reshape(-1, 8, 8), TASKS[task]).reshape(-1, 64)


def main():
    options, key = _options.parse(__doc__), jax.random.key(0)
    x, x_test, y, y_test = _digits.load()
    method = bnn.methods.ivon(num_steps=50 if options.quick else 2000)
    start = bnn.fit(_digits.network, key, x, y, method=method, batch_size=128, temperature=0.1)
    first, second = (
        bnn.update(start, jax.random.fold_in(key, i), flipped(x, task), y, method=method)
        for i, task in enumerate(["mirrored", "upside down"])
    )
    merged = bnn.merge([first, second], clip=True)
    average = (first.distribution.mean + second.distribution.mean) / 2
    posteriors = {
        "start": start,
        "+ mirrored": first,
        "+ upside down": second,
        "averaged weights": replace(
            merged, distribution=replace(merged.distribution, mean=average)
        ),
        "merged": merged,
    }

    figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
    print(f"{'':18}" + "".join(f"{task:>13}" for task in TASKS))
    for i, (name, posterior) in enumerate(posteriors.items()):
        predictions = (posterior.predict(key, flipped(x_test, t), num_samples=100) for t in TASKS)
        scores = [bnn.diagnostics.accuracy(prediction, y_test) for prediction in predictions]
        print(f"{name:18}" + "".join(f"{score:13.3f}" for score in scores))
        ax.bar(np.arange(3) + 0.17 * (i - 2), scores, 0.16, label=name)
    ax.set(xticks=range(3), xticklabels=TASKS, ylabel="test accuracy")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(options.output / "merging.png", dpi=110)


if __name__ == "__main__":
    main()
