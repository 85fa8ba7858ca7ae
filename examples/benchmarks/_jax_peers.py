"""The peers in JAX. Each run is one compiled scan, with the networks and priors of `_ours.py`."""

import math

import jax
import jax.numpy as jnp
import optax
from _worker import BATCH, arrays, clocked
from jax import lax

MLP = [(784, 256), (256, 10)]
LENET = [(5, 5, 1, 20), (5, 5, 20, 50), (800, 500), (500, 10)]


def start(shapes):
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [
        (jax.random.normal(key, shape) / math.prod(shape[:-1]) ** 0.5, jnp.zeros(shape[-1]))
        for key, shape in zip(keys, shapes, strict=True)
    ]


def network(layers, x, activation=jax.nn.relu):
    for w, b in layers[:-1]:
        if w.ndim == 4:
            layout, tile = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
            x = lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=layout) + b
            x = activation(lax.reduce_window(x, -jnp.inf, lax.max, tile, tile, "VALID"))
        else:
            x = activation(x.reshape(len(x), -1) @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def loss(layers, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(network(layers, x), y).mean()


def log_prior(layers, scale=1.0):
    squares = (math.prod(w.shape[:-1]) / 2 * jnp.sum(w**2) + jnp.sum(b**2) for w, b in layers)
    return -sum(squares) / (2 * scale**2)


def _scanned(step, state, data, num_steps, thinning=None, keep=lambda state: state, each=1):
    """Scans ``step(key, state, batch)``, which takes ``each`` gradients, and keeps some states."""

    @jax.jit
    def run(state, data):
        def one(state, inputs):
            key, rows = inputs
            return step(key, state, jax.tree.map(lambda x: x[rows], data)), None

        def block(state, inputs):
            state = lax.scan(one, state, inputs)[0]
            return state, keep(state) if thinning else None

        shape = (num_steps // thinning, thinning // each) if thinning else (1, num_steps)
        step_key, row_key = jax.random.split(jax.random.key(0))
        rows = jax.random.randint(row_key, (*shape, BATCH), 0, len(data[0])) if data else None
        return lax.scan(block, state, (jax.random.split(step_key, shape), rows))

    data = jax.device_put(data)
    timed = clocked(lambda: results.append(jax.block_until_ready(run(state, data))), num_steps)
    results = []

    def checked():
        timing = timed()
        if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(keep(results.pop()[0]))):
            raise FloatingPointError("The peer diverged, so its time means nothing.")
        return timing

    return checked


def adam(folder, num_steps):
    optimizer, layers = optax.adam(1e-3), start(MLP)

    def step(key, state, batch):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], *batch), state[1])
        return optax.apply_updates(state[0], updates), moments

    return _scanned(step, (layers, optimizer.init(layers)), arrays(folder, "fashion"), num_steps)


def _gradient(size):
    return jax.grad(lambda layers, batch: log_prior(layers) - size * loss(layers, *batch))


def blackjax_sgld(folder, num_steps, thinning, data="fashion"):
    import blackjax

    x, y = arrays(folder, data)
    sgld, layers = blackjax.sgld(_gradient(len(x))), start(MLP if x.ndim == 2 else LENET)
    return _scanned(lambda *args: sgld.step(*args, 1e-7), layers, (x, y), num_steps, thinning)


def blackjax_sghmc(folder, num_steps, thinning):
    """Trajectories of BlackJAX's usual ten gradients, which share a minibatch."""
    import blackjax

    (x, y), each = arrays(folder, "fashion"), min(10, thinning)
    sghmc = blackjax.sghmc(_gradient(len(x)), num_integration_steps=each)

    def step(*args):
        return sghmc.step(*args, 1e-4)

    return _scanned(step, start(MLP), (x, y), num_steps, thinning, each=each)


def blackjax_mclmc(folder, num_steps, thinning):
    """The density of a plain `models.regression`, written out. A step is two gradients."""
    import blackjax

    x, y = ((a - a.mean(0)) / a.std(0) for a in jax.device_put(arrays(folder, "concrete")))

    def log_density(layers):
        loc, scale = network(layers, x, jax.nn.silu).T
        fit = jax.scipy.stats.norm.logpdf(y, loc, 1e-3 + jax.nn.softplus(scale)).sum()
        return fit + log_prior(layers[:-1], 2.0) + log_prior(layers[-1:])

    layers = start([(x.shape[1], 32), (32, 32), (32, 2)])
    masses = jnp.ones(optax.tree.size(layers))
    mclmc = blackjax.mclmc(log_density, L=1.0, step_size=0.01, inverse_mass_matrix=masses)
    state = jax.jit(mclmc.init)(layers, jax.random.key(0))

    def step(key, state, _):
        return mclmc.step(key, state)[0]

    return _scanned(step, state, (), num_steps, thinning, lambda state: state.position, each=2)


def plain_model(x, y=None, size=None):
    """784-256-10 in plain NumPyro. With ``size``, the rows are a minibatch of so many."""
    import numpyro
    import numpyro.distributions as dist

    def normal(name, scale, shape):
        return numpyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event())

    layers = [
        (normal(f"w{i}", (2 / shape[0]) ** 0.5, shape), normal(f"b{i}", 1.0, shape[1:]))
        for i, shape in enumerate(MLP)
    ]
    with numpyro.plate("data", len(x)), numpyro.handlers.scale(scale=(size or len(x)) / len(x)):
        numpyro.sample("y", dist.Categorical(logits=network(layers, x)), obs=y)


def auto_normal(folder, num_steps):
    from numpyro.infer import SVI, TraceMeanField_ELBO, init_to_median
    from numpyro.infer.autoguide import AutoNormal

    x, y = arrays(folder, "fashion")
    guide = AutoNormal(plain_model, init_loc_fn=init_to_median, init_scale=0.01)
    svi = SVI(plain_model, guide, optax.adam(1e-3), TraceMeanField_ELBO(), size=len(x))
    state = svi.init(jax.random.key(0), x[:BATCH], y[:BATCH])

    def step(key, state, batch):
        return svi.update(state, *batch)[0]

    return _scanned(step, state, (x, y), num_steps, keep=svi.get_params)
