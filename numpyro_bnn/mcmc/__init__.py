"""Tempered kernels for NumPyro's ``MCMC``."""

from numpyro_bnn.mcmc.kernels import SGLD, TemperedHMC, TemperedNUTS

__all__ = ["SGLD", "TemperedHMC", "TemperedNUTS"]
