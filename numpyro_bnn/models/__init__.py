"""Ready-made Bayesian networks, Gaussian processes and volatility models for data as it comes."""

from numpyro_bnn.models._classification import classification
from numpyro_bnn.models._garch import garch
from numpyro_bnn.models._gp_classification import gp_classification
from numpyro_bnn.models._gp_regression import gp_regression
from numpyro_bnn.models._regression import regression
from numpyro_bnn.models._volatility import volatility

__all__ = [
    "classification",
    "garch",
    "gp_classification",
    "gp_regression",
    "regression",
    "volatility",
]
