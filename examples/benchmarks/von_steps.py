"""Steps to within half a nat of the best ELBO, on Bayesian logistic regression (breast cancer).

The peer is NumPyro's `AutoMultivariateNormal` with Adam, at the best of several learning rates,
constant or decaying to zero. Each count is the shortest run, among lengths a factor of 1.5 apart,
whose result is that close for the median of three seeds. ELBOs are by quadrature.
"""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import scipy.optimize
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from sklearn.datasets import load_breast_cancer

import numpyro_bnn as bnn

FEATURES, Y = load_breast_cancer(return_X_y=True)
X = np.c_[np.ones(len(Y)), (FEATURES - FEATURES.mean(0)) / FEATURES.std(0)]
SIZE = X.shape[1]
LENGTHS = np.unique(np.round(2 * 1.5 ** np.arange(25)).astype(int)).tolist()
RATES = (0.001, 0.003, 0.01, 0.03, 0.1)


def model(x, y):
    w = numpyro.sample("w", dist.Normal().expand([SIZE]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


@jax.jit
def elbo(mean, root):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    logits = (X @ mean)[:, None] + jax.numpy.linalg.norm(X @ root, axis=1)[:, None] * nodes
    fit = jax.nn.log_sigmoid((2 * Y[:, None] - 1) * logits) @ weights / weights.sum()
    kl = (mean @ mean + (root**2).sum() - SIZE) / 2 - jax.numpy.linalg.slogdet(root)[1]
    return fit.sum() - kl


def best_elbo():
    with jax.enable_x64():
        loss = jax.jit(jax.value_and_grad(lambda p: -elbo(p[:SIZE], p[SIZE:].reshape(SIZE, SIZE))))
        start = np.append(np.zeros(SIZE), 0.3 * np.eye(SIZE))
        return -scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-12).fun


def von(num_steps, key):
    method = bnn.methods.von(num_steps=num_steps)
    held = bnn.fit(model, key, X, Y, method=method, progress_bar=False).distribution
    return held.mean, held.structure.color(np.eye(SIZE, dtype=np.float32)).T


@jax.jit
def adam(num_steps, key, rate, decays):
    def schedule(i):
        return rate * (1 - decays * (1 - jax.numpy.cos(np.pi * i / num_steps)) / 2)

    guide = AutoMultivariateNormal(model, init_loc_fn=numpyro.infer.init_to_mean)
    svi = SVI(model, guide, optax.adam(schedule), Trace_ELBO())
    state = jax.lax.fori_loop(
        0, num_steps, lambda _, s: svi.update(s, X, Y)[0], svi.init(key, X, Y)
    )
    params = svi.get_params(state)
    return params["auto_loc"], params["auto_scale_tril"]


def shortest(run, goal, limit=np.inf):
    """The first length that reaches the goal, and the seconds that one such run takes."""
    for length in (n for n in LENGTHS if n < limit):
        started = time.perf_counter()
        values = [float(elbo(*run(length, jax.random.key(seed)))) for seed in range(3)]
        if np.median(values) >= goal:
            return length, (time.perf_counter() - started) / 3
    return np.inf, np.inf


def main():
    best = best_elbo()
    ours, seconds = shortest(von, best - 0.5)
    print(f"best ELBO {best:.3f}\nVON: {ours} steps of {2 * SIZE + 16} gradients, {seconds:.3f} s")
    for decays in (1.0, 0.0):
        found = np.inf, np.inf, None
        for rate in RATES[::-1]:
            result = shortest(
                lambda n, key, r=rate, d=decays: adam(n, key, r, d), best - 0.5, found[0]
            )
            found = (*result, rate) if result[0] < found[0] else found
        print(
            f"Adam at {found[2]}, {'decaying' if decays else 'constant'}: {found[0]} steps of 1 "
            f"gradient, {found[1]:.3f} s; {found[0] / ours:.0f} times the steps"
        )


if __name__ == "__main__":
    main()
