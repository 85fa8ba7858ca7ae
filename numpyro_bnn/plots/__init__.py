"""Plots of priors, predictions and fits.

Each function draws on ``ax``, or on a new figure, and returns the matplotlib ``Axes``. Importing
this module does not import matplotlib.
"""

from numpyro_bnn.plots._fits import reliability, temperature_sweep, training_trace
from numpyro_bnn.plots._kernels import covariance
from numpyro_bnn.plots._landscapes import curve_loss, loss_surface, spectrum
from numpyro_bnn.plots._predictions import entropy_map, predictive_bands
from numpyro_bnn.plots._priors import class_correlation, prior_draws, scale_sweep
from numpyro_bnn.plots._ranks import ranks
from numpyro_bnn.plots._rows import expected_information, sensitivity

__all__ = [
    "class_correlation",
    "covariance",
    "curve_loss",
    "entropy_map",
    "expected_information",
    "loss_surface",
    "predictive_bands",
    "prior_draws",
    "ranks",
    "reliability",
    "scale_sweep",
    "sensitivity",
    "spectrum",
    "temperature_sweep",
    "training_trace",
]
