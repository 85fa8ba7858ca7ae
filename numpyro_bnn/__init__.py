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
from numpyro_bnn import extend as extend
from numpyro_bnn._src.diagnostics.arviz.export import to_arviz
from numpyro_bnn._src.diagnostics.calibration.temperature import learn_temperature
from numpyro_bnn._src.diagnostics.convergence.diagnose import diagnose
from numpyro_bnn._src.diagnostics.prior.check import prior_check
from numpyro_bnn._src.distributions.draws import Draws
from numpyro_bnn._src.distributions.gaussian import Gaussian
from numpyro_bnn._src.fit.callbacks import EarlyStopping, Progress
from numpyro_bnn._src.fit.fit import fit
from numpyro_bnn._src.fit.merge import merge
from numpyro_bnn._src.fit.update import update
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior.posterior import Posterior
from numpyro_bnn._src.posterior.prediction import Prediction
from numpyro_bnn._src.posterior.predictor.moments import Moments
from numpyro_bnn._src.posterior.predictor.predictor import Predictor
from numpyro_bnn._src.storage.loading import load
from numpyro_bnn._src.storage.saving import save

__all__ = [
    "Draws",
    "EarlyStopping",
    "Gaussian",
    "Moments",
    "Posterior",
    "Prediction",
    "Predictor",
    "Progress",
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
