"""The one compiled loop that every iterative method runs in."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from numpyro_bnn._src.runtime import backend, devices
from numpyro_bnn._src.runtime.checkpoint import Checkpoint, handed_over
from numpyro_bnn._src.runtime.compiled import is_numeric, prepared
from numpyro_bnn._src.runtime.interrupts import Interrupted, concluding
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.runtime.sources import Rows, is_rows
from numpyro_bnn._src.types import PyTree

State = TypeVar("State")

_SECONDS_PER_CHUNK = 0.25
_BUFFER_BYTES = 2**22  # Each chunk starts from a new one, which must be filled with zeros.
_BUFFER_ROWS = 4096
_CHECKS = 20  # How often a monitor sees a loop.


@prepared
def _advance(
    step: Callable[..., Any], context: PyTree, state: PyTree, count: Any
) -> tuple[Any, Any]:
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
    context: PyTree,
    state: State,
    count: int,
    runner: Runner,
    *,
    steps_each: int = 1,
    so_far: Callable[[tuple[State, Any]], Any] | None = None,
) -> tuple[State, Any]:
    """Runs ``state, record = step(context, state)`` ``count`` times.

    The steps run in compiled chunks of about a quarter of a second, so that a progress bar and
    Ctrl-C cost nothing. The chunks' lengths change neither the result nor the compiled code.

    Args:
        step: A module-level function.
        context: What stays the same, such as the target.
        state: What changes.
        count: The number of steps.
        runner: Says on which devices the steps run and where they are saved, and has the bar.
        steps_each: How far one step moves the bar.
        so_far: Makes a `Snapshot` from the result up to some step, for the runner's monitor.

    Returns:
        The last state, and the records stacked in NumPy arrays.

    Raises:
        Interrupted: With the same, for the steps that were taken.
    """

    def only(found: Any) -> tuple[State, Any]:
        return found[0][0], jax.tree.map(lambda x: x[0], found[1])

    options: dict[str, Any] = {"steps_each": steps_each}
    options["so_far"] = so_far and (lambda found: so_far(only(found)))
    return concluding(lambda: iterate_each(step, context, [state], count, runner, **options), only)


def iterate_each(
    step: Callable[[Any, State], tuple[State, Any]],
    context: PyTree,
    states: Sequence[State],
    count: int,
    runner: Runner,
    *,
    skip: int = 0,
    steps_each: int = 1,
    so_far: Callable[[tuple[Sequence[State], Any]], Any] | None = None,
) -> tuple[Sequence[State], Any]:
    """As `iterate` from each of several states, which share the cores.

    The records are by state and step, without those of the first ``skip`` steps.
    """
    states = jax.tree.map(_strong, list(states))
    submesh = runner.mesh or devices.submesh_of(jax.tree.leaves(context))
    is_shared = submesh is not None and submesh.is_multi_process
    checkpoint, done, records = None, 0, None
    if folder := runner.path("loop"):
        checkpoint = Checkpoint(folder, submesh, step, context, states, (skip, count))
        states, done, records = checkpoint.restore()
    given, monitor, epochs = context, so_far and runner.monitor, runner.epochs
    period = math.ceil((count - skip) / _CHECKS) if monitor else count
    epoch = math.ceil(round(epochs.length(context)) / steps_each) if epochs else 0
    if submesh is not None:
        context, states = _placed((context, states), submesh, runner)

    def result() -> Any:
        kept = jax.tree.map(lambda x: handed_over(x[:, : done - skip]), records)
        return states if submesh is None else devices.local(states), kept

    # Programs that span the same devices could wait for each other for ever.
    pool = ThreadPoolExecutor(backend.runs_at_once() if submesh is None or submesh.size == 1 else 1)
    runner.advance(done * steps_each * len(states))
    try:
        length = 1
        while done < count:
            length = min(length, skip - done if done < skip else period - (done - skip) % period)
            length = min(length, count - done, epoch - done % epoch if epoch else count)
            if epochs and epoch and done and done % epoch == 0:
                context = epochs.renewed(given)
                context = context if submesh is None else _placed(context, submesh, runner)
            jobs = [
                _advance(step, context, jax.tree.map(_strong, state), np.int32(length))
                for state in states
            ]
            started = time.perf_counter()
            running = [pool.submit(_timed, job) for job in jobs]
            if runner.give_way is not None:
                runner.give_way()
            moved, buffers, ends = zip(*(future.result() for future in running), strict=True)
            length = min(length, len(jax.tree.leaves(buffers)[0]))
            if done >= skip:
                records = _empty(buffers, count - skip) if records is None else records
                for rows, *new in zip(*map(jax.tree.leaves, (records, *buffers)), strict=True):
                    for own, x in zip(rows, new, strict=True):
                        own[done - skip : done - skip + length] = x[:length]
            states, done = moved, done + length
            runner.advance(length * steps_each * len(states))
            seconds = min(_SECONDS_PER_CHUNK * len(states), 1.0)
            length = int(np.clip(length / (max(ends) - started) * seconds, 1, 8 * length))
            can_wait = checkpoint is None or not (checkpoint.is_due or done == count)
            length, all_can_wait = map(int, devices.least(submesh, (length, can_wait)))
            if checkpoint is not None and not all_can_wait:
                checkpoint.save(states, done)
            if monitor and so_far and done == count:
                monitor.check(done * steps_each, None)
            elif monitor and so_far and done > skip and (done - skip) % period == 0:
                runner.show(monitor.check(done * steps_each, lambda: so_far(result())))
    except KeyboardInterrupt:
        if checkpoint is not None and done and not is_shared:  # Others stop at other steps.
            checkpoint.save(states, done)
        raise Interrupted(result() if done > skip else None, done / count) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return result()


def _placed(tree: PyTree, submesh: Mesh, runner: Runner) -> Any:
    """Divides the rows of each target among the devices, and copies all else to each."""

    def has_rows(x: Any) -> bool:
        return hasattr(x, "divided")

    def divide(x: Any) -> Any:
        if has_rows(x) and (divided := x.divided(submesh)) is not None:
            runner.used.add(devices.ROWS)
            return divided
        return x

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return leaf.on(submesh)
        return (
            devices.copied(leaf, submesh) if is_numeric(leaf) and hasattr(leaf, "dtype") else leaf
        )

    if submesh.shape[devices.ROWS] > 1:
        tree = jax.tree.map(divide, tree, is_leaf=has_rows)
    return jax.tree.map(place, tree, is_leaf=is_rows)


def _timed(job: Callable[[], Any]) -> tuple[Any, Any, float]:
    state, buffer = job()
    return state, jax.device_get(buffer), time.perf_counter() + 1e-6


def _empty(buffers: Sequence[Any], count: int) -> Any:
    shape = len(buffers), count
    return jax.tree.map(lambda x: np.empty(shape + x.shape[1:], x.dtype), buffers[0])
