"""Checks of the options that users pass."""

import math
import numbers
import os
from collections.abc import Collection
from typing import Any

import jax
import numpy as np


def check_count(name: str, value: Any, minimum: int = 1, *, optional: bool = False) -> None:
    """Requires an integer of at least ``minimum``."""
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")


def check_positive(name: str, value: Any, *, optional: bool = False) -> None:
    """Requires one positive, finite number. A traced value passes."""
    if (optional and value is None) or isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf" or not 0 < float(array) < math.inf:
        raise ValueError(f"`{name}` must be a positive, finite number, got {value!r}.")


def check_fraction(name: str, value: Any) -> None:
    """Requires a number strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must lie strictly between 0 and 1, got {value!r}.")


def check_decay(name: str, value: Any) -> None:
    """Requires a number from 0 up to, but not including, 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1, got {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Requires one of ``choices``."""
    if value not in tuple(choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"`{name}` must be one of {listed}, got {value!r}.")


def as_key(rng_key: Any) -> jax.Array:
    """Returns a typed key for one key of either of JAX's styles."""
    if isinstance(rng_key, jax.Array | np.ndarray):
        if rng_key.shape == () and jax.dtypes.issubdtype(rng_key.dtype, jax.dtypes.prng_key):
            return rng_key  # type: ignore[return-value]
        if rng_key.shape == (2,) and rng_key.dtype == np.uint32:
            return jax.random.wrap_key_data(jax.numpy.asarray(rng_key))
    got = f"an array of shape {rng_key.shape}" if hasattr(rng_key, "shape") else repr(rng_key)
    raise ValueError(f"`rng_key` must be one JAX key, such as jax.random.key(0), got {got}.")


def check_memory(num_bytes: float, what: str, remedy: str) -> None:
    """Refuses a result that would take more than half of the machine's memory."""
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows has no sysconf.
        total = 16 * 10**9
    if num_bytes > total / 2:
        raise ValueError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB of the {total / 1e9:,.1f} GB "
            f"of memory. {remedy}"
        )
