"""Cheap random numbers. In a step on a CPU, JAX's default noise costs more than the gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.layout import layout_of
from numpyro_bnn._src.runtime import backend, hashing
from numpyro_bnn._src.runtime.compiled import compiled_for_one_run
from numpyro_bnn._src.runtime.hashing import scramble
from numpyro_bnn._src.types import Position

# Sites smaller than this share one call of the generator, which keeps programs short.
_OWN_DRAW = 4096
_HASHED = 20_000  # More values than this take their noise from `hashing`.


def subkey(rng_key: jax.Array, index: Any = 0) -> jax.Array:
    """Key number ``index`` of the fast generator, derived from a key of any generator.

    A counter-based generator gives independent streams for distinct keys, so a hash will do. Each
    ``jax.random.split`` in a program would add a fifth of a second to its compile.
    """
    words = _derive(jax.random.key_data(rng_key), jnp.asarray(index).astype(jnp.uint32))
    return jax.random.wrap_key_data(words, impl=backend.generator())


@jax.jit  # So that its dozens of operations are traced once, and not for each site of each model.
def _derive(words: jax.Array, index: jax.Array) -> jax.Array:
    high = scramble(words[0] + np.uint32(0x9E3779B9)) ^ scramble(index + np.uint32(1))
    low = words[-1] ^ scramble(high)
    # If XLA fuses the hashes of a key's ancestors into one loop, LLVM's vectoriser walks every path
    # through them, and the compile may never end.
    return jax.lax.optimization_barrier(jnp.stack([high + scramble(low), low]))


def subkeys(rng_key: jax.Array, count: int) -> jax.Array:
    """The first ``count`` keys of `subkey`."""
    return jax.vmap(subkey, (None, 0))(rng_key, jnp.arange(count))


def split(rng_key: jax.Array, count: int) -> list[jax.Array]:
    """The keys of ``jax.random.split``, for the host, where each count would compile twice."""
    return [fold_in(rng_key, i) for i in range(count)]


def fold_in(rng_key: jax.Array, number: int) -> jax.Array:
    """``jax.random.fold_in`` for the host, with a shorter compile."""
    return _fold_in(rng_key, np.uint32(number))


@compiled_for_one_run
def _fold_in(rng_key: jax.Array, number: Any) -> jax.Array:
    return jax.random.fold_in(rng_key, number)


def _size(position: Position) -> int:
    return sum(x.size for x in position.values())


def _words(rng_key: jax.Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, jax.Array]:
    """Random words of each shape, as consecutive parts of one stream."""
    rng_key, start, found = subkey(rng_key), 0, {}
    for name in sorted(shapes):
        found[name] = hashing.words(rng_key, shapes[name], start)
        start += found[name].size
    return found


def normal_like(rng_key: jax.Array, position: Position, batch_shape: tuple[int, ...] = ()) -> Any:
    """Standard normal noise for each site."""
    if _size(position) > _HASHED and jnp.result_type(float) == jnp.float32:
        shapes = {name: batch_shape + x.shape for name, x in position.items()}
        return jax.tree.map(hashing.to_normal, _words(rng_key, shapes))
    small = layout_of({name: x for name, x in position.items() if x.size < _OWN_DRAW})
    large = sorted(set(position) - set(small.names))
    noise = small.unravel(jax.random.normal(rng_key, (*batch_shape, small.size)))
    for i, name in enumerate(large):
        noise[name] = jax.random.normal(subkey(rng_key, i), batch_shape + position[name].shape)
    return noise


def packed_signs(rng_key: jax.Array, position: Position, batch_shape: tuple[int, ...] = ()) -> Any:
    """Random signs for each site, 32 to a word. `unpack_signs` reads them."""
    if _size(position) > _HASHED:
        return _words(rng_key, {n: (*batch_shape, -(-x.size // 32)) for n, x in position.items()})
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
