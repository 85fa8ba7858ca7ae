"""Bayesian deep learning for NumPyro."""

from numpyro_bnn import diagnostics, handlers, mcmc, methods, models, nn, vi
from numpyro_bnn.core.target import Target
from numpyro_bnn.diagnostics import diagnose, to_arviz
from numpyro_bnn.linalg import Gaussian
from numpyro_bnn.methods.fitting import fit
from numpyro_bnn.posterior import Posterior, Prediction

__all__ = [
    "Gaussian",
    "Posterior",
    "Prediction",
    "Target",
    "diagnose",
    "diagnostics",
    "fit",
    "handlers",
    "mcmc",
    "methods",
    "models",
    "nn",
    "to_arviz",
    "vi",
]
