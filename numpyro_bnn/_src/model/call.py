"""A model together with its arguments, as a pytree whose leaves are the data."""

import datetime
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_bnn._src.jaxpr.queries import multiplications
from numpyro_bnn._src.model.arguments import arrays, frames
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.state.settings import Settings
from numpyro_bnn._src.model.weighting.rows import mask_rows
from numpyro_bnn._src.runtime import backend, sources
from numpyro_bnn._src.runtime.compiled import Static, is_numeric
from numpyro_bnn._src.runtime.fingerprint import fingerprint
from numpyro_bnn._src.runtime.sources import Borrowed, Rows
from numpyro_bnn._src.types import Model

MODEL = "<model>"
#: Among the arrays of a padded call, the mask of the rows that are not padding.
REAL_ROWS = "<real rows>"


class Fingerprint(NamedTuple):
    """A digest of a model's traced program, the settings it was traced under, and its cost."""

    digest: str
    settings: Settings
    multiplications: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Call:
    """``model(*args, **kwargs)``, ready to be traced.

    Attributes:
        arrays: The traced data, by the name that the user knows it by: arrays, or `Rows`.
        names: The name of every leaf of the model and its arguments.
        fixed: The leaves that are not traced, by name.
        treedef: Puts the leaves together again.
        raw: Whether those that are not traced are as the user gave them, and not made arrays.
        fingerprint: A digest of the traced program. It keeps a model whose closure or globals have
            changed from meeting the code compiled for their old values.
        given: The call on the training data, on which this one's GPs are conditioned.
        frozen: The frozen arrays that the model closes over, as in `Mode.frozen`.
        enumerates: Whether the sites that the model marks for enumeration are summed out.
        padded: The sites whose rows count only where the array `REAL_ROWS` is true.
    """

    arrays: dict[str, Any]
    names: tuple[str, ...] = field(metadata={"static": True})
    fixed: tuple[tuple[str, Static], ...] = field(metadata={"static": True})
    treedef: Any = field(metadata={"static": True})
    raw: bool = field(default=False, metadata={"static": True})
    fingerprint: Fingerprint | None = field(default=None, metadata={"static": True})
    given: "Call | None" = None
    frozen: dict[str, Any] = field(default_factory=dict)
    enumerates: bool = field(default=False, metadata={"static": True})
    padded: tuple[str, ...] = field(default=(), metadata={"static": True})

    def __call__(self) -> Any:
        whole = self.with_sources(lambda rows: rows.whole())
        model, args, kwargs = whole.unpack()
        model = model.forward if isinstance(model, EncodedModel) else model
        with mask_rows(self.padded, whole.arrays[REAL_ROWS]) if self.padded else nullcontext():
            return model(*args, **kwargs)

    def _leaves(self) -> dict[str, Any]:
        return {name: static.value for name, static in self.fixed} | self.arrays

    def with_fingerprint(self, closed: Any) -> "Call":
        """The call with the fingerprint of the closed jaxpr that it has just given."""
        found = Fingerprint(fingerprint(closed), Settings.current(), multiplications(closed.jaxpr))
        return replace(self, fingerprint=found)

    def like(self, other: "Call") -> "Call":
        """The call with what an inspection has found of the same model on like arguments."""
        found = {name: getattr(other, name) for name in ("fingerprint", "frozen", "enumerates")}
        return replace(self, **found)

    def with_padding_of(self, other: "Call") -> "Call":
        """The call with the mask of another on the same rows, if that one is padded."""
        mask = {REAL_ROWS: other.arrays[REAL_ROWS]} if other.padded else {}
        return replace(self, arrays=self.arrays | mask, padded=other.padded)

    def unpack(self) -> tuple[Model, tuple[Any, ...], dict[str, Any]]:
        """The model, and its arguments after any encoding."""
        leaves = self._leaves()
        return self.treedef.unflatten([leaves[name] for name in self.names])

    @property
    def model(self) -> Model:
        """The model alone."""
        return self.unpack()[0]

    @property
    def data(self) -> dict[str, Any]:
        """The arguments that are `Rows` or numeric arrays with an axis, traced or not."""
        leaves = self._leaves()
        return {
            name: leaves[name]
            for name in (*self.names, *(REAL_ROWS,) * bool(self.padded))
            if not name.startswith(MODEL)
            and (isinstance(x := leaves[name], Rows) or (is_numeric(x) and np.ndim(x)))
        }

    @property
    def sources(self) -> dict[str, Rows]:
        """The arguments that are `Rows`, and are not in the memory of one device."""
        held = self.data.items()
        return {n: x for n, x in held if isinstance(x, Rows) and not isinstance(x, Borrowed)}

    @property
    def borrowed(self) -> dict[str, Borrowed]:
        """Those that share their memory with the user's arrays."""
        return {name: x for name, x in self.arrays.items() if isinstance(x, Borrowed)}

    def with_sources(self, fn: Callable[[Rows], Any]) -> "Call":
        """The call with ``fn`` of each `Rows` in its place."""
        if not any(map(sources.is_rows, self.arrays.values())):
            return self
        arrays = {name: fn(x) if isinstance(x, Rows) else x for name, x in self.arrays.items()}
        return replace(self, arrays=arrays)

    def of_length(self, size: int) -> tuple[str, ...]:
        """The names of the traced arguments that have ``size`` rows."""
        return tuple(n for n, x in self.data.items() if len(x) == size and n in self.arrays)

    def take(self, names: Collection[str], rows: Any) -> "Call":
        """The call on some rows of the named arrays."""
        return replace(self, arrays=self.arrays | {name: self.arrays[name][rows] for name in names})


class Arguments:
    """A user's arguments, named and cleaned.

    Args:
        model: The model that takes them.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        columns: For tables, the columns that each must have, by argument name.
        given: As for `Call`.
        encoded: Whether they are those of an earlier call, whose labels have been checked and which
            an `EncodedModel` has translated.
        enumerates: As for `Call`.
        borrows: Whether a large array is `Borrowed` and not copied.
    """

    def __init__(
        self,
        model: Model,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        columns: Mapping[str, tuple[Any, ...]] | None = None,
        given: Call | None = None,
        *,
        encoded: bool = False,
        enumerates: bool = False,
        borrows: bool = False,
    ) -> None:
        if not callable(model):
            raise ValueError(f"`model` must be a NumPyro model function, got {type(model)}.")
        kwargs, self.enumerates = dict(kwargs or {}), enumerates
        check_signature(model, args, kwargs)
        if isinstance(model, EncodedModel) and not encoded:
            args, kwargs = model.encode(*args, **kwargs), {}
        positional, self._training = positional_names(model, len(args)), given
        paths, self._treedef = jax.tree.flatten_with_path(
            (model, tuple(args), kwargs), is_leaf=is_one_argument
        )
        self._given = {_leaf_name(path, positional): leaf for path, leaf in paths}
        own = {name: x for name, x in self._given.items() if not name.startswith(MODEL)}
        for name, leaf in own.items():
            arrays.refuse_iterator(name, leaf)
        if encoded:
            own = {n: frames.with_columns(n, x, (columns or {}).get(n)) for n, x in own.items()}
        else:
            own = frames.matched(own, columns or {})
            frames.warn_of_indexes(own)
        self._given |= own
        self.columns = {n: found for n, x in own.items() if (found := frames.columns_of(x))}
        self._clean = {name: arrays.to_array(leaf) for name, leaf in self._given.items()}
        self._sources = tuple(name for name, x in self._clean.items() if isinstance(x, Rows))
        self._padded: Call | None = None
        self._borrows = borrows
        self.traceable = tuple(
            name for name, leaf in self._clean.items() if is_numeric(leaf) or name in self._sources
        )

    @classmethod
    def of_call(cls, call: Call, model: Model) -> "Arguments":
        """Those of a call, with any padding, for another model that takes them."""
        _, args, kwargs = call.unpack()
        arguments = cls(model, args, kwargs, encoded=True, enumerates=call.enumerates)
        arguments._padded = call
        return arguments

    @property
    def data(self) -> dict[str, Any]:
        """The arguments that are arrays with at least one axis, as the host has them."""
        return {
            name: leaf
            for name, leaf in self._clean.items()
            if not name.startswith(MODEL)
            and isinstance(leaf, np.ndarray | jax.Array | Rows)
            and leaf.ndim
        }

    @property
    def traced_integers(self) -> list[str]:
        """The single integers that an outer transformation is tracing."""
        traced = {n: x for n, x in self._clean.items() if isinstance(x, jax.core.Tracer)}
        return [name for name, x in traced.items() if not x.ndim and x.dtype.kind in "biu"]

    def advice(self, error: Exception) -> str | None:
        """What to do about any arguments whose type is the likely cause of the model's error."""
        own = {name: x for name, x in self._clean.items() if not name.startswith(MODEL)}
        return arrays.advice(self._given, own, error)

    def call(self, traced: Collection[str], *, raw: bool = False) -> Call:
        """Builds the call that traces the named leaves, and any `Rows`.

        The others are passed as arrays if they can be, or as they were given if ``raw``.
        """
        rest, traced = self._given if raw else self._clean, (*traced, *self._sources)
        held = {name: self._clean[name] for name in traced}
        held |= {
            name: Borrowed.of(x) for name, x in self.data.items() if name in held and self._borrows
        }
        call = Call(
            arrays={name: _to_device(x) for name, x in held.items()},
            names=tuple(self._given),
            fixed=tuple((name, Static(x)) for name, x in rest.items() if name not in traced),
            treedef=self._treedef,
            raw=raw,
            given=self._training,
            enumerates=self.enumerates,
        )
        return call.with_padding_of(self._padded or call)


def signature_of(model: Model) -> inspect.Signature | None:
    """The signature of a model, under any effect handlers, if it has one."""
    if isinstance(model, EncodedModel) and not hasattr(model, "__wrapped__"):
        return _signature_of_instances(type(model))
    try:
        return inspect.signature(model)
    except (TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=64)
def _signature_of_instances(kind: type) -> inspect.Signature:
    return inspect.signature(functools.partial(kind.__call__, None))


def positional_names(model: Model, count: int) -> list[str]:
    """The names of the first ``count`` positional arguments."""
    signature = signature_of(model)
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    named = [p.name for p in signature.parameters.values() if p.kind in kinds] if signature else []
    return [named[i] if i < len(named) else f"args[{i}]" for i in range(count)]


def check_signature(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuses arguments that the model cannot take."""
    signature = signature_of(model)
    if signature is None or (hasattr(model, "__wrapped__") and inspect.isfunction(model)):
        return  # A decorator may supply arguments of its own.
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"The arguments do not fit the model's signature {signature}: {error}. Pass "
            "positional arguments in the model's order, and keywords in `model_kwargs`."
        ) from None


def _leaf_name(path: tuple[Any, ...], positional: list[str]) -> str:
    if path[0].idx == 0:
        return MODEL + jax.tree_util.keystr(path[1:])
    head = positional[path[1].idx] if path[0].idx == 1 else path[1].key
    return head + jax.tree_util.keystr(path[2:])


def is_one_argument(value: Any) -> bool:
    """Whether ``value`` is `Rows`, an iterator, or a list that stands for one array."""
    if not isinstance(value, list) or not value:
        return isinstance(value, Rows | Iterator)
    first = value[0]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(first, int | float | str | np.generic | datetime.date | datetime.timedelta)


def _to_device(leaf: Any) -> Any:
    # A copy, so that a posterior is not changed by later writes to the user's array.
    if isinstance(leaf, jax.Array | Rows):
        return leaf
    array = np.asarray(leaf)
    is_integer, dtype = array.dtype.kind in "iu", jax.dtypes.canonicalize_dtype(array.dtype)
    if is_integer and dtype != array.dtype and np.any(array.astype(dtype) != array):
        array = array.astype(float)  # Such as timestamps, which 32 bits would wrap around.
    return backend.device_copy(array)
