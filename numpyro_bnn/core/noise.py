"""Cheap random numbers. In a step on a CPU, JAX's default noise costs more than the gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_bnn.core.layout import layout_of
from numpyro_bnn.core.types import Position

# Sites smaller than this share one call of the generator, which keeps programs short.
_OWN_DRAW = 4096


def fast_key(rng_key: jax.Array) -> jax.Array:
    """Derives a key of the Philox generator."""
    return jax.random.wrap_key_data(jax.random.bits(rng_key, (2,), jnp.uint32), impl="philox4x32")


def normal_like(rng_key: jax.Array, position: Position, batch_shape: tuple[int, ...] = ()) -> Any:
    """Standard normal noise for each site."""
    small = layout_of({name: x for name, x in position.items() if x.size < _OWN_DRAW})
    large = sorted(set(position) - set(small.names))
    keys = jax.random.split(rng_key, len(large) + 1) if large else [rng_key]
    noise = small.unravel(jax.random.normal(keys[-1], (*batch_shape, small.size)))
    for i, name in enumerate(large):
        noise[name] = jax.random.normal(keys[i], batch_shape + position[name].shape)
    return noise


def packed_signs(rng_key: jax.Array, position: Position, batch_shape: tuple[int, ...] = ()) -> Any:
    """Random signs for each site, 32 to a word. `unpack_signs` reads them."""
    words = layout_of(
        {name: jnp.zeros(math.ceil(x.size / 32)) for name, x in position.items()},
    )
    return words.unravel(jax.random.bits(rng_key, (*batch_shape, words.size), jnp.uint32))


def unpack_signs(packed: Any, position: Position) -> Any:
    """Turns one draw of `packed_signs` into arrays of -1 and 1."""

    def unpack(words: jax.Array, like: jax.Array) -> jax.Array:
        bits = (words[:, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        return (2 * bits.astype(like.dtype) - 1).reshape(-1)[: like.size].reshape(like.shape)

    return jax.tree.map(unpack, packed, position)


def signs_like(rng_key: jax.Array, position: Position) -> Any:
    """Noise of -1 and 1 for each site."""
    return unpack_signs(packed_signs(rng_key, position), position)
