"""Gaussians with a structured precision."""

from numpyro_bnn.linalg.gaussian import Gaussian
from numpyro_bnn.linalg.structures import Dense, Diagonal

__all__ = ["Dense", "Diagonal", "Gaussian"]
