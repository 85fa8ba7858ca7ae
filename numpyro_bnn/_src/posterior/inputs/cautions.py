"""Warnings of predictions that are not what their caller is likely to mean."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_bnn._src.jaxpr import keys
from numpyro_bnn._src.jaxpr.coupling import Dependence, Reads
from numpyro_bnn._src.jaxpr.interpret import inlined
from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.call import Call, positional_names, signature_of
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.families import unwrap
from numpyro_bnn._src.model.processes.joint import JointRows
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.rows.interaction import trace_rows
from numpyro_bnn._src.model.sites import fresh_draw, inspect_call
from numpyro_bnn._src.model.target import Target, position_shapes
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.posterior.inputs.binding import Inputs
from numpyro_bnn._src.runtime.fingerprint import fingerprint
from numpyro_bnn._src.types import Message, Position


def warn_of_inputs(
    target: Target, inputs: Inputs, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> None:
    """Warns of a history that is discarded, of defaults that return, and of rows that interact."""
    if isinstance(target.call.model, EncodedModel):  # A ready-made model answers for itself.
        return
    name = next((n for n in inputs.forward.fresh or [inputs.site.name] if n in _names(target)), "")
    if not name:
        return
    messages = [_of_history(target, inputs, name)]
    if args or kwargs:
        messages.append(_of_defaults(target, name, len(args), kwargs or {}))
        is_meant = messages[0] or inputs.forward.classes  # A shared class ties the rows.
        messages.append(None if is_meant else _of_rows(target, inputs, name))
    for message in filter(None, messages):
        warnings.warn(message, stacklevel=3)


def without_noise(target: Target, inputs: Inputs) -> Inputs:
    """The inputs without their labels, if those switch on the model's noise. Warns if it stays."""
    if not target.is_random:
        return inputs
    forward, name = inputs.forward, inputs.site.name

    def is_random(call: Call) -> bool:
        def predicted(call: Call, position: Position) -> list[Any]:
            return _predicted(call, constraining(position), name, dict(forward.sizes))

        return keys.draws(
            jax.make_jaxpr(predicted)(_abstract(call), position_shapes(target, True)).jaxpr
        )

    if not is_random(forward.call):
        return inputs
    fitted = target.structure.by_name.get(name, inputs.site)
    sites = [fitted] if fitted.kind == "observed" else target.structure.sites
    labels = {site.source: None for site in sites if site.source in forward.call.arrays}
    call = replace(forward.call, arrays=forward.call.arrays | labels)  # type: ignore[arg-type]
    with contextlib.suppress(Exception):  # The model's own code may raise anything without them.
        if not is_random(call):
            return replace(inputs, forward=replace(forward, call=call))
    warnings.warn(
        f"The model draws noise from a key in the prediction of site {name!r} too, which therefore "
        "averages over it. To switch it off, draw it only `if nn.is_training():`.",
        stacklevel=3,
    )
    return inputs


def _names(target: Target) -> tuple[str, ...]:
    return target.structure.names("observed", "deterministic")


def _remembered(target: Target, key: tuple[Any, ...], find: Callable[[], Any]) -> Any:
    return once(target.call, target.structure, key, find)


def _abstract(call: Call) -> Call:
    return call.with_sources(lambda held: jax.ShapeDtypeStruct(held.shape, held.dtype))


def _predicted(
    call: Any, choose: Callable[[Message], Any], name: str, sizes: Any = None
) -> list[Any]:
    """The parameters of a site's distribution, or its value if it is deterministic."""
    trace = run(call, choose, sizes=sizes, processes=Processes("shared"))
    site = trace.get(name) or trace[name.removesuffix("_observed")]  # As `obs_mask` names it.
    if site["type"] == "deterministic":
        return jax.tree.leaves(site["value"])
    base = unwrap(site["fn"])
    return jax.tree.leaves(
        base.given_a_function(fixed_key()) if isinstance(base, JointRows) else base
    )


def _of_history(target: Target, inputs: Inputs, name: str) -> str | None:
    site, forward = target.structure.by_name[name], inputs.forward
    if site.kind != "observed" or site.source or site.process:  # No `scan` has stacked its value.
        return None
    if not _remembered(target, ("history", name), partial(_reads_itself, target, name)):
        return None
    try:
        given = inspect_call(forward.call, dict(forward.sizes)).structure.by_name[name]
    except (ValueError, KeyError):
        return None
    if given.kind != "observed":
        return None
    return (
        f"Each step of site {name!r} depends on its earlier values, and `predict` draws them all "
        "afresh, so the history that it was given is discarded. To forecast from that history, "
        "call `Posterior.forecast` with the same arguments."
    )


def _reads_itself(target: Target, name: str) -> bool:
    """Whether a site's distribution depends on its own value, as in an autoregression."""

    def predicted(value: jax.Array, call: Call, position: Position) -> list[Any]:
        fitted = constraining(position)
        return _predicted(call, lambda s: value if s["name"] == name else fitted(s), name)

    site = target.structure.by_name[name]
    dtype = jnp.result_type(int if site.support == "discrete" else float)
    value = jax.ShapeDtypeStruct(site.shape, dtype)
    try:
        jaxpr = jax.make_jaxpr(predicted)(
            value, _abstract(target.call), position_shapes(target, True)
        ).jaxpr
    except Exception:  # The model's own code may raise anything on a value of another type.
        return False
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][0]


def _of_rows(target: Target, inputs: Inputs, name: str) -> str | None:
    old, new = target.call.data, inputs.forward.call.data
    if all(_is_same(x, old[n]) for n, x in new.items() if n in old):
        return None
    if not (cause := interaction(target, name).cause):
        return None
    return (
        f"The prediction of site {name!r} for a row depends on the other rows that are passed with "
        f"it, through {cause}. Unless that is meant, as in a series, compute it once from the "
        "training rows and pass it to the model as an argument."
    )


def _is_same(first: Any, second: Any) -> bool:
    is_small = all(
        isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
        for x in (first, second)
    )
    return first is second or (is_small and np.array_equal(first, second))


def interaction(target: Target, name: str) -> Dependence:
    """What a row of the site reads of the others. It has a cause if the program shows any."""
    return _remembered(target, ("interaction", name), partial(_interaction, target, name))


def _interaction(target: Target, name: str) -> Dependence:
    sets = rows.row_sets(target.call, target.structure)

    def predicted(row_set: rows.RowSet, chosen: Any, call: Call, position: Position) -> Any:
        arrays = [key for key in row_set.arrays if key in call.arrays]
        taken = replace(call.take(arrays, chosen), given=target.as_given and call)
        sizes = dict.fromkeys(row_set.plates, len(chosen))
        return _predicted(taken, constraining(position), name, sizes)

    site, most = target.structure.by_name[name], Reads.OWN_ROW if sets else Reads.UNKNOWN
    for row_set in [x for x in sets if name in x.sites] or sets:
        size, of_set = row_set.size, partial(predicted, row_set)
        try:
            found = trace_rows(of_set, size, target.call, position_shapes(target, True)).dependence
        except Exception:  # The model's own code may raise anything on other rows.
            found = [Dependence(Reads.UNKNOWN)]
        worst = max(found, default=Dependence(Reads.NOTHING))
        # A deterministic site without rows may well be a summary of them.
        has_rows = site.kind == "observed" and site.shape[:1] == (size,)
        if worst.reads == Reads.OTHER_ROWS or (worst.reads == Reads.ALL_ROWS and has_rows):
            return worst
        most = Reads.UNKNOWN if worst.reads > Reads.OWN_ROW else most
    return Dependence(most)


def _of_defaults(target: Target, name: str, count: int, kwargs: Mapping[str, Any]) -> str | None:
    model, args, keywords = target.call.unpack()
    if (signature := signature_of(model)) is None:
        return None
    passed = {*positional_names(model, count), *kwargs}
    labels = {site.source for site in target.structure.sites}
    given = dict(zip(positional_names(model, len(args)), args, strict=True)) | keywords
    defaults = {n: p.default for n, p in signature.parameters.items() if p.default is not p.empty}
    left_out = [
        key
        for key, value in given.items()
        if key not in passed | labels
        and not _is_default(value, defaults.get(key))
        and _remembered(target, ("default", name, key), partial(_matters, target, name, key))
    ]
    if not left_out:
        return None
    listed = ", ".join(f"`{argument}`" for argument in left_out)
    return (
        f"The fit was given {listed}, but this call leaves that out, so the model's default is "
        f"used for site {name!r}. Pass the value that is meant, even if it is the default, as in "
        f"`model_kwargs={{{left_out[0]!r}: ...}}`."
    )


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(default, float) and isinstance(value, jax.Array) and not value.ndim:
        if isinstance(value, jax.core.Tracer):
            return True
        return bool(np.asarray(default, value.dtype) == np.asarray(value))
    return value is None or value is default


def _matters(target: Target, name: str, argument: str) -> bool:
    """Whether a site's program changes when an argument of the fit is left to its default."""

    def digest(drops: bool) -> str:
        def predicted(call: Call, position: Position) -> list[Any]:
            model, args, keywords = call.unpack()
            names = positional_names(model, len(args))
            if drops and argument in names:
                default = inspect.signature(model).parameters[argument].default
                args = tuple(
                    default if n == argument else x for n, x in zip(names, args, strict=True)
                )
            elif drops:
                keywords = {n: x for n, x in keywords.items() if n != argument}
            fitted = constraining(position)

            def choose(site: Message) -> Any:
                is_open = site["type"] == "sample" and site["value"] is None
                value = fitted(site)
                return fresh_draw(site) if value is None and is_open else value

            return _predicted(partial(model, *args, **keywords), choose, name)

        closed = jax.make_jaxpr(predicted)(_abstract(target.call), position_shapes(target, True))
        return fingerprint(jax.make_jaxpr(partial(inlined, closed))(closed.in_avals))

    try:
        return digest(True) != digest(False)
    except Exception:  # The model's own code may raise anything.
        return True
