"""The method that `fit` takes when it is given none."""

from numpyro_bnn.core.dependence import is_network
from numpyro_bnn.core.target import Target
from numpyro_bnn.methods.method import Method
from numpyro_bnn.methods.minibatch import sghmc
from numpyro_bnn.methods.modes import map_estimate
from numpyro_bnn.methods.samplers import mclmc, nuts
from numpyro_bnn.methods.variational import ivon

# The cost of a gradient on all the data is taken as latent values times rows.
_NUTS_COST, _MCLMC_COST = 1e6, 3e7
_NUTS_SIZE, _SGHMC_SIZE = 200, 20_000
_VALUES_A_ROW = 20
_BATCH = 256


def choose(target: Target, batch_size: int | None) -> tuple[Method, Target]:
    """The most exact method that is affordable, and the target with its batches."""
    size, rows = target.layout.size, target.num_observations
    if batch_size is None:
        if 0 < size <= _NUTS_SIZE and size * rows <= _NUTS_COST and not is_network(target):
            return nuts(), target
        if 0 < size * rows <= _MCLMC_COST:
            return mclmc(), target
        target = target.try_minibatched(_BATCH if rows > 4 * _BATCH else rows)
    if size == 0:
        return map_estimate(), target
    # With far more values than rows, the best diagonal Gaussian stays close to the prior.
    return ivon() if _SGHMC_SIZE < size <= _VALUES_A_ROW * rows else sghmc(), target
