"""IVON's defaults against tuned AdamW and tuned `AutoNormal`: Fashion-MNIST, 784-256-10, 20 epochs.

The last 10,000 training rows choose the peers' settings, and the temperature of the likelihood for
IVON, which `AutoNormal` then shares. Each is then trained on all 60,000 rows and scored on the test
rows; IVON at T = 1 too.
"""

import time

import _fashion
import jax
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, TraceMeanField_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal

import numpyro_bnn as bnn

BATCH, EPOCHS, KEY = 128, 20, jax.random.key(0)


def run_epochs(step, state, x, y):
    """Runs ``step`` on shuffled minibatches."""

    @jax.jit
    def epoch(state, x, y, key):
        rows = jax.random.permutation(key, len(x))[: len(x) // BATCH * BATCH].reshape(-1, BATCH)
        return jax.lax.scan(lambda s, rows: (step(s, x[rows], y[rows]), None), state, rows)[0]

    for key in jax.random.split(KEY, EPOCHS):
        state = epoch(state, x, y, key)
    return state


def schedule(rate, x):
    return optax.warmup_cosine_decay_schedule(0, rate, 200, EPOCHS * (len(x) // BATCH))


def adamw(x, y, rate, weight_decay):
    target = bnn.Target.from_model(_fashion.model, x[:BATCH], y[:BATCH])
    optimizer, weights = optax.adamw(schedule(rate, x), weight_decay=weight_decay), target.init(KEY)

    def loss(w, x, y):
        logits = jax.nn.relu(x @ w["net.0.w"] + w["net.0.b"]) @ w["net.1.w"] + w["net.1.b"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(carry, x, y):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], x, y), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    weights, _ = run_epochs(step, (weights, optimizer.init(weights)), x, y)
    return bnn.Posterior(target, bnn.Draws(target.layout.ravel(weights)[None, None]))


def auto_normal(x, y, temperature, rate, init_scale):
    def scaled(x_batch, y_batch):
        logits = bnn.nn.mlp("net", x_batch, [256, 10])
        with (
            numpyro.plate("data", BATCH),
            numpyro.handlers.scale(scale=len(x) / BATCH / temperature),
        ):
            numpyro.sample("y", dist.Categorical(logits=logits), obs=y_batch)

    target = bnn.Target.from_model(_fashion.model, x[:BATCH], y[:BATCH])
    guide = AutoNormal(
        scaled, init_loc_fn=init_to_value(values=target.init(KEY)), init_scale=init_scale
    )
    svi = SVI(scaled, guide, optax.adam(schedule(rate, x)), TraceMeanField_ELBO())
    state = svi.init(KEY, x[:BATCH], y[:BATCH])
    params = svi.get_params(run_epochs(lambda s, *batch: svi.update(s, *batch)[0], state, x, y))
    mean, scale = (
        target.layout.ravel({name: params[f"{name}_auto_{part}"] for name in target.layout.names})
        for part in ("loc", "scale")
    )
    return bnn.Posterior(target, bnn.Gaussian(mean, bnn.linalg.Diagonal(scale**-2)))


def ivon(x, y, temperature):
    method = bnn.methods.ivon(num_steps=EPOCHS * (len(x) // BATCH))
    return bnn.fit(
        _fashion.model,
        KEY,
        x,
        y,
        method=method,
        batch_size=BATCH,
        temperature=temperature,
        progress_bar=False,
    )


def evaluate(label, train, settings, training, held_out):
    started = time.perf_counter()
    posterior = jax.block_until_ready(train(*training, *settings))
    seconds = time.perf_counter() - started
    s = bnn.diagnostics.scores(posterior.predict(KEY, held_out[0], num_samples=50), held_out[1])
    print(
        f"{label:11}{train.__name__:12}{settings!s:22}{s['nll']:8.4f}{s['accuracy']:10.4f}"
        f"{s['ece']:8.4f}{seconds:9.0f}",
        flush=True,
    )
    return s["nll"]


def main():
    folder = _fashion.parser(__doc__).parse_args().data
    (x, y), test = jax.device_put([_fashion.load(folder, part) for part in ("train", "t10k")])
    parts = (x[:50_000], y[:50_000]), (x[50_000:], y[50_000:])
    print(f"{'':45}{'NLL':>8}{'accuracy':>10}{'ECE':>8}{'seconds':>9}")

    def tune(train, grid):
        best = min(grid, key=lambda settings: evaluate("validation", train, settings, *parts))
        evaluate("test", train, best, (x, y), test)
        return best

    (temperature,) = tune(ivon, [(0.05,), (0.02,), (0.01,)])
    evaluate("test", ivon, (1.0,), (x, y), test)
    tune(adamw, [(1e-3, 0.1), (1e-3, 0.3), (1e-3, 1.0), (3e-4, 0.3)])
    tune(auto_normal, [(temperature, 1e-3, 1e-3), (temperature, 1e-3, 1e-2)])


if __name__ == "__main__":
    main()
