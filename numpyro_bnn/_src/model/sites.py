"""The table of a model's sites, read from one abstract trace."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_bnn._src.jaxpr.queries import reached
from numpyro_bnn._src.model.call import Arguments, Call
from numpyro_bnn._src.model.enumeration.factors import is_marked, is_scanned
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import (
    BERNOULLI,
    CATEGORICAL,
    base_support,
    castable,
    draw,
    has_outputs,
    mask_of,
    unwrap,
)
from numpyro_bnn._src.model.processes.joint import JointRows, LatentNormal
from numpyro_bnn._src.model.processes.kinds import KINDS, Process, Trait
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.start import starting_value
from numpyro_bnn._src.model.state.mode import Mode
from numpyro_bnn._src.model.state.settings import exclusively
from numpyro_bnn._src.model.tracing import bijector, is_factor, run
from numpyro_bnn._src.model.weighting.jacobians import own_scale
from numpyro_bnn._src.model.weighting.missing import is_masked, observed_half
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.types import Message, Trace

#: A "fixed" site is a sample site whose value the user has substituted without observing it. The
#: missing values of an ``obs_mask`` are "deterministic" if no density reads them: they integrate
#: out, and are drawn given the latent sites wherever their values are asked for. So are the sites
#: that are enumerated.
Kind = Literal["latent", "observed", "factor", "fixed", "param", "deterministic"]
Support = Literal["discrete", "positive", "interval", "simplex", "other"]


@dataclass(frozen=True)
class Site:
    """What is known of a site before any number is computed.

    Attributes:
        shape: The shape of its value.
        free_shape: The shape of its unconstrained value.
        event_dim: How many of its axes ``log_prob`` sums over.
        dims: A name for each axis, from its plates and its ``infer["dims"]``, or None.
        plates: The plates around it.
        family: The type of its distribution, under any wrappers.
        linearizable: Whether that distribution can be rebuilt from unconstrained parameters.
        support: What sort of set its values lie in. "positive" is any that is bounded below only.
        integers: For a discrete support with known ends, its least and greatest value.
        masked: Whether a mask applies to it.
        source: The argument that is its observed value, if one is.
        process: The Gaussian process whose sample site it is, if any.
        is_network: Its hint of that name, which overrules what `analyze` would find.
        holds_data: Whether it is a factor with a term for each row, or one that reads the targets.
        rows_of: For a factor, another site that has a term for each of the same rows.
        is_statistic: Whether it is a ``param`` site that holds a statistic of a batch norm.
        is_enumerated: Whether it is a discrete site that is summed out.
        is_scanned: Whether it is a sample site in a `scan`, whose steps are its first axis.
        is_reversed: Whether that `scan` runs backward.
    """

    name: str
    kind: Kind
    shape: tuple[int, ...]
    free_shape: tuple[int, ...] = ()
    event_dim: int = 0
    dims: tuple[str | None, ...] = ()
    plates: tuple[str, ...] = ()
    family: type | None = None
    linearizable: bool = False
    support: Support = "other"
    integers: tuple[float, float] | None = None
    masked: bool = False
    source: str | None = None
    process: Process | None = None
    is_network: bool | None = None
    holds_data: bool = False
    rows_of: str | None = None
    is_statistic: bool = False
    is_enumerated: bool = False
    is_scanned: bool = False
    is_reversed: bool = False

    @property
    def is_integrated_out(self) -> bool:
        """Whether it is enumerated, or holds missing values that no density reads."""
        return self.kind == "deterministic" and self.family is not None

    @property
    def points(self) -> tuple[int, ...]:
        """The shape of its pointwise log density: its batch, or the rows that one event spans."""
        least = 0 if self.kind == "factor" else 1
        return self.shape[: max(len(self.shape) - self.event_dim, least)]


@dataclass(frozen=True)
class Plate:
    """A plate as the model declares it."""

    name: str
    size: int
    subsample_size: int | None

    @property
    def subsamples(self) -> bool:
        """Whether the model asks for less than all of it."""
        return self.subsample_size is not None and self.subsample_size < self.size


@dataclass(frozen=True)
class Structure:
    """A model's sites and plates, in the order in which it runs them."""

    sites: tuple[Site, ...]
    plates: tuple[Plate, ...]
    by_name: dict[str, Site] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "by_name", {site.name: site for site in self.sites})

    def names(self, *kinds: Kind) -> tuple[str, ...]:
        """The names of the sites of the given kinds."""
        return tuple(site.name for site in self.sites if site.kind in kinds)

    @property
    def statistics(self) -> tuple[str, ...]:
        """The names of the ``param`` sites that hold the statistics of batch norms."""
        return tuple(site.name for site in self.sites if site.is_statistic)

    @property
    def enumerated(self) -> tuple[str, ...]:
        """The names of the discrete sites that are summed out."""
        return tuple(site.name for site in self.sites if site.is_enumerated)

    @property
    def num_residuals(self) -> int:
        """The outputs of all the sparse GPs together, each of which leaves a row a residual."""
        return sum(math.prod(site.shape[1:]) for site in self.processes("has_residuals"))

    def with_latents(self, names: Collection[str]) -> "Structure":
        """The structure in which the named sites are latent, even if they could integrate out."""
        sites = [
            replace(site, kind="latent") if site.is_integrated_out and site.name in names else site
            for site in self.sites
        ]
        return Structure(tuple(sites), self.plates)

    def processes(self, trait: Trait | None = None) -> tuple[Site, ...]:
        """The sample sites of the Gaussian processes that have a trait, or of all."""
        return tuple(
            s for s in self.sites if s.process and (not trait or getattr(s.process, trait))
        )


@dataclass(frozen=True)
class Inspection:
    """A call with its fingerprint, its structure and its traced program.

    Attributes:
        variables: The program's input for each traced array.
        consts: The values of its ``constvars``.
        results: The places in its ``outvars`` of each sample site's log density, and of each
            deterministic site's value.
        mode: What the run has used.
        by_row: For each observed site, the places of all that its density takes from a row.
        shared: The places of all else that the density and the starting values are made of.
    """

    call: Call
    structure: Structure
    jaxpr: Any
    variables: dict[str, Any]
    consts: list[Any]
    results: dict[str, tuple[int, ...]]
    mode: Mode
    by_row: dict[str, list[int]]
    shared: list[int]


@exclusively()
def inspect_call(
    call: Call,
    sizes: Mapping[str, int] | None = None,
    outputs: tuple[str, ...] = (),
    optional: tuple[str, ...] = (),
    single: Collection[str] = (),
) -> Inspection:
    """Traces a call without computing or compiling anything.

    Args:
        call: The model and its data.
        sizes: New sizes for plates.
        outputs: Sites to draw afresh, whatever value they are given.
        optional: Sites that count as observed even if they are given no value.
        single: Plates to cut down to one element.
    """
    found: list[Structure] = []
    types: dict[str, str] = {}
    drawable: list[str] = []
    # The frozen arrays are constants of this program, so that its fingerprint covers them.
    call, mode = replace(call, frozen={}), Mode()

    def program(call: Call, rng_key: jax.Array) -> Any:
        chosen: set[str] = set()

        def choose(site: Message) -> Any:
            _refuse_weighted_process(site)
            missing = site["name"] in optional and site["value"] is None
            if site["type"] == "sample" and (missing or site["name"] in outputs):
                return fresh_draw(site)
            if call.enumerates and is_marked(site):
                return None
            if site["type"] in ("sample", "param") and site["value"] is None:
                chosen.add(site["name"])
                if site["type"] == "sample":
                    if site["fn"].support.is_discrete:
                        if observed_half(site["name"]):  # It may turn out to integrate out.
                            return fresh_draw(site)
                        _require_few_classes(site["name"], type(unwrap(site["fn"])))
                    return starting_value(site, rng_key)
            return None

        handler, indices = Processes(), {name: jnp.zeros(1, int) for name in single}
        trace = run(call, choose, rng_key, indices, sizes, handler, mode)
        plates = [Plate(n, *m["declared"]) for n, m in trace.items() if m["type"] == "plate"]
        sites = [_describe(m, call, chosen, outputs + optional) for m in trace.values()]
        found.append(Structure(tuple(site for site in sites if site), tuple(plates)))
        if len(names := [site.name for site in found[0].processes()]) != len(handler.records):
            raise ModelError(
                f"One of the GP sites {names} lies inside `scan`, `cond` or `block`, where it "
                "cannot be conditioned on the training data. Declare it outside."
            )
        drawable.extend(name for name in chosen if name in trace and _can_integrate(trace, name))
        types.update({name: m["type"] for name, m in trace.items()})
        values = [
            (m["value"], m["fn"].log_prob(castable(m["fn"], m["value"])), m["scale"])
            if m["type"] == "sample"
            else m["value"]
            for m in trace.values()
        ]
        exact = {
            name: state.by_row_and_shared(fn.of_rows)
            for name, (_, state, *_) in zip(names, handler.records, strict=True)
            if isinstance(fn := unwrap(trace[name]["fn"]), JointRows)
        }
        return values, exact

    traced = jax.make_jaxpr(program, return_shape=True)
    closed, shapes = traced(_shapes_only(call), jax.eval_shape(fixed_key))
    numbered, exact = jax.tree.unflatten(
        jax.tree.structure(shapes), range(len(closed.jaxpr.outvars))
    )
    places = dict(zip(types, numbered, strict=True))
    samples = {name: places[name] for name, kind in types.items() if kind == "sample"}
    variables = dict(zip(sorted(call.arrays), closed.jaxpr.invars, strict=False))
    data = {name: (len(x), variables[name]) for name, x in call.data.items() if name in variables}
    structure = _by_readers(found[0], closed.jaxpr, samples, drawable, data)
    results = {
        name: tuple(jax.tree.leaves(places[name]))
        for name, kind in types.items()
        if kind == "deterministic"
    }
    for name, (value, log_prob, _) in samples.items():
        results[name] = (value if structure.by_name[name].is_integrated_out else log_prob,)
    call = replace(call.with_fingerprint(closed), frozen=jax.device_put(mode.frozen))
    by_row = {name: places[name] for name in structure.names("observed")}
    shared = [places[name] for name in structure.names("latent", "param", "factor", "fixed")]
    for name, (of_rows, kernel) in exact.items():  # Its density is a sum of none of these.
        by_row[name], shared = (places[name][0], of_rows), [shared, kernel, places[name][2]]
    reads = {name: jax.tree.leaves(x) for name, x in by_row.items()}, jax.tree.leaves(shared)
    return Inspection(
        call, structure, closed.jaxpr, variables, closed.consts, results, mode, *reads
    )


def _by_readers(
    structure: Structure,
    jaxpr: Any,
    samples: Mapping[str, tuple[int, int, int | None]],
    drawable: Collection[str],
    data: Mapping[str, tuple[int, Any]],
) -> Structure:
    """Completes a structure with what depends on which densities read a value.

    Args:
        structure: The sites as their messages describe them.
        jaxpr: The traced program.
        samples: The places among its outputs of each sample site's value, log density and scale.
        drawable: The sites that integrate out if no other density reads them.
        data: The length and the variable of each traced argument.
    """

    def readers(variable: Any) -> set[str]:
        ids = reached(jaxpr, [variable])
        places = {i for i, output in enumerate(jaxpr.outvars) if id(output) in ids}
        return {name for name, (_, *own) in samples.items() if places & set(own)}

    unread = [name for name in drawable if readers(jaxpr.outvars[samples[name][0]]) <= {name}]
    sites = [replace(s, kind="deterministic") if s.name in unread else s for s in structure.sites]
    for site in sites:
        if site.kind == "latent" and site.support == "discrete":
            _require_few_classes(site.name, site.family)
    if structure.names("factor"):
        read = {name: (size, readers(variable)) for name, (size, variable) in data.items()}
        sites = [_with_data(site, sites, read) if site.kind == "factor" else site for site in sites]
    return Structure(tuple(sites), structure.plates)


def _can_integrate(trace: Trace, name: str) -> bool:
    """Whether a site holds missing values whose density sums to one, and which can be drawn."""
    site, half = trace[name], trace.get(observed_half(name) or "")
    if not half or not half["is_observed"] or own_scale(site) is not None:
        return False
    if site.get("_control_flow_done"):  # A later step may read it, inside the loop.
        return False
    try:
        jax.eval_shape(lambda: draw(site["fn"], fixed_key(), ()))
    except NotImplementedError:
        return False
    return True


def _with_data(factor: Site, sites: list[Site], data: Mapping[str, tuple[int, set[str]]]) -> Site:
    """A factor with its ties to the data, given each argument's length and who reads it."""
    read = {name: entry for name, entry in data.items() if factor.name in entry[1]}
    by_row = [readers for size, readers in read.values() if factor.points[:1] == (size,)]
    observed = [site for site in sites if site.kind == "observed"]
    earlier = [site for site in sites[: sites.index(factor)] if site.kind == "factor"]
    beside = [
        site
        for site in observed + earlier
        if factor.points and site.points == factor.points and not site.process
        if set(site.plates) & set(factor.plates) or any(site.name in x for x in by_row)
    ]
    holds_data = bool(by_row) or any(site.source in read or site in beside for site in observed)
    return replace(factor, holds_data=holds_data, rows_of=beside[0].name if beside else None)


def _shapes_only(call: Call) -> Call:
    """How data is held changes neither a model's structure nor its fingerprint."""
    call = call.with_sources(lambda rows: jax.ShapeDtypeStruct(rows.shape, rows.dtype))
    return call if call.given is None else replace(call, given=_shapes_only(call.given))


def inspect_arguments(
    arguments: Arguments,
    sizes: Mapping[str, int] | None = None,
    outputs: tuple[str, ...] = (),
    optional: tuple[str, ...] = (),
) -> Inspection:
    """Inspects a model with as much of its data traced as it allows.

    A model may need some arguments' values while it is traced, as ``len(np.unique(group))`` does.
    Those become constants of the program, so that new values of them cost a compile.
    """
    for name, array in arguments.data.items():
        if len(array) == 0:
            raise ValueError(f"`{name}` has no rows (its shape is {array.shape}).")
    errors = []
    for traced, raw in ((arguments.traceable, False), ((), False), ((), True)):
        try:
            best = inspect_call(arguments.call(traced, raw=raw), sizes, outputs, optional)
            break
        except ModelError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            errors.append(error)
    else:
        concrete = isinstance(errors[0], jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        if concrete and (numbers := arguments.traced_integers):
            raise ValueError(
                f"The model needs the value of an argument, but JAX is tracing {numbers}. Name "
                "a size among the `static_argnums` or `static_argnames` of `jax.jit`."
            ) from errors[0]
        raise _explain(errors[1] if concrete else errors[0], arguments)
    if errors:
        for name in arguments.traceable:
            with contextlib.suppress(Exception):
                call = arguments.call((*best.call.arrays, name), raw=raw)
                best = inspect_call(call, sizes, outputs, optional)
    return best


def fresh_draw(site: Message) -> Any:
    """A draw from a site's distribution, for `run` to use in place of any observed value."""
    return draw(site["fn"], numpyro.prng_key(), site["kwargs"]["sample_shape"])


def _explain(error: Exception, arguments: Arguments) -> Exception:
    """Puts an error of the model's in terms of the arguments, if they are its likely cause."""
    data = arguments.data
    if advice := arguments.advice(error):
        message = advice
    elif any(word in str(error).lower() for word in ("shape", "broadcast")) and data:
        message = "The model fails on arguments of these shapes: "
        message += ", ".join(f"`{name}` {array.shape}" for name, array in data.items()) + "."
        lengths = {len(array) for array in data.values()}
        if len(lengths) > 1:
            message += f" Those that hold rows must be of equal length: row {min(lengths)} is the "
            message += "first that only some have."
    else:
        return error
    explained = ValueError(f"{message} The model raised: {error}")
    explained.__cause__ = error
    return explained


def _require_few_classes(name: str, family: type | None) -> None:
    if not family or not issubclass(family, BERNOULLI + CATEGORICAL):
        raise discrete_error(name, "")


def _refuse_weighted_process(site: Message) -> None:
    """One density covers all of a GP's rows, so NumPyro would count it once for each weight."""
    if site["type"] != "sample" or not (process := KINDS.get(site["infer"].get("process"))):
        return
    name, scale = site["name"], own_scale(site)
    if isinstance(unwrap(site["fn"]), LatentNormal):  # It predicts, and has a density for each row.
        return
    outside = "Declare the GP outside that handler, and only its likelihood inside."
    if mask_of(site["fn"]) is not None:
        own = "Put `numpyro.handlers.mask` around it, or leave out the rows that are missing."
        remedy = own if process.is_integrated else outside
        raise ModelError(f"The GP site {name!r} cannot take this mask. {remedy}")
    is_one = scale is None or (isinstance(scale, int | float) and scale == 1)
    if not is_one and (np.ndim(scale) or process.has_residuals):
        own = "To weight its rows, divide `noise_scale` by the roots of the weights."
        remedy = own if process.is_integrated else outside
        raise ModelError(f"The GP site {name!r} cannot take this `scale`. {remedy}")


def discrete_error(name: str, remedy: str) -> ModelError:
    """The refusal of a discrete latent site."""
    return ModelError(
        f"Site {name!r} is discrete and has no observed value. If it is data, pass its values; if "
        f"it is latent, {remedy}sum it out, by giving it `infer={{'enumerate': 'parallel'}}`."
    )


def _describe(msg: Message, call: Call, chosen: set[str], outputs: tuple[str, ...]) -> Site | None:
    name, value = msg["name"], msg["value"]
    if msg["type"] == "mutable":
        raise ModelError(
            f"Site {name!r} is mutable state, such as batch-norm statistics, which has no "
            "posterior here. Bring the module in with `nn.flax_module`, or use layer norm."
        )
    if msg["type"] == "param" and name in chosen and value is not None:
        limit = msg["kwargs"].get("constraint", constraints.real)
        shape = jnp.shape(value) if jax.tree_util.all_leaves([value]) else ()
        site = Site(name, "param", shape, dims=(None,) * len(shape), support=_support(limit))
        return replace(site, is_statistic="of_batch" in msg["kwargs"])
    if msg["type"] == "deterministic" and jax.tree_util.all_leaves([value]):
        return Site(name, "deterministic", jnp.shape(value), dims=_dims(msg, None))
    if msg["type"] != "sample":
        return None

    fn, base = msg["fn"], unwrap(msg["fn"])
    kind: Kind = "latent" if name in chosen else "fixed"
    kind = "deterministic" if "num_classes" in msg else kind
    if msg["is_observed"] or name in outputs:
        kind = "factor" if is_factor(msg) else "observed"
    source = next((key for key, array in call.data.items() if array is value), None)
    if kind == "observed":
        _require_matching_shapes(msg, source)
    return Site(
        name,
        kind,
        np.broadcast_shapes(jnp.shape(value), fn.shape())
        if kind == "observed"
        else jnp.shape(value),
        free_shape=tuple(bijector(msg).inverse_shape(jnp.shape(value))) if name in chosen else (),
        event_dim=fn.event_dim,
        dims=_dims(msg, fn.event_dim),
        plates=tuple(frame.name for frame in msg["cond_indep_stack"]),
        family=type(base),
        linearizable=kind == "observed" and has_outputs(base),
        support=_support(base_support(fn)),
        integers=_integer_range(base.support),
        masked=is_masked(fn),
        source=source,
        process=KINDS.get(msg["infer"].get("process")),
        is_network=msg["infer"].get("is_network"),
        is_enumerated="num_classes" in msg,
        is_scanned=is_scanned(msg),
        is_reversed=bool(msg.get("is_reversed")),
    )


def _require_matching_shapes(msg: Message, source: str | None) -> None:
    """Refuses a value that broadcasting would repeat, as (N, 1) against (N,) does."""
    given, expected = jnp.shape(msg["value"]), tuple(msg["fn"].shape())
    try:
        fits = not given or math.prod(np.broadcast_shapes(given, expected)) == math.prod(given)
    except ValueError:
        fits = False
    if fits:
        return
    own = tuple(unwrap(msg["fn"]).shape())
    message = f"The value observed at site {msg['name']!r}"
    message += f" (`{source}`)" if source else ""
    message += f" has shape {given}, but its distribution has shape {own}"
    message += "." if own == expected else f", which its plates make {expected}."
    if expected and given[0] != expected[0]:
        message += f" Row {min(given[0], expected[0])} is the first that only one of them has."
    raise ModelError(
        f"{message} Give them the same rows and axes: squeeze an axis of length 1, and declare "
        "several outputs with `.to_event(1)`."
    )


def _support(support: dist.constraints.Constraint) -> Support:
    if support.is_discrete:
        return "discrete"
    if hasattr(support, "lower_bound"):
        return "interval" if hasattr(support, "upper_bound") else "positive"
    return "simplex" if isinstance(support, type(constraints.simplex)) else "other"


def _integer_range(support: dist.constraints.Constraint) -> tuple[float, float] | None:
    if support is constraints.boolean:
        return 0, 1
    if not support.is_discrete or not hasattr(support, "lower_bound"):
        return None
    ends = support.lower_bound, getattr(support, "upper_bound", math.inf)
    return ends if all(isinstance(end, int | float) for end in ends) else None


def _dims(msg: Message, event_dim: int | None) -> tuple[str | None, ...]:
    shape = jnp.shape(msg["value"])
    dims: list[str | None] = [None] * len(shape)
    hinted = tuple(msg.get("infer", {}).get("dims", ()))
    if hinted and len(hinted) <= len(dims):
        dims[-len(hinted) :] = hinted
    # A deterministic site does not say how many event axes it has: take the first count that fits.
    for count in range(len(shape)) if event_dim is None else [event_dim]:
        axes = {len(shape) - count + frame.dim: frame for frame in msg["cond_indep_stack"]}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in axes.items()):
            for axis, frame in axes.items():
                dims[axis] = frame.name
            break
    return tuple(dims)
