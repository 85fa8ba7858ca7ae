"""``jax.jit`` for functions whose arguments mix arrays with anything else."""

import contextlib
import contextvars
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state, jaxprs_in_params
from numpyro.distributions import Distribution

from numpyro_bnn._src.runtime import backend, devices
from numpyro_bnn._src.runtime.rewrites import rewritten_for_cpu

P = ParamSpec("P")
R = TypeVar("R")

# A compiled function keeps its model alive, and with it any data that the model closes over.
_PROGRAMS_KEPT = 24
_BRIEF = 2e7  # Operations on single numbers. Unoptimised, they take about a tenth of a second.
_TURNS = 100  # A guess at those of a `while` loop.
_COSTS = {"random_bits": 50, "random_split": 50, "random_gamma": 1000, "erf_inv": 30, "lgamma": 30}
_is_brief = contextvars.ContextVar("is_brief", default=False)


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


@jax.tree_util.register_static
class _Result(Static):
    """What a traced function gives back as it is."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InOrder:
    """The leaves of a pytree, in an order that is the same in every process.

    NumPyro orders a distribution's by their names' hashes, so JAX's cache would miss a program.
    """

    leaves: list[Any]
    form: Static = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "InOrder":
        """Flattens a pytree."""
        leaves, treedef = jax.tree.flatten(tree)
        order = _order(treedef)
        return cls([leaves[i] for i in order], Static((treedef, tuple(np.argsort(order).tolist()))))

    def tree(self) -> Any:
        """The pytree again."""
        treedef, places = self.form.value
        return treedef.unflatten([self.leaves[i] for i in places])


def _order(treedef: Any, start: int = 0) -> list[int]:
    if (node := treedef.node_data()) is None:
        return [start]
    children = treedef.children()
    starts = itertools.accumulate((child.num_leaves for child in children), initial=start)
    parts = list(map(_order, children, starts))
    if issubclass(node[0], Distribution) and len(
        names := node[0].gather_pytree_data_fields()
    ) == len(parts):
        parts = [part for _, part in sorted(zip(names, parts, strict=True))]
    return [i for part in parts for i in part]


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


def _operations(jaxpr: Jaxpr) -> float:
    """Roughly how many a run takes in code that XLA generates, which matrix products are not."""
    total = 0.0
    for eqn in jaxpr.eqns:
        name, sizes = eqn.primitive.name, (getattr(x.aval, "size", 0) for x in eqn.outvars)
        turns = eqn.params["length"] if name == "scan" else _TURNS if name == "while" else 1
        inner = sum(map(_operations, jaxprs_in_params(eqn.params)))
        total += turns * inner or max(sizes, default=0) * _COSTS.get(name, 1)
    return total


class _Programs:
    """The compiled versions of one function."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        @functools.lru_cache(maxsize=_PROGRAMS_KEPT)
        def program(treedef: Any, statics: tuple[Static | None, ...]) -> _Program:
            places = [i for i in _order(treedef) if statics[i] is None]

            def call(arrays: list[Any]) -> InOrder:
                given = dict(zip(places, arrays, strict=True))
                leaves = [given[i] if x is None else x.value for i, x in enumerate(statics)]
                args, kwargs = treedef.unflatten(leaves)
                return InOrder.of(fn(*args, **kwargs))

            call.__name__ = fn.__name__
            return _Program(call, places)

        self._program = program

    def find(self, args: Any, kwargs: Any) -> tuple["_Program", list[Any]]:
        """The program for these arguments, and the one list that it takes."""
        leaves, treedef = jax.tree.flatten((args, kwargs))
        statics = tuple(None if is_numeric(leaf) else Static(leaf) for leaf in leaves)
        program = self._program(treedef, statics)
        return program, [leaves[i] for i in program.places]


class _Program:
    """A function of a list of arrays, which is traced once however it is then compiled."""

    def __init__(self, call: Callable[[list[Any]], InOrder], places: list[int]) -> None:
        self.places = places  # Of those arrays, among the leaves of the arguments.
        self.nested, self._outermost = jax.jit(call), dict[Any, Any]()
        self._call, self._is_brief = call, dict[Hashable, bool]()

    def is_brief(self, arrays: list[Any]) -> bool:
        """Whether a run without optimisation ends sooner than the optimisation would."""
        if (key := signature(arrays)) not in self._is_brief:
            self._is_brief[key] = _operations(self.nested.trace(arrays).jaxpr.jaxpr) <= _BRIEF
        return self._is_brief[key]

    def outermost(self, arrays: list[Any], optimize: bool = True) -> Any:
        """The jitted function with its compiler's options."""
        key = submesh, options = devices.submesh_of(arrays), backend.options_for(arrays, optimize)
        if key not in self._outermost:
            settings: dict[str, Any] = {"compiler_options": dict(options)} if options else {}
            if submesh is not None:
                settings["out_shardings"] = devices.along(submesh)
            call = rewritten_for_cpu(self._call) if options else self._call  # Only a CPU has any.
            self._outermost[key] = jax.jit(call, **settings)
        return self._outermost[key]


@contextlib.contextmanager
def briefly() -> Iterator[None]:
    """Compiles each short program without optimisation, for work that runs it only a few times."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


def compiled(fn: Callable[P, R]) -> Callable[P, R]:
    """Compiles ``fn``, tracing arrays and floats and holding every other leaf static.

    If its data is divided among devices, each process gets the whole result as ordinary arrays.
    """
    programs = _Programs(fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        program, arrays = programs.find(args, kwargs)
        if _is_traced():
            return program.nested(arrays).tree()
        run = program.outermost(arrays, not (_is_brief.get() and program.is_brief(arrays)))
        if (submesh := devices.submesh_of(arrays)) is None:
            return run(arrays).tree()
        with backend.partitioning(submesh):
            return devices.local(run(arrays)).tree()

    return wrapper


def compiled_for_one_run(fn: Callable[P, R]) -> Callable[P, R]:
    """As `compiled`, and always called `briefly`."""
    return briefly()(compiled(fn))


def signature(tree: Any) -> Hashable:
    """All of a pytree that a compiled function of it depends on."""
    leaves, treedef = jax.tree.flatten(tree)
    kinds = (
        (np.shape(x), getattr(x, "dtype", None), getattr(x, "weak_type", False))
        if is_numeric(x)
        else Static(x)
        for x in leaves
    )
    return treedef, *kinds


def of_shapes(fn: Callable[P, R]) -> Callable[P, R]:
    """Runs ``fn`` on abstract arrays, once for each shape. Its result must hold no arrays."""

    @functools.wraps(fn)
    def held(*args: P.args, **kwargs: P.kwargs) -> _Result:
        return _Result(fn(*args, **kwargs))

    programs = _Programs(held)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        program, arrays = programs.find(args, kwargs)
        return program.nested.trace(arrays).out_tree.unflatten([]).tree().value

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
            executable = program.outermost(arrays).lower(arrays).compile()
        is_x64 = jnp.result_type(float).itemsize == 8

        def job() -> R:
            with jax.enable_x64(is_x64):
                return jax.block_until_ready(executable(arrays)).tree()

        return job

    return wrapper
