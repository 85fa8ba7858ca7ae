"""Pushing many positions through a model."""

import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_bnn._src.jaxpr.linearize import with_linear_layers
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.derived import statistics
from numpyro_bnn._src.model.enumeration.factors import count_classes, is_marked
from numpyro_bnn._src.model.enumeration.mixtures import over_classes
from numpyro_bnn._src.model.enumeration.posterior import with_classes
from numpyro_bnn._src.model.enumeration.tables import IMPOSSIBLE
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import (
    draw,
    from_outputs,
    has_outputs,
    has_own_support,
    stackable,
    to_outputs,
    unwrap,
)
from numpyro_bnn._src.model.processes.joint import JointRows
from numpyro_bnn._src.model.processes.messages import Noise, Processes
from numpyro_bnn._src.model.processes.mixing import mixed
from numpyro_bnn._src.model.sites import fresh_draw
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.posterior.evaluation.growth import Future, by_row, extended, with_future
from numpyro_bnn._src.posterior.evaluation.mapping import Mapped
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Message, Position, Trace

_STATIC = {"static": True}
_FITTED = 2**21 + 1  # Which subkey serves the run on the training data.


class Learned(NamedTuple):
    """What a prediction at one position takes from the training rows.

    Attributes:
        statistics: Those of the batch norms, if each position has its own.
        classes: A draw of each enumerated site that new rows share.
        processes: For the name of each GP, a function that has been drawn for each of its uses.
    """

    statistics: Position
    classes: dict[str, Any]
    processes: dict[str, list[Any]] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Forward:
    """A model on some inputs, as a function of its latent values.

    Attributes:
        call: The model and the inputs.
        params: The unconstrained ``param`` sites.
        center: The flat position to linearise around, or None to run the model as it is.
        layout: The latent sites that a flat position holds. Any other is drawn from its prior.
        fresh: The sites that are drawn even where they are observed.
        sizes: New sizes for plates.
        noise: How GPs set what their latent sites leave open.
        node: Its value, if it is "fixed".
        training: The target on whose rows each position gets its own statistics for batch norm.
        grown: The sites that have more entries than in the fit, each with its fitted shape.
        resampled: The fitted sites that are drawn from their prior.
        classes: The enumerated sites that are drawn given the training data.
        fitted: The call on that data, if there are any.
        future: What a forecast keeps and gives.
        is_sequential: Whether a site that reads enumerated ones is given only what comes before
            it, so that the densities multiply, and the classes come from their prior. Otherwise
            each entry is given all the others, and the classes are given the data.
        known: What `learned` would find, if it has been found beforehand for the one position.
    """

    call: Call
    params: Position
    center: jax.Array | None
    layout: Layout = field(metadata=_STATIC)
    fresh: tuple[str, ...] = field(default=(), metadata=_STATIC)
    sizes: tuple[tuple[str, int], ...] = field(default=(), metadata=_STATIC)
    noise: Noise = field(default="independent", metadata=_STATIC)
    node: Any = None
    training: Target | None = None
    grown: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), metadata=_STATIC)
    resampled: tuple[str, ...] = field(default=(), metadata=_STATIC)
    classes: tuple[str, ...] = field(default=(), metadata=_STATIC)
    fitted: Call | None = None
    future: Future | None = None
    is_sequential: bool = field(default=False, metadata=_STATIC)
    known: Learned | None = None

    def learned(self, vector: jax.Array, rng_key: jax.Array) -> Learned:
        """What the training rows say at one flat position, but for the states of GPs."""
        position = self.params | self.layout.unravel(vector)
        own = {} if self.training is None else statistics.of_draw(self.training, position)
        if self.fitted is None:
            return Learned(own, {})
        key = subkey(rng_key, _FITTED)
        choose = constraining(position | own)
        earlier = with_classes(partial(run, self.fitted, rng_key=key), choose, key, position)
        return Learned(own, {name: earlier[name]["value"] for name in self.classes})

    def trace(
        self, vector: jax.Array, rng_key: jax.Array, processes: Processes | None = None
    ) -> Trace:
        """Runs the model at one flat position."""
        position, grown = self.params | self.layout.unravel(vector), dict(self.grown)
        learned = self.known or self.learned(vector, rng_key)
        fitted = constraining(position | learned.statistics)
        known = learned.classes | (self.future.history if self.future else {})

        def choose(site: Message) -> Any:
            if site["type"] != "sample":
                return fitted(site)
            if (name := site["name"]) in self.fresh:
                return fresh_draw(site)
            if name in self.resampled:
                return None if is_marked(site) else fresh_draw(site)
            if name in known:
                return extended(site, known[name])
            if name in grown:
                return extended(site, position[name], grown[name])
            return with_future(site) if self.future and site["is_observed"] else fitted(site)

        def once(choose: Callable[[Message], Any]) -> Trace:
            handler = processes or Processes(self.noise, self.node)
            handler.given = learned.processes or handler.given
            return run(self.call, choose, rng_key, None, dict(self.sizes), handler, None, fitted)

        if self.is_sequential:
            return once(choose)
        trace = with_classes(once, choose, rng_key, position.keys() - self.resampled, self.fresh)
        for name in self.classes:
            site = trace[name]
            is_drawn = jax.nn.one_hot(site["value"], count_classes(site), dtype=bool)
            site["fn"] = over_classes(site["fn"], jnp.where(is_drawn, 0.0, IMPOSSIBLE))
        return trace

    def each_distribution(self, sites: tuple[str, ...]) -> Mapped:
        """`distributions`, for a caller that takes them by chunks."""
        return Mapped(_distributions, self, tuple(sites))

    def distribution(self, vector: jax.Array, rng_key: jax.Array, site: str) -> dist.Distribution:
        """One site's entry of `distributions` at one position, in a traced program."""
        return _distributions(self, vector, rng_key, (site,))[site]

    def each_value(self, sites: tuple[str, ...]) -> Mapped:
        """`values`, likewise."""
        return Mapped(_values, self, tuple(sites))

    def distributions(
        self, vectors: Any, rng_key: jax.Array, sites: tuple[str, ...]
    ) -> dict[str, Any]:
        """The unwrapped distribution of each site, its parameters stacked over the positions.

        A deterministic site gives a ``Delta``, and an observed exact GP gives each row's
        distribution given the other rows. Use the results under ``jax.vmap``.
        """
        results = self.each_distribution(sites)(vectors, rng_key)
        return {name: results[name] for name in sites}

    def values(self, vectors: Any, rng_key: jax.Array, sites: tuple[str, ...]) -> dict[str, Any]:
        """The constrained value of each site, stacked over the positions."""
        results = self.each_value(sites)(vectors, rng_key)
        return {name: results[name] for name in sites}


def on_training_data(
    target: Target, center: jax.Array | None = None, fresh: tuple[str, ...] = ()
) -> Forward:
    """The forward map of a target's own data."""
    exact = {site.name for site in target.structure.processes("is_integrated")}
    call = replace(target.call, given=target.call) if exact & set(fresh) else target.call
    forward = Forward(call, target.params, center, target.layout, fresh)
    return with_shared_classes(forward, target) if fresh else forward


def with_shared_classes(forward: Forward, target: Target, also: Collection[str] = ()) -> Forward:
    """The forward map that keeps what the fit has learned of the enumerated sites.

    Those of each row or step say nothing of others, so they are kept only if ``also`` names them.
    """
    if not (names := target.structure.enumerated):
        return forward
    own = set(by_row(target, names)).difference(also).union(forward.resampled)
    classes = tuple(name for name in names if name not in own)
    return replace(forward, classes=classes, fitted=target.call if classes else None)


@compiled
def mixes_rows(
    forward: Forward, vector: jax.Array, name: str, processes: Processes, rows: int
) -> Any:
    """Whether an entry of the named site reads several rows of one of the GPs ``processes``."""

    def read(handler: Processes) -> Any:
        key = fixed_key()
        return _base(forward.trace(vector, key, handler)[name], True, key)

    return mixed(read, processes, rows, may_add=False).any()


def _values(forward: Forward, vector: jax.Array, key: jax.Array, sites: tuple[str, ...]) -> Any:
    def values(vector: jax.Array) -> Any:
        trace = forward.trace(vector, key)
        return {name: trace[name]["value"] for name in sites}

    if forward.future is None:
        return values(vector)
    if forward.center is None:
        return jax.tree.map(forward.future.of_value, values(vector))
    paths = with_linear_layers(values, forward.center, vector, True)
    for name, path in paths.items():
        if forward.future.has_density and not jnp.issubdtype(path.dtype, jnp.floating):
            paths[name] = _step_by_step(forward, vector, key, name, path)
    return jax.tree.map(forward.future.of_value, paths)


def _step_by_step(
    forward: Forward, vector: jax.Array, key: jax.Array, name: str, path: jax.Array
) -> jax.Array:
    """Draws a discrete path from the linearised model, since no derivative goes through it."""
    future = forward.future
    assert future is not None

    def step(i: jax.Array, path: jax.Array) -> jax.Array:
        given = replace(forward, future=replace(future, history=future.history | {name: path}))
        drawn = draw(_distributions(given, vector, key, (name,))[name], subkey(key, i))
        new = jnp.take(drawn, i, future.axis).astype(path.dtype)
        return jax.lax.dynamic_update_index_in_dim(path, new, future.start + i, future.axis)

    return jax.lax.fori_loop(0, path.shape[future.axis] - future.start, step, path)


def _base(site: Mapping[str, Any], is_fresh: bool, key: jax.Array) -> Any:
    if site["type"] == "deterministic":
        return dist.Delta(jnp.asarray(site["value"], float))
    base = unwrap(site["fn"])
    if isinstance(base, dist.EulerMaruyama):
        raise ModelError(
            f"Site {site['name']!r} is an EulerMaruyama, whose function cannot be stored for each "
            "draw. Pass `Posterior.sample` to NumPyro's `Predictive` or `log_likelihood`, and ask "
            '`to_arviz` only for `groups=["posterior"]`.'
        )
    if not isinstance(base, JointRows):
        return stackable(base)
    if site["is_observed"] and not is_fresh:
        return base.given_the_others(site["value"])
    return base.given_a_function(jax.random.fold_in(key, zlib.crc32(site["name"].encode()) // 2))


def _distributions(
    forward: Forward, vector: jax.Array, key: jax.Array, sites: tuple[str, ...]
) -> dict[str, Any]:
    """With a centre, a site is linearised in its outputs, or else only in the network's layers."""
    traces: list[Trace] = []

    def bases(vector: jax.Array, names: tuple[str, ...] = sites) -> dict[str, Any]:
        traces.append(trace := forward.trace(vector, key))
        if forward.future:
            return {name: forward.future.of_site(trace[name]) for name in names}
        return {name: _base(trace[name], name in forward.fresh, key) for name in names}

    if forward.center is None:
        return bases(vector)

    def outputs(vector: jax.Array) -> Any:
        found = bases(vector)
        linear = {name: x for name, x in found.items() if _has_linear_outputs(name, x, traces[-1])}
        return {name: _outputs(base) for name, base in linear.items()}, linear

    at_center, change, linear = jax.jvp(
        outputs, (forward.center,), (vector - forward.center,), has_aux=True
    )
    moved = jax.tree.map(lambda x, dx: jnp.where(jnp.isinf(x), x, x + dx), at_center, change)
    found = {name: _rebuild(base, moved[name]) for name, base in linear.items()}
    hints = [site.get("infer") or {} for site in traces[0].values()]
    others = tuple(name for name in sites if name not in found)
    if others and any(x.get("process") for x in hints):  # A kernel's products are no layers.
        return found | bases(vector, others)
    if others:
        said = [x["is_network"] for x in hints if x.get("is_network") is not None]
        rest, is_network = partial(bases, names=others), any(said) if said else None
        return found | with_linear_layers(rest, forward.center, vector, is_network)
    return found


def _has_linear_outputs(name: str, base: dist.Distribution, trace: Trace) -> bool:
    """A deterministic site may have a range, unless it is a GP.

    A bound of the support is no such output either: rounding could move it past an observed value.
    """
    if isinstance(base, dist.Delta):
        return f"{name}.whitened" in trace
    return has_outputs(base) and not has_own_support(base) and not isinstance(base, dist.Unit)


def _outputs(base: dist.Distribution) -> Any:
    return base.v if isinstance(base, dist.Delta) else to_outputs(base)


def _rebuild(base: dist.Distribution, outputs: Any) -> Any:
    return dist.Delta(outputs) if isinstance(base, dist.Delta) else from_outputs(base, outputs)
