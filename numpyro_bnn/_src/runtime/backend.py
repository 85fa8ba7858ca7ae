"""Every choice that depends on the kind of device."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import jax
import jaxlib
import numpy as np

_ALIGNMENT = 64
_UNOPTIMIZED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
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
    return tuple((_cpu_options() | ({} if optimize else _UNOPTIMIZED)).items())


def _cpu_options() -> dict[str, Any]:
    # XLA's own loops stop at 256 bits unless asked. A CPU with narrower vectors ignores this.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if _RELEASE < (0, 12):  # The library's sums are silently wrong there.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if _RELEASE < (0, 11):  # The older code generator compiles much sooner, to code as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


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


def draws_at_once() -> int:
    """How many posterior draws to push through a model together."""
    return 1 if _on_cpu() else 8


def generator() -> str:
    """The random generator of inner loops. JAX 0.10 cannot compile Philox under ``pmap``."""
    is_mapped = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return "threefry2x32" if is_mapped else "philox4x32"
