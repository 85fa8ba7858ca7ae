"""A few log densities of the fitted model, which tell it from another with the same sites."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.distributions import (
    Distribution,
    Draws,
    Factorized,
    Gaussian,
    Mixture,
)
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime import sources
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.storage import values
from numpyro_bnn._src.storage.arguments import is_readable, read_rows
from numpyro_bnn._src.storage.container import Node, require
from numpyro_bnn._src.storage.values import typed
from numpyro_bnn._src.types import Batch, Position

# The rows that the densities use, and the terms that are kept of each site. The format fixes both.
_ROWS, _TERMS = 32, 8
_RELATIVE_TOLERANCE = 1e-3  # This allows for other hardware and other versions of JAX.
_NUM_PERTURBATIONS = 4  # Evaluations with other last digits, which measure the effect of rounding.
_ROUNDING_MARGIN = 10  # A tolerance allows this many times the largest effect that they show.
_MAX_ENTRIES = 2**27  # A larger array is not made up or read into memory just for this check.


class Unreachable(Exception):
    """The model cannot be run on the data at hand. The message says why."""


def encode(
    target: Target, distribution: Distribution, left_out: Collection[str]
) -> dict[str, Node]:
    """The node for a target, its distribution, and the arrays that the file leaves out."""
    # An exact GP is of no use without its data, and made-up inputs could make it singular.
    is_made_up = not target.structure.processes("ties_rows")
    small, batch = _on_few_rows(target, left_out if is_made_up else ())
    point = np.array(_typical(distribution))
    inputs = small, target.params | target.layout.unravel(point)
    found, rng = jax.device_get(_densities(*inputs, batch)), np.random.default_rng(0)
    perturbed = (_perturbed(inputs, rng) for _ in range(_NUM_PERTURBATIONS))
    trials = [jax.device_get(_densities(near, position, batch)) for near, position in perturbed]
    records = []
    for name, (densities, magnitudes) in found.items():
        with np.errstate(invalid="ignore", over="ignore"):
            moves = np.max([np.abs(trial[name][0] - densities) for trial in trials], axis=0)
            tolerances = _RELATIVE_TOLERANCE * magnitudes + _ROUNDING_MARGIN * moves
        pairs = zip(densities.tolist(), tolerances.tolist(), strict=True)
        listed = [[x, float(f"{e:.3g}")] if math.isfinite(x + e) else None for x, e in pairs]
        records.append({"site": name, "log_densities": listed})
    return {"made_up": is_made_up, "point": point, "sites": records}


def _typical(distribution: Distribution) -> jax.Array | np.ndarray:
    if isinstance(distribution, Mixture):
        return _typical(distribution.components[0])
    if isinstance(distribution, Draws):
        return distribution.values[0, 0]
    return distribution.mean if isinstance(distribution, Gaussian) else _mean(distribution)


@compiled
def _mean(distribution: Factorized) -> jax.Array:
    return distribution.mean


def changed_sites(
    node: Node, target: Target, layout: Layout, left_out: Collection[str]
) -> list[str]:
    """The sites whose density is no longer the stored one. ``layout`` is the file's."""
    point = values.floats(node["point"])
    require(point.shape == (layout.size,), "its point has a wrong size")
    try:
        small, batch = _on_few_rows(target, left_out if typed(node["made_up"], bool) else ())
    except Unreachable:  # A GP without its data, which can then compute nothing else either.
        return []
    try:
        found = jax.device_get(_densities(small, target.params | layout.unravel(point), batch))
    except Exception as error:  # The model's own code may raise anything.
        raise ModelError(f"The model fails at the fitted values: {error}") from error

    def is_same(record: Node) -> bool:
        old, new = typed(record["log_densities"], list), found[record["site"]][0].tolist()
        return len(old) == len(new) and all(
            pair is None or abs(x - values.number(pair[0])) <= values.number(pair[1])
            for pair, x in zip(old, new, strict=True)
        )

    return [record["site"] for record in node["sites"] if not is_same(record)]


def _on_few_rows(target: Target, made_up: Collection[str]) -> tuple[Target, Batch]:
    """The target with no more data than its first batch needs, and that batch."""
    call, batching = target.call, target.batching
    groups = batching.groups if batching else ()
    batch: Any = {name: np.arange(min(size, _ROWS)) for name, size, _ in groups} or None
    labels, arrays = {site.source for site in target.structure.sites}, dict(call.arrays)
    for name in set(call.data) & set(arrays):
        array = arrays[name]
        is_cut = batching is not None and name in batching.arrays
        shape = (min(len(array), _ROWS), *array.shape[1:]) if is_cut else array.shape
        if (name in made_up or sources.is_rows(array)) and math.prod(shape) > _MAX_ENTRIES:
            raise Unreachable(f"`{name}` is too large, and is not read in minibatches")
        if name in made_up:
            arrays[name] = _made_up(shape, array.dtype, name in labels)
        elif not is_readable(array):
            raise Unreachable(f"the rows of `{name}` are not here")
        elif is_cut or sources.is_rows(array):
            arrays[name] = read_rows(array, np.arange(shape[0]))
    return replace(target, call=replace(call, arrays=arrays), earlier=None, frozen=()), batch


def _made_up(shape: tuple[int, ...], dtype: np.dtype, is_label: bool) -> jax.Array:
    if is_label or not jnp.issubdtype(dtype, jnp.floating):
        # One is in the support of most distributions, and is usually a valid index.
        return jax.device_put(np.ones(shape, dtype))
    pattern = 0.5 + 0.4 * np.sin(np.arange(997.0))
    return jax.device_put(np.resize(pattern.astype(dtype), shape))


def _perturbed(tree: Any, rng: np.random.Generator) -> Any:
    """Changes the last digits of each number that is not whole, as rounding might."""

    def perturb(leaf: Any) -> Any:
        if leaf.dtype not in (np.float32, np.float64) or leaf.size > 2**22:
            return leaf
        array = np.asarray(leaf)
        factors = 1 + np.finfo(leaf.dtype).eps * rng.integers(-2, 3, array.shape, np.int8)
        return np.where(array == np.round(array), array, array * factors).astype(leaf.dtype)

    return jax.tree.map(perturb, tree)


@compiled
def _densities(target: Target, position: Position, batch: Batch) -> dict[str, jax.Array]:
    """For each sample site: its log density and some of its terms, and the sizes of those.

    A sum alone would not do. At a mode, it hardly moves when the predictions do.
    """
    if target.batching and batch is not None:
        position = target.batching.localize(position, batch)
    found = {}
    with jax.default_matmul_precision("highest"):
        for name, term in target.terms_under(position, batch, None, None).items():
            each = jnp.ravel(term.weight * term.log_prob())
            floor = jnp.max(jnp.abs(term.weight)) * (1 + math.prod(term.fn.event_shape) / 100)
            both = jnp.stack([each, jnp.abs(each) + floor])
            count = min(len(each), _TERMS) * (len(each) > 1)
            chosen = np.arange(count) * len(each) // max(count, 1)
            found[name] = jnp.hstack([both.sum(axis=1, keepdims=True), both[:, chosen]])
    return found
