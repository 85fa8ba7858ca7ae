"""``jax.jit`` for functions whose arguments mix arrays with anything else."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

# A compiled function keeps its model alive, and with it any data that the model closes over.
_PROGRAMS_KEPT = 24


class Static:
    """Holds a value that is compared by equality if it is hashable, and else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = (type(value), value)
        except TypeError:
            self._key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def is_numeric(leaf: Any) -> bool:
    """Whether a pytree leaf can be traced. Python integers are taken for sizes, and are not."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | float)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Computes real numbers even while an outer ``pmap`` or ``scan`` is being traced."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def compiled(fn: Callable[P, R]) -> Callable[P, R]:
    """Compiles ``fn``, tracing arrays and floats and holding every other leaf static."""

    @functools.lru_cache(maxsize=_PROGRAMS_KEPT)
    def program(treedef: Any, statics: tuple[Static | None, ...]) -> Callable[..., R]:
        def call(arrays: list[Any]) -> R:
            rest = iter(arrays)
            leaves = [next(rest) if static is None else static.value for static in statics]
            args, kwargs = treedef.unflatten(leaves)
            return fn(*args, **kwargs)

        call.__name__ = fn.__name__
        return jax.jit(call)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, treedef = jax.tree.flatten((args, kwargs))
        statics = tuple(None if is_numeric(leaf) else Static(leaf) for leaf in leaves)
        return program(treedef, statics)([leaf for leaf in leaves if is_numeric(leaf)])

    return wrapper
