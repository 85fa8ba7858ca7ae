"""A document of JSON values and arrays, in one safetensors file with checksums."""

import hashlib
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from numpyro_bnn._src.runtime import sources
from numpyro_bnn._src.runtime.files import replacing

#: A part of a document: a JSON value, with arrays among its leaves. One that is read from a file
#: may have any type until `values.typed` has checked it.
Node: TypeAlias = Any
FilePath: TypeAlias = str | os.PathLike[str]

FORMAT, VERSION = "numpyro_bnn.posterior", 2
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
LARGE_BYTES = 2**28  # A larger tensor is never held whole in memory.
_MAX_DEPTH = 100  # A deeper document is refused before it can reach Python's limit on recursion.
_MAX_HEADER_BYTES = 10**8  # The limit of safetensors.


class Malformed(ValueError):
    """A document does not follow the format."""


def require(condition: object, fault: str) -> None:
    """Raises `Malformed` unless the condition holds."""
    if not condition:
        raise Malformed(fault)


def is_storable(dtype: object) -> bool:
    """Whether a tensor can have this type, in either byte order."""
    return isinstance(dtype, np.dtype) and _native(dtype) in CODES


def _native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder()


def write(path: FilePath, document: dict[str, Node], version: int = 1) -> None:
    """Writes the file atomically. Equal arrays are stored once."""
    tensors: dict[str, np.ndarray] = {}
    by_digest: dict[str, str] = {}

    def pack(node: Node, name: str) -> Node:
        if isinstance(node, dict):
            return {key: pack(x, f"{name}.{key}".lstrip(".")) for key, x in node.items()}
        if isinstance(node, list | tuple):
            return [pack(x, f"{name}.{i}") for i, x in enumerate(node)]
        if not isinstance(node, np.ndarray | np.generic | jax.Array | sources.Rows):
            return node
        if not is_storable(node.dtype):
            raise ValueError(f"`{name}` is an array of {node.dtype}, which a file cannot hold.")
        array = _contiguous(node, temporary.parent)
        name = by_digest.setdefault(_digest(array), name)
        tensors.setdefault(name, array)
        return {"tensor": name}

    with replacing(path) as temporary:
        packed = pack(document, "")
        packed["checksums"] = [{"name": name, "sha256": x} for x, name in by_digest.items()]
        text = json.dumps(packed, allow_nan=False, separators=(",", ":"))
        metadata = {"format": FORMAT, "version": str(version), "document": text}
        metadata["sha256"] = hashlib.sha256(text.encode()).hexdigest()
        try:
            safetensors.numpy.save_file(tensors, temporary, metadata)
            with safetensors.safe_open(temporary, "np"):
                pass  # A file that cannot be opened must not replace one that can.
        except safetensors.SafetensorError as error:
            raise OSError(f"{os.fspath(path)!r} was not written: {error}") from error


def read(path: FilePath) -> dict[str, Node]:
    """The checked document of a file, with its arrays in place."""
    with open(path, "rb") as file:
        metadata, layout = _header(path, file)
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            return read(path)  # It has been saved again, and the header may be the new file's.
        _check_version(path, metadata)
        text = metadata.get("document", "")
        if hashlib.sha256(text.encode()).hexdigest() != metadata.get("sha256"):
            raise _damaged(path, "its header does not match its checksum")
        try:
            packed = json.loads(text)
        except RecursionError:
            raise Malformed("it is nested too deeply") from None
        checksums = {entry["name"]: entry["sha256"] for entry in packed.pop("checksums")}
        if set(checksums) != set(layout):
            raise _damaged(path, "its tensors are not those that its header lists")
        tensors = {name: _tensor(file, *place) for name, place in layout.items()}
    for name, array in tensors.items():
        if _digest(array) != checksums[name]:
            raise _damaged(path, f"the tensor {name!r} does not match its checksum")
    return _unpack(packed, tensors, _MAX_DEPTH)


def _contiguous(source: Any, folder: Path) -> np.ndarray:
    """An array or `Rows` as one run of bytes. If that takes a large copy, it is made on disk."""
    dtype = _native(source.dtype)
    pieces: Any
    if isinstance(source, sources.Rows):
        pieces = (part for _, part in sources.parts(source))
    elif (source := np.asarray(source)).nbytes <= LARGE_BYTES:
        return np.asarray(source, dtype, order="C")
    elif source.flags.c_contiguous and source.dtype == dtype:
        return source
    else:
        pieces = np.nditer(source, ["external_loop", "buffered"], order="C", buffersize=2**18)
    with tempfile.TemporaryFile(dir=folder) as file:  # The map outlives it.
        for piece in pieces:
            file.write(_bytes(np.ascontiguousarray(piece, dtype)))
        file.flush()
        return np.memmap(file, dtype, "r", shape=source.shape)


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{CODES[array.dtype]}[{','.join(map(str, array.shape))}]".encode())
    digest.update(_bytes(array))
    return digest.hexdigest()


def _damaged(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"{os.fspath(path)!r} is damaged: {cause}. Copy or save it again.")


def _header(
    path: FilePath, file: BinaryIO
) -> tuple[dict[str, str], dict[str, tuple[int, np.dtype, tuple[int, ...]]]]:
    """The metadata, and each tensor's offset, type and shape."""
    start, size = file.read(9), os.fstat(file.fileno()).st_size
    offset, layout = 8 + int.from_bytes(start[:8], "little"), {}
    if size < 9:
        raise _damaged(path, f"it is truncated, with only {size} bytes")
    if start[8:] != b"{":
        raise ValueError(f"{os.fspath(path)!r} is not a safetensors file. Pass one from `save`.")
    if offset > min(size, _MAX_HEADER_BYTES):
        cause = "it is truncated, or " * (offset <= _MAX_HEADER_BYTES)
        raise _damaged(path, f"{cause}its header claims {offset:,} bytes of {size:,}")
    try:
        with safetensors.safe_open(path, "np") as opened:
            metadata = opened.metadata() or {}
            parts = {name: opened.get_slice(name) for name in opened.offset_keys()}
            found = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in parts.items()}
    except safetensors.SafetensorError as error:
        is_cut = "incomplete" in str(error).lower()
        cause = "it is truncated, or its header claims other sizes than it has"
        raise _damaged(path, cause if is_cut else f"its header is invalid ({error})") from None
    for name, (code, shape) in found.items():
        if code in DTYPES:  # Any other is refused later, once the format is known.
            layout[name] = offset, DTYPES[code], shape
            offset += DTYPES[code].itemsize * math.prod(shape)
    return metadata, layout


def _check_version(path: FilePath, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{os.fspath(path)!r} is a safetensors file, but not a posterior. Pass one from `save`."
        )
    version = metadata.get("version", "")
    if version.isascii() and version.isdigit() and int(version[:9]) > VERSION:
        raise ValueError(
            f"{os.fspath(path)!r} has the newer format {version[:9]}, and this release reads up to "
            f"version {VERSION}. Upgrade numpyro_bnn."
        )
    if version not in map(str, range(1, VERSION + 1)):
        raise _damaged(path, f"its format has the unknown version {version[:20]!r}")


def _tensor(file: BinaryIO, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    if count * dtype.itemsize > LARGE_BYTES:
        return np.memmap(file, dtype, "r", offset, shape)
    file.seek(offset)
    return np.fromfile(file, np.uint8, count * dtype.itemsize).view(dtype).reshape(shape)


def _unpack(node: Node, tensors: dict[str, np.ndarray], depth: int) -> Node:
    require(depth, "it is nested too deeply")
    if isinstance(node, list):
        return [_unpack(x, tensors, depth - 1) for x in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return tensors[node["tensor"]]
    return {key: _unpack(x, tensors, depth - 1) for key, x in node.items()}
