"""Draws of a conditioned Gaussian process as whole functions (Wilson et al., 2021).

A draw is the conditional mean plus a residual. That is a draw of the prior, less its own
conditional mean given its noisy values at the inputs. Evaluating one needs no factorisation.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from numpyro_bnn._src.gp import cholesky, kernels
from numpyro_bnn._src.gp.features import normal, random_features, signs, uniform
from numpyro_bnn._src.gp.sites import check_features
from numpyro_bnn._src.model.processes.messages import Context, FunctionKeys
from numpyro_bnn._src.runtime.noise import subkey

# The features of a draw. With its own, the covariance over draws is exact. Shared ones leave an
# error of a few percent in it, and make all the draws one matrix product.
_OWN_FEATURES, _SHARED_FEATURES = 256, 4096
_ANCHORS, _FEATURES_BETWEEN = 256, 64
_MARGIN = 0.25  # How far anchors lie beyond the inputs, in units of their range.
_ROUNDING = 0.01  # By how much the inputs may seem to explain more than all of a variance.

_matmul = partial(jnp.matmul, precision="highest")


def _flat(x: Any) -> jax.Array:
    return jnp.asarray(x, float).reshape(len(x), -1)


class _Prior(NamedTuple):
    """A draw of a GP's prior, as a weighted sum of random features."""

    features: Any
    weights: jax.Array

    @classmethod
    def drawn(cls, kernel: Any, given: Any, keys: FunctionKeys, count: int) -> "_Prior":
        key = subkey(keys.own if keys.shared is None else keys.shared, 0)
        draw = normal if keys.shared is None else signs  # So many signs add up to a normal.
        weights = draw(subkey(keys.own, 1), (count, *given.shape[1:])) * keys.sign / count**0.5
        return cls(random_features(kernel, _flat(given.inputs)[0], key, count), weights)

    def __call__(self, x: Any) -> jax.Array:
        return _matmul(self.features(_flat(x)), self.weights)


class _Residual(NamedTuple):
    prior: _Prior
    weights: jax.Array

    @classmethod
    def drawn(cls, given: Any, keys: FunctionKeys) -> "_Residual":
        count = _OWN_FEATURES if keys.shared is None else _SHARED_FEATURES
        prior = _Prior.drawn(given.kernel, given, keys, count)
        noise = keys.sign * normal(subkey(keys.own, 2), given.shape).T * jnp.sqrt(given.noise)
        weights = cholesky.solve(given.root, _masked(given, prior(given.inputs) + noise.T))
        return cls(prior, _masked(given, weights))

    def __call__(self, kernel: kernels.Kernel, x: Any, across: jax.Array) -> jax.Array:
        return self.prior(x) - _matmul(across, self.weights)


class _AnchoredResidual(NamedTuple):
    """The residual for a kernel with no known spectrum, which is drawn exactly at some anchors.

    Elsewhere it is its mean given those values, plus a smooth function with the variance that they
    leave open. So each row's distribution is exact, and a correlation is exact near the anchors.

    Attributes:
        first: Whitens the covariance with the inputs.
        coupling: That of the anchors, whitened.
        second: Whitens what the inputs leave of the covariance with the anchors.
        whitened: The draw at the anchors.
        between: A function of unit variance.
    """

    anchors: jax.Array
    first: jax.Array
    coupling: jax.Array
    second: jax.Array
    whitened: jax.Array
    between: _Prior

    @classmethod
    def drawn(cls, given: Any, keys: FunctionKeys) -> "_AnchoredResidual":
        inputs, kernel = _flat(given.inputs), given.kernel
        low, span, half = inputs.min(axis=0), jnp.ptp(inputs, axis=0), _ANCHORS // 2
        key = subkey(keys.own if keys.shared is None else keys.shared, 3)
        levels = uniform(key, (_ANCHORS, inputs.shape[1]))
        spread = low + span * ((1 + 2 * _MARGIN) * levels[:half] - _MARGIN)
        near = inputs[jnp.arange(half) * len(inputs) // half] + 0.1 * span * (levels[half:] - 0.5)
        anchors = jnp.vstack([spread, near]).reshape(_ANCHORS, *given.inputs.shape[1:])
        first = _masked(given, cholesky.inverse_root(given.root))
        anchors = _within_domain(given, first, anchors)
        coupling, prior = _matmul(first, kernel(given.inputs, anchors)), kernel(anchors)
        left = cholesky.factorize(prior - _matmul(coupling.T, coupling), 0.0, jnp.diagonal(prior))
        second = cholesky.inverse_root(left.root)
        whitened = keys.sign * normal(subkey(keys.own, 2), (_ANCHORS, *given.shape[1:]))
        rough = kernels.RBF(jnp.where(span > 0, span, 1) * inputs.shape[1] ** 0.5 / 4)
        between = _Prior.drawn(rough, given, keys._replace(shared=None), _FEATURES_BETWEEN)
        return cls(anchors, first, coupling, second, whitened, between)

    def __call__(self, kernel: kernels.Kernel, x: Any, across: jax.Array) -> jax.Array:
        near = _matmul(across, self.first.T)
        far = _matmul(kernel(self.anchors, x).T - _matmul(near, self.coupling), self.second.T)
        explained = jnp.sum(near**2, axis=1) + jnp.sum(far**2, axis=1)
        left = cholesky.variance_left(kernel.diag(x), explained)
        return _matmul(far, self.whitened) + (self.between(x).T * jnp.sqrt(left)).T


def _within_domain(given: Any, first: jax.Array, anchors: jax.Array) -> jax.Array:
    """Puts an input in the place of each anchor at which the kernel is no covariance.

    A kernel may hold on a part of the space only, as that of Brownian motion does for t > 0.
    """
    explained = jnp.sum(_matmul(first, given.kernel(given.inputs, anchors)) ** 2, axis=0)
    is_valid = explained <= (1 + _ROUNDING) * given.kernel.diag(anchors)
    inputs = given.inputs[jnp.arange(len(anchors)) * len(given.inputs) // len(anchors)]
    return jnp.where(is_valid, anchors.T, inputs.T).T


class _Mean(NamedTuple):
    kernel: kernels.Kernel
    inputs: jax.Array
    weights: jax.Array

    @classmethod
    def of(cls, given: Any) -> "_Mean":
        weights = solve_triangular(given.root, given.whitened, lower=True, trans="T")
        return cls(given.kernel, given.inputs, _masked(given, weights))

    def across(self, x: Any) -> jax.Array:
        return self.kernel(self.inputs, x).T

    def __call__(self, x: Any) -> jax.Array:
        return _matmul(self.across(x), self.weights)


class Path(NamedTuple):
    """One function. It stands in for the `Conditional` that it was drawn from, and has no variance.

    Attributes:
        change: A tangent of the mean, whose linear effect is added to it.
    """

    mean: _Mean
    residual: _Residual | _AnchoredResidual
    change: _Mean | None

    @property
    def kernel(self) -> kernels.Kernel:
        """That of the GP."""
        return self.mean.kernel

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values at the inputs on which it is conditioned."""
        return self.mean.weights.shape

    def draw(self, x: jax.Array, context: Context | None = None) -> jax.Array:
        """The function at ``x``."""
        check_features(x, self.mean.inputs)
        across = self.mean.across(x)
        values = _matmul(across, self.mean.weights) + self.residual(self.kernel, x, across)
        if self.change is None:
            return values
        return values + jax.jvp(lambda mean: mean(x), (self.mean,), (self.change,))[1]

    def moments(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The same, with a standard deviation of zero."""
        return self.draw(x), jnp.zeros(())


def draw_path(given: Any, keys: FunctionKeys, change: Any = None) -> Path:
    """A draw of a `Conditional`. With a tangent of that, its mean moves linearly along it."""
    given = jax.tree.map(jnp.asarray, given)
    if given.kept is not None:  # A masked row may hold a placeholder, far from all the others.
        first = given.inputs[jnp.argmax(given.kept)][None]
        given = given._replace(inputs=jnp.where(given.kept, given.inputs.T, first.T).T)
    try:
        residual: _Residual | _AnchoredResidual = _Residual.drawn(given, keys)
    except NotImplementedError:
        residual = _AnchoredResidual.drawn(given, keys)
    if change is None:
        return Path(_Mean.of(given), residual, None)
    mean, tangent = jax.jvp(_Mean.of, (given,), (change,))
    return Path(mean, residual, tangent)


def _masked(given: Any, by_row: jax.Array) -> jax.Array:
    return by_row if given.kept is None else jnp.where(given.kept, by_row.T, 0).T
