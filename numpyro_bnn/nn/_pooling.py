"""Pooling layers. They have no parameters, and so no name."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from numpyro_bnn.nn._arguments import images, pair
from numpyro_bnn.nn._windows import Padding, Pair, Windows, windows


def max_pool(
    x: ArrayLike, window: Pair = 2, *, stride: Pair | None = None, padding: Padding = "valid"
) -> jax.Array:
    """Takes each channel's maximum over each window.

    Args:
        x: Images of shape (rows, height, width, channels).
        window: The window's size, or its (height, width).
        stride: The step between windows. By default they do not overlap.
        padding: ``"valid"``, ``"same"``, or the pixels to add on each side.

    Returns:
        The pooled images.
    """
    x = images("max_pool", x)
    return _pool(x, _pooling_windows("max_pool", x, window, stride, padding), jnp.max, -jnp.inf)


def avg_pool(
    x: ArrayLike, window: Pair = 2, *, stride: Pair | None = None, padding: Padding = "valid"
) -> jax.Array:
    """Takes each channel's mean over each window. Padding does not count toward the mean.

    Args:
        x: Images of shape (rows, height, width, channels).
        window: The window's size, or its (height, width).
        stride: The step between windows. By default they do not overlap.
        padding: ``"valid"``, ``"same"``, or the pixels to add on each side.

    Returns:
        The pooled images.
    """
    x = images("avg_pool", x)
    over = _pooling_windows("avg_pool", x, window, stride, padding)
    pixels = _pool(jnp.ones((1, *x.shape[1:3], 1), x.dtype), over, jnp.sum, 0.0)
    return _pool(x, over, jnp.sum, 0.0) / pixels


def _pooling_windows(
    layer: str, x: jax.Array, window: Pair, stride: Pair | None, padding: Padding
) -> Windows:
    size = pair("window", window)
    over = windows(layer, x, size, size if stride is None else stride, padding)
    if any(max(pads) >= length for pads, length in zip(over.padding, size, strict=True)):
        raise ValueError(
            f"padding {padding!r} would give {layer} windows with no pixel in them. "
            f"Make it smaller than the window, {size}."
        )
    return over


def _pool(x: jax.Array, over: Windows, reduce: Callable[..., jax.Array], fill: float) -> jax.Array:
    if over.stride != over.size:
        return reduce(over.patches(x, fill), axis=(3, 4))
    # Windows that tile the image are a reshape, whose gradient beats that of lax.reduce_window.
    x = over.pad(x, fill)
    height, width = over.size
    down, across = x.shape[1] // height, x.shape[2] // width
    x = x[:, : down * height, : across * width]
    return reduce(x.reshape(len(x), down, height, across, width, x.shape[3]), axis=(2, 4))
