"""The time of one step through `fit`, as a ratio to hand-written optax Adam in the same run.

The network is 784-256-10, on random rows. A step's time is the difference between a long and a
short run after compiling, so that checks and set-up do not count.
"""

import argparse
import contextlib
import io
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _fashion import model

import numpyro_bnn as bnn

BATCH = 128
STEPS = 1000


def plain_mlp(w, x):
    return jax.nn.relu(x @ w[0] + w[1]) @ w[2] + w[3]


def adam(weights, x, y):
    """The peer: the same network and batches in plain JAX, in a compiled loop."""
    optimizer = optax.adam(1e-3)

    @jax.jit
    def run(weights, x, y, num_steps):
        def loss(weights, rows):
            logits = plain_mlp(weights, x[rows])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

        def step(i, carry):
            rows = jax.random.randint(jax.random.key(i), (BATCH,), 0, len(x))
            updates, state = optimizer.update(jax.grad(loss)(carry[0], rows), carry[1])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, num_steps, step, (weights, optimizer.init(weights)))[0]

    return lambda num_steps: jax.block_until_ready(run(weights, x, y, num_steps))


def step_time(run, num_steps):
    def timed(count):
        started = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):
            run(count)
        return time.perf_counter() - started

    short, long = (min(timed(count) for _ in range(3)) for count in (num_steps, 2 * num_steps))
    return (long - short) / num_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the steps; 10 suits a GPU")
    num_steps, key = parser.parse_args().scale * STEPS, jax.random.key(0)
    rng = np.random.default_rng(0)
    x, y = (
        jnp.asarray(rng.random((2048, 784), np.float32)),
        jnp.asarray(rng.integers(10, size=2048)),
    )
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, batches of {BATCH}")

    def through_fit(make, progress_bar=False):
        return lambda count: bnn.fit(
            model, key, x, y, method=make(count), batch_size=BATCH, progress_bar=progress_bar
        )

    def sgld(count):  # A fixed warm-up, and a draw every 20 steps.
        total = 40 + count
        return bnn.methods.sgld(
            num_steps=total, num_warmup=40, num_chains=1, num_samples=count // 20
        )

    def ivon(count):
        return bnn.methods.ivon(num_steps=count)

    weights = list(bnn.Target.from_model(model, x[:8], y[:8]).init(key).values())
    runs = {
        "IVON": through_fit(ivon),
        "IVON with a progress bar": through_fit(ivon, True),
        "SGLD": through_fit(sgld),
    }
    peer = step_time(adam(weights, x, y), num_steps)
    print(f"  {'optax Adam':26}{1e3 * peer:9.3f} ms")
    for label, run in runs.items():
        seconds = step_time(run, num_steps)
        print(f"  {label:26}{1e3 * seconds:9.3f} ms{seconds / peer:7.2f} x", flush=True)


if __name__ == "__main__":
    main()
