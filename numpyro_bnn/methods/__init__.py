"""Methods for `fit`. Every argument of every factory has a default that works."""

from numpyro_bnn.methods.method import Method
from numpyro_bnn.methods.minibatch import sghmc, sgld
from numpyro_bnn.methods.modes import laplace, map_estimate
from numpyro_bnn.methods.samplers import hmc, mclmc, nuts, parallel_tempering
from numpyro_bnn.methods.variational import ivon

__all__ = [
    "Method",
    "hmc",
    "ivon",
    "laplace",
    "map_estimate",
    "mclmc",
    "nuts",
    "parallel_tempering",
    "sghmc",
    "sgld",
]
