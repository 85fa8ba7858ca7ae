"""Plots of priors, predictions and fits.

Each function draws on ``ax``, or on a new figure, and returns the matplotlib ``Axes``. Importing
this module does not import matplotlib.
"""

from numpyro_bnn._src.plots.fits import (
    reliability,
    temperature_sweep,
    training_trace,
    validation_history,
)
from numpyro_bnn._src.plots.forecasts import fan_chart
from numpyro_bnn._src.plots.kernels import covariance
from numpyro_bnn._src.plots.landscapes import curve_loss, loss_surface, spectrum
from numpyro_bnn._src.plots.predictions import entropy_map, predictive_bands
from numpyro_bnn._src.plots.priors import class_correlation, prior_draws, scale_sweep
from numpyro_bnn._src.plots.ranks import ranks
from numpyro_bnn._src.plots.rows import expected_information, sensitivity
from numpyro_bnn._src.plots.tables import column_effect, column_importance, survival_curves

__all__ = [
    "class_correlation",
    "column_effect",
    "column_importance",
    "covariance",
    "curve_loss",
    "entropy_map",
    "expected_information",
    "fan_chart",
    "loss_surface",
    "predictive_bands",
    "prior_draws",
    "ranks",
    "reliability",
    "scale_sweep",
    "sensitivity",
    "spectrum",
    "survival_curves",
    "temperature_sweep",
    "training_trace",
    "validation_history",
]
