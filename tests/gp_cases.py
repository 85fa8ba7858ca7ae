"""A small GP regression, solved in float64 without this library."""

import numpy as np

NOISE = 0.3
_RNG = np.random.default_rng(0)
X = np.sort(_RNG.uniform(-3, 3, 30))
Y = np.sin(2 * X) + NOISE * _RNG.normal(size=30)
X_NEW = np.array([-4.5, -3.5, -1.0, 0.1, 0.3, 2.0, 3.6])


def rbf(a, b, lengthscale=0.8):
    return 1.5 * np.exp(-(np.subtract.outer(a, b, dtype=float) ** 2) / (2 * lengthscale**2))


def conditional(y, lengthscale=0.8, old=X, new=X_NEW):
    """The function's mean and covariance at new inputs."""
    across = rbf(old, new, lengthscale)
    gain = np.linalg.solve(rbf(old, old, lengthscale) + NOISE**2 * np.eye(len(old)), across).T
    return gain @ y, rbf(new, new, lengthscale) - gain @ across
