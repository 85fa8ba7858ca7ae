"""``jax.jit`` for functions whose arguments mix arrays with anything else."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from numpyro_bnn._src.runtime import backend, devices
from numpyro_bnn._src.runtime.convolutions import with_channels_last

P = ParamSpec("P")
R = TypeVar("R")

# A compiled function keeps its model alive, and with it any data that the model closes over.
_PROGRAMS_KEPT = 24
_FEW_NUMBERS = 200_000


class Static:
    """Holds a value that is compared by equality if it is hashable, and else by identity.

    A NumPy array is copied, and compared by its contents.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key: tuple[Any, ...]
        if type(value) is np.ndarray:
            self.value = value = value.copy()
            self._key = (value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest())
            return
        try:
            hash(value)
            self._key = (type(value), value)
        except TypeError:
            self._key = (type(value), id(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (self.value,)  # An identity means nothing to a copy.

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def is_numeric(leaf: Any) -> bool:
    """Whether a pytree leaf can be traced. Python integers are taken for sizes, and are not."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc" or leaf.dtype == jnp.bfloat16
    return isinstance(leaf, jax.Array | float)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Computes real numbers even while an outer ``pmap`` or ``scan`` is being traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        if not jax.sharding.get_abstract_mesh().empty:  # Setting it needlessly would cost compiles.
            stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
        yield


def _is_traced() -> bool:
    """Whether this runs inside a transformation, where ``jit`` takes no compiler options."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


class _Programs:
    """The compiled versions of one function."""

    def __init__(self, fn: Callable[..., Any], optimize: bool = True) -> None:
        @functools.lru_cache(maxsize=_PROGRAMS_KEPT)
        def program(
            treedef: Any, statics: tuple[Static | None, ...], submesh: Any, options: Any
        ) -> Any:
            def call(arrays: list[Any]) -> Any:
                rest = iter(arrays)
                leaves = [next(rest) if static is None else static.value for static in statics]
                args, kwargs = treedef.unflatten(leaves)
                return fn(*args, **kwargs)

            call.__name__ = fn.__name__
            settings: dict[str, Any] = {}
            if options:  # Only a CPU has any.
                settings["compiler_options"] = dict(options)
            if submesh is not None:
                settings["out_shardings"] = devices.along(submesh)
            outermost = with_channels_last(call) if options else call
            return jax.jit(call), jax.jit(outermost, **settings) if settings else None

        self._program, self._optimize = program, optimize

    def find(self, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """The jitted function for these arguments, and the one list that it takes."""
        leaves, treedef = jax.tree.flatten((args, kwargs))
        statics = tuple(None if is_numeric(leaf) else Static(leaf) for leaf in leaves)
        options = backend.options_for(leaves, self._optimize)
        plain, outermost = self._program(treedef, statics, devices.submesh_of(leaves), options)
        program = plain if outermost is None or _is_traced() else outermost
        return program, [leaf for leaf in leaves if is_numeric(leaf)]


def compiled(fn: Callable[P, R], *, optimize: bool = True) -> Callable[P, R]:
    """Compiles ``fn``, tracing arrays and floats and holding every other leaf static.

    If its data is divided among devices, each process gets the whole result as ordinary arrays.
    Turn ``optimize`` off for a long program that runs once, and briefly.
    """
    programs = _Programs(fn, optimize)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        program, arrays = programs.find(args, kwargs)
        if (submesh := devices.submesh_of(arrays)) is None or _is_traced():
            return program(arrays)
        with backend.partitioning(submesh):
            return devices.local(program(arrays))

    return wrapper


def compiled_for_one_run(fn: Callable[P, R]) -> Callable[P, R]:
    """As `compiled`, for a program that seldom runs, and so is not worth optimising if it is small.

    Its size is that of the arrays that it takes, and of the ``layout`` of any argument.
    """
    brief, long = compiled(fn, optimize=False), compiled(fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        sized = [
            *jax.tree.leaves((args, kwargs)),
            *(getattr(x, "layout", 0) for x in args if not is_numeric(x)),
        ]
        is_small = sum(getattr(x, "size", 0) for x in sized) <= _FEW_NUMBERS
        return (brief if is_small else long)(*args, **kwargs)

    return wrapper


def prepared(fn: Callable[P, R]) -> Callable[P, Callable[[], R]]:
    """As `compiled`, but a call only compiles, and returns a job that any thread may run.

    Tracing must stay on the caller's thread, since JAX has settings for each thread.
    """
    programs = _Programs(fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Callable[[], R]:
        program, arrays = programs.find(args, kwargs)
        with backend.partitioning(devices.submesh_of(arrays)):
            executable = program.lower(arrays).compile()
        is_x64 = jnp.result_type(float).itemsize == 8

        def job() -> R:
            with jax.enable_x64(is_x64):
                return jax.block_until_ready(executable(arrays))

        return job

    return wrapper
