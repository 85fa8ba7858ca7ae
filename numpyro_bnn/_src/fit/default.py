"""The method that `fit` takes when it is given none."""

import math

import numpy as np

from numpyro_bnn._src.algorithms.averaging.ensemble import ensemble
from numpyro_bnn._src.algorithms.laplace.laplace import laplace
from numpyro_bnn._src.algorithms.laplace.map import map_estimate
from numpyro_bnn._src.algorithms.mcmc.mclmc import MCLMC_COST, mclmc
from numpyro_bnn._src.algorithms.mcmc.nuts import NUTS_COST, nuts
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.sghmc import sghmc
from numpyro_bnn._src.algorithms.method import Method
from numpyro_bnn._src.algorithms.vi.ivon import ivon
from numpyro_bnn._src.algorithms.vi.von import von
from numpyro_bnn._src.curvature.kronecker import layers_of
from numpyro_bnn._src.model.dependence import has_latent_scales, is_network
from numpyro_bnn._src.model.derived.noncentered import Noncentered
from numpyro_bnn._src.model.minibatches import try_minibatched
from numpyro_bnn._src.model.target import Target, gradient_cost

_EXACT_GP_NUTS_COST = 4e7  # Times the square of the hyperparameters, which lengthen trajectories.
_NUTS_SIZE, _VON_SIZE, _SGHMC_SIZE = 200, 1000, 20_000
_HIERARCHY_SIZE, _COST_A_ROW = 2000, 40
_VALUES_A_ROW = 20
_WIDEST_LAYER = 2048
_ENSEMBLE_COST = 4e10  # Over all the members.
_BATCH, _VON_BATCH = 256, 1024
_MANY_ROWS = 20_000
_DEEP_KERNEL_COST = 2e7
_GP_ENERGY_VARIANCE = 1e-4
_VON_WORK = 8000  # Inducing values times the square of the number of outputs.
_VON_STEPS = 800  # A kernel's few hyperparameters settle sooner than a network's weights.


def choose(target: Target, batch_size: int | None) -> tuple[Method, Target]:
    """The most exact method that is affordable, and the target with its batches."""
    size, rows, structure = target.layout.size, target.num_observations, target.structure
    if batch_size is None and structure.processes("ties_rows"):
        return _for_exact_gp(target), target
    if has_latent_scales(target):
        return sghmc(precondition="kron"), target if batch_size else in_even_batches(target)
    inducing = {site.name for site in structure.processes("has_residuals")}
    if inducing and inducing == set(target.layout.names) and (target.params or size <= _VON_SIZE):
        return _for_sparse_gp(target, batch_size)
    if batch_size is None:
        cost = math.inf if target.training else gradient_cost(target)  # They need a fixed density.
        is_small = 0 < size <= _NUTS_SIZE and cost <= NUTS_COST
        suits_nuts = not is_network(target) if is_small else _is_cheap_hierarchy(target)
        if suits_nuts:
            return nuts(), target
        if size > 0 and cost <= MCLMC_COST:
            return _mclmc(target), target
        target = try_minibatched(target, _BATCH if rows > 4 * _BATCH else rows)
    if size == 0:
        return map_estimate(), target
    if size > _SGHMC_SIZE and _suits_factors(target):
        return _in_eigenbases(target), target
    # With far more values than rows, the best diagonal Gaussian stays close to the prior.
    return ivon() if _SGHMC_SIZE < size <= _VALUES_A_ROW * rows else sghmc(), target


def in_even_batches(target: Target) -> Target:
    """The target with batches that divide its rows, which have the least noise."""
    rows = target.num_observations
    count = round(rows / _BATCH / (1 + (rows > _MANY_ROWS)))
    return try_minibatched(target, math.ceil(rows / count)) if count > 1 else target.with_all_rows()


def _is_cheap_hierarchy(target: Target) -> bool:
    """Whether NUTS, which alone non-centres, is affordable since a row reads few of the values."""
    traced, size = target.call.fingerprint, target.layout.size
    if not traced or target.structure.processes() or not 0 < size <= _HIERARCHY_SIZE:
        return False
    cost = traced.multiplications + _COST_A_ROW * target.num_observations
    if cost > NUTS_COST or target.training or target.call.sources:
        return False
    return not is_network(target) and bool(Noncentered.of(target).evidence)


def _suits_factors(target: Target) -> bool:
    """Whether most values are in layers, none of which is too wide to rotate at each step."""
    shapes = [layer.shape for layer in layers_of(target)]
    is_most = sum(map(math.prod, shapes)) > target.layout.size / 2
    return is_most and max(map(max, shapes)) <= _WIDEST_LAYER


def _in_eigenbases(target: Target) -> Method:
    """A network has many basins, and gets as many members as are affordable."""
    if not is_network(target):
        return ivon("kron")
    members = int(np.clip(_ENSEMBLE_COST / gradient_cost(target), 2, 5))
    return ensemble(ivon("kron"), num_members=members)


def _mclmc(target: Target) -> Method:
    # Whitened values stiffen as a kernel's amplitude grows, where the usual step diverges.
    is_whitened = target.structure.processes("is_conditional") and not is_network(target)
    return mclmc(energy_variance=_GP_ENERGY_VARIANCE if is_whitened else None)


def _for_sparse_gp(target: Target, batch_size: int | None) -> tuple[Method, Target]:
    if batch_size is None:
        rows = target.num_observations
        target = try_minibatched(target, min(max(rows // 64, _BATCH), _VON_BATCH))
    # VON takes two gradients for each value, and each averages the likelihood over every output.
    outputs = target.structure.num_residuals
    if target.layout.size > min(_VON_SIZE, _VON_WORK / outputs**2):
        return ivon(), target
    if not target.params:
        return von(), target
    epoch = round(target.batches_per_epoch)  # The second half of a run averages whole epochs.
    return von(num_steps=2 * epoch * max(math.ceil(_VON_STEPS / 2 / epoch), 4)), target


def _for_exact_gp(target: Target) -> Method:
    size, has_latent = target.layout.size, bool(target.structure.processes("is_by_row"))
    is_deep = is_network(target, params=True)
    if size and not target.params:
        if has_latent or is_deep or size > _NUTS_SIZE:
            if is_deep and gradient_cost(target) <= _DEEP_KERNEL_COST:
                return mclmc(num_steps=3000, num_chains=4)  # Each step factors a matrix.
            if not is_deep and gradient_cost(target) <= MCLMC_COST:
                return _mclmc(target)
        elif gradient_cost(target) * max(size, 2) ** 2 <= _EXACT_GP_NUTS_COST:
            return nuts()
    return laplace() if has_latent or (size and not is_deep) else map_estimate()
