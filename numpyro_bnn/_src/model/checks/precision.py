"""Arguments whose differences JAX's 32 bits do not keep."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.jaxpr import queries
from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.sites import Inspection

_ROWS = 1000  # That are looked at.
_LARGEST_ERROR = 1e-3  # Over a column's standard deviation.
_MOST_MERGED = 0.05  # The share of a column's distinct values that may become equal.


def warn_of_rounding(data: Mapping[str, Any], inspection: Inspection) -> None:
    """Warns of columns, such as timestamps, that lose their differences in JAX's floats.

    Args:
        data: The arguments, as the host has them.
        inspection: The model on them.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    for name, array in data.items():
        if not isinstance(array, np.ndarray) or name not in inspection.call.arrays:
            continue  # NumPy computes with the others, at their own precision.
        if array.dtype.kind not in "fiu" or array.dtype == dtype or array.itemsize < 4:
            continue
        is_integer = np.issubdtype(inspection.call.arrays[name].dtype, np.integer)
        if not is_integer or queries.becomes_float(inspection.jaxpr, inspection.variables[name]):
            warn_if_rounded(name, array)


def warn_if_rounded(name: str, array: np.ndarray) -> None:
    """The same for one argument, which is known to become floats."""
    if _loses_differences(array, dtype := jax.dtypes.canonicalize_dtype(float)):
        remedy = ", or call `numpyro.enable_x64()`" if dtype == np.float32 else ""
        frames.warn(
            f"`{name}` lies so far from zero that {dtype} rounds away its differences. "
            f"Subtract a constant from it{remedy}."
        )


def _loses_differences(array: np.ndarray, dtype: Any) -> bool:
    spaced = array[:: len(array) // _ROWS + 1]
    columns = spaced.reshape(len(spaced), -1).astype(float)
    columns = columns[:, np.isfinite(columns).any(axis=0)]
    with np.errstate(all="ignore"):
        error = np.nanmax(np.abs(columns - columns.astype(dtype)), axis=0, initial=0)
        spread, size = np.nanstd(columns, axis=0), np.nanmax(np.abs(columns), axis=0, initial=0)
    if np.any((error > _LARGEST_ERROR * spread) & (spread > 1e-12 * size)):
        return True
    if not np.any(size * np.finfo(dtype).eps > 2):
        return False
    # Times may span years and still lie a second apart.
    first = array[:_ROWS].reshape(min(len(array), _ROWS), -1)
    large = [np.unique(x) for x in first.T if np.abs(x).max() * np.finfo(dtype).eps > 2]
    return any(len(np.unique(x.astype(dtype))) < (1 - _MOST_MERGED) * len(x) for x in large)
