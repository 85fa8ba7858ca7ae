"""Every choice that depends on the kind of device."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jaxlib
import numpy as np
from threadpoolctl import threadpool_limits

_ALIGNMENT = 64
_BLAS_LOCK, _BLAS_LIMIT, _blas_users = threading.Lock(), contextlib.ExitStack(), 0
_RELEASE = tuple(int(part) for part in jaxlib.__version__.split(".")[:3] if part.isdigit())


def _on_cpu(arguments: Iterable[Any] = ()) -> bool:
    """Whether a program runs on a CPU: where an argument is committed, or else by default."""
    for x in arguments:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            return next(iter(x.devices())).platform == "cpu"
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def options_for(arguments: Iterable[Any], optimize: bool = True) -> tuple[tuple[str, Any], ...]:
    """What XLA is told about a program with these arguments. A cache must have it in its key.

    Without ``optimize`` the program compiles sooner, and runs more slowly.
    """
    if not _on_cpu(arguments):
        return ()
    return tuple((_cpu_options() | ({} if optimize else _unoptimized())).items())


def _cpu_options() -> dict[str, Any]:
    # XLA's own loops stop at 256 bits unless asked. A CPU with narrower vectors ignores this.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if not has_fast_sums():
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    # Higher levels give code that is no faster, and spend seconds on each random generator.
    return options | {"xla_backend_optimization_level": 1}


def _unoptimized() -> dict[str, Any]:
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return options | ({"xla_cpu_use_fusion_emitters": False} if _RELEASE < (0, 11) else {})


def has_fast_sums() -> bool:
    """Whether a CPU may use XLA's library of sums, which is silently wrong before JAX 0.12."""
    return _RELEASE >= (0, 12)


def partitioning(submesh: jax.sharding.Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """The context in which to compile for a submesh. JAX 0.10's Shardy cannot divide Philox."""
    if submesh is None or submesh.size == 1 or _RELEASE >= (0, 11):
        return contextlib.nullcontext()
    from jax._src import config  # The public switch would change every thread's partitioner.

    return config.use_shardy_partitioner(False)


def device_copy(array: np.ndarray) -> jax.Array:
    """A copy on the default device, which later writes to ``array`` leave alone.

    A CPU takes over aligned memory as it is. NumPy asks for huge pages and XLA does not, and from
    those a minibatch's rows come twice as fast.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if not _on_cpu():
        return jax.device_put(array.astype(dtype))
    memory = np.empty(array.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return jax.device_put(copy)


def device_view(array: np.ndarray) -> tuple[jax.Array, int] | None:
    """A flat array on a CPU that shares the memory of ``array``, and where that begins in it.

    A CPU takes only aligned memory, so it begins a few bytes early, within the same page.
    """
    count, odd = divmod(early := array.ctypes.data % _ALIGNMENT, array.itemsize)
    is_usable = array.flags.c_contiguous and array.dtype == jax.dtypes.canonicalize_dtype(
        array.dtype
    )
    if odd or not is_usable or not _on_cpu():
        return None
    interface: dict[str, Any] = {
        "version": 3,
        "shape": (count + array.size,),
        "typestr": array.dtype.str,
    }
    interface["data"] = array.ctypes.data - early, True
    return jax.device_put(
        np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
    ), count


def convolve_by_patches() -> bool:
    """Whether to convolve as patches times a matrix, and to pool in the same layout.

    On a CPU the gradient of ``lax.conv`` is several times slower inside a loop than outside it.
    """
    return _on_cpu()


def recomputes_rows() -> bool:
    """Whether a kernel matrix is worked out one row at a time, which a CPU's cache can hold."""
    return _on_cpu()


def vectorizes_chains() -> bool:
    """Whether ``fit`` runs chains in lockstep. A CPU does better with one on each core."""
    return not _on_cpu()


def runs_at_once() -> int:
    """How many compiled programs to run side by side. A small one keeps only one core busy."""
    if not _on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def one_blas_thread(is_wanted: bool = True) -> Iterator[None]:
    """Keeps LAPACK on the thread that calls it, for as long as any thread is in this context.

    Between small factorisations its other threads spin, and take the cores from the chains.
    """
    global _blas_users
    with _BLAS_LOCK:
        if is_wanted and not _blas_users:
            _BLAS_LIMIT.enter_context(threadpool_limits(1, "blas"))
        _blas_users += is_wanted
    try:
        yield
    finally:
        with _BLAS_LOCK:
            _blas_users -= is_wanted
            if not _blas_users:
                _BLAS_LIMIT.close()


def draws_at_once() -> int:
    """How many posterior draws to push through a model together."""
    return 1 if _on_cpu() else 8


def generator() -> str:
    """The random generator of inner loops. JAX 0.10 cannot compile Philox under ``pmap``."""
    is_mapped = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return "threefry2x32" if is_mapped else "philox4x32"
