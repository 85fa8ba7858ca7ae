"""Fitted posteriors and their predictions."""

from numpyro_bnn.linalg import Draws
from numpyro_bnn.posterior.posterior import Posterior
from numpyro_bnn.posterior.prediction import Prediction

__all__ = ["Draws", "Posterior", "Prediction"]
