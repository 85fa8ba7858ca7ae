"""Tuning a Langevin chain from differences of its gradients.

The preconditioner is M = L L'. Its root L is a matrix for a small model, and otherwise a number for
each value or for each site. Tuning drives each row of L' H L, for the Hessian H, towards unit
length, so that a step size means the same on any model. Each estimate is an average over some
``probes``: random directions or minibatches.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from numpyro_bnn._src.layout import layout_of
from numpyro_bnn._src.runtime.noise import signs_like, subkey, subkeys
from numpyro_bnn._src.types import Position

#: Gradients at a stack of positions, all on the one minibatch that a key draws.
Gradients = Callable[[Position, jax.Array], Position]
Precondition = bool | Literal["layer", "value"]
#: L: a matrix, or by site either one number or a number for each value.
Root = jax.Array | Position

_MAX_CHANGE = 30.0  # The largest factor by which one step of `balance` may change a scale.


def times(root: Root, vector: Position, *, transpose: bool = False) -> Position:
    """L, or L', times a vector."""
    if isinstance(root, dict):
        return jax.tree.map(jnp.multiply, root, vector)
    layout = layout_of(vector)
    matrix = root.T if transpose else root
    return layout.unravel(jnp.matmul(matrix, layout.ravel(vector), precision="highest"))


def initial_root(z: Position, scales: Position, *, dense: bool) -> Root:
    """A root of the given scale for each site."""
    root = {name: jnp.full_like(x, scales[name]) for name, x in z.items()}
    return jnp.diag(layout_of(root).ravel(root)) if dense else root


def _responses(
    gradients: Gradients, root: Root, z: Position, offsets: list[Position], rng_key: jax.Array
) -> tuple[Position, list[Position]]:
    """L' times the gradient at ``z``, and times its change at each offset, on one minibatch."""
    points = jax.tree.map(lambda x, *ds: jnp.stack([x, *(x + d for d in ds)]), z, *offsets)
    stacked = gradients(points, rng_key)
    base = jax.tree.map(lambda g: g[0], stacked)
    changes = [jax.tree.map(lambda g, i=i: g[i + 1] - g[0], stacked) for i in range(len(offsets))]
    return times(root, base, transpose=True), [times(root, c, transpose=True) for c in changes]


def balance(
    gradients: Gradients,
    root: Root,
    z: Position,
    rng_key: jax.Array,
    damping: ArrayLike,
    probes: int,
) -> Root:
    """One step of L towards balance.

    L shrinks at once where the curvature is high. Where it is low, which a few minibatches may
    show by chance, L grows by the power ``damping`` of the factor that would balance it.
    """
    layout = layout_of(z)

    def response(key: jax.Array) -> Position:
        sign_key, batch_key = subkeys(key, 2)
        offset = times(root, signs_like(sign_key, z))
        return _responses(gradients, root, z, [offset], batch_key)[1][0]

    def factor(length: jax.Array) -> jax.Array:
        change = jnp.clip(jnp.nan_to_num(length, nan=jnp.inf) ** -0.5, 1 / _MAX_CHANGE, _MAX_CHANGE)
        return jnp.where(change > 1, change**damping, change)

    if isinstance(root, dict):

        def add(total: Position, key: jax.Array) -> tuple[Position, None]:
            return jax.tree.map(
                lambda t, y: t + (y**2 if t.ndim else jnp.mean(y**2)), total, response(key)
            ), None

        zeros = jax.tree.map(jnp.zeros_like, root)
        total, _ = jax.lax.scan(add, zeros, subkeys(rng_key, probes))
        return jax.tree.map(lambda x, t: x * factor(jnp.sqrt(t / probes)), root, total)

    count = 4 * layout.size + probes
    rows = jax.lax.map(lambda key: layout.ravel(response(key)), subkeys(rng_key, count))
    usable = jnp.all(jnp.abs(rows) < 1e15)
    _, lengths, axes = jnp.linalg.svd(
        jnp.where(usable, rows, 1.0) / count**0.5, full_matrices=False
    )
    with jax.default_matmul_precision("highest"):
        return jnp.where(usable, root @ (axes.T * factor(lengths)) @ axes, root / _MAX_CHANGE)


class Limits(NamedTuple):
    """What limits the step size, in the preconditioner's coordinates.

    Attributes:
        curvature: The largest eigenvalue of the Hessian.
        noise: The variance of the minibatch gradient, averaged over directions in proportion to
            itself. A step e raises the chain's variance by the fraction e noise / 2.
    """

    curvature: jax.Array
    noise: jax.Array


def measure(
    gradients: Gradients,
    root: Root,
    z: Position,
    center: Position | None,
    rng_key: jax.Array,
    probes: int,
) -> Limits:
    """Measures both limits in one power iteration.

    With control variates the noise is that of a difference of gradients, between points as far
    apart as the chain strays from its ``center``.
    """
    start_key, offset_key, loop_key = subkeys(rng_key, 3)

    def iteration(
        direction: Position, i: jax.Array
    ) -> tuple[Position, tuple[jax.Array, jax.Array]]:
        direction = optax.tree.scale(1 / (optax.tree.norm(direction) + 1e-20), direction)
        offsets = [times(root, direction)]
        if center is not None:  # Each pair of iterations shares a point.
            jitter = times(root, signs_like(subkey(offset_key, i // 2), z))
            offsets.append(jax.tree.map(lambda a, x, d: a - x + d, center, z, jitter))
        base, changes = _responses(gradients, root, z, offsets, subkey(loop_key, i))
        noisy = base if center is None else changes[1]
        return changes[0], (optax.tree.norm(changes[0]), layout_of(z).ravel(noisy))

    start = signs_like(start_key, z)
    lengths, samples = jax.lax.scan(iteration, start, jnp.arange(2 * probes))[1]
    noise = (samples[::2] - samples[1::2]) / 2**0.5
    gram = jnp.matmul(noise, noise.T, precision="highest")
    trace = jnp.mean(jnp.diag(gram)) + 1e-20
    # The mean squared product of two independent draws is the trace of the squared covariance.
    products = jnp.sum((gram / trace) ** 2 * (1 - jnp.eye(probes))) / (probes * (probes - 1))
    return Limits(jnp.sqrt(jnp.mean(lengths[probes // 2 :] ** 2)), trace * products)


def nonlinearity(
    gradients: Gradients, root: Root, z: Position, length: ArrayLike, rng_key: jax.Array
) -> jax.Array:
    """How far the gradient is from linear over a random step, as a mean square for each value.

    The step is ``length`` in each of the preconditioner's coordinates. A Gaussian gives zero.
    """

    def square(key: jax.Array) -> jax.Array:
        sign_key, batch_key = subkeys(key, 2)
        offset = optax.tree.scale(length, times(root, signs_like(sign_key, z)))
        offsets = [offset, optax.tree.scale(-1, offset)]
        changes = _responses(gradients, root, z, offsets, batch_key)[1]
        return optax.tree.norm(optax.tree.add(*changes), squared=True)

    return jnp.mean(jax.lax.map(square, subkeys(rng_key, 2))) / layout_of(z).size
