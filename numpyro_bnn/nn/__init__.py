"""Neural network layers whose weights are NumPyro sites."""

from numpyro_bnn.nn import priors
from numpyro_bnn.nn._equinox import equinox_module
from numpyro_bnn.nn._flax import flax_module
from numpyro_bnn.nn._layers import conv, dense, layer_norm
from numpyro_bnn.nn._networks import lenet, mlp, resnet
from numpyro_bnn.nn._pooling import avg_pool, max_pool

__all__ = [
    "avg_pool",
    "conv",
    "dense",
    "equinox_module",
    "flax_module",
    "layer_norm",
    "lenet",
    "max_pool",
    "mlp",
    "priors",
    "resnet",
]
