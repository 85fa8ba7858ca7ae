"""Data that is not one array on one device, and is read some rows at a time."""

import hashlib
import itertools
import math
import mmap
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import Mesh
from jax.typing import DTypeLike

from numpyro_bnn._src.options import check_memory
from numpyro_bnn._src.runtime import backend, devices
from numpyro_bnn._src.types import PyTree

LOADED_BYTES = 2**26  # A smaller memory-mapped array is simply read into memory.
BORROWED_BYTES = 2**27  # A smaller array in memory is copied.
PART_BYTES = 2**24
_MAX_ROWS = 2**30  # Two row numbers are added in 32 bits.
_STATIC = {"static": True}
_SAMPLED = np.sort(
    np.random.default_rng(0).random(4096)
)  # Places in a borrowed array, from 0 to 1.
_samples: dict[int, bytes] = {}  # What they held when it was borrowed, by the identity of its leaf.


def _check_now(check: Callable[[], None], x: Any) -> Any:
    check()
    return x


# Runs a check when a program is compiled, unless nothing uses its result. Most programs run the
# model on all its data and use only the priors, so a check while tracing would refuse them too.
_if_used = Primitive("if_used")
_if_used.def_impl(lambda x, check: _check_now(check, x))
_if_used.def_abstract_eval(lambda x, check: x)
mlir.register_lowering(_if_used, lambda _, x, check: [_check_now(check, x)])
batching.defvectorized(_if_used)


@dataclass(frozen=True, eq=False)
class Rows(ABC):
    """An argument of a model, by its first axis. It is a pytree with one leaf.

    Attributes:
        submesh: If set, the rows of a batch are divided among its devices.
    """

    leaf: Any
    shape: tuple[int, ...] = field(metadata=_STATIC)
    dtype: Any = field(metadata=_STATIC)
    submesh: Mesh | None = field(default=None, metadata=_STATIC)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @abstractmethod
    def read(self, rows: np.ndarray) -> np.ndarray:
        """Some rows, on the host."""

    @abstractmethod
    def _gather(self, rows: Any) -> jax.Array:
        """Some rows, in a traced program."""

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        if not any(isinstance(x, jax.core.Tracer) for x in (rows, self.leaf)):
            return jax.device_put(self.read(np.asarray(rows)))
        return self._divided(self._gather(jnp.asarray(rows)))

    def _divided(self, batch: jax.Array) -> jax.Array:
        if self.submesh is None or not batch.ndim:
            return batch
        return jax.lax.with_sharding_constraint(batch, devices.along(self.submesh, devices.ROWS))

    def whole(self) -> jax.Array:
        """All the rows, in a traced program. One that uses them is refused if they do not fit."""
        leaf = _if_used.bind(self.leaf, check=partial(_check_size, self.shape, self.dtype))
        return replace(self, leaf=leaf)[jnp.arange(len(self))]

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> np.ndarray:
        _check_size(self.shape, self.dtype)
        array = np.empty(self.shape, dtype or self.dtype)
        for start, part in parts(self):
            array[start : start + len(part)] = part
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        # Neither a device nor an array's number means anything to another process.
        return Stored.of, (np.asarray(self),)

    def on(self, submesh: Mesh) -> "Rows":
        """The same data, for programs that run on ``submesh``."""
        return replace(self, submesh=submesh)


def _check_size(shape: tuple[int, ...], dtype: DTypeLike) -> None:
    check_memory(
        math.prod(shape) * np.dtype(dtype).itemsize,
        f"All the rows of an argument of shape {shape}",
        "Use a method that takes minibatches, with `batch_size`, or pass fewer rows.",
    )


def narrowed(rows: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Rows in the type that JAX gives them, unless whole numbers would wrap around."""
    cast = rows.astype(dtype, copy=False)
    if rows.dtype.kind in "iu" and cast is not rows and np.any(cast != rows):
        raise ValueError(
            f"An argument has whole numbers that {dtype} cannot hold, such as "
            f"{rows[cast != rows].flat[0]}. Make them floats, or call `numpyro.enable_x64()`."
        )
    return cast


def rows_in_part(array: Any) -> int:
    """How many rows are handled at a time on the host."""
    return max(PART_BYTES // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)


def parts(array: Any) -> Iterator[tuple[int, np.ndarray]]:
    """An array or `Rows` in pieces of bounded size, each with the number of its first row."""
    is_lazy = isinstance(array, Rows) and not isinstance(array, Borrowed)
    count, array = rows_in_part(array), array if is_lazy else np.asarray(array)
    for start in range(0, len(array), count):
        stop = min(start + count, len(array))
        yield start, array.read(np.arange(start, stop)) if is_lazy else array[start:stop]


class View:
    """An array that is worked out when its rows are asked for, for `Stored` to wrap.

    Args:
        length: Its number of rows.
        read: Gives the rows whose numbers are in a vector.
    """

    def __init__(self, length: int, read: Callable[[np.ndarray], np.ndarray]) -> None:
        first = read(np.arange(1))
        self.shape, self.dtype = (length, *first.shape[1:]), first.dtype
        self._read, self._is_x64 = read, jnp.result_type(float).itemsize == 8

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        with jax.enable_x64(self._is_x64):  # The thread that calls back has its own setting.
            return self._read(rows.ravel()).reshape(rows.shape + self.shape[1:])


# A program finds its array by a traced number, so one program serves all arrays of a shape.
_arrays: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Stored(Rows):
    """An array that stays where it is, on disk. A program calls back to the host for each batch.

    Attributes:
        array: Keeps the array alive. It is None while the leaf, its number, is traced.
    """

    array: Any = None

    @classmethod
    def of(cls, array: Any) -> "Stored":
        """Wraps anything with a ``shape``, a ``dtype`` and indexing by an array of rows."""
        if array.shape[0] >= _MAX_ROWS:
            raise ValueError(f"An argument has {array.shape[0]:,} rows; the most is {_MAX_ROWS:,}.")
        known = (number for number, other in list(_arrays.items()) if other is array)
        _arrays[number := next(known, next(_numbers))] = array
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return cls(np.asarray(number, np.int32), tuple(array.shape), dtype, None, array)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.leaf,), (self.shape, self.dtype, self.submesh)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Stored":
        is_known = isinstance(leaves[0], np.ndarray)
        return cls(leaves[0], *static, _arrays.get(int(leaves[0])) if is_known else None)  # type: ignore[call-arg]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return narrowed(np.asarray(_arrays[int(self.leaf)][rows]), self.dtype)

    def subset(self, rows: np.ndarray) -> "Stored":
        """Some of the rows, which stay on disk too."""
        return Stored.of(View(len(rows), lambda chosen: self.read(rows[chosen])))

    def _gather(self, rows: Any) -> jax.Array:
        # In words of 32 bits, since the thread that calls back may lack the 64-bit types.
        is_wide, shape = self.dtype.itemsize == 8, rows.shape + self.shape[1:]
        sent = ((*shape, 2), np.dtype(np.uint32)) if is_wide else (shape, self.dtype)
        found = jax.pure_callback(
            partial(_call_back, self.dtype),
            jax.ShapeDtypeStruct(*sent),
            self.leaf,
            rows.astype(jnp.int32),
            vmap_method="expand_dims",
        )
        if self.submesh is not None:  # One device calls back, and XLA cannot divide from there.
            found = jax.lax.with_sharding_constraint(found, devices.along(self.submesh))
        return jax.lax.bitcast_convert_type(found, self.dtype) if is_wide else found


def _call_back(dtype: np.dtype, number: Any, rows: Any) -> np.ndarray:
    array = _arrays[int(np.asarray(number).flat[0])]
    found = np.ascontiguousarray(array[np.asarray(rows)], dtype)
    return found[..., None].view(np.uint32) if dtype.itemsize == 8 else found


@jax.tree_util.register_pytree_node_class
class Absent(Rows):
    """Data that is not there. A program that uses it is refused with ``message``."""

    message: str

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, message: str, leaf: Any = None
    ) -> None:
        leaf = np.zeros((), np.int32) if leaf is None else leaf
        super().__init__(leaf, tuple(shape), jax.dtypes.canonicalize_dtype(dtype))
        object.__setattr__(self, "message", message)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.leaf,), (self.shape, self.dtype, self.message)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Absent":
        return cls(*static, *leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return Absent, (self.shape, self.dtype, self.message)

    def read(self, rows: np.ndarray) -> np.ndarray:
        raise ValueError(self.message)

    def _gather(self, rows: Any) -> jax.Array:
        zero = _if_used.bind(self.leaf, check=partial(_refuse, self.message))
        return jnp.broadcast_to(zero.astype(self.dtype), rows.shape + self.shape[1:])

    def whole(self) -> jax.Array:
        return self._gather(jax.ShapeDtypeStruct(self.shape[:1], np.int32))

    def on(self, submesh: Mesh) -> "Rows":
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Borrowed(Rows):
    """A user's large array, from which a CPU takes batches where it lies, with no copy.

    Attributes:
        start: Where it begins in its leaf, which is flat.
    """

    start: int = field(default=0, metadata=_STATIC)

    @classmethod
    def of(cls, array: Any) -> Any:
        """The array as it is, unless it is large and can be borrowed."""
        is_large = type(array) is np.ndarray and array.nbytes >= BORROWED_BYTES
        is_plain = is_large and array.dtype.kind in "biuf" and array.size < _MAX_ROWS
        if not is_plain or (view := backend.device_view(array)) is None:
            return array
        borrowed = cls(view[0], array.shape, array.dtype, None, view[1])
        _samples[id(borrowed.leaf)] = borrowed._sample()
        weakref.finalize(borrowed.leaf, _samples.pop, id(borrowed.leaf), None)
        return borrowed

    def _sample(self) -> bytes:
        flat = np.asarray(self).reshape(-1)
        return flat[(_SAMPLED * len(flat)).astype(int)].tobytes()

    @property
    def has_changed(self) -> bool:
        """Whether its owner has written to it, as far as a sample of its entries shows."""
        return id(self.leaf) in _samples and _samples[id(self.leaf)] != self._sample()

    def lost(self, name: str) -> Absent:
        """What stands for the argument of that name once it has changed."""
        message = (
            f"This needs the training rows, but `{name}` has been written to since the fit, which "
            f"shares so large an array. Restore its values, or give `fit` `{name}.copy()`."
        )
        return Absent(self.shape, self.dtype, message)

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> np.ndarray:
        return np.array(np.asarray(self.leaf)[self.start :].reshape(self.shape), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return jax.device_put, (np.asarray(self),)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self)[rows]

    def _gather(self, rows: Any) -> jax.Array:
        width = math.prod(self.shape[1:])
        starts = self.start + width * rows.ravel().astype(jnp.int32)
        found = jax.vmap(lambda x: jax.lax.dynamic_slice_in_dim(self.leaf, x, width))(starts)
        return found.reshape(rows.shape + self.shape[1:])

    def whole(self) -> jax.Array:
        return self.leaf[self.start :].reshape(self.shape)


def _refuse(message: str) -> None:
    raise ValueError(message)


def is_rows(x: Any) -> bool:
    """Whether ``x`` is a `Rows`: for ``is_leaf``."""
    return isinstance(x, Rows)


def is_large_file(array: Any) -> bool:
    """Whether this is a numeric array that maps a file, and is better not read whole."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        return False
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, mmap.mmap) and array.nbytes > LOADED_BYTES and array.ndim > 0


def digest(tree: PyTree) -> str:
    """A digest of the numbers in a pytree, wherever they are held."""
    total = hashlib.blake2b(digest_size=16)
    for leaf in jax.tree.leaves(tree, is_leaf=is_rows):
        if isinstance(leaf, Rows):
            pieces: Any = (part for _, part in parts(leaf))
        elif isinstance(leaf, np.ndarray | np.generic | jax.Array | int | float):
            leaf = devices.to_host(leaf)
            pieces = [] if leaf.dtype.kind == "O" else [leaf]
        else:
            continue
        total.update(f"{leaf.shape}{leaf.dtype}".encode())
        for piece in pieces:
            total.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return total.hexdigest()
