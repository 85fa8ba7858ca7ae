"""The NumPy arrays that a model closes over.

JAX converts a float64 or int64 array to its own precision once, and finds that copy again by the
array's identity for as long as any traced program holds it. A later trace so misses a change in
place, and after a switch of x64 it fails on the copy's type.
"""

import dis
import functools
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

# Their globals hold no array of the user's, and lead to a great many objects.
_LIBRARIES = sys.stdlib_module_names | {
    *("jax", "jaxlib", "numpy", "scipy", "pandas", "numpyro", "numpyro_bnn"),
    *("flax", "equinox", "optax"),
}
_NAMING = "__module__", "__name__"
_LOOKUPS = {"environ", "getenv", "getattr", "globals", "import_module", "modules"}
_MOST_OBJECTS, _MOST_ITEMS = 5000, 1000  # In all, and of one container.


def forget_stale_copies(root: object) -> None:
    """Makes JAX convert afresh each array under ``root`` whose copy is no longer right."""
    for array in _arrays_under(root):
        if not weakref.getweakrefcount(array):  # JAX refers weakly to each that it has a copy of.
            continue
        closed = jax.make_jaxpr(lambda x=array: x)()
        literals = [getattr(var, "val", None) for var in closed.jaxpr.outvars]
        for copy in (*closed.consts, *literals):
            if isinstance(copy, np.ndarray) and _is_stale(copy, array):
                # `jax.clear_caches` leaves this cache alone. It drops an entry when the copy dies.
                for reference in weakref.getweakrefs(copy):
                    if reference.__callback__ is not None:
                        reference.__callback__(reference)


def _is_stale(copy: np.ndarray, array: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        current = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    return copy.dtype != current.dtype or copy.tobytes() != current.tobytes()


def _arrays_under(root: object) -> Iterator[np.ndarray]:
    """The 64-bit arrays that code could reach from an object, nearest first."""
    queue, seen = deque([root]), dict[int, Any]()
    while queue and len(seen) < _MOST_OBJECTS:
        if id(value := queue.popleft()) in seen:
            continue
        seen[id(value)] = value  # Kept alive, so that no other takes its identity.
        if not isinstance(value, np.ndarray):
            queue.extend(x for x in parts_of(value) if gc.is_tracked(x) or _may_hold_arrays(x))
        elif value.dtype.kind in "iufc" and value.itemsize >= 8 and not np.ma.isMaskedArray(value):
            yield value


def _may_hold_arrays(value: Any) -> bool:
    return isinstance(value, np.ndarray | dict | tuple)


def parts_of(value: Any) -> Iterable[Any]:
    """What the user's code could reach from a value in one step."""
    if isinstance(value, FunctionType):
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return own + _named_by(value)
    if isinstance(value, type):
        return () if _is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, jax.tree_util.PyTreeDef):  # Without JAX's registry of every pytree class.
        return [value.node_data(), *value.children()]
    if isinstance(value, ModuleType | jax.Array):
        return ()
    if type(value) in (list, tuple, dict):
        return itertools.islice(list(value.values()) if type(value) is dict else value, _MOST_ITEMS)
    return gc.get_referents(value)[:_MOST_ITEMS]


def _named_by(function: FunctionType) -> list[Any]:
    """The globals that a function names, and what it names in the user's modules among them."""
    if _is_library(function.__globals__.get("__name__")):
        return []
    names, spaces, found = _names(function.__code__), [function.__globals__], []
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            if not isinstance(value, ModuleType):
                found.append(value)
            elif not _is_library(value.__name__) and all(vars(value) is not x for x in spaces):
                spaces.append(vars(value))
    return found


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)


def is_opaque(value: Any) -> bool:
    """Whether the user's code could reach more through a value than `parts_of` gives."""
    if isinstance(value, ModuleType):
        return not _is_library(value.__name__)
    if not isinstance(value, FunctionType) or _is_library(value.__globals__.get("__name__")):
        return False
    return bool(_names(value.__code__) & _LOOKUPS) or _imports(value.__code__)


def is_library_function(value: Any) -> bool:
    """Whether a value is one that a library defines by name, such as ``jax.nn.relu``."""
    module, name = (getattr(value, x, None) if callable(value) else None for x in _NAMING)
    return _is_library(module) and getattr(sys.modules.get(str(module)), str(name), None) is value


def _imports(code: CodeType) -> bool:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return dis.opmap["IMPORT_NAME"] in code.co_code[::2] or any(map(_imports, inner))


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES
