"""Kernels that depend only on the difference between two inputs."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from numpyro_bnn._src.gp.kernels.base import Kernel
from numpyro_bnn._src.gp.kernels.distance import cycles, is_apart, of_distances, root
from numpyro_bnn._src.gp.kernels.hyperparameters import check_width, hyperparameter
from numpyro_bnn._src.gp.kernels.points import Points, split
from numpyro_bnn._src.runtime.compiled import compiled


class Radial(Kernel):
    """A function of r, the Euclidean distance in units of the lengthscale."""

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.lengthscale = hyperparameter("lengthscale", lengthscale, max_axes=1)
        self.variance = hyperparameter("variance", variance, "non-negative")

    def _correlation(self, squared: jax.Array) -> jax.Array:
        raise NotImplementedError

    @compiled
    def _between(self, x1: Points, x2: Points) -> jax.Array:
        x1, x2 = x1.flat(), x2.flat()
        check_width("lengthscale", self.lengthscale, x1.high.shape[1])
        return of_distances(
            lambda squared, *_: self.variance * self._correlation(squared), x1, x2, self.lengthscale
        )

    def _diag(self, x: jax.Array) -> jax.Array:
        check_width("lengthscale", self.lengthscale, x.shape[1])
        return jnp.full(len(x), self.variance, x.dtype)


class RBF(Radial):
    """The radial basis function, or squared exponential, kernel, for very smooth functions.

    It is ``variance * exp(-r² / 2)``, where r is the Euclidean distance between two inputs in units
    of the lengthscale.

    Args:
        lengthscale: The distance over which the function changes: one number, or one for each
            column of the inputs. The default is 1.
        variance: The prior variance of the function at any input. The default is 1.

    Examples:
        Two inputs that are one lengthscale apart have a correlation of exp(-1/2):

        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> kernel = bnn.gp.kernels.RBF(lengthscale=2.0)
        >>> matrix = kernel(np.array([0.0, 2.0, 4.0]))
        >>> matrix.shape, round(float(matrix[0, 1]), 2)
        ((3, 3), 0.61)

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """

    def _correlation(self, squared: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * squared)


class Matern12(Radial):
    """The Matérn 1/2, or exponential, kernel, for functions that are continuous but rough.

    It is ``variance * exp(-r)``, where r is the Euclidean distance between two inputs in units of
    the lengthscale. It has a kink at r = 0, where its gradient in the inputs is taken as zero.

    Args:
        lengthscale: The distance over which the function changes: one number, or one for each
            column of the inputs. The default is 1.
        variance: The prior variance of the function at any input. The default is 1.

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """

    def _correlation(self, squared: jax.Array) -> jax.Array:
        return _matern12(squared)


class Matern32(Radial):
    """The Matérn 3/2 kernel, for functions that are once differentiable.

    It is ``variance * (1 + √3 r) exp(-√3 r)``, where r is the Euclidean distance between two inputs
    in units of the lengthscale.

    Args:
        lengthscale: The distance over which the function changes: one number, or one for each
            column of the inputs. The default is 1.
        variance: The prior variance of the function at any input. The default is 1.

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """

    def _correlation(self, squared: jax.Array) -> jax.Array:
        return _matern32(3 * squared)


class Matern52(Radial):
    """The Matérn 5/2 kernel, for functions that are twice differentiable.

    It is ``variance * (1 + √5 r + 5 r² / 3) exp(-√5 r)``, where r is the Euclidean distance between
    two inputs in units of the lengthscale.

    Args:
        lengthscale: The distance over which the function changes: one number, or one for each
            column of the inputs. The default is 1.
        variance: The prior variance of the function at any input. The default is 1.

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """

    def _correlation(self, squared: jax.Array) -> jax.Array:
        return _matern52(5 * squared)


#: The Matérn smoothness of each kernel that has a known spectral density.
SMOOTHNESS: dict[type, float | None] = {RBF: None, Matern12: 0.5, Matern32: 1.5, Matern52: 2.5}


class RationalQuadratic(Radial):
    """The rational quadratic kernel, which is a mixture of RBF kernels of many lengthscales.

    It is ``variance * (1 + r² / (2 alpha)) ** -alpha``, where r is the Euclidean distance between
    two inputs in units of the lengthscale.

    Args:
        lengthscale: The distance over which the function changes: one number, or one for each
            column of the inputs. The default is 1.
        variance: The prior variance of the function at any input. The default is 1.
        alpha: How alike the mixed lengthscales are. The default is 1. As it grows, the kernel tends
            to `RBF`.

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, alpha: ArrayLike = 1.0
    ) -> None:
        super().__init__(lengthscale, variance)
        self.alpha = hyperparameter("alpha", alpha)

    def _correlation(self, squared: jax.Array) -> jax.Array:
        return jnp.exp(-self.alpha * jnp.log1p(squared / (2 * self.alpha)))


class Periodic(Kernel):
    """The kernel of functions that repeat exactly.

    It is ``variance * exp(-2 Σ sin²(π (x - y) / period) / lengthscale²)``, with the sum over the
    columns. Multiply it by an `RBF` kernel to let the pattern change slowly.

    Args:
        lengthscale: How smooth the function is within a period, with no unit: one number, or one
            for each column. The default is 1.
        variance: The prior variance of the function at any input. The default is 1.
        period: The period, in the units of the inputs: one number, or one for each column. The
            default is 1.

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, period: ArrayLike = 1.0
    ) -> None:
        self.lengthscale = hyperparameter("lengthscale", lengthscale, max_axes=1)
        self.variance = hyperparameter("variance", variance, "non-negative")
        self.period = hyperparameter("period", period, max_axes=1)

    def _check(self, width: int) -> None:
        check_width("lengthscale", self.lengthscale, width)
        check_width("period", self.period, width)

    def _between(self, x1: Points, x2: Points) -> jax.Array:
        x1, x2 = x1.flat(), x2.flat()
        self._check(x1.high.shape[1])
        return self._on_circles(x1, x2, split(self.period))

    @compiled
    def _on_circles(self, x1: Points, x2: Points, period: Points) -> jax.Array:
        """An RBF kernel on the inputs wound round circles, which takes no sine for each pair."""

        def wound(x: Points) -> Points:
            angle = 2 * math.pi * cycles(x, x1.middle(), period, 1 / period.high)
            return Points(jnp.hstack([fn(angle) / self.lengthscale for fn in (jnp.cos, jnp.sin)]))

        return of_distances(
            lambda squared, *_: self.variance * jnp.exp(-0.5 * squared), wound(x1), wound(x2)
        )

    def _diag(self, x: jax.Array) -> jax.Array:
        self._check(x.shape[1])
        return jnp.full(len(x), self.variance, x.dtype)


# As functions of the squared distance, each Matérn correlation's derivative is a multiple of the
# next rougher one. So none but the last divides by the distance.


# A second derivative through a loop may ignore custom rules, so the bodies need finite slopes too.
@jax.custom_jvp
def _matern52(squared: jax.Array) -> jax.Array:
    distance = root(squared)
    return (1 + distance + squared / 3) * jnp.exp(-distance)


@jax.custom_jvp
def _matern32(squared: jax.Array) -> jax.Array:
    distance = root(squared)
    return (1 + distance) * jnp.exp(-distance)


@jax.custom_jvp
def _matern12(squared: jax.Array) -> jax.Array:
    return jnp.exp(-root(squared))


def _matern12_slope(squared: jax.Array, value: jax.Array) -> jax.Array:
    apart = is_apart(squared)
    return jnp.where(apart, -0.5 * value * jax.lax.rsqrt(jnp.where(apart, squared, 1)), 0)


_matern52.defjvps(lambda change, _, squared: change * (-_matern32(squared) / 6))
_matern32.defjvps(lambda change, _, squared: change * (-_matern12(squared) / 2))
_matern12.defjvps(lambda change, value, squared: change * _matern12_slope(squared, value))
