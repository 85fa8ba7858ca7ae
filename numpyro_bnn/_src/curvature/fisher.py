"""The square root of an observed site's information: by a formula, or else estimated."""

import copy
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from numpyro_bnn._src.curvature import censoring
from numpyro_bnn._src.curvature.information import LOCATION_SCALE, ROOTS, times_root
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.families import (
    draw,
    from_outputs,
    has_outputs,
    is_censored,
    mask_of,
    to_outputs,
    unwrap,
)
from numpyro_bnn._src.options import as_key, fixed_key

Shape = tuple[int, ...]
#: Where the information comes from. "data" is the square of each observed value's gradient.
Source = Literal["formula", "hazard", "draws", "data"]

# Draws that are summed at once are cheaper than those that each add a row to J, so there are more.
_DRAWS_A_ROUND, _MORE_DRAWS, _MOST_ROUNDS = 32, 4, 16
_SMALL_EVENT = 8  # The formula for a larger covariance matrix has too many parts.


def has_location(family: type | None) -> bool:
    """Whether `whitened` can follow an observed value that is itself computed from latent sites."""
    return family in LOCATION_SCALE or family is dist.MultivariateNormal


def source_of(base: dist.Distribution) -> Source:
    """How `whitened` gets the information of an unwrapped distribution."""
    if type(base) in ROOTS or censoring.has_observed_root(base):
        return "formula"
    if type(base) is dist.MultivariateNormal:
        return "formula" if base.event_shape[0] <= _SMALL_EVENT else "draws"
    if is_censored(base):
        return "hazard" if censoring.has_hazard_root(base) else "data"
    try:
        jax.eval_shape(lambda: draw(base, fixed_key()))
    except NotImplementedError:
        return "data"
    return "draws"


def _estimated_root(
    base: Any, reference: Any, shape: Shape, rng_key: jax.Array, count: int
) -> list[jax.Array]:
    """For scalar parameters: each element's own small Fisher matrix, from many cheap draws."""
    rounds = min(math.ceil(_MORE_DRAWS * count / _DRAWS_A_ROUND), _MOST_ROUNDS)
    outputs = {name: jnp.broadcast_to(x, shape) for name, x in to_outputs(reference).items()}

    def score(value: jax.Array) -> jax.Array:
        gradient = jax.grad(lambda o: jnp.sum(from_outputs(reference, o).log_prob(value)))(outputs)
        return jnp.stack([gradient[name] for name in outputs])

    def add(total: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        draws = draw(reference.expand(shape), key, (_DRAWS_A_ROUND,))
        scores = jnp.nan_to_num(jax.vmap(score)(draws), posinf=0.0, neginf=0.0)
        return total + jnp.mean(scores[:, None] * scores[:, :, None], axis=0) / rounds, None

    zeros = jnp.zeros((len(outputs), len(outputs), *shape))
    fisher = jax.lax.scan(add, zeros, jax.random.split(as_key(rng_key), rounds))[0]
    return times_root(fisher, list(to_outputs(base).values()))


def _scores(base: Any, reference: Any, shape: Shape, rng_key: jax.Array, count: int) -> jax.Array:
    """For any family that has a sampler: the log density of ``count`` draws of each element."""
    return base.log_prob(draw(reference.expand(shape), rng_key, (count,))) / jnp.sqrt(count)


def _multivariate_normal(
    base: Any, reference: Any, shape: Shape, rng_key: jax.Array, num_draws: int
) -> jax.Array:
    """The parts of the mean and of the covariance are orthogonal."""
    size = base.event_shape[0]
    identity = jnp.broadcast_to(jnp.eye(size), reference.scale_tril.shape)
    inverse = solve_triangular(reference.scale_tril, identity, lower=True)
    means = _parts_first(jnp.einsum("...ij,...j->...i", inverse, base.loc), shape)
    if size > _SMALL_EVENT:
        spread = dist.MultivariateNormal(reference.loc, scale_tril=base.scale_tril)
        return jnp.concatenate([means, _scores(spread, reference, shape, rng_key, num_draws)])
    relative = (inverse @ base.scale_tril) * jnp.sqrt(1 + jnp.eye(size))
    return jnp.concatenate([means, _parts_first(relative[(..., *jnp.tril_indices(size))], shape)])


def _parts_first(root: list[jax.Array] | jax.Array, shape: Shape) -> jax.Array:
    if isinstance(root, list):
        return jnp.stack([jnp.broadcast_to(x, shape) for x in root])
    return jnp.moveaxis(jnp.broadcast_to(root, shape + root.shape[-1:]), -1, 0)


def _from_data(base: Any, reference: Any, value: Any, mask: jax.Array | None) -> list[jax.Array]:
    if mask is not None:  # What it hides may be no valid value.
        kept = jnp.reshape(mask, jnp.shape(mask) + (1,) * base.event_dim)
        value = jnp.where(kept, value, reference.support.feasible_like(value))
    if censoring.has_observed_root(base):
        return censoring.observed_root(base, reference, value)
    if censoring.has_hazard_root(base):
        return censoring.hazard_root(base, value)
    return [base.log_prob(value)]


def whitened(
    term: Term,
    reference: Term,
    moves: bool,
    rng_key: jax.Array,
    num_draws: int,
    is_averaged: bool = False,
) -> jax.Array:
    """An array whose Jacobian J gives an observed site's Gauss-Newton matrix as J'J.

    The site's batch axes follow its first.

    Args:
        term: The site.
        reference: The site at the point of the curvature.
        moves: Whether its observed value depends on the position.
        rng_key: For a family without a formula.
        num_draws: Of each element, for such a family. One with scalar parameters gets more.
        is_averaged: Whether the caller averages over many keys, so that none needs more.
    """
    base, fixed, mask = unwrap(term.fn), unwrap(reference.fn), mask_of(reference.fn)
    shape = jnp.broadcast_shapes(jnp.shape(term.value), term.fn.shape())
    shape = shape[: len(shape) - base.event_dim]
    if moves:
        base = copy.copy(base)
        base.loc = base.loc - term.value
    if type(base) in ROOTS:
        rows = _parts_first(ROOTS[type(base)](base, fixed), shape)
    elif type(base) is dist.MultivariateNormal:
        rows = _multivariate_normal(base, fixed, shape, rng_key, num_draws)
    elif source_of(fixed) != "draws":
        own = mask_of(reference.fn, left_out=False)
        rows = _parts_first(_from_data(base, fixed, reference.value, own), shape)
    elif _has_scalar_outputs(fixed) and not is_averaged:
        rows = _parts_first(_estimated_root(base, fixed, shape, rng_key, num_draws), shape)
    else:
        rows = _scores(base, fixed, shape, rng_key, num_draws)
    weight = jnp.asarray(reference.weight)
    rows *= jnp.sqrt(weight.reshape(weight.shape + (1,) * (term.fn.event_dim - base.event_dim)))
    return rows if mask is None else jnp.where(mask, rows, 0.0)


def _has_scalar_outputs(base: dist.Distribution) -> bool:
    scalar = has_outputs(base) and all(c.event_dim == 0 for c in base.arg_constraints.values())
    return scalar and bool(to_outputs(base))
