"""Standardises inputs and targets by the means and standard deviations of the training data."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# How far from zero a training value may lie after scaling. Normal data stays within it.
_MAX_STANDARDISED = 6.0
# Columns with one range are taken for pixels or indicators, and get one scale, if there are at
# least this many and they are this fraction of all.
_MIN_ALIKE_COLUMNS, _MIN_ALIKE_FRACTION = 8, 0.25
# A mean of more standard deviations than this is subtracted in float64, to keep a column's digits.
_MAX_OFFSET = 100
# Targets are refused if rounding them would move them by more of their standard deviation.
_MAX_ROUNDING = 0.01


class InputScaler(NamedTuple):
    """Standardises features in two steps, so that float32 can hold ones such as timestamps.

    Attributes:
        offset: Subtracted in float64 while encoding. It is zero unless a column's mean is over
            100 times its spread, and a float32 number, so that it survives a move to a device.
        mean: What is left of the mean.
        inverse_std: Zero for a constant column: the data say nothing of its effect or its units.
    """

    offset: np.ndarray
    mean: np.ndarray
    inverse_std: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, is_indicator: Any = False) -> "InputScaler":
        """Returns the scaler of a float64 matrix, in which a missing value is NaN."""
        return cls.of_parts([x], is_indicator)

    @classmethod
    def of_parts(
        cls, parts: Iterable[np.ndarray], is_indicator: Any = False, for_network: bool = False
    ) -> "InputScaler":
        """Returns the scaler of a float64 matrix that comes some rows at a time.

        An indicator is only centred. With ``for_network``, a column that is nearly constant is not
        magnified.
        """
        mean, std, low, high = _moments(parts)
        std = np.where(is_indicator, 0.0, std)
        std = _network_spreads(mean, std, low, high) if for_network else std
        std = np.where(is_indicator, 1.0, std)
        far = (np.abs(mean) > _MAX_OFFSET * std) & (np.abs(mean) < np.finfo(np.float32).max)
        offset = np.where(far, mean, 0.0).astype(np.float32).astype(np.float64)
        return cls(offset, mean - offset, np.divide(1, std, out=np.zeros_like(std), where=std > 0))

    def shift(self, x: Any) -> Any:
        """Subtracts the offset from a float64 matrix or a tracer, and returns JAX's floats.

        A missing value becomes the mean.
        """
        shifted = self._less_offset(x)
        library: Any = jnp if isinstance(shifted, jax.core.Tracer) else np
        return library.where(library.isnan(shifted), self.mean, shifted).astype(shifted.dtype)

    def _less_offset(self, x: Any) -> Any:
        dtype = jnp.result_type(float)
        if isinstance(x, jax.core.Tracer):
            return jnp.asarray(x, dtype) - self.offset
        if not isinstance(self.offset, jax.core.Tracer):
            return (x - np.asarray(self.offset)).astype(dtype)
        # The leading digits cancel exactly, provided that the compiler keeps this order.
        leading = x.astype(dtype)
        return jax.lax.optimization_barrier(leading - self.offset) + (x - leading).astype(dtype)

    def standardise(self, shifted: jax.Array | np.ndarray) -> jax.Array:
        """Returns features of mean zero and variance one."""
        return (jnp.asarray(shifted) - self.mean) * self.inverse_std

    def on_host(self, x: np.ndarray) -> np.ndarray:
        """Both steps for a float64 matrix, in float64."""
        return np.nan_to_num((x - self.offset - self.mean) * self.inverse_std)

    def with_gaps(self, x: Any) -> Any:
        """Both steps for a float64 matrix or a tracer, in which a missing value stays NaN."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (x, self.mean)):
            return self.standardise(self._less_offset(x))
        offset, mean, inverse_std = map(as_stored, self)
        return (x - offset - mean) * inverse_std


def as_stored(leaf: Any) -> Any:
    """A model's leaf as a device or a file would round it, so that all encode data alike."""
    if isinstance(leaf, jax.core.Tracer):
        return leaf
    return np.asarray(leaf, jnp.result_type(float)).astype(np.float64)


class TargetScaler(NamedTuple):
    """The mean and standard deviation of each output; scalars if there is one."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray) -> "TargetScaler":
        """Returns the scaler of a float64 matrix."""
        mean, std, _, _ = _moments([y])
        std = np.where(std > 0, std, np.maximum(1.0, 1e-3 * np.abs(mean)))
        dtype = jnp.result_type(float)
        too_coarse = np.abs(mean) * float(jnp.finfo(dtype).eps) > _MAX_ROUNDING * std
        if too_coarse.any():
            column = int(np.argmax(too_coarse))
            raise ValueError(
                f"y has mean {mean[column]:.6g} and standard deviation {std[column]:.3g} in column "
                f"{column}, which {dtype} cannot resolve. Subtract a constant from y, or call "
                "numpyro.enable_x64()."
            )
        return cls(mean.squeeze(), std.squeeze())

    @classmethod
    def around_zero(cls, y: np.ndarray) -> "TargetScaler":
        """Returns the scaler of one column whose mean is known to be zero. NaN is passed over."""
        known = y[~np.isnan(y)]
        if not known.any():
            raise ValueError("y has no value but zero or NaN, and so no volatility. Give returns.")
        return cls(np.zeros(()), np.asarray(np.sqrt(np.mean(known**2))))


def _network_spreads(
    mean: np.ndarray, std: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """What to divide each column by, so that a rare value does not swamp the others.

    Many columns with one range, such as pixels or indicators, have one unit. They share a spread
    with any column that starts where they do and ends sooner, which is a rare one of their kind.
    """
    spread = np.maximum(std, np.maximum(high - mean, mean - low) / _MAX_STANDARDISED)
    if (common := common_range(low[std > 0], high[std > 0])) is not None:
        start, end = common
        shared = np.sqrt(np.mean(spread[(low == start) & (high == end) & (std > 0)] ** 2))
        spread = np.where((low == start) & (high <= end), shared, spread)
    return np.where(std > 0, spread, 0.0)


def common_range(low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
    """The two ends that many columns share, if there are such."""
    ranges, counts = np.unique(np.stack([low, high], 1), axis=0, return_counts=True)
    is_common = counts.max(initial=0) >= max(_MIN_ALIKE_COLUMNS, _MIN_ALIKE_FRACTION * len(low))
    return ranges[counts.argmax()] if is_common else None


def _moments(parts: Iterable[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Returns each column's mean, spread and ends. A spread that is only rounding error is zero."""
    counts, means, variances, origin = [], [], [], None
    low = high = np.array(np.nan)
    for part in parts:
        low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
        origin = np.nan_to_num(low) if origin is None else origin
        deviations, is_known = part - origin, ~np.isnan(part)
        counts.append(is_known.sum(axis=0))
        count = np.maximum(counts[-1], 1)
        means.append(deviations.sum(axis=0, where=is_known) / count)
        variances.append(np.sum((deviations - means[-1]) ** 2, axis=0, where=is_known) / count)
    weights = np.divide(counts, np.sum(counts, axis=0).clip(min=1))
    offset = np.sum(weights * means, axis=0)
    variance = np.sum(weights * (variances + (means - offset) ** 2), axis=0)
    mean, std = origin + offset, np.sqrt(variance)
    smallest = np.maximum(4 * np.finfo(np.float64).eps * np.abs(mean), jnp.finfo(jnp.float32).tiny)
    return mean, np.where(std > smallest, std, 0.0), np.nan_to_num(low), np.nan_to_num(high)
