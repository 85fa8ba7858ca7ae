"""`Target`: a model with its data and temperature. Methods see a model only through it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_bnn._src.jaxpr.queries import depends_on
from numpyro_bnn._src.model import handlers
from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.base import BaseTarget, Start
from numpyro_bnn._src.model.call import Arguments
from numpyro_bnn._src.model.checks.changes import after_x64_switch, only_settings_changed
from numpyro_bnn._src.model.checks.data import check_data
from numpyro_bnn._src.model.checks.indices import check_indices
from numpyro_bnn._src.model.checks.precision import warn_of_rounding
from numpyro_bnn._src.model.checks.probe import settle_start
from numpyro_bnn._src.model.checks.randomness import warn_of_fixed_draws
from numpyro_bnn._src.model.checks.training import admitted, with_training
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import minibatched, try_minibatched
from numpyro_bnn._src.model.sites import Inspection, discrete_error, inspect_arguments, inspect_call
from numpyro_bnn._src.model.state.memo import Snapshot
from numpyro_bnn._src.model.tempering import (
    check_tempering,
    likelihood_sites,
    refuse_tempered_processes,
)
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.runtime import devices
from numpyro_bnn._src.runtime.compiled import eagerly
from numpyro_bnn._src.types import Model, Position, Temper

_SMALL_KERNEL = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Target(BaseTarget):
    """The tempered posterior density of a model, in unconstrained space.

    A target is a pytree whose leaves are the data, the temperature and the ``param`` sites, so a
    compiled function of it serves every data set of one shape and every temperature.

    A *position* is a dict of unconstrained values by latent site. It may hold ``param`` sites too,
    which then replace the target's own: that is how they get gradients.

    Attributes:
        temperature: T.
        temper: Whether T applies to the "likelihood" or to the "posterior".
        likelihood: The names of the likelihood sites.
        params: The unconstrained values of the ``param`` sites.
        layout: The order of the latent sites in a flat vector. It has their ``names``, the
            vector's ``size``, ``ravel(position)`` and ``unravel(vector)``.
    """

    @classmethod
    def from_model(
        cls,
        model: Model,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
        batch_size: int | None = None,
        full_batch: bool = False,
        admits: Collection[str] = (),
    ) -> "Target":
        """Reads and checks a model and its data.

        Args:
            model: A NumPyro model.
            *args: Its positional arguments.
            model_kwargs: Its keyword arguments.
            temperature: T.
            temper: "likelihood" targets p(D|w)^(1/T) p(w); "posterior" (p(D|w) p(w))^(1/T).
            likelihood: The likelihood sites. By default these are the observed sites, and a
                ``factor`` is part of the prior.
            batch_size: Rows in a minibatch. By default, what the model's own plates ask for.
            full_batch: Makes every batch all of the data, whatever the model asks for.
            admits: The latent sites that are not refused: "discrete" for Bernoulli and Categorical
                ones, which are then not enumerated, and "local" for those with a value for each row
                of a minibatch. With "noise" the model may have dropout and the like, and with
                "batch_norm" that too.

        Returns:
            The target, whose data has been checked and whose density is finite at its start.
        """
        check_count("batch_size", batch_size, optional=True)
        reading = read_model(model, args, model_kwargs, temperature, temper, likelihood, admits)
        target = reading.settled(batch_size, full_batch)
        if cls is Target:  # It keeps its memo.
            return target
        return cls(**{x.name: getattr(target, x.name) for x in fields(target)})


class Reading(NamedTuple):
    """A model and its data after the checks that need no compile.

    Attributes:
        target: The target at T = 1, with no minibatches, ``param`` values or checked start.
        temperature: The T that was asked for.
        inspection: That of the call as it was given.
        doubtful: The arguments that have non-finite entries.
        admits: As in `Target.from_model`.
    """

    target: Target
    temperature: Any
    inspection: Inspection
    doubtful: dict[str, Any]
    admits: Collection[str]

    def settled(self, batch_size: int | None, full_batch: bool) -> Target:
        """The target with its minibatches, and a start at which its density is finite."""
        target, temperature = self.target, self.temperature
        with eagerly():
            if not full_batch:
                target = minibatched(target, batch_size, "local" in self.admits)
            target = target.with_initial_params(jax.random.key(0))
            is_streamed = target.batching is None and target.call.sources
            probed = try_minibatched(target, 1) if is_streamed else target
            target = replace(settle_start(probed, self.doubtful), batching=target.batching)
            warn_of_fixed_draws(target, self.inspection)
        library = jnp if isinstance(temperature, jax.core.Tracer) else np
        return replace(target, temperature=library.asarray(temperature, jnp.result_type(float)))


def read_model(
    model: Model,
    args: tuple[Any, ...],
    model_kwargs: Mapping[str, Any] | None,
    temperature: ArrayLike = 1.0,
    temper: Temper = "likelihood",
    likelihood: str | Iterable[str] | None = None,
    admits: Collection[str] = (),
    borrows: bool = False,
) -> Reading:
    """The first half of `Target.from_model`. ``borrows`` is as for `Arguments`."""
    model, temperature, temper, likelihood = handlers.unwrap_temper(
        model, temperature, temper, likelihood
    )
    check_tempering(temperature, temper)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, model_kwargs))):
        raise ValueError(
            "The data is being traced by `jax.jit` or `jax.vmap`, so it cannot be checked. "
            "Call this outside them: fits of data of one shape share their compiled code."
        )
    devices.refuse_context_mesh()
    # NumPyro starts parallel chains inside `pmap`; the checks need real numbers even there.
    with eagerly():
        enumerates = "discrete" not in admits
        arguments = Arguments(model, args, model_kwargs, enumerates=enumerates, borrows=borrows)
        inspection = inspect_arguments(arguments)
        structure, doubtful = inspection.structure, check_data(inspection)
        discrete = [s for s in structure.sites if s.kind == "latent" and s.support == "discrete"]
        if discrete and "discrete" not in admits:
            raise discrete_error(discrete[0].name, "use `methods.mean_field` or ")
        warn_of_rounding(arguments.data, inspection)
        check_indices(inspection)
        if structure.processes():
            refuse_tempered_processes(structure, temperature, temper)
        elif not structure.names("latent", "param"):
            raise ModelError(
                "The model shows no latent or `param` site to fit. NumPyro hides those "
                "of a `scan` that lies under `scope`."
            )
        target = Target(
            call=replace(inspection.call, enumerates=not discrete),  # As `load` finds it.
            temperature=np.ones((), jnp.result_type(float)),
            params={},
            start=Start(dict.fromkeys(structure.names("latent"), np.float32(0))),
            structure=structure,
            tempers_prior=np.asarray(temper == "posterior"),
            likelihood=likelihood_sites(structure, likelihood, temperature, temper),
            batching=None,
            columns=tuple(arguments.columns.items()),
        )
        target = admitted(with_training(target, inspection.mode), admits)
        _take_snapshot(target)
    return Reading(target, temperature, inspection, doubtful, admits)


def _take_snapshot(target: Target) -> None:
    """Notes the state of a model that has just given the target's own program."""
    call = target.call
    target.memo.keep_traces(Snapshot((call.treedef, [x.value for _, x in call.fixed])))


def retraced(target: Target) -> Target:
    """The target as its model now is. Warns if a global or a closure has changed it."""
    devices.refuse_context_mesh()
    if lost := {n: x.lost(n) for n, x in target.call.borrowed.items() if x.has_changed}:
        target = replace(target, call=replace(target.call, arrays=target.call.arrays | lost))
    if target.memo.is_current():
        return target
    padding = target.memo.get("padding", target.memo)
    target.memo.clear()
    with eagerly():
        current = after_x64_switch(target)
        inspection = inspect_call(current.call)
    if inspection.call.fingerprint == target.call.fingerprint:
        _take_snapshot(target)
        if padding is not target.memo:  # The program that it was found from is still the model's.
            target.memo["padding"] = padding
        return target
    if only_settings_changed(target.call):
        return replace(current, call=inspection.call)
    message = "The model has changed since it was fitted, through a variable that it closes over"
    if inspection.structure != target.structure:
        raise ModelError(f"{message}, and has other sites. Restore it, or fit it again.")
    frames.warn(
        f"{message}. Its new values are used with the old posterior; pass such settings as "
        "arguments to keep them with a fit."
    )
    return replace(current, call=inspection.call)


def on_traced_arguments(
    target: Target, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> Target:
    """The target on other values of its arguments, unchecked: for those that are traced."""
    arguments = Arguments(target.call.model, args, kwargs, dict(target.columns))
    if not set(target.call.arrays) <= set(arguments.traceable):
        raise ValueError("Pass the model the same kinds of argument as when inference began.")
    call = arguments.call(tuple(target.call.arrays), raw=target.call.raw)
    for name in target.batching.arrays if target.batching else ():
        if len(call.arrays[name]) != len(target.call.arrays[name]):
            raise ValueError(f"`{name}` must keep its number of rows when `batch_size` is set.")
    return replace(target, call=call.like(target.call))


def require_latents(target: Target, method: str) -> None:
    """Refuses a model that has ``param`` sites alone."""
    if not target.layout.size:
        own = f"only the `param` sites {list(target.params)}" if target.params else "none"
        raise ModelError(
            f"{method} needs a latent site, but the model has {own}. Give them priors, or use "
            "`methods.map_estimate`."
        )


def gradient_cost(target: Target) -> float:
    """The work of a gradient on all the data: latent values times rows, and that of any GPs.

    Convolutions, weights that tokens share and frozen layers cost far more than that. The model's
    own multiplications then count instead.
    """
    rows, traced = target.num_observations, target.call.fingerprint
    cost = target.layout.size * rows
    work = [s.process.gradient_cost(s.shape[0], rows) for s in target.structure.sites if s.process]
    # A target on a share of the rows may keep the count of them all, hence the margin.
    if not work and traced and traced.multiplications > 2 * cost:
        return traced.multiplications
    return cost + sum(work)


def has_small_kernels(target: Target) -> bool:
    """Whether it has GPs, whose matrices are all too small to be factored on several threads."""
    sites = target.structure.processes()
    return bool(sites) and all(site.shape[0] <= _SMALL_KERNEL for site in sites)


def position_shapes(target: Target, params: bool = False) -> Position:
    """The shapes and types of a position, with the ``param`` sites if ``params``."""
    layout, dtype = target.layout, jnp.result_type(float)
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in layout.shapes)
    latent = dict(zip(layout.names, shapes, strict=True))
    return jax.eval_shape(lambda x: x, (target.params if params else {}) | latent)


def moves(target: Target, read: Callable[[Position], Any], name: str | None = None) -> bool:
    """Whether ``read`` of a position depends on the named site, or else on any."""
    shapes = position_shapes(target, params=True)

    def at(moved: Position) -> Any:
        return read(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes) | moved)

    return depends_on(at, shapes if name is None else {name: shapes[name]})
