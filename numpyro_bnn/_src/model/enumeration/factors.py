"""Running a model under NumPyro's enumeration, and reading its sites as factors."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_bnn._src.model.enumeration.elimination import PREVIOUS, Factor, Plate, levels
from numpyro_bnn._src.model.enumeration.tables import IMPOSSIBLE, Table
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import bounds, castable, unwrap, with_base
from numpyro_bnn._src.model.families.batches import joined
from numpyro_bnn._src.model.weighting.jacobians import own_scale
from numpyro_bnn._src.types import Message, Trace

#: Runs the model under a handler, and gives what the handler's context gave.
Rerun = Callable[[Callable[[], AbstractContextManager[Trace]]], Trace]
STEP = "_scan_current_index"  # Where NumPyro's `scan` tells a site its step.
_LEAST_RATE = 1e-15  # Float32 holds the square of its inverse.
_TIME = "_time"  # Begins NumPyro's name for the axis of a `scan`.


def is_marked(site: Message) -> bool:
    """Whether the model asks for a site to be summed out."""
    is_open = site["type"] == "sample" and not site["is_observed"] and site["value"] is None
    return is_open and site["infer"].get("enumerate") == "parallel"


def separate_hints(site: Message) -> None:
    """NumPyro writes into a site's ``infer``, and a model may give one dict to several sites."""
    if (shared := site.get("infer")) is not None:
        site["infer"] = dict(shared)
        shared.pop(STEP, None)


def count_classes(site: Message) -> int:
    """How many values a marked site can take. Refuses one that NumPyro cannot enumerate."""
    base = unwrap(site["fn"])
    least = bounds(base.support)[0]
    try:
        if site["fn"].has_enumerate_support and not site["fn"].event_dim and least == 0:
            return len(base.enumerate_support(expand=False))
    except (NotImplementedError, jax.errors.JAXTypeError):
        pass
    raise ModelError(
        f"Site {site['name']!r} cannot be enumerated. It must take one of the values 0 to K - 1, "
        "for a fixed K, as a Categorical does. Give it plates in the place of `to_event`."
    )


@dataclass(frozen=True)
class _Piece:
    """A message of the enumerated run: a whole site, or the first or the later steps of a scan."""

    message: Message
    axes: dict[str, int]  # Of the batch, by the name of the enumerated site or by `_TIME`.
    shape: tuple[int, ...]

    def arranged(self, x: jax.Array, sizes: Mapping[str, int], rest: tuple[int, ...]) -> jax.Array:
        """An array whose first axes are the batch, with those as a table has them."""
        names, depth, event = (*sizes, _TIME), len(rest), x.shape[len(self.shape) :]
        own = [len(self.shape) + self.axes[name] for name in names if name in self.axes]
        lengths = [self.shape[self.axes[name]] if name in self.axes else 1 for name in names]
        x = jnp.moveaxis(x, own, range(len(own)))
        x = x.reshape(*lengths, *self.shape[len(self.shape) - depth :], *event)
        return jnp.broadcast_to(x, (*sizes.values(), lengths[-1], *rest, *event))


@dataclass(frozen=True)
class Reader:
    """A site whose density depends on enumerated sites, or one of those itself.

    Attributes:
        sizes: The number of classes of each site that it reads.
        rest: The shape of its plates.
    """

    name: str
    pieces: tuple[_Piece, ...]
    sizes: dict[str, int]
    rest: tuple[int, ...]
    plates: frozenset[Plate]

    def _whole(self, arrays: list[Any]) -> jax.Array:
        pairs = zip(self.pieces, arrays, strict=True)
        parts = [piece.arranged(x, self.sizes, self.rest) for piece, x in pairs]
        return jnp.concatenate(parts, len(self.sizes))

    def factor(self) -> Factor:
        """Its log density for each class. No mask applies to that of an enumerated site."""
        found = []
        for piece in self.pieces:
            fn, value = piece.message["fn"], piece.message["value"]
            fn = unwrap(fn) if self.name in self.sizes else fn
            found.append(jnp.broadcast_to(fn.log_prob(castable(fn, value)), piece.shape))
        table = Table(jnp.maximum(self._whole(found), IMPOSSIBLE), tuple(self.sizes))
        return Factor(self.name, table, self.plates)

    def by_class(self, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A table's values in the site's own batch shape, and then one axis for all the classes."""
        count, event = (
            math.prod(self.sizes.values()),
            x.shape[len(self.sizes) + 1 + len(self.rest) :],
        )
        steps = sum(p.shape[p.axes[_TIME]] if _TIME in p.axes else 1 for p in self.pieces)
        x = jnp.broadcast_to(x, (*self.sizes.values(), steps, *self.rest, *event))
        return jnp.moveaxis(x.reshape(count, *shape, *event), 0, len(shape))

    def components(self, shape: tuple[int, ...]) -> Any:
        """Its distribution for each class, with the batch of `by_class`."""
        fns = [_unmasked(piece.message["fn"]) for piece in self.pieces]
        shapes = [piece.shape for piece in self.pieces]
        try:
            return joined(lambda xs: self.by_class(self._whole(xs), shape), fns, shapes)
        except NotImplementedError as error:
            raise ModelError(
                f"Site {self.name!r} depends on an enumerated site, but its distribution cannot be "
                f"made a mixture: {error} Write its log density as a `numpyro.factor`."
            ) from None


def _unmasked(fn: dist.Distribution) -> Any:
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def read_sites(
    trace: Trace, sizes: Mapping[str, int], chosen: Collection[str], rerun: Rerun
) -> dict[str, Reader]:
    """The sites that depend on the enumerated ones, in the model's order.

    Args:
        trace: An ordinary run, whose values all the other sites keep.
        sizes: The number of classes of each site to enumerate.
        chosen: The sites whose value in that run has replaced one that the model gave them.
        rerun: Runs the model again.
    """
    sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    depth = max(len(batch_shape(x)) - is_scanned(x) for x in sites.values())
    packed = _enumerated(trace, sizes, chosen, depth, rerun)
    readers = {}
    for name, site in sites.items():
        messages = [packed[x] for x in (PREVIOUS + name, name) if x in packed]
        pieces = tuple(_piece(name, x, sizes, depth) for x in messages)
        read = {n: sizes[n.removeprefix(PREVIOUS)] for x in pieces for n in x.axes if n != _TIME}
        if read and (name in sizes or not site.get("is_drawn")):
            plates = _plates(site, messages[-1], shape := batch_shape(site), depth, name in sizes)
            rest = (1,) * depth + shape[is_scanned(site) :]
            readers[name] = Reader(name, pieces, read, rest[len(rest) - depth :], plates)
    for reader in readers.values():
        _check(reader, readers, trace)
    return readers


def is_scanned(site: Message) -> bool:
    """Whether a message of a trace holds all the steps of a `scan`."""
    return bool(site.get("_control_flow_done")) and STEP in site.get("infer", ())


def batch_shape(site: Message) -> tuple[int, ...]:
    """The shape of a sample site's log density."""
    shape, fn = jnp.shape(site["value"]), site["fn"]
    return jnp.broadcast_shapes(shape[: len(shape) - fn.event_dim], fn.batch_shape)


def _enumerated(
    trace: Trace, sizes: Mapping[str, int], chosen: Collection[str], depth: int, rerun: Rerun
) -> Trace:
    try:
        from numpyro.contrib import funsor
    except ImportError as error:
        raise ModelError(
            f"Summing out site {next(iter(sizes))!r} needs funsor. Install it with "
            "`pip install funsor`, or with this package's extra `enumeration`."
        ) from error

    def kept(site: Message) -> Any:
        separate_hints(site)
        name = site["name"]
        if name not in trace or name in sizes or (site["value"] is not None and name not in chosen):
            return None
        if (step := site["infer"].get(STEP)) is None:
            return trace[name]["value"]
        value = jnp.asarray(trace[name]["value"])[step]  # NumPyro tells a step by its axes.
        return jnp.expand_dims(value, range(len(site["fn"].shape()) - value.ndim))

    params = {name: site["value"] for name, site in trace.items() if site["type"] == "param"}

    @contextmanager
    def enumerating() -> Iterator[Trace]:
        with (
            funsor.plate_to_enum_plate(),
            funsor.trace() as packed,
            funsor.enum(first_available_dim=-depth - 1),
            handlers.condition(condition_fn=kept),
            handlers.substitute(data=params),
        ):
            yield packed

    try:
        return rerun(enumerating)
    except (ValueError, TypeError, IndexError, AssertionError, RuntimeError) as error:
        raise ModelError(
            f"The model fails when the sites {list(sizes)} are enumerated. Each then has its "
            "classes on a new axis to the left of all plates, so index with it as in "
            f"`numpyro.ops.indexing.Vindex(table)[..., z]`. The model raised: {error}"
        ) from error


def _piece(name: str, message: Message, sizes: Mapping[str, int], depth: int) -> _Piece:
    shape, axes = batch_shape(message), {}
    shape = (1,) * (depth - len(shape)) + shape
    for axis, own in message["infer"]["dim_to_name"].items():
        site = own.replace(PREVIOUS, "")
        if own.startswith(_TIME):
            axes[_TIME] = axis
        elif site in sizes:
            lag = own.count(PREVIOUS) - message["name"].count(PREVIOUS)
            axes[PREVIOUS * max(lag, 0) + site] = axis
            if own.count(PREVIOUS) > 1:
                raise ModelError(
                    f"Site {site!r} is enumerated in a `scan` whose `history` is above 1. Make the "
                    "recent states one site with more classes."
                )
            if shape[axis] != sizes[site]:
                raise _indexing_error(name, site)
    return _Piece(message | {"fn": _with_positive_rates(message["fn"])}, axes, shape)


def _with_positive_rates(fn: dist.Distribution) -> dist.Distribution:
    """A class may switch a count's rate off, as in zero inflation. At 0 the gradient is NaN."""
    base = copy.copy(unwrap(fn))
    if not isinstance(base, dist.Poisson):
        return fn
    base.rate = jnp.maximum(base.rate, _LEAST_RATE)
    return with_base(fn, base)


def _indexing_error(name: str, site: str) -> ModelError:
    return ModelError(
        f"Site {name!r} reads the enumerated site {site!r} outside that site's plates, so the sum "
        "does not split by them. Declare it inside them, with a further plate for each group's "
        "rows and a mask for groups of unequal size."
    )


def _plates(
    site: Message, last: Message, shape: tuple[int, ...], depth: int, is_prior: bool
) -> frozenset[Plate]:
    """A site's plates. An axis that the model has not declared is a plate of its own."""
    name, plates = site["name"], {x.dim: Plate(x.name, x.dim) for x in site["cond_indep_stack"]}
    for axis in range(is_scanned(site) - len(shape), 0):
        if shape[axis] > 1 and axis not in plates:
            if is_prior:
                raise ModelError(f"The enumerated site {name!r} needs a plate for each axis.")
            plates[axis] = Plate(name, axis)
    if is_scanned(site):
        names = (x for x in last["infer"]["dim_to_name"].values() if x.startswith(_TIME))
        plates[-depth - 1] = Plate(next(names, _TIME), -depth - 1, True)
    return frozenset(plates.values())


def _check(reader: Reader, readers: Mapping[str, Reader], trace: Trace) -> None:
    """Refuses a site whose terms the sum cannot take."""
    name, site = reader.name, trace[reader.name]
    read = [readers[x.removeprefix(PREVIOUS)] for x in reader.sizes]
    if site.get("is_reversed"):
        raise ModelError(f"Site {name!r} cannot be summed in a reversed `scan`. Reverse the data.")
    subsampled = {x for x in site.get("plate_to_scale", ()) if x and trace[x]["declared"][1]}
    for other in read:
        if not all(x.plates <= other.plates or x.plates >= other.plates for x in read):
            raise ModelError(
                f"Site {name!r} reads enumerated sites of crossed plates, whose sum grows "
                "exponentially. Use `methods.mean_field`."
            )
        if not other.plates <= reader.plates:
            raise _indexing_error(name, other.name)
        if shared := subsampled - {x.name for x in other.plates}:
            raise ModelError(
                f"The enumerated site {other.name!r} ties the rows of plate {min(shared)!r} "
                "together, so they cannot be subsampled. Leave out `subsample_size`."
            )
        if (own_scale(site) is None) != (own_scale(trace[other.name]) is None):
            raise ModelError(
                f"Only one of the sites {other.name!r} and {name!r} is under `handlers.scale`. "
                "Put it around both, and it weights their summed-out density."
            )
    has_value = name not in reader.sizes and not isinstance(unwrap(site["fn"]), dist.Unit)
    for piece in reader.pieces * has_value:
        shape = jnp.shape(piece.message["value"])
        shape = shape[: len(shape) - piece.message["fn"].event_dim]
        if any(shape[i] > 1 for key, i in piece.axes.items() if key != _TIME and len(shape) >= -i):
            raise ModelError(
                f"The value of site {name!r} depends on an enumerated site. Let only its "
                "distribution do so, or write its log density as a `numpyro.factor`."
            )


def check_chains(factors: list[Factor]) -> None:
    """Refuses chains in a plate that share an enumerated site of each step."""
    timed = [x for x in levels(factors) if any(plate.is_time for plate in x.plates)]
    for level in timed:
        if level.before and (outer := [x for x in timed if x.plates < level.plates]):
            raise ModelError(
                f"The chains of site {level.sites[0]!r} share the enumerated site "
                f"{outer[0].sites[0]!r} at each step, so their sum grows exponentially."
            )
