"""Our contenders. Each run is a whole call of `fit`, with one chain and the default options.

The clock is read whenever `fit` counts steps on its progress bar, shown or not. So a step's time
holds all that the loop does after warm-up, on the host too, and no checks or tuning.
"""

import functools
import itertools
import time
from unittest import mock

import _fashion
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from _jax_peers import plain_model
from _worker import BATCH, arrays
from tqdm.auto import tqdm

import numpyro_bnn as bnn

WARMUP = 3  # In draws: the least that has both Adam and tuning, so all is compiled as usual.


def lenet(x, y=None):
    logits = bnn.nn.lenet("net", x)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def from_pixels(x, y=None):
    _fashion.model((x - 73.0) / 90.0, y)


MODELS = {"mlp": _fashion.model, "plain": plain_model, "lenet": lenet, "pixels": from_pixels}
MODELS |= {width: functools.partial(_fashion.model, width=width) for width in (64, 640)}


def _fitting(model, data, method, skipped, batch_size=BATCH, each=1):
    """Times the steps after the first ``skipped``. Each takes ``each`` gradients."""
    seeds = itertools.count()

    def run():
        ticks, update = [(0, 0.0)], tqdm.update

        def tick(bar, count):
            update(bar, count)
            ticks.append((ticks[-1][0] + count, time.perf_counter()))

        options = {"method": method, "batch_size": batch_size, "progress_bar": False}
        with mock.patch.object(tqdm, "update", tick):
            posterior = bnn.fit(model, jax.random.key(next(seeds)), *data, **options)
        if not np.isfinite(posterior.history).all():
            raise FloatingPointError("The fit diverged, so its time means nothing.")
        (first, started), *_, (last, ended) = (t for t in ticks if t[0] >= skipped)
        return (ended - started) / (each * (last - first)), each * (last - first)

    return run


def _lengths(num_steps, thinning):
    warmup = WARMUP * thinning
    return {
        "num_chains": 1,
        "num_steps": warmup + num_steps,
        "num_warmup": warmup,
        "num_samples": num_steps // thinning,
    }


def langevin(folder, num_steps, thinning, name="sgld", model="mlp", data="fashion", on_disk=False):
    method = getattr(bnn.methods, name)(**_lengths(num_steps, thinning))
    return _fitting(MODELS[model], arrays(folder, data, on_disk), method, WARMUP * thinning)


def ivon(folder, num_steps, model="mlp", data="fashion"):
    method = bnn.methods.ivon(num_steps=num_steps)
    return _fitting(MODELS[model], arrays(folder, data), method, 1)


def mclmc(folder, num_steps, thinning):
    """The lengths are in gradients, two to a step."""
    data, each = arrays(folder, "concrete"), thinning // 2
    method = bnn.methods.mclmc(**_lengths(num_steps // 2, each))
    return _fitting(
        bnn.models.regression(*data, hidden=(32, 32)), data, method, WARMUP * each, None, each=2
    )
