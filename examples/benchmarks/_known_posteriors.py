"""Plain NumPyro models with data, and answers that owe nothing to this library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy.special import expit, softmax

NOISE = 0.5
GRID = np.linspace(-2.5, 2.5, 11)


@dataclass(frozen=True)
class Case:
    """A model with data.

    Attributes:
        read: From draws by site, the quantities that are compared, one draw to a row.
        mean, variance: Theirs under the true posterior.
    """

    model: Callable
    x: np.ndarray
    y: np.ndarray
    read: Callable
    mean: np.ndarray
    variance: np.ndarray


def weights(samples):
    return np.reshape(samples["w"], (len(samples["w"]), -1))


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def logistic(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def hierarchical(x, y=None):
    spread = numpyro.sample("spread", dist.LogNormal(0, 0.5))
    w = numpyro.sample("w", dist.Normal(0, spread).expand([8]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Poisson(jnp.exp(1 + w[x])), obs=y)


def network(x, y=None):
    first = numpyro.sample("first", dist.Normal().expand([2, 4]).to_event(2))
    last = numpyro.sample("last", dist.Normal(0, 0.7).expand([4]).to_event(1))
    hidden = jnp.tanh(x[:, None] @ first[:1] + first[1])
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(hidden @ last, NOISE), obs=y)


def two_modes(x, y=None):
    w = numpyro.sample("w", dist.Normal())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(w**2 * x[:, 0] + w * x[:, 1], NOISE), obs=y)


def _closed_form(x, rng):
    y = x @ rng.normal(size=x.shape[1]) + NOISE * rng.normal(size=len(x))
    covariance = np.linalg.inv(x.T @ x / NOISE**2 + np.eye(x.shape[1]))
    return Case(linear, x, y, weights, covariance @ x.T @ y / NOISE**2, np.diag(covariance))


@functools.partial(jax.jit, static_argnums=0)
def _stock_nuts(model, x, y):
    def chain(key):
        kernel = NUTS(model, target_accept_prob=0.9)
        mcmc = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
        mcmc.run(key, x, y)
        return mcmc.get_samples()

    return jax.lax.map(chain, jax.random.split(jax.random.key(0), 4))


def _long_nuts(model, x, y, read):
    chains = jax.device_get(_stock_nuts(model, x, y))
    draws = np.stack([read({name: v[i] for name, v in chains.items()}) for i in range(4)])
    ess = effective_sample_size(draws)
    if np.any((ess > 0) & (ess < 2000)):
        raise RuntimeError(f"The reference for {model.__name__} has an ESS of {ess.min():.0f}.")
    return Case(model, x, y, read, draws.mean(axis=(0, 1)), draws.var(axis=(0, 1)))


def _correlated(rng):
    mixing = np.linalg.cholesky(0.5 + 0.5 * np.eye(3))
    return _closed_form(rng.normal(size=(60, 3)) @ mixing.T * [1, 3, 0.3], rng)


def _collinear(rng):
    """The data hardly tells the first two weights apart."""
    x = rng.normal(size=(60, 3))
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    return _closed_form(x, rng)


def _wide(rng):
    """100 independent weights. The data says far less of three of them."""
    scales = np.where(np.arange(100) % 40 == 7, 0.1, 1)
    return _closed_form(20 * np.linalg.qr(rng.normal(size=(400, 100)))[0] * scales, rng)


def _logistic(rng):
    x = rng.normal(size=(300, 5))
    y = rng.random(300) < expit(x @ rng.normal(0, 0.4, size=5))
    return _long_nuts(logistic, x, y.astype(int), weights)


def _hierarchical(rng):
    def read(samples):
        return np.c_[samples["w"], np.log(samples["spread"])]

    x = np.arange(64) % 8
    return _long_nuts(hierarchical, x, rng.poisson(np.exp(1 + rng.normal(size=8)[x])), read)


def _network(rng):
    def read(samples):
        first = np.asarray(samples["first"])
        hidden = np.tanh(GRID[:, None] * first[:, None, 0] + first[:, None, 1])
        return np.einsum("snh,sh->sn", hidden, samples["last"])

    x = rng.uniform(-2, 2, 24)
    return _long_nuts(network, x, np.sin(1.2 * x) + NOISE * rng.normal(size=24), read)


def _two_modes(rng):
    """By quadrature. The mode near w = -1.2 has far less mass, behind a high wall."""
    x = rng.normal(size=(40, 2)) * [1, 0.2]
    y = x @ [1.44, 1.2] + NOISE * rng.normal(size=40)
    w = np.linspace(-4, 4, 20_001)
    mass = softmax(-((np.c_[w**2, w] @ x.T - y) ** 2).sum(axis=1) / (2 * NOISE**2) - w**2 / 2)
    return Case(two_modes, x, y, weights, mass @ w, mass @ (w - mass @ w) ** 2)


_MAKERS = {
    "correlated": _correlated,
    "collinear": _collinear,
    "wide": _wide,
    "logistic": _logistic,
    "hierarchical": _hierarchical,
    "network": _network,
    "two modes": _two_modes,
}


@functools.cache
def case(name, seed):
    return _MAKERS[name](np.random.default_rng([seed, list(_MAKERS).index(name)]))
