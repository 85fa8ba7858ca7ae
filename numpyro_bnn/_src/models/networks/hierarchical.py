"""The default network for a table, whose priors have latent scales."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.nn.parameter import filled, sample_shared

# Saved posteriors rely on these numbers, so other values need a new `type` in the file.
# The prior standard deviations of the log scales.
_COLUMN_SPREAD, _NOISE_SPREAD, _LOGIT_SPREAD, _SPREAD = 0.7, 0.5, 1.5, 0.6
# The prior medians of the scales, for inputs of unit variance.
_FIRST, _HIDDEN, _OUTPUT, _SKIP, _WAVES = 2.0, 2.0, 0.3, 0.3, 0.3
_HIDDEN_BIAS, _OUTPUT_BIAS = 2.0, 2.0
_LOGITS, _NOISE = 3.0, 0.07  # Relative to a mean.
_QUIET = 0.1  # The outputs start at this share of their prior's scale.


class Head(NamedTuple):
    """Some outputs that share a scale, such as the means or the noise levels.

    Attributes:
        scale: The prior median of their variation, relative to that of a standardised mean.
        spread: The prior standard deviation of its logarithm.
    """

    size: int
    scale: float = 1.0
    spread: float = 1.0


def logits(size: int) -> Head:
    """Outputs that are log odds."""
    return Head(size, _LOGITS, _LOGIT_SPREAD)


def spreads(size: int) -> Head:
    """Outputs that set the noise. They vary only on good evidence, or they would hide a misfit."""
    return Head(size, _NOISE, _NOISE_SPREAD)


def default_width(rows: int) -> int:
    """The units in each hidden layer. More rows determine more weights."""
    return int(np.clip(16 * round(math.sqrt(rows) / 32), 32, 96))


def hierarchical_mlp(
    x: jax.Array,
    columns: np.ndarray,
    num_plain: int,
    hidden: Sequence[int],
    heads: Sequence[Head],
) -> jax.Array:
    """A SiLU network plus a linear map of its inputs, which is left if the data shows no more.

    Args:
        x: The embedded features.
        columns: The column that each comes from. A column has one scale, on both paths.
        num_plain: How many of the features come before the waves, which have a scale of their own.
        hidden: The sizes of the hidden layers.
        heads: The groups of outputs, each with a scale on each path.
    """
    count, depth = int(columns.max()) + 1, len(hidden)
    of_column = _scale("column", -(_COLUMN_SPREAD**2) / 2, _COLUMN_SPREAD, (count,), ("column",))
    of_waves = _scale("wave", math.log(_WAVES), _SPREAD, (2,), ("path",))
    of_layer = _scale("layer", np.log([_FIRST] + [_HIDDEN] * (depth - 1)), _SPREAD, (depth,))
    medians = np.log(np.outer([_SKIP, _OUTPUT], [head.scale for head in heads])).ravel()
    of_head = _scale(
        "output", medians, np.tile([x.spread for x in heads], 2), medians.shape
    ).reshape(2, -1)
    of_output = of_head[:, np.repeat(range(len(heads)), [head.size for head in heads])]
    is_wave = np.arange(len(columns)) >= num_plain
    of_input = of_column[columns] * jnp.where(is_wave, of_waves[:, None], 1) / math.sqrt(count)

    size, scale = of_output.shape[1], of_input[0][:, None] * of_output[0]
    skip = _weights("net.skip.w", scale.shape, scale, 0.0, "feature")
    h, scale = x, of_input[1][:, None] * of_layer[0]
    for i, width in enumerate(hidden):
        scale = scale if i == 0 else of_layer[i] / math.sqrt(h.shape[1])
        w = _weights(f"net.{i}.w", (h.shape[1], width), scale, 1.0, "feature" if i == 0 else None)
        h = jax.nn.silu(h @ w + _weights(f"net.{i}.b", (width,), _HIDDEN_BIAS, 1.0))
    scale = of_output[1] / math.sqrt(h.shape[1])
    w = _weights(f"net.{depth}.w", (h.shape[1], size), scale, _QUIET)
    return x @ skip + (h @ w + _weights(f"net.{depth}.b", (size,), _OUTPUT_BIAS, 0.0))


def _scale(
    name: str, loc: Any, spread: Any, shape: tuple[int, ...], dims: tuple[str, ...] | None = None
) -> jax.Array:
    fn, start = dist.LogNormal(loc, spread), partial(filled, shape, np.exp(loc))
    return sample_shared(f"net.{name}_scale", fn, shape, init=start, dims=dims)


def _weights(
    name: str, shape: tuple[int, ...], scale: Any, share: float, rows: str | None = None
) -> jax.Array:
    """Normal values, which start at ``share`` of a draw from their prior."""
    layer = name.rpartition(".")[0]
    dims = (rows or f"{layer}.in", f"{layer}.out")[2 - len(shape) :]
    start = partial(_draw, shape, share * scale) if share else partial(filled, shape, 0.0)
    return sample_shared(name, dist.Normal(0.0, scale), shape, init=start, dims=dims)


def _draw(shape: tuple[int, ...], scale: Any, rng_key: jax.Array) -> jax.Array:
    return scale * jax.random.normal(rng_key, shape)
