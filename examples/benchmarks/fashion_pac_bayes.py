"""A PAC-Bayes certificate on Fashion-MNIST, classes 0-4 against 5-9, and one on random labels.

The network is 784-64-1 and every option is at its default. Pixels run from 0 to 1: standardising
them would make the prior depend on the data. The test rows only check the bound.
"""

import time

import _fashion
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn


def model(x, y=None):
    logits = bnn.nn.mlp("net", x, [64, 1])[:, 0]
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def main():
    folder, rng = _fashion.parser(__doc__).parse_args().data, np.random.default_rng(0)
    (x, y), (x_test, y_test) = (
        _fashion.load(folder, part, center=0, spread=1) for part in ("train", "t10k")
    )
    fit_key, bound_key, test_key = jax.random.split(jax.random.key(0), 3)
    tasks = {
        "classes 0-4 against 5-9": (y // 5, y_test // 5),
        "random labels": (rng.integers(2, size=len(y)), rng.integers(2, size=len(y_test))),
    }
    print(f"jax {jax.__version__}")
    for name, (labels, test_labels) in tasks.items():
        started, method = time.perf_counter(), bnn.methods.pac_bayes()
        posterior = bnn.fit(
            model, fit_key, x, labels, method=method, batch_size=128, progress_bar=False
        )
        certificate = bnn.diagnostics.pac_bayes(posterior, bound_key)
        seconds = time.perf_counter() - started
        error = np.mean((posterior.predict(test_key, x_test).means > 0.5) != test_labels)
        print(f"{name}, in {seconds:.0f} s\n  {certificate}")
        print(f"  test error of one draw of the weights, on average: {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
