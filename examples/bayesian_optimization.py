"""Minimises Hartmann's function of six inputs, with a GP or a network as the surrogate.

Each round fits the rows so far, and evaluates one new row: the best of expected improvement, or of
one posterior draw, which is Thompson sampling. Both are found by gradients through a predictor.
"""

import time
from functools import partial

import _options
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from scipy.stats import qmc

import numpyro_bnn as bnn

WIDTH, FIRST_ROWS, MINIMUM = 6, 10, -3.32237
RATES = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8]]
RATES += [[17, 8, 0.05, 10, 0.1, 14]]
CENTERS = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
CENTERS += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]


def hartmann(x):
    distances = np.sum(RATES * (x[..., None, :] - np.divide(CENTERS, 1e4)) ** 2, axis=-1)
    return -np.exp(-distances) @ [1.0, 1.2, 3.0, 3.2]


def gp(x, y=None):
    prior = dist.LogNormal(-0.5, 0.75).expand([x.shape[1]]).to_event(1)
    kernel = bnn.gp.kernels.Matern52(numpyro.sample("lengthscale", prior))
    noise = 0.003 + numpyro.sample("noise", dist.LogNormal(-3.0, 1.0))
    bnn.gp.marginal("y", kernel, x, noise, obs=y, mean=numpyro.sample("mean", dist.Normal()))


def network(x, y=None):
    f = bnn.nn.mlp("net", 4 * x - 2, [32, 1], activation="tanh")[:, 0]
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(f, 0.1), obs=y)


SURROGATES = {
    "GP": (gp, bnn.methods.map_estimate(num_steps=100)),
    "network": (network, bnn.methods.mclmc(num_steps=2000)),
}


def expected_improvement(predictor, x, best):
    """The log of a smoothed improvement over the draws, which has a slope even far from any."""
    gains = (best - predictor(x).means) / 0.01
    logs = jnp.log(jax.nn.softplus(gains) + 0.1 / (1 + gains**2))
    return jax.nn.logsumexp(logs, axis=0)


def thompson(predictor, x, best):
    return -predictor(x).means[0]


@partial(jax.jit, static_argnums=0)
def maximize(acquisition, predictor, candidates, best):
    """Climbs from the best candidates. The predictor is an argument, so this compiles once."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 50))

    def total(x):
        values = acquisition(predictor, x, best)
        return values.sum(), values

    def step(carry, _):
        x, moments = carry
        slope, values = jax.grad(total, has_aux=True)(x)
        updates, moments = optimizer.update(-slope, moments)
        return (jnp.clip(x + updates, 0, 1), moments), x[values.argmax()]

    starts = candidates[jax.lax.top_k(acquisition(predictor, candidates, best), 8)[1]]
    return jax.lax.scan(step, (starts, optimizer.init(starts)), length=50)[1][-1]


def next_row(surrogate, acquisition, x, y, seed):
    (model, method), key, rng = (
        SURROGATES[surrogate],
        jax.random.key(seed),
        np.random.default_rng(seed),
    )
    y = (y - y.mean()) / y.std()
    posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
    nearby = x[y.argmin()] + 0.1 * rng.normal(size=(64, x.shape[1]))
    candidates = np.vstack([rng.random((448, x.shape[1])), nearby.clip(0, 1)])
    predictor = posterior.predictor(key, num_samples=256)
    return np.asarray(maximize(acquisition, predictor, candidates, y.min()), float)


def optimize(propose, rounds, seed, function=hartmann, width=WIDTH):
    """The value of each row, where ``propose(x, y, seed)`` gives the next."""
    x = qmc.LatinHypercube(width, seed=seed).random(FIRST_ROWS)
    for turn in range(rounds):
        x = np.vstack([x, propose(x, function(x), 1000 * seed + turn)])
    return function(x)


def main():
    options = _options.parse(__doc__)
    rounds = 2 if options.quick else 30
    searches = {"At random": lambda x, y, seed: np.random.default_rng(seed).random(WIDTH)}
    for name in SURROGATES:
        searches[f"Expected improvement, {name}"] = partial(next_row, name, expected_improvement)
        searches[f"Thompson sampling, {name}"] = partial(next_row, name, thompson)
    figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
    print(f"{'':32}{'regret':>8}{'seconds':>9}")
    for name, propose in searches.items():
        started = time.perf_counter()
        regret = (
            np.minimum.accumulate(optimize(propose, rounds, seed=0))[FIRST_ROWS - 1 :] - MINIMUM
        )
        print(f"{name:32}{regret[-1]:8.3f}{time.perf_counter() - started:9.1f}")
        ax.step(range(rounds + 1), regret, where="post", label=name)
    ax.set(xlabel="Round", ylabel="Best value less the minimum", ylim=0)
    ax.legend()
    figure.savefig(options.output / "bayesian_optimization.png", dpi=110)


if __name__ == "__main__":
    main()
