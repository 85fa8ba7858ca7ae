"""Ready-made Bayesian networks that take data as it comes."""

from numpyro_bnn.models._classification import classification
from numpyro_bnn.models._regression import regression

__all__ = ["classification", "regression"]
