"""Covariance functions, as pytrees whose leaves are their hyperparameters."""

from numpyro_bnn.gp.kernels._base import Constant, Kernel
from numpyro_bnn.gp.kernels._base import as_kernel as as_kernel
from numpyro_bnn.gp.kernels._convolutional import ConvNNGP
from numpyro_bnn.gp.kernels._dense import NNGP, NTK, ArcSine
from numpyro_bnn.gp.kernels._linear import Linear
from numpyro_bnn.gp.kernels._spectral import SpectralMixture
from numpyro_bnn.gp.kernels._stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
)

__all__ = [
    "NNGP",
    "NTK",
    "RBF",
    "ArcSine",
    "Constant",
    "ConvNNGP",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RationalQuadratic",
    "SpectralMixture",
]
