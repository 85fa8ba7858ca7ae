"""Where a method begins."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from numpyro_bnn._src.algorithms.method import Algorithm, Method, Run, Snapshot
from numpyro_bnn._src.curvature.mode import Search
from numpyro_bnn._src.distributions import Draws
from numpyro_bnn._src.model.call import MODEL, Arguments
from numpyro_bnn._src.model.dependence import fixed_starts, prior_scale_sites
from numpyro_bnn._src.model.derived.rescaled import original
from numpyro_bnn._src.model.sites import inspect_call
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import Rate, check_count, check_rate, fixed_key
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import center_of
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.interrupts import concluding
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position

Start = Posterior | Mapping[str, Any] | Literal["init"] | None


def check_search(num_steps: int | None, learning_rate: Rate, start: Start = None) -> None:
    """Checks the options of a search for a mode."""
    check_count("num_steps", num_steps, optional=True)
    check_rate("learning_rate", learning_rate)
    check_start(start)


def check_start(start: object) -> None:
    """Checks the option of that name."""
    if isinstance(start, Posterior):
        center_of(start, "start")
    elif not (start is None or isinstance(start, Mapping) or _is_init(start)):
        got = repr(start) if isinstance(start, str) else type(start).__name__
        raise ValueError(f'`start` must be a `Posterior` or a dict by site, or "init"; got {got}.')


def _is_init(start: object) -> bool:
    return isinstance(start, str) and start == "init"


@compiled
def _constrained(target: Target, point: Position) -> dict[str, Any]:
    values = target.constrain(point)
    return {name: values[name] for name in point}


@compiled
def _unconstrained(target: Target, values: dict[str, Any]) -> Position:
    return target.unconstrain(values)


def own_values(target: Target) -> Position:
    """The sites that the model starts at fixed values, as they are before `fit` adjusts any."""
    model = target.call.model
    plain = replace(target.with_start(gains={}, shuffled=(), given={}), earlier=None)
    if original(model) is not model:  # Its wrapper draws a start in if the prior is narrower.
        arguments = Arguments.of_call(target.call, original(model))
        traced = [
            name
            for name in arguments.traceable
            if name in target.call.arrays or name.startswith(MODEL)
        ]
        plain = replace(plain, call=inspect_call(arguments.call(traced, raw=target.call.raw)).call)
    key = fixed_key()
    values = plain.with_initial_params(key).params | plain.init(key)
    return {name: values[name] for name in fixed_starts(plain, least_ndim=0)}


def starting(method: Method, start: Start) -> Method:
    """The method that begins at ``start``, and as it usually would in the sites that this lacks."""
    check_start(start)
    if start is None:
        return method
    assert isinstance(method.run, Algorithm)
    runs = method.run.run, method.run.brief, method.run.with_scales
    started: list[Any] = [run and partial(_run_from, run, start) for run in runs]
    return replace(method, run=replace(Algorithm(*started), takes_padding=method.run.takes_padding))


def _run_from(
    run: Run, start: Start, target: Target, rng_key: jax.Array, runner: Runner
) -> Posterior:
    given = _given(target, target.params | target.init(rng_key), start, True)
    latent = {name: x for name, x in given.items() if name not in target.params}
    started = target.with_params(given).with_start(given=latent)
    return concluding(lambda: run(started, rng_key, runner), _without_start, Posterior)


def _without_start(posterior: Posterior) -> Posterior:
    members = tuple(map(_without_start, posterior.members))
    return replace(posterior, target=posterior.target.with_start(given={}), members=members)


def starting_point(target: Target, rng_key: jax.Array, start: Start, moves: bool) -> Position:
    """The latent and ``param`` sites: ``start``'s values where it has them.

    Unless a search ``moves`` them, it must have all but the scales, which the evidence sets.
    """
    point = target.params | target.init(rng_key)
    return point if start is None else point | _given(target, point, start, moves)


def _given(target: Target, point: Position, start: Any, moves: bool) -> Position:
    """The unconstrained values that ``start`` gives to the sites of ``point``."""
    if _is_init(start):
        given = own_values(target)
        _require_sites(target, point, given, moves, "The model gives no starting values to")
        return given
    if isinstance(start, Posterior):
        values = _constrained(start.target, center_of(start, "start"))
    else:
        derived = target.structure.names("deterministic")
        values = {name: x for name, x in start.items() if name not in derived}
    if unknown := [name for name in values if name not in point]:
        raise ValueError(f"`start` has a site {unknown[0]!r}. The model's are {list(point)}.")
    sites = target.structure.by_name
    for name, value in values.items():
        if jax.tree_util.all_leaves([point[name]]):
            values[name] = value = np.asarray(value, target.temperature.dtype)
            if value.shape != sites[name].shape:
                raise ValueError(
                    f"`start` gives site {name!r} the shape {value.shape}, and not "
                    f"{sites[name].shape}."
                )
    _require_sites(target, point, values, moves, "`start` lacks")
    given = jax.device_get(_unconstrained(target, values))
    for name, value in given.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
            raise ValueError(f"`start` has a value of site {name!r} that is outside its support.")
    return given


def _require_sites(
    target: Target, point: Position, given: Position, moves: bool, fault: str
) -> None:
    sites = target.structure.by_name
    missing = [n for n in point if n not in given and sites[n].support != "positive"]
    missing = [name for name in missing if not sites[name].is_statistic]
    if not moves and (missing := [n for n in missing if n not in prior_scale_sites(target)]):
        raise ValueError(f"{fault} the sites {missing}. Add them, or set `num_steps`.")


def point_posterior(target: Target, point: Position, history: np.ndarray) -> Posterior:
    """The point estimate that a search has reached."""
    draws = Draws(target.layout.ravel(point)[None, None])
    return Posterior(target.with_params(point), draws, method="map", kind="point", history=history)


def descend(
    search: Search,
    rng_key: jax.Array,
    start: Start,
    stage: Runner,
    so_far: Callable[[Position, np.ndarray], Snapshot] | None = None,
) -> tuple[Position, np.ndarray]:
    """Runs Adam from ``start``, or from a random point, with the prior's scales fixed.

    Returns the point at which it ends, and the energy at each step.
    """
    init_key, descent_key = split(rng_key, 2)
    point = starting_point(search.target, init_key, start, search.num_steps > 0)
    return search.descend(descent_key, point, prior_scale_sites(search.target), stage, so_far)
