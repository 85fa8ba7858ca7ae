"""Remembering what a trace of a model has shown, for as long as the model stays the same."""

import zlib
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from numpyro_bnn._src.model.state.closures import is_library_function, is_opaque, parts_of
from numpyro_bnn._src.model.state.settings import Settings

T = TypeVar("T")

_MOST_ENTRIES = 128
_MOST_OBJECTS = 1000  # To watch more would take as long as a trace does.
_PLAIN = (str, bytes, int, float, complex, type(None), np.generic, np.dtype, jax.Array)


class Memo(dict):
    """A cache of bounded size, which neither a copy nor a pickle of its owner keeps."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def recall(self, key: Hashable, find: Callable[[], T]) -> T:
        """The entry of a key, which is found if there is none."""
        if (found := self.get(key, self)) is not self:
            return found
        for old in [x for x in list(self) if not isinstance(x, str)][:-_MOST_ENTRIES]:
            self.pop(old, None)
        return self.setdefault(key, find())

    def keep_traces(self, snapshot: "Snapshot") -> None:
        """Lets `recall_trace` remember, for the model in the state of this snapshot."""
        self["snapshot"] = snapshot

    def recall_trace(self, key: Hashable, find: Callable[[], T]) -> T:
        """As `recall`, for what a trace shows: only after `keep_traces`, and until `clear`."""
        return self.recall(key, find) if "snapshot" in self else find()

    def is_current(self) -> bool:
        """Whether the snapshot of `keep_traces` shows that the model is still the same."""
        return "snapshot" in self and self["snapshot"].is_current()


class Snapshot:
    """The settings of JAX, and the state of all that a model's code could reach."""

    def __init__(self, root: object) -> None:
        self._settings, self._arrays = Settings.current(), list[tuple[np.ndarray, Any]]()
        self._mutable: list[tuple[Any, list[Any]]] = []
        queue, seen = deque([root]), dict[int, Any]()
        while queue and len(seen) < _MOST_OBJECTS and len(queue) < _MOST_OBJECTS:
            if isinstance(value := queue.popleft(), _PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            if is_library_function(value):
                continue
            if isinstance(value, np.ndarray):
                self._arrays.append((value, _checksum(value)))
                continue
            queue.extend(parts := _parts(value))
            if not _is_frozen(value):
                self._mutable.append((value, parts))
        self._is_whole = not queue and not any(map(is_opaque, seen.values()))

    def is_current(self) -> bool:
        """Whether none of that has changed."""

        def is_same(value: Any, old: list[Any]) -> bool:
            new = _parts(value)
            return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))

        return (
            self._is_whole
            and self._settings == Settings.current()
            and all(is_same(*pair) for pair in self._mutable)
            and all(_checksum(array) == old for array, old in self._arrays)
        )


def _parts(value: Any) -> list[Any]:
    if _is_frozen(value) and hasattr(value, "__dict__"):  # Less what it has cached.
        return [type(value), *(getattr(value, x, None) for x in value.__dataclass_fields__)]
    return [*parts_of(value), *(value if type(value) is dict else ())]


def _is_frozen(value: Any) -> bool:
    is_record = getattr(vars(type(value)).get("__dataclass_params__"), "frozen", False)
    return (
        is_record or type(value) in (tuple, frozenset) or isinstance(value, jax.tree_util.PyTreeDef)
    )


def _checksum(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, zlib.crc32(array.tobytes())
