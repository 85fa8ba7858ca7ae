"""Python's plain values and the places in a pytree, as parts of a document."""

import math
from typing import Any, TypeVar

import jax
import numpy as np

from numpyro_bnn._src.runtime import sources
from numpyro_bnn._src.storage.container import CODES, DTYPES, Malformed, Node, is_storable, require

T = TypeVar("T")
Place = tuple[int | str, ...]

_MAX_DEPTH = 20  # Of nested containers, so that the document stays within its own limit on depth.
_MAX_ITEMS = 10**6  # Of one container, since the size of the header is limited.


class Unstorable(Exception):
    """A value that the format has no form for. The message describes it."""


def encode(value: Any, depth: int = _MAX_DEPTH) -> Node:
    """A value's node. A subclass of a plain type is refused, since it would not come back."""
    kind = type(value)
    if isinstance(value, np.str_):
        return str(value)
    if value is None or kind in (bool, str) or (kind is int and value.bit_length() < 4096):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"type": "float", "value": repr(value)}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value)
    if isinstance(value, sources.Borrowed):
        return _encode_array(np.asarray(value))
    if isinstance(value, sources.Rows):
        return _encode_rows(value)
    if kind not in (list, tuple, dict):
        raise Unstorable(f"a {kind.__name__}")
    if not depth or len(value) > _MAX_ITEMS:
        raise Unstorable(f"a {kind.__name__} that is too {'long' if depth else 'deeply nested'}")
    if kind is dict:
        pairs = [[encode(key, depth - 1), encode(x, depth - 1)] for key, x in value.items()]
        return {"type": "dict", "items": pairs}
    items = [encode(x, depth - 1) for x in value]
    return items if kind is list else {"type": "tuple", "items": items}


def _encode_array(value: Any) -> Node:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise Unstorable("a random key")
    if np.ma.isMaskedArray(value):
        raise Unstorable("a masked array")
    is_text = value.dtype == object and all(type(x) is str and x[-1:] != "\0" for x in value.flat)
    if is_text or value.dtype.kind == "U":
        text = np.asarray(value, str)
        width = max(text.dtype.itemsize // 4, 1)
        points = np.asarray(text, f"U{width}").ravel().view(np.uint32).reshape(*text.shape, width)
        return {"type": "strings", "code_points": points, "objects": is_text}
    if not is_storable(value.dtype):
        raise Unstorable(f"an array of {value.dtype}")
    return {"type": "scalar", "value": value} if isinstance(value, np.generic) else value


def _encode_rows(rows: sources.Rows) -> Node:
    if rows.dtype not in CODES:
        raise Unstorable(f"an array of {rows.dtype}")
    if isinstance(rows, sources.Absent):
        return {"type": "left_out", "shape": list(rows.shape), "dtype": CODES[rows.dtype]}
    mapped = rows.array if isinstance(rows, sources.Stored) else None
    is_direct = isinstance(mapped, np.ndarray) and is_storable(mapped.dtype)
    return {"type": "on_disk", "value": mapped if is_direct else rows}


def decode(node: Node) -> Any:
    """The inverse of `encode`, with arrays on the host."""
    if isinstance(node, list):
        return [decode(x) for x in node]
    if not isinstance(node, dict):
        return in_memory(node)
    match node["type"]:
        case "float":
            return {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}[node["value"]]
        case "scalar":
            return typed(node["value"], np.ndarray).reshape(())[()]
        case "strings":
            points = typed(node["code_points"], np.ndarray)
            require(points.dtype == np.uint32 and np.all(points < 0x110000), "it has bad strings")
            text = in_memory(points).view(f"U{points.shape[-1]}")[..., 0]
            return text.astype(object) if typed(node["objects"], bool) else text
        case "on_disk":
            return typed(node["value"], np.ndarray)
        case "left_out":
            require((size := shape(node["shape"])) and size[0], "it has data with no rows")
            return sources.Absent(size, widened(np.zeros(0, DTYPES[node["dtype"]])).dtype, "")
        case "tuple":
            return tuple(decode(typed(node["items"], list)))
        case "dict":
            return {decode(key): decode(x) for key, x in node["items"]}
    raise unknown(node["type"])


def unknown(tag: Node) -> Malformed:
    """The error for a tag that this release does not have."""
    return Malformed(f"it has a part of the unknown type {str(tag)[:40]!r}")


def typed(node: Node, kind: type[T]) -> T:
    """A node that must be of a type. A boolean is not an integer."""
    is_right = type(node) is kind or (kind is np.ndarray and isinstance(node, kind))
    require(is_right, f"it has a {type(node).__name__} in the place of a {kind.__name__}")
    return node


def names(node: Node) -> tuple[str, ...]:
    """A node that must list distinct strings."""
    found = tuple(typed(name, str) for name in typed(node, list))
    require(len(set(found)) == len(found), "it lists a name twice")
    return found


def shape(node: Node) -> tuple[int, ...]:
    """A node that must be the shape of an array that could exist."""
    found = tuple(typed(size, int) for size in typed(node, list)[:65])
    is_sane = len(found) <= 64 and all(0 <= size < 2**48 for size in found)
    require(is_sane and math.prod(found) < 2**48, "it claims an absurd shape")
    return found


def number(node: Node) -> float:
    """A node that must be a finite number."""
    require(type(node) in (int, float) and math.isfinite(node), "it lacks a finite number")
    return float(node)


def widened(array: Any) -> Any:
    """A float32 array in the precision that JAX now has. One that is on disk stays as it is."""
    is_narrow = type(array) is np.ndarray and array.dtype == np.float32
    return array.astype(jax.dtypes.canonicalize_dtype(float), copy=False) if is_narrow else array


def in_memory(array: Any) -> Any:
    """An array that no longer maps the file."""
    return np.array(array) if isinstance(array, np.memmap) else array


def floats(node: Node) -> Any:
    """A node that must be an array of numbers, `widened`."""
    require(typed(node, np.ndarray).dtype != bool, "it has booleans in the place of numbers")
    return widened(node)


def place_of(path: tuple[Any, ...]) -> Place:
    """A path in a pytree as keys, indices and attributes' names, which any JAX would agree on."""
    steps = (next(getattr(k, a) for a in ("key", "idx", "name") if hasattr(k, a)) for k in path)
    return tuple(step if type(step) in (int, str) else str(step) for step in steps)


def place(node: Node) -> Place:
    """A node that must be a `Place`."""
    return tuple(x if type(x) is int else typed(x, str) for x in typed(node, list))
