"""Distributions over a flat vector of unconstrained values, and the structures of a Gaussian."""

from numpyro_bnn.linalg.blocks import Blocks
from numpyro_bnn.linalg.draws import Draws
from numpyro_bnn.linalg.factorized import Factorized
from numpyro_bnn.linalg.gaussian import Gaussian
from numpyro_bnn.linalg.kronecker import Kronecker
from numpyro_bnn.linalg.low_rank import LowRank
from numpyro_bnn.linalg.mixture import Mixture
from numpyro_bnn.linalg.structures import Dense, Diagonal

Distribution = Draws | Factorized | Gaussian | Mixture

__all__ = [
    "Blocks",
    "Dense",
    "Diagonal",
    "Draws",
    "Factorized",
    "Gaussian",
    "Kronecker",
    "LowRank",
    "Mixture",
]
