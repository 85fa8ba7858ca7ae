"""What all GP sites share: argument checks, hints for inference and numerical checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from numpyro_bnn._src.gp.cholesky import MAX_JITTER, Factor
from numpyro_bnn._src.gp.kernels import Kernel
from numpyro_bnn._src.model.processes.messages import Check, Kind
from numpyro_bnn._src.model.tracing import EVERY_PLATE
from numpyro_bnn._src.options import check_count

_USE_FLOAT64 = "call `numpyro.enable_x64()`"

# The limits above which `diagnose` reports that rounding has changed a GP.
_JITTER_LIMIT = 1e-3  # Jitter, as a fraction of the kernel's variance.
_NOISE_RATIO_LIMIT = 1.1  # The noise's scale with jitter, over its scale without.
_ROUNDING_LIMIT = 0.05  # The function's change when an input is rounded, in standard deviations.
# Subtracting a constant helps only an input that is this many times its column's range from zero.
_OFFSET_RANGES = 10


def as_rows(name: str, argument: str, x: ArrayLike) -> Any:
    """``x`` with at least two axes, rows first. Data from the host stays a float64 NumPy array."""
    x = x if isinstance(x, jax.Array) else np.asarray(x, float)
    if x.ndim == 0 or len(x) == 0:
        raise ValueError(f"`{argument}` of the GP {name!r} has no rows: its shape is {x.shape}.")
    return x[:, None] if x.ndim == 1 else x


def check_features(x: jax.Array, inputs: jax.Array) -> None:
    """Refuses new inputs whose rows are unlike those that a GP is conditioned on."""
    if x.shape[1:] != inputs.shape[1:]:
        raise ValueError(
            f"The GP was given inputs with rows of shape {x.shape[1:]}, but it is conditioned "
            f"on rows of shape {inputs.shape[1:]}. Pass the same features."
        )


def output_shape(num_outputs: int | None) -> tuple[int, ...]:
    """The shape of one row's value."""
    check_count("num_outputs", num_outputs, optional=True)
    return () if num_outputs is None else (num_outputs,)


def broadcast_argument(
    name: str, argument: str, value: ArrayLike, shape: tuple[int, ...]
) -> jax.Array:
    """Broadcasts ``value`` to ``shape``, or raises an error that names the argument."""
    value = jnp.asarray(value, float)
    if value.ndim > len(shape) or any(
        own not in (1, size) for own, size in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"`{argument}` of the GP {name!r} has shape {value.shape}, which does not broadcast to "
            f"{shape}."
        )
    return jnp.broadcast_to(value, shape)


def hints(kind: Kind) -> dict[str, Any]:
    """The ``infer`` of a GP's sample site. One draw serves every element of a plate around it."""
    return {"process": kind, "block_plates": EVERY_PLATE}


def sample_whitened(name: str, kind: Kind, shape: tuple[int, ...]) -> jax.Array:
    """The GP's standard normal latent site."""
    fn = dist.Normal().expand(shape).to_event(len(shape))
    value = numpyro.sample(f"{name}.whitened", fn, infer=hints(kind))
    if jnp.shape(value) != shape:
        raise ValueError(
            f"Site '{name}.whitened' has a value of shape {jnp.shape(value)}, but the GP needs "
            f"{shape}. To predict at new inputs, use `Posterior.predict`."
        )
    return jnp.asarray(value)


def factor_checks(name: str, factor: Factor, noise: jax.Array | None = None) -> tuple[Check, ...]:
    """Whether the factor exists, and whether its jitter counts beside the noise or the kernel."""
    failed = Check(
        jnp.isnan(factor.root[-1, -1]),
        "singular_kernel",
        0,
        f"The kernel matrix of the GP {name!r} is not finite, or not positive definite even with "
        f"a jitter of {MAX_JITTER:g} times its variance.",
        f"Check the kernel and its hyperparameters, standardise the inputs, or {_USE_FLOAT64}.",
        is_fatal=True,
    )
    if not isinstance(failed.value, jax.core.Tracer) and failed.value:
        raise ValueError(f"{failed.message} {failed.advice}")
    jitter = Check(
        jnp.where(factor.added.max() > 0, factor.jitter, 0.0),
        "jitter",
        _JITTER_LIMIT,
        f"The GP {name!r} needs a jitter of {{:.2g}} times its variance, which acts as noise.",
        f"Use a rougher kernel, or {_USE_FLOAT64}.",
    )
    if noise is None:
        return failed, jitter
    raised = Check(
        jnp.sqrt(1 + jnp.max(factor.added / jnp.maximum(noise, jnp.finfo(noise.dtype).tiny))),
        "noise_raised",
        _NOISE_RATIO_LIMIT,
        f"Jitter makes the noise of the GP {name!r} {{:.3g}} times as large as `noise_scale`.",
        f"Centre the targets or give the GP a `mean`; for so little noise, {_USE_FLOAT64}.",
    )
    return failed, jitter, raised


def resolution_check(name: str, kernel: Kernel, x: jax.Array) -> Check:
    """How far the function moves, in its own standard deviations, when an input is rounded."""
    is_float, x = isinstance(x, jax.Array) and x.dtype.kind == "f", jnp.asarray(x, float)
    row = x[jnp.argmax(jnp.abs(x).reshape(len(x), -1).max(axis=1))]
    is_rounded = is_float & (jnp.abs(row) > _OFFSET_RANGES * jnp.ptp(x, axis=0))
    pair = kernel(jnp.stack([row, row * (1 + is_rounded * jnp.finfo(x.dtype).eps)]))
    return Check(
        jnp.sqrt(jnp.abs(2 - 4 * pair[0, 1] / (jnp.trace(pair) + 1e-30)) * (jnp.trace(pair) > 0)),
        "inputs_too_coarse",
        _ROUNDING_LIMIT,
        f"Rounding the inputs of the GP {name!r} moves it by {{:.2g}} of its standard deviation.",
        f"Subtract a constant from the inputs before they reach the model, or {_USE_FLOAT64}.",
    )
