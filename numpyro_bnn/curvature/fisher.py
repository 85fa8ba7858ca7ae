"""Square roots of the Fisher information, by family.

Each root takes a distribution and a reference of the same family. It returns arrays that are linear
in the distribution's unconstrained parameters, with weights from the reference, such that the sum
of their Jacobians' squares is the Gauss-Newton matrix where the two are equal.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import polygamma

from numpyro_bnn.core.density import Term
from numpyro_bnn.core.families import BERNOULLI, CATEGORICAL, mask_of, to_outputs, unwrap

#: The Fisher information of the location at unit scale, and of the log scale.
_LOCATION_SCALE: dict[type, Callable[[Any], tuple[Any, Any]]] = {
    dist.Normal: lambda _: (1.0, 2.0),
    dist.Laplace: lambda _: (1.0, 1.0),
    dist.Cauchy: lambda _: (0.5, 0.5),
    dist.StudentT: lambda d: ((d.df + 1) / (d.df + 3), 2 * d.df / (d.df + 3)),
}


def location_precision(base: Any) -> jax.Array | None:
    """The Fisher information of a location-scale family's location; None for other families."""
    if type(base) not in _LOCATION_SCALE:
        return None
    return _LOCATION_SCALE[type(base)](base)[0] / jnp.square(base.scale)


def _location_scale(base: Any, reference: Any) -> list[jax.Array]:
    of_location, of_scale = _LOCATION_SCALE[type(reference)](reference)
    location = jnp.sqrt(of_location) * base.loc / reference.scale
    if not isinstance(base, dist.StudentT):
        return [location, jnp.sqrt(of_scale) * jnp.log(base.scale)]
    # The Cholesky factor of the information in (log scale, log df).
    df, log_df = 1.0 * reference.df, jnp.log(base.df)
    shared = -2 * df / ((df + 1) * (df + 3))
    exact = (polygamma(1, df / 2) - polygamma(1, (df + 1) / 2)) / 4
    exact -= (df + 3) / (2 * df * (df + 1) ** 2)
    remainder = df**2 * jnp.where(df < 20, exact, 1.5 / (df + 0.83) ** 4)  # `exact` cancels.
    scale = jnp.sqrt(of_scale) * (jnp.log(base.scale) + shared / of_scale * log_df)
    return [location, scale, jnp.sqrt(remainder) * log_df]


def _categorical(base: Any, reference: Any) -> list[jax.Array]:
    log_probs = jax.nn.log_softmax(to_outputs(reference)["logits"])
    logits = jnp.where(jnp.isfinite(log_probs), to_outputs(base)["logits"], 0.0)
    centered = logits - jnp.sum(jnp.exp(log_probs) * logits, axis=-1, keepdims=True)
    return list(jnp.moveaxis(jnp.exp(log_probs / 2) * centered, -1, 0))


def _bernoulli(base: Any, reference: Any) -> list[jax.Array]:
    logits = to_outputs(reference)["logits"]
    log_variance = jax.nn.log_sigmoid(logits) + jax.nn.log_sigmoid(-logits)
    return [jnp.exp(log_variance / 2) * to_outputs(base)["logits"]]


def _poisson(base: Any, reference: Any) -> list[jax.Array]:
    return [jnp.exp(to_outputs(reference)["rate"] / 2) * to_outputs(base)["rate"]]


_ROOTS: dict[type, Callable[[Any, Any], list[jax.Array]]] = {
    **dict.fromkeys(_LOCATION_SCALE, _location_scale),
    **dict.fromkeys(CATEGORICAL, _categorical),
    **dict.fromkeys(BERNOULLI, _bernoulli),
    dist.Poisson: _poisson,
}


def has_closed_form(family: type | None) -> bool:
    """Whether a family's Fisher information is known, and not estimated from draws."""
    return family in _ROOTS


def whitened(term: Term, reference: Term, rng_key: jax.Array, num_draws: int) -> jax.Array:
    """A flat vector whose Jacobian J gives an observed site's Gauss-Newton matrix as J'J.

    A family without a closed form gives the scores of ``num_draws`` draws of each element.
    """
    base, fixed = unwrap(term.fn), unwrap(reference.fn)
    shape = jnp.broadcast_shapes(jnp.shape(term.value), term.fn.shape())
    shape = shape[: len(shape) - base.event_dim]
    if type(base) in _ROOTS:
        rows = jnp.stack([jnp.broadcast_to(x, shape) for x in _ROOTS[type(base)](base, fixed)])
    else:
        try:
            draws = fixed.expand(shape).sample(rng_key, (num_draws,))
        except NotImplementedError:  # With no way to draw, the data itself must do.
            draws = jnp.asarray(term.value)[None]
        rows = base.log_prob(draws) / jnp.sqrt(len(draws))
    weight = jnp.asarray(reference.weight)
    rows *= jnp.sqrt(weight.reshape(weight.shape + (1,) * (term.fn.event_dim - base.event_dim)))
    mask = mask_of(reference.fn)
    return jnp.ravel(rows if mask is None else jnp.where(mask, rows, 0.0))
