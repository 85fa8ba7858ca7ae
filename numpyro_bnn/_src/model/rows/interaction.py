"""Whether a model's rows interact. Its traced program decides, or else trial batches do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from numpyro_bnn._src.jaxpr import queries
from numpyro_bnn._src.jaxpr.coupling import Dependence, Reads, row_dependence
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.rows.batching import ARGUMENTS, Batching
from numpyro_bnn._src.model.rows.sets import TRIAL_ROWS
from numpyro_bnn._src.model.sites import Structure
from numpyro_bnn._src.runtime.compiled import compiled_for_one_run
from numpyro_bnn._src.types import Position, PyTree

_TRIALS = 8
_TOLERANCE = 3e-5  # Of a sum in float32.
_LEAST_ROWS = 4  # JAX writes other programs for an axis of length 1.


class Traced(NamedTuple):
    """What a program shows of the rows.

    Attributes:
        dependence: What each of its results reads of them, in the results' pytree.
        is_reached: Whether each is computed from them at all.
        has_rows: Whether the shape of each follows their number.
        epsilon: The rounding error of its coarsest floats.
    """

    dependence: PyTree
    is_reached: PyTree
    has_rows: PyTree
    epsilon: float


def trace_rows(fn: Callable[..., PyTree], size: int, call: Call, *args: PyTree) -> Traced:
    """Reads ``fn(rows, call, *args)`` as a function of the numbers of ``size`` rows of the call."""
    size = max(size, _LEAST_ROWS)
    call = call.with_sources(lambda rows: jax.ShapeDtypeStruct(rows.shape, rows.dtype))
    (program, shapes), (other, longer) = (
        jax.make_jaxpr(fn, return_shape=True)(jax.ShapeDtypeStruct((count,), np.int32), call, *args)
        for count in (size, 2 * size)
    )
    tree, jaxpr = jax.tree.structure(shapes), program.jaxpr
    reached = queries.reached(jaxpr, jaxpr.invars[:1])
    return Traced(
        jax.tree.unflatten(tree, row_dependence(program, other, size)),
        jax.tree.unflatten(tree, [id(var) in reached for var in jaxpr.outvars]),
        jax.tree.map(lambda x, y: x.shape != y.shape, shapes, longer),
        queries.coarsest_epsilon(jaxpr),
    )


def classify(
    call: Call,
    structure: Structure,
    batching: Batching,
    position: Position,
    is_random: bool = False,
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The sites that add up over rows, and those that neither do that nor ignore the rows.

    Each of the latter comes with what ties its rows together, if the program shows that. Trial
    batches say nothing of a density that ``is_random``, whose program then decides alone.
    """

    def densities(rows: jax.Array, call: Call, position: Position) -> dict[str, jax.Array]:
        terms = _terms(call, batching, position, rows)
        return {name: term.weight * term.log_prob() for name, term in terms.items()}

    def read() -> Traced:
        try:
            return trace_rows(densities, batching.num_rows, call, position)
        except Exception:  # The model's own code may raise anything on more rows than it has.
            return trace_rows(densities, TRIAL_ROWS, call, position)

    traced = once(call, structure, ("coupling", batching, tuple(position)), read)
    found: dict[str, Dependence] = traced.dependence
    if coupled := {name: x.cause for name, x in found.items() if x.reads == Reads.OTHER_ROWS}:
        return (), coupled
    if is_random:
        coupled = {name: x.cause for name, x in found.items() if x.reads == Reads.ALL_ROWS}
        return tuple(name for name in found if traced.is_reached[name]), coupled
    plain = {name: Reads.OWN_ROW if x else Reads.NOTHING for name, x in traced.has_rows.items()}
    if {name: x.reads for name, x in found.items()} == plain:  # The program leaves no doubt.
        return tuple(name for name in found if traced.has_rows[name]), {}

    for shrink in (1.0, 1e-2, 1e-4):  # Smaller weights, if these overflow on unscaled inputs.
        totals = jax.device_get(_trial_totals(call, batching, position, shrink))
        if all(np.isfinite(trials).all() for trials in totals.values()):
            break
    summed = []
    for name, trials in totals.items():
        first, second, union = trials[:, np.isfinite(trials).all(axis=0)]
        tolerance = max(_TOLERANCE, 4 * traced.epsilon) * (abs(first) + abs(second) + 1)
        adds = np.all(abs(first + second - union) <= tolerance)
        stays = np.all(abs(first - union) + abs(second - union) <= tolerance)
        # A term that is zero here, as a hinge may be, does both: then its inputs decide.
        if adds and (not stays or traced.is_reached[name]):
            summed.append(name)
        elif not stays or found[name].reads == Reads.ALL_ROWS:
            coupled[name] = found[name].cause
    return tuple(summed), coupled


def _terms(call: Call, batching: Batching, position: Position, rows: Any) -> dict[str, Term]:
    batch = {ARGUMENTS: rows}
    return batching.terms(call, batching.localize(position, batch), batch)


@compiled_for_one_run
def _trial_totals(
    call: Call, batching: Batching, position: Position, shrink: float
) -> dict[str, jax.Array]:
    """Each site's log density on two small batches and on their shuffled union, for each trial."""
    rng = np.random.default_rng(0)
    rows = rng.integers(batching.num_rows, size=(_TRIALS, 2 * TRIAL_ROWS))
    flat, unravel = ravel_pytree(position)
    position = unravel(shrink * (flat + 0.01 * jnp.sin(1.0 + jnp.arange(len(flat)))))  # No zeros.

    def totals(rows: Any) -> dict[str, jax.Array]:
        terms = _terms(call, batching, position, rows)
        return {name: term.total().astype(float) for name, term in terms.items()}

    with jax.default_matmul_precision("highest"):
        halves = jax.vmap(totals)(rows.reshape(2 * _TRIALS, TRIAL_ROWS))
        unions = jax.vmap(totals)(rows[:, rng.permutation(2 * TRIAL_ROWS)])
    return jax.tree.map(lambda h, u: jnp.vstack([h.reshape(_TRIALS, 2).T, u]), halves, unions)
