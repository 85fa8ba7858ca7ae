"""The one compiled loop that every iterative method runs in."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from numpyro_bnn.core.compiled import compiled

State = TypeVar("State")

_SECONDS_PER_CHUNK = 0.25
_BUFFER_BYTES = 2**24
_BUFFER_ROWS = 4096


def progress(total: int, description: str, enabled: bool) -> Any:
    """A progress bar for `iterate` to advance."""
    return tqdm(total=total, desc=description, disable=not enabled, unit="step", unit_scale=True)


@compiled
def _advance(step: Callable[..., Any], context: Any, state: Any, count: Any) -> tuple[Any, Any]:
    """Takes up to ``count`` steps: as many as a buffer of their records holds."""
    # The step is traced once, here: its records' shapes are needed before the loop is.
    closed, shapes = jax.make_jaxpr(lambda s: step(context, s), return_shape=True)(state)
    record_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes[1]))
    capacity = int(np.clip(_BUFFER_BYTES // max(record_bytes, 1), 1, _BUFFER_ROWS))
    buffer = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes[1])

    def body(i: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        outputs = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(carry[0]))
        state, record = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), carry[1], record)

    return jax.lax.fori_loop(0, jnp.minimum(count, capacity), body, (state, buffer))


def _strong(x: Any) -> Any:
    """A weakly typed array would compile the loop again once a step has made it strong."""
    return np.asarray(x) if getattr(x, "weak_type", False) else x


def iterate(
    step: Callable[[Any, State], tuple[State, Any]],
    context: Any,
    state: State,
    count: int,
    bar: Any = None,
    *,
    skip: int = 0,
    steps_each: int = 1,
) -> tuple[State, Any]:
    """Runs ``state, record = step(context, state)`` ``count`` times.

    The steps run in compiled chunks of about a quarter of a second, so that a progress bar and
    Ctrl-C cost nothing. The chunks' lengths change neither the result nor the compiled code.

    Args:
        step: A module-level function.
        context: What stays the same, such as the target.
        state: What changes.
        count: The number of steps.
        bar: A bar from `progress`.
        skip: How many of the first records to leave out.
        steps_each: How far one step moves the bar.

    Returns:
        The last state, and the records stacked in NumPy arrays.
    """
    done, length, records = 0, 1, None
    while done < count:
        started = time.perf_counter()
        length = min(length, (skip if done < skip else count) - done)
        state, buffer = _advance(step, context, jax.tree.map(_strong, state), np.int32(length))
        buffer = jax.device_get(buffer)
        length = min(length, len(jax.tree.leaves(buffer)[0]))
        if done >= skip:
            if records is None:
                records = jax.tree.map(
                    lambda x: np.empty((count - skip, *x.shape[1:]), x.dtype), buffer
                )
            for rows, new in zip(jax.tree.leaves(records), jax.tree.leaves(buffer), strict=True):
                rows[done - skip : done - skip + length] = new[:length]
        done += length
        if bar is not None:
            bar.update(length * steps_each)
        rate = length / (time.perf_counter() - started)
        length = int(np.clip(rate * _SECONDS_PER_CHUNK, 1, 8 * length))
    return state, records
