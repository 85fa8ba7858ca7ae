"""Giving a target its minibatches."""

import contextlib
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.base import BaseTarget
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.runtime import backend
from numpyro_bnn._src.runtime.sources import Stored
from numpyro_bnn._src.types import Position

T = TypeVar("T", bound=BaseTarget)


def minibatched(target: T, batch_size: int | None, admits_local: bool = False) -> T:
    """The target with minibatches of ``batch_size``, or of its model's own plates."""
    if any(plate.subsamples for plate in target.structure.plates):
        batching = rows.plate_batching(target.call, target.structure, batch_size, admits_local)
        target = replace(target, batching=batching)
        return _by_arguments(target) if target.call.sources or target.call.borrowed else target
    if batch_size is None:
        return replace(target, batching=None)
    batching = rows.argument_batching(
        target.call,
        target.structure,
        int(batch_size),
        lambda: _trial_position(target),
        admits_local,
        target.is_random,
    )
    return replace(target, batching=batching)


def _by_arguments(target: T) -> T:
    """The same batches as rows of the arguments, if a model's own plate allows that.

    Only such batches can be read from disk, or divided among devices.
    """
    own = target.batching
    if own is None or own.arrays or own.local or len(own.groups) > 1:
        return target
    with contextlib.suppress(ModelError):
        found = rows.argument_batching(
            target.call,
            target.structure,
            own.batch_size,
            lambda: _trial_position(target),
            False,
            target.is_random,
        )
        if found and found.num_rows == own.num_rows:
            return replace(target, batching=found)
    return target


def for_mesh(target: T, mesh: Mesh | None) -> T:
    """The target with batches that a mesh can divide, and in memory what no batch reads."""
    target = _by_arguments(target) if mesh is not None and mesh.size > 1 else target
    batched = target.batching.arrays if target.batching else ()
    loaded = {
        name: jax.device_put(np.asarray(x))
        for name, x in target.call.sources.items()
        if isinstance(x, Stored) and name not in batched
    }
    borrowed = target.call.borrowed.items()
    loaded |= {n: backend.device_copy(np.asarray(x)) for n, x in borrowed if n not in batched}
    return replace(target, call=replace(target.call, arrays=target.call.arrays | loaded))


def try_minibatched(target: T, batch_size: int) -> T:
    """As `minibatched`, but with all the data in each batch if the model allows no less."""
    with contextlib.suppress(ModelError):
        return minibatched(target, batch_size)
    return target.with_all_rows()


def _trial_position(target: T) -> Position:
    rng_key = jax.random.key(0)
    return target.with_initial_params(rng_key).params | target.init(rng_key)
