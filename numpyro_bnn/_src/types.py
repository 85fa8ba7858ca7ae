"""Type aliases."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

#: An array on the host or on a device, or one that is being traced.
Array: TypeAlias = jax.Array | np.ndarray
#: Arrays in any nesting of containers that JAX knows.
PyTree: TypeAlias = Any

Model: TypeAlias = Callable[..., Any]
Temper: TypeAlias = Literal["likelihood", "posterior"]
Kind: TypeAlias = Literal["mcmc", "variational", "laplace", "point", "swag", "ensemble", "other"]

#: What NumPyro sends to its handlers for a site, and those of one run by name.
Message: TypeAlias = dict[str, Any]
Trace: TypeAlias = dict[str, Message]

#: Unconstrained values by site name.
Position: TypeAlias = dict[str, Any]

#: Row indices by the name of a subsampled plate, or by ``""`` for the model's arguments.
#: None stands for all the data. A step of training with noise has its key under `KEY`.
Batch: TypeAlias = dict[str, jax.Array] | None
KEY = "<key>"
