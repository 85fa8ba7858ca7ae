"""The kernels of infinitely wide dense networks."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.options import check_choice, check_count
from numpyro_bnn.gp.kernels._base import Kernel
from numpyro_bnn.gp.kernels._hyperparameters import check_width, hyperparameter
from numpyro_bnn.gp.kernels._layers import ACTIVATIONS, Moments, affine, erf, of_pairs, of_rows

HE_SCALE = math.sqrt(2)


class ArcSine(Kernel):
    """One infinite layer of erf units (Neal, 1996; Williams, 1998).

    ``k(x, y) = variance * (2 / π) arcsin(2 s(x, y) / √((1 + 2 s(x, x)) (1 + 2 s(y, y))))``, where
    ``s(x, y) = bias_scale² + Σ weight_scale² x y``. Add a `Constant` for the output's bias.

    Args:
        weight_scale: The standard deviation of a unit's weights: one, or one for each column.
        bias_scale: That of a unit's bias.
        variance: The variance of the output weights, times the number of units.
    """

    def __init__(self, weight_scale: Any = 1.0, bias_scale: Any = 1.0, variance: Any = 1.0) -> None:
        self.weight_scale = hyperparameter("weight_scale", weight_scale, "non-negative", max_axes=1)
        self.bias_scale = hyperparameter("bias_scale", bias_scale, "non-negative")
        self.variance = hyperparameter("variance", variance, "non-negative")

    def _scaled(self, x: jax.Array) -> jax.Array:
        check_width("weight_scale", self.weight_scale, x.shape[1])
        return x * self.weight_scale

    def _output(self, inputs: Moments) -> jax.Array:
        return self.variance * erf(affine(inputs, 1.0, self.bias_scale**2))[0].product

    @compiled
    def _matrix(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        return self._output(of_pairs(self._scaled(x1), self._scaled(x2)))

    @compiled
    def _diag(self, x: jax.Array) -> jax.Array:
        return self._output(of_rows(self._scaled(x)))
