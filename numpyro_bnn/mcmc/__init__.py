"""Tempered kernels for NumPyro's ``MCMC``."""

from numpyro_bnn.mcmc.kernels import MCLMC, ParallelTempering, TemperedHMC, TemperedNUTS
from numpyro_bnn.mcmc.minibatch_kernels import SGHMC, SGLD

__all__ = ["MCLMC", "SGHMC", "SGLD", "ParallelTempering", "TemperedHMC", "TemperedNUTS"]
