"""What a model's GPs report about themselves."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.processes.messages import Check, Processes
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Position


@compiled
def _checks(call: Call, position: Position, sizes: Mapping[str, int] | None) -> list[Check]:
    handler = Processes()
    run(call, constraining(position), sizes=sizes, processes=handler)
    return [check for record in handler.earlier + handler.records for check in record.checks]


def checks_at(call: Call, position: Position, sizes: Any = None) -> list[Check]:
    """The checks of every GP at a position that holds the ``param`` sites too."""
    return jax.device_get(_checks(call, position, sizes))


def fatal_error(call: Call, position: Position, sizes: Any = None) -> ModelError | None:
    """The error of the first GP that has no values there, if there is one."""
    for check in checks_at(call, position, sizes):
        if check.is_fatal and np.any(check.value > check.limit):
            return ModelError(f"{check.message} {check.advice}")
    return None
