"""Five tasks in turn, each the digits with their pixels shuffled in its own way.

With `--data` these are MNIST's 10,000 test images, split 80/20. Without it they are scikit-learn's
8 x 8 digits, whose five tasks must share 64 inputs, and a diagonal posterior forgets far more.

`update` makes the last posterior the prior, and sees no old rows. With `forgetting=1` it starts
from the same weights under the model's own prior, which is plain fine-tuning.
"""

import _digits
import _options
import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_bnn as bnn

TEMPERATURE = 0.1  # At 1 a diagonal Gaussian underfits each task. Chosen on training rows.


def load(folder):
    if folder is None:
        return _digits.load()
    data = np.load(folder / "mnist_test.npz")
    pixels, order = (
        data["images"].reshape(-1, 784) / 128,
        np.random.default_rng(0).permutation(10_000),
    )
    x, x_test = np.split(pixels[order] - pixels[order[:8000]].mean(0), [8000])
    return x, x_test, *np.split(data["labels"][order], [8000])


def main():
    options, key = _options.parse(__doc__, data="mnist_test.npz"), jax.random.key(0)
    x, x_test, y, y_test = load(options.data)
    orders = [
        np.random.default_rng(task).permutation(x.shape[1])
        for task in range(2 if options.quick else 5)
    ]
    method = bnn.methods.ivon(num_steps=50 if options.quick else 2000)
    first = bnn.fit(
        _digits.network,
        key,
        x[:, orders[0]],
        y,
        method=method,
        batch_size=128,
        temperature=TEMPERATURE,
    )

    def accuracies(posterior, count):
        predictions = (posterior.predict(key, x_test[:, o], num_samples=30) for o in orders[:count])
        return [bnn.diagnostics.accuracy(prediction, y_test) for prediction in predictions]

    figure, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for ax, (name, forgetting) in zip(
        axes, {"update": 0.0, "fine-tuning": 1.0}.items(), strict=True
    ):
        posterior, history = first, [accuracies(first, 1)]
        for task, order in enumerate(orders[1:], 1):
            task_key = jax.random.fold_in(key, task)
            posterior = bnn.update(
                posterior, task_key, x[:, order], y, method=method, forgetting=forgetting
            )
            history.append(accuracies(posterior, task + 1))
        title = f"{name}: mean accuracy {np.mean(history[-1]):.3f}"
        print(title, np.round(history[-1], 3))
        for task in range(len(orders)):
            curve = [row[task] for row in history[task:]]
            ax.plot(np.arange(task, len(orders)) + 1, curve, "o-", label=f"task {task + 1}")
        ax.set(title=title, xlabel="tasks seen", xticks=np.arange(len(orders)) + 1)
    axes[0].set_ylabel("test accuracy")
    axes[0].legend()
    figure.savefig(options.output / "continual_learning.png", dpi=110)


if __name__ == "__main__":
    main()
