"""Starting values that suit a network, for any model."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.model.families import is_real, unwrap
from numpyro_bnn._src.model.tracing import bijector
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Message

_MANY_SITES = 8


def network_scale(shape: tuple[int, ...]) -> float:
    """One over the root of the fan-in, reading ``shape`` as (inputs..., outputs)."""
    fan_in = math.prod(shape[:-1] if len(shape) > 1 else shape)
    return 1 / math.sqrt(max(fan_in, 1))


def _moment(base: dist.Distribution, name: str) -> Any:
    try:
        return getattr(base, name)
    except (NotImplementedError, AttributeError, ValueError):
        return jnp.nan


def _finite_or(value: Any, fallback: Any) -> jax.Array:
    return jnp.where(jnp.isfinite(value), value, fallback)


def _center(site: Message, shape: tuple[int, ...]) -> jax.Array:
    """A typical unconstrained value of the prior."""
    fn, base = site["fn"], unwrap(site["fn"])
    if isinstance(base, dist.LogNormal):
        typical = jnp.exp(base.loc)
    elif isinstance(base, dist.HalfCauchy):
        typical = base.scale
    elif is_real(fn) and hasattr(base, "loc"):
        typical = base.loc
    else:
        typical = _moment(base, "mean")
    return _finite_or(bijector(site).inv(jnp.broadcast_to(1.0 * typical, shape)), 0.0)


def prior_scale(fn: dist.Distribution) -> jax.Array:
    """The prior's width in unconstrained space, or infinity where that is not known."""
    base = unwrap(fn)
    if not is_real(fn):
        return jnp.asarray(jnp.inf)
    known = base.event_dim == 0 and hasattr(base, "scale")
    width = base.scale if known else jnp.sqrt(_moment(base, "variance"))
    return jnp.where(width > 0, width, jnp.inf)


def starting_value(
    site: Message, rng_key: jax.Array, dispersion: Any = 1.0, shift: Any = 0.0, noise: Any = None
) -> Any:
    """A constrained starting value for a latent site.

    A site may carry its own as ``infer={"init": value or function of a key}``. Any other starts
    near the middle of its prior, but no wider than a layer of its shape should.

    Args:
        site: The site's message.
        rng_key: One key for all the sites.
        dispersion: Multiplies the random part.
        shift: Is added in unconstrained space.
        noise: The site's entry of `noise_at_once`, if it has one.
    """
    rng_key, transform = subkey(rng_key, _number(site["name"])), bijector(site)
    shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
    hint = site["infer"].get("init")
    if site["fn"].support.is_discrete:
        return site["fn"].sample(rng_key, site["kwargs"]["sample_shape"]).astype(int)
    if hint is not None:
        value = jnp.broadcast_to(hint(rng_key) if callable(hint) else hint, shape).astype(float)
        free = _finite_or(transform.inv(value), 0.0)
        return transform(free * (dispersion if is_real(site["fn"]) else 1.0) + shift)
    center = _center(site, shape)
    limit = network_scale(center.shape) * (1.0 if is_real(site["fn"]) else 0.3)
    width = jnp.minimum(prior_scale(site["fn"]), limit)
    noise = jax.random.normal(rng_key, center.shape) if noise is None else noise
    return transform(center + dispersion * width * noise + shift)


def _number(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))


def noise_at_once(shapes: Mapping[str, tuple[int, ...]], rng_key: jax.Array) -> dict[str, Any]:
    """The noise of `starting_value` for many sites of one shape. Singly it compiles slowly."""
    found: dict[str, Any] = {}
    for shape, count in Counter(shapes.values()).items():
        if count >= _MANY_SITES:
            names = [name for name in shapes if shapes[name] == shape]
            keys = jax.vmap(partial(subkey, rng_key))(np.array([*map(_number, names)]))
            found |= zip(
                names, jax.vmap(partial(jax.random.normal, shape=shape))(keys), strict=True
            )
    return found
