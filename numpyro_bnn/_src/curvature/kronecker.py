"""The Kronecker-factored curvature of a network's layers (Martens and Grosse, 2015).

A layer's block of J'J is taken as A x G: the mean of a a' over its inputs, and the sum of g g' over
the gradients of its outputs. That is exact if every row has the same g g'.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src import options
from numpyro_bnn._src.curvature.fisher import Shape
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.distributions import Kronecker
from numpyro_bnn._src.jaxpr.layers import Layer, Tapped
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Batch, Position

Factors = dict[Layer, tuple[np.ndarray, np.ndarray]]
_ByWeight = dict[str, tuple[jax.Array, ...]]

_WIDEST = 8192  # Inputs or outputs. A factor holds the square of that.
_BYTES_AN_ENTRY = 32  # Of a factor: its sum and its eigenvectors, on the device and in float64.
_HALVED = 256
_EXACT_OUTPUTS = 32  # Of one row. Each takes a backward pass; more may share random ones.
_LEAST_PROBES = 8  # The fewest random backward passes, however many rows there are.
_DRAWS_AN_OUTPUT = 200  # Of a layer. With fewer random gradients, G's eigenvalues are spread out.


def tapped(local: Local, batch: Batch, rng_key: jax.Array) -> tuple[Tapped, list[Shape]]:
    """The layers in J's function on a batch, and the shape of each site's part of it."""
    shapes: list[Shape] = []

    def residuals(position: Position) -> jax.Array:
        parts = local.site_residuals(local.point | position, batch, rng_key)
        shapes[:] = [part.shape for part in parts]
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, parts)])

    return Tapped(residuals, {name: local.point[name] for name in local.layout.names}), shapes


def survey(target: Target) -> Tapped:
    """The layers among the latent sites, and the sites that J depends on. Nothing is computed."""
    found, groups = [], target.batching.groups if target.batching else ()

    def trace(target: Target) -> None:
        local = Local(target, target.params | target.init(jax.random.key(0)), target.layout)
        batch = {name: jnp.arange(2) for name, _, _ in groups} or None
        found.append(tapped(local, batch, jax.random.key(0))[0])

    jax.eval_shape(trace, target)
    return found[0]


def layers_of(target: Target) -> tuple[Layer, ...]:
    """A model's dense and convolutional layers."""
    return tuple(survey(target).layers.values())


def factorable(layers: tuple[Layer, ...], names: tuple[str, ...]) -> tuple[Layer, ...]:
    """The layers that get factors, when only the named sites vary.

    If memory cannot hold the factors of them all, the widest layers get none.
    """
    chosen = [x for x in layers if x.weight in names and max(x.shape) <= _WIDEST]
    sizes = {x: _BYTES_AN_ENTRY * (x.shape[0] ** 2 + x.shape[1] ** 2) for x in chosen}
    while sum(sizes.values()) > options.memory_limit():
        del sizes[max(sizes, key=sizes.__getitem__)]
    return tuple(x if x.bias in names else replace(x, bias=None) for x in sizes)


def _cotangents(
    shapes: list[Shape], probes: int
) -> tuple[int, Callable[[jax.Array, jax.Array], jax.Array]]:
    """How many backward passes to take, and the cotangent of each, given a key and its number.

    A site's residuals have its rows second. One pass takes the same output of every row, which is
    exact if rows do not interact; a random sign for each row keeps it unbiased if they do.
    """
    shapes = [(*shape, 1)[: max(len(shape), 2)] for shape in shapes]
    widths = [math.prod(shape) // shape[1] for shape in shapes]
    is_exact = sum(widths) <= max(_EXACT_OUTPUTS, probes)

    def cotangent(rng_key: jax.Array, number: jax.Array) -> jax.Array:
        if not is_exact:
            size = sum(map(math.prod, shapes))
            return jax.random.rademacher(subkey(rng_key, number), (size,), float) / probes**0.5
        parts = [jnp.zeros(0)]
        for i, (first, rows, *rest) in enumerate(shapes):
            chosen = jax.nn.one_hot(number - sum(widths[:i]), widths[i]).reshape(first, 1, *rest)
            signs = jax.random.rademacher(subkey(rng_key, i), (rows, *[1] * len(rest)), float)
            parts.append(jnp.ravel(chosen * signs))
        return jnp.concatenate(parts)

    return sum(widths) if is_exact else probes, cotangent


def _share_of_rows(target: Target, batch: Batch) -> float:
    if batch is None or target.batching is None:
        return 1.0
    name, size, _ = target.batching.groups[0]
    return len(batch[name]) / size


def _gram(x: jax.Array) -> jax.Array:
    """x' x. If that is large, one of the two equal corners is copied."""
    if x.shape[1] < _HALVED:
        return x.T @ x
    left, right = jnp.array_split(x, 2, axis=1)
    corner = left.T @ right
    return jnp.block([[left.T @ left, corner], [corner.T, right.T @ right]])


@compiled
def _sums(
    local: Local, layers: tuple[Layer, ...], others: tuple[str, ...]
) -> tuple[_ByWeight, Position]:
    def on_batch(batch: Batch, rng_key: jax.Array) -> tuple[_ByWeight, Position]:
        found, shapes = tapped(local, batch, rng_key)
        _, inputs, pull = found.vjp(layers, others)
        share = _share_of_rows(local.target, batch)
        needs = [_DRAWS_AN_OUTPUT * x.shape[1] * share / len(inputs[x.weight]) for x in layers]
        count, cotangent = _cotangents(shapes, math.ceil(max(_LEAST_PROBES, *needs)))

        def add(number: jax.Array, carry: tuple[_ByWeight, Position]) -> tuple[_ByWeight, Position]:
            (totals, squares), (of_outputs, of_others) = (
                carry,
                pull(cotangent(subkey(rng_key), number)),
            )
            return {
                name: (totals[name][0] + _gram(g), totals[name][1] | jnp.any(g != 0, axis=1))
                for name, g in of_outputs.items()
            }, {name: squares[name] + g**2 for name, g in of_others.items()}

        zeros = {
            x.weight: (jnp.zeros((x.shape[1],) * 2), jnp.zeros(len(inputs[x.weight]), bool))
            for x in layers
        }
        squares = {name: jnp.zeros_like(local.point[name]) for name in others}
        totals, squares = jax.lax.fori_loop(0, count, add, (zeros, squares))
        sums: _ByWeight = {}
        for name, (outputs, counts) in totals.items():
            a = jnp.where(counts[:, None], inputs[name], 0.0)  # A masked row is left out.
            sums[name] = _gram(a) / len(a), counts.mean(dtype=float), outputs
        return sums, squares

    with jax.default_matmul_precision("highest"):
        return local.target.over_rows(on_batch)


def factors(
    local: Local, layers: tuple[Layer, ...], others: tuple[str, ...] = ()
) -> tuple[Factors, Position]:
    """A and G of each layer, in float64, and an estimate of J'J's diagonal for the ``others``.

    That estimate comes from the same backward passes, and is unbiased by their random signs.
    """
    if not layers:
        return {}, {}
    sums, squares = jax.device_get(_sums(local, layers, others))
    return {
        layer: (np.asarray(a, float) / max(count, 1e-30), np.asarray(g, float))
        for layer in layers
        for a, count, g in [sums[layer.weight]]
    }, squares


def with_prior(
    layer: Layer, factors: tuple[np.ndarray, np.ndarray], prior: dict[str, np.ndarray]
) -> tuple[Kronecker, np.ndarray]:
    """The precision A x G + diag(prior) on the host, and the data's share of each eigenvalue.

    The sum is exact if the prior is a product of one number for the input and one for the output,
    as with a scale for the bias or for each input. Any remainder keeps only its diagonal in the
    factors' eigenvectors.
    """
    weights = prior[layer.weight]
    weights = weights.reshape(layer.shape[::-1]).T if layer.outputs_first else weights
    bias = [prior[layer.bias].reshape(1, -1)] if layer.bias else []
    logs = np.log(np.vstack([weights.reshape(layer.shape), *bias]))
    scales = np.exp(-logs.mean(axis=1) / 2), np.exp((logs.mean() - logs.mean(axis=0)) / 2)
    (of_inputs, inputs), (of_outputs, outputs) = (
        np.linalg.eigh(factor * np.outer(scale, scale))
        for factor, scale in zip(factors, scales, strict=True)
    )
    observed = np.outer(np.maximum(of_inputs, 0), np.maximum(of_outputs, 0))
    total = observed + inputs.T**2 @ (np.exp(logs) * np.outer(*scales) ** 2) @ outputs**2
    arrays: tuple[Any, Any, Any, Any, Any] = inputs, outputs, *scales, total
    precision = Kronecker(*arrays, bool(bias), layer.outputs_first)
    return precision, observed / total
