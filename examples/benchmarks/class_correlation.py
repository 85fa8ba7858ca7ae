"""Prior correlations of LeNet's logits on MNIST, as in Wilson and Izmailov (2020).

    python examples/benchmarks/class_correlation.py --data DIR

DIR holds mnist_test.npz, with MNIST's test set in order as ``images`` and ``labels``.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_bnn import diagnostics, nn

DIGITS, IMAGES_EACH = (0, 1, 2, 4, 7), 200
# Within and between classes, by alpha, from an independent PyTorch run of this recipe.
REFERENCE = {0.02: (0.976, 0.961), 0.1: (0.878, 0.804), 1.0: (0.875, 0.804)}
TOLERANCE = 0.025


def model(x, y=None, alpha=1.0):
    logits = nn.lenet("net", x, prior=nn.priors.Gaussian(alpha, fan_in=False))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def load(folder):
    data = np.load(folder / "mnist_test.npz")
    rows = np.concatenate([np.flatnonzero(data["labels"] == d)[:IMAGES_EACH] for d in DIGITS])
    return (data["images"][rows] / 255 - 0.1307) / 0.3081, data["labels"][rows]


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder with mnist_test.npz")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (options.data / "mnist_test.npz").is_file():
        parser.error(f"{options.data} has no mnist_test.npz")
    x, y = load(options.data)

    start, worst = time.perf_counter(), 0.0
    for alpha, (within, between) in REFERENCE.items():
        found = diagnostics.class_correlation(
            model, jax.random.key(options.seed), x, y, model_kwargs={"alpha": alpha}
        )
        print(f"alpha {alpha:g}; reference {within} within, {between} between\n{found}\n")
        worst = max(worst, abs(found.within - within), abs(found.between - between))
    print(f"Largest distance from the reference: {worst:.3f} (tolerance {TOLERANCE})")
    print(f"{time.perf_counter() - start:.0f} s, peak memory {peak_gigabytes():.2f} GB")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
