"""Every choice that depends on the kind of device."""

import jax


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def convolve_by_patches() -> bool:
    """Whether to convolve as patches times a matrix.

    On a CPU the gradient of ``lax.conv`` is several times slower inside a loop than outside it.
    """
    return _on_cpu()


def default_chain_method() -> str:
    """How ``fit`` runs several chains: a CPU gains nothing from running them in lockstep."""
    return "sequential" if _on_cpu() else "vectorized"


def draws_at_once() -> int:
    """How many posterior draws to push through a model together."""
    return 1 if _on_cpu() else 8


def generator() -> str:
    """The random generator of inner loops. JAX 0.10 cannot compile Philox under ``pmap``."""
    is_mapped = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return "threefry2x32" if is_mapped else "philox4x32"
