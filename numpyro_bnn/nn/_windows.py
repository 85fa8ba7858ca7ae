"""Sliding windows over images, for convolution and pooling."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_bnn.core import backend
from numpyro_bnn.nn._arguments import pair

Pair = int | tuple[int, int]
Padding = str | int | tuple[int, int]


@dataclass(frozen=True)
class Windows:
    """The size of a window, its stride, and the padding before and after each image axis."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[tuple[int, int], ...]

    def pad(self, x: jax.Array, fill: float) -> jax.Array:
        return jnp.pad(x, ((0, 0), *self.padding, (0, 0)), constant_values=fill)

    def patches(self, x: jax.Array, fill: float = 0.0) -> jax.Array:
        """Returns shape (rows, output height, output width, window height, window width, channels).

        One gather runs as fast as a slice for each offset, and compiles several times faster.
        """
        x = self.pad(x, fill)
        starts = [
            np.arange(0, length - size + 1, stride, dtype=np.int32)
            for length, size, stride in zip(x.shape[1:3], self.size, self.stride, strict=True)
        ]
        corners = np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1)
        axes = lax.GatherDimensionNumbers(
            offset_dims=(0, 3, 4, 5), collapsed_slice_dims=(), start_index_map=(1, 2)
        )
        sizes = (x.shape[0], *self.size, x.shape[3])
        return lax.gather(x, corners, axes, sizes, mode="promise_in_bounds")


def windows(layer: str, x: jax.Array, size: tuple[int, int], stride: Any, padding: Any) -> Windows:
    """Returns the windows that a layer's arguments describe on the images ``x``."""
    stride = pair("stride", stride)
    if not isinstance(padding, str):
        pads = tuple((pad, pad) for pad in pair("padding", padding, minimum=0))
    elif padding.upper() in ("SAME", "VALID"):
        found = lax.padtype_to_pads(x.shape[1:3], size, stride, padding.upper())
        pads = tuple((int(before), int(after)) for before, after in found)
    else:
        raise ValueError(f"padding must be 'same', 'valid' or a number of pixels; got {padding!r}.")
    if any(x.shape[1 + axis] + sum(pads[axis]) < size[axis] for axis in range(2)):
        raise ValueError(
            f"The {size} window of {layer!r} does not fit x of shape {x.shape}, read as "
            "(rows, height, width, channels). Use larger images, a smaller window or more padding."
        )
    return Windows(size, stride, pads)


def convolve(x: jax.Array, w: jax.Array, over: Windows) -> jax.Array:
    """Cross-correlates images with ``w`` of shape (height, width, inputs, outputs)."""
    dtype = jnp.result_type(x, w)
    x, w = x.astype(dtype), w.astype(dtype)
    if not backend.convolve_by_patches():
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, over.stride, over.padding, dimension_numbers=layout)
    patches = over.patches(x)
    matrix = w.reshape(-1, w.shape[-1])
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:3], w.shape[-1])
