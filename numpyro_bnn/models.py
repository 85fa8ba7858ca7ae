"""Ready-made Bayesian networks, Gaussian processes and volatility models.

Each function takes training data as arrays, lists or data frames, and returns a NumPyro model
``model(x, y=None)`` to pass to `fit`. The model encodes the data itself, and predicts in your
own units and labels.
"""

from numpyro_bnn._src.models.garch import garch
from numpyro_bnn._src.models.gp_classification import gp_classification
from numpyro_bnn._src.models.gp_regression import gp_regression
from numpyro_bnn._src.models.networks.classification import classification
from numpyro_bnn._src.models.networks.ordinal import ordinal
from numpyro_bnn._src.models.networks.regression import regression
from numpyro_bnn._src.models.networks.survival import survival
from numpyro_bnn._src.models.volatility import volatility

__all__ = [
    "classification",
    "garch",
    "gp_classification",
    "gp_regression",
    "ordinal",
    "regression",
    "survival",
    "volatility",
]
