"""Running a model once, with chosen values for its sites and chosen rows for its plates."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import Unit, constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.enumeration.factors import count_classes, is_marked, separate_hints
from numpyro_bnn._src.model.enumeration.mixtures import summed_out
from numpyro_bnn._src.model.families import unwrap
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.state.closures import forget_stale_copies
from numpyro_bnn._src.model.state.mode import Mode, entered
from numpyro_bnn._src.model.state.settings import exclusively
from numpyro_bnn._src.model.weighting.jacobians import fold_jacobians, with_jacobians
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.types import Message, Model, Position, Trace


class _EveryPlate:
    def __contains__(self, name: str) -> bool:
        return True


#: As a site's ``infer["block_plates"]``, this makes one value serve all the plates around it.
EVERY_PLATE = _EveryPlate()


class select_rows(Messenger):
    """Decides what each plate covers. By default that is everything, whatever the model asks for.

    Args:
        fn: A model.
        indices: The subsample of each named plate. Sites in it are scaled up as usual.
        sizes: A new size for each named plate, for a model that fixes the number of its rows.
    """

    def __init__(
        self,
        fn: Model | None = None,
        indices: Mapping[str, jax.Array] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(fn)
        self.indices, self.sizes = indices or {}, sizes or {}
        self._resized: dict[str, float] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate":
            name, size = msg["name"], msg["args"][0]
            msg["declared"] = msg["args"]
            if name in self.indices:
                msg["value"] = self.indices[name]
            elif self.sizes.get(name, size) != size:
                self._resized[name] = self.sizes[name] / size
                msg["value"] = jnp.arange(self.sizes[name])
            elif msg["value"] is None:
                msg["value"] = jnp.arange(size)
            msg["args"] = (size, len(msg["value"]))
        elif msg["type"] == "subsample" and self._resized:
            msg["kwargs"]["event_dim"] = None  # The data already has the new size.
        elif msg["type"] == "sample":
            for frame in msg["cond_indep_stack"]:
                if frame.name in self._resized:  # The plate took its new size for a subsample.
                    msg["scale"] = msg["scale"] * self._resized[frame.name]


class _mark_reversed(Messenger):
    """Marks the sites of a reversed `scan`, whose values are stacked against their steps' order."""

    _is_reversed = False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self._is_reversed = "history" in msg["kwargs"] and msg["args"][-1]
        elif msg.get("_control_flow_done"):
            msg["is_reversed"] = self._is_reversed


def run(
    call: Call,
    choose: Callable[[Message], Any],
    rng_key: jax.Array | None = None,
    indices: Mapping[str, jax.Array] | None = None,
    sizes: Mapping[str, int] | None = None,
    processes: Processes | None = None,
    mode: Mode | None = None,
    choose_given: Callable[[Message], Any] | None = None,
) -> Trace:
    """Traces a call, with ``choose(site)`` as each site's value unless that is None.

    If it is conditioned on training data, the model first runs on that to give its GPs their state,
    with any ``choose_given`` in the place of ``choose``. If it enumerates, each marked site that is
    not chosen is drawn from its prior, and `summed_out` of the other sites' distributions.
    """
    rng_key = fixed_key() if rng_key is None else rng_key
    processes = processes or Processes()
    if (given := getattr(call, "given", None)) is not None:
        training, own = Processes(), choose_given or choose
        run(given, lambda s: own(s) if s["value"] is None else None, rng_key, processes=training)
        processes.given, processes.earlier = training.states, training.records
    unused, chosen = copy.copy(processes), set[str]()
    unused.records = []

    def noting(site: Message) -> Any:
        separate_hints(site)
        if (value := choose(site)) is not None:
            chosen.add(site["name"])
        elif getattr(call, "enumerates", False) and is_marked(site):
            site["num_classes"] = count_classes(site)
        return value

    @contextlib.contextmanager
    def choosing() -> Iterator[Trace]:
        with handlers.trace() as trace, handlers.substitute(substitute_fn=with_jacobians(noting)):
            yield trace

    def under(context: Callable[[], Any], processes: Processes = unused) -> Trace:
        with (
            exclusively(),
            handlers.block(),  # From any handlers that the caller runs under.
            processes,
            context() as trace,
            handlers.seed(rng_seed=rng_key),
            select_rows(indices=indices, sizes=sizes),
            _mark_reversed(),
            entered(mode or Mode(), getattr(call, "frozen", {})),
        ):
            forget_stale_copies(call)
            call()
        return trace

    trace = fold_jacobians(under(choosing, processes))
    classes = {name: x["num_classes"] for name, x in trace.items() if x.get("num_classes", 1) > 1}
    return summed_out(trace, classes, chosen, under) if classes else trace


def is_factor(site: Message) -> bool:
    """Whether a site comes from ``numpyro.factor``."""
    return isinstance(unwrap(site.get("fn")), Unit)


class Relaxed(NamedTuple):
    """The position of a Bernoulli site that reaches the model as it is, between 0 and 1."""

    value: jax.Array


class _Classes:
    """Stands for the bijector of a discrete site, whose position holds classes as floats."""

    def __call__(self, x: Any) -> jax.Array:
        return x.value if isinstance(x, Relaxed) else jnp.round(x).astype(int)

    def inv(self, value: Any) -> jax.Array:
        return jnp.asarray(value, float)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


def bijector(site: Message) -> Any:
    """The map from unconstrained values to those of a sample or param site."""
    if site["type"] == "param":
        return biject_to(site["kwargs"].get("constraint", constraints.real))
    return _Classes() if site["fn"].support.is_discrete else biject_to(site["fn"].support)


def constraining(position: Position) -> Callable[[Message], Any]:
    """Chooses for `run` the constrained values of ``position``."""

    def choose(site: Message) -> Any:
        if site["type"] in ("sample", "param") and site["name"] in position:
            # Inside a scan this is the value of all the steps, which NumPyro then indexes.
            return bijector(site)(position[site["name"]])
        return None

    return choose
