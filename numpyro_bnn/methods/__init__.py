"""Methods for `fit`. Every argument of every factory has a default that works."""

from numpyro_bnn.methods.certified import pac_bayes
from numpyro_bnn.methods.dropout import mc_dropout
from numpyro_bnn.methods.ensembles import ensemble
from numpyro_bnn.methods.iterates import swag
from numpyro_bnn.methods.method import Method
from numpyro_bnn.methods.minibatch import sghmc, sgld
from numpyro_bnn.methods.modes import laplace, map_estimate
from numpyro_bnn.methods.samplers import elliptical_slice, hmc, mclmc, nuts, parallel_tempering
from numpyro_bnn.methods.subspaces import subspace
from numpyro_bnn.methods.variational import (
    bayes_binn,
    gaussian_mixture,
    ivon,
    learning_rule,
    mean_field,
    ogn,
    vogn,
    von,
)

__all__ = [
    "Method",
    "bayes_binn",
    "elliptical_slice",
    "ensemble",
    "gaussian_mixture",
    "hmc",
    "ivon",
    "laplace",
    "learning_rule",
    "map_estimate",
    "mc_dropout",
    "mclmc",
    "mean_field",
    "nuts",
    "ogn",
    "pac_bayes",
    "parallel_tempering",
    "sghmc",
    "sgld",
    "subspace",
    "swag",
    "vogn",
    "von",
]
