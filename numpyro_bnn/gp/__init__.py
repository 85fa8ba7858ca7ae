"""Gaussian processes as sites of any NumPyro model."""

from numpyro_bnn.gp import kernels
from numpyro_bnn.gp._basis import hsgp
from numpyro_bnn.gp._marginal import marginal
from numpyro_bnn.gp._whitened import latent, sparse

__all__ = ["hsgp", "kernels", "latent", "marginal", "sparse"]
