"""Reads which times are those of an event, and not censored."""

from typing import Any

import jax
import numpy as np


def read_events(event: Any) -> Any:
    """A checked vector of booleans."""
    if isinstance(event, jax.core.Tracer):
        return event.reshape(len(event)) != 0
    values = np.asarray(event)
    if np.ma.is_masked(event):
        values = np.where(np.ma.getmaskarray(event), np.array(None), values)
    if not values.ndim or values.size != len(values):
        raise ValueError(f"event must have one entry for each row, but has shape {values.shape}.")
    for row, value in enumerate(values.ravel().tolist()):
        if not isinstance(value, int | float | np.bool_ | np.number) or value not in (0, 1):
            raise ValueError(
                f"event has {value!r} in row {row}. Give true or 1 where the event was seen, and "
                "false or 0 where the time is censored."
            )
    return values.ravel().astype(bool)
