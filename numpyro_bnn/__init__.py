"""Bayesian deep learning for NumPyro."""

from numpyro_bnn import (
    data,
    diagnostics,
    gp,
    handlers,
    linalg,
    mcmc,
    methods,
    models,
    nn,
    optim,
    plots,
    vi,
)
from numpyro_bnn.core.target import Target
from numpyro_bnn.diagnostics import diagnose, learn_temperature, prior_check, to_arviz
from numpyro_bnn.linalg import Gaussian
from numpyro_bnn.methods.fitting import fit
from numpyro_bnn.methods.updating import update
from numpyro_bnn.posterior import Draws, Posterior, Prediction
from numpyro_bnn.posterior.merging import merge
from numpyro_bnn.storage import load, save

__all__ = [
    "Draws",
    "Gaussian",
    "Posterior",
    "Prediction",
    "Target",
    "data",
    "diagnose",
    "diagnostics",
    "fit",
    "gp",
    "handlers",
    "learn_temperature",
    "linalg",
    "load",
    "mcmc",
    "merge",
    "methods",
    "models",
    "nn",
    "optim",
    "plots",
    "prior_check",
    "save",
    "to_arviz",
    "update",
    "vi",
]
