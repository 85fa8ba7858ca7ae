"""Reading a spectral mixture's components from data, on the host."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, optimize

_MOST_CELLS = 2**20
_MOST_JOINT_COLUMNS = 3  # With more, each column's spectrum is searched by itself.
_FEWEST_CYCLES = 1.5  # Anything slower belongs to the trend.


class Component(NamedTuple):
    """One Gaussian of the spectrum, for inputs that span the unit cube."""

    weight: float
    frequency: np.ndarray
    lengthscale: np.ndarray


class Periodogram:
    """The spectrum over some columns of unevenly spaced inputs, from a fine grid and an FFT."""

    def __init__(self, x: np.ndarray, columns: list[int]) -> None:
        count, width = len(x), len(columns)
        gaps = np.array([np.median(np.diff(np.unique(x[:, column]))) for column in columns])
        if width > 1:
            gaps = np.maximum(gaps, count ** (-1 / width) / 2)
        # Two cells for each gap, on twice the span: there are four frequencies to a gap.
        steps = np.clip(np.round(1 / gaps), 2, _MOST_CELLS ** (1 / width) // 4).astype(int)
        self._shape = tuple(4 * steps)
        cells = np.round(x[:, columns] * 2 * steps).astype(int)
        self._cells = np.ravel_multi_index(tuple(cells.T), self._shape)
        self._kept = np.ix_(*(np.arange(-step, step + 1) for step in steps))
        self.frequencies = np.zeros((*(2 * steps + 1), x.shape[1]))
        for column, index in zip(columns, self._kept, strict=True):
            self.frequencies[..., column] = index / 2
        self.columns = columns

    def power(self, y: np.ndarray) -> np.ndarray:
        """The power at each frequency, summed over the columns of ``y``."""
        size = int(np.prod(self._shape))
        grids = (np.bincount(self._cells, each, size).reshape(self._shape) for each in y.T)
        return sum((abs(np.fft.fftn(grid)[self._kept]) ** 2 for grid in grids), np.array(1e-300))

    def background(self, power: np.ndarray) -> np.ndarray:
        """The power near each frequency, as a geometric mean that a single peak hardly moves."""
        side = (41, 13, 7)[power.ndim - 1]
        return np.exp(ndimage.uniform_filter(np.log(power), side) + np.euler_gamma)

    def peak(self, y: np.ndarray, taken: list[np.ndarray]) -> tuple[float, np.ndarray]:
        """The strongest new line that stands out from its neighbours. Its power is 0 if none."""
        power = self.power(y)
        stands_out = power > (np.log(power.size) + 3) * self.background(power)
        for other in (0, *taken, *(-frequency for frequency in taken)):
            stands_out &= abs(self.frequencies - other).max(axis=-1) >= _FEWEST_CYCLES
        power = np.where(stands_out, power, 0)
        return power.max(), self.frequencies.reshape(power.size, -1)[power.argmax()]


def find_components(x: np.ndarray, y: np.ndarray, count: int) -> list[Component]:
    """The trend, the sharp lines and broad bands for the rest, strongest first.

    ``x`` has shape (rows, columns) and spans the unit cube; ``y`` has shape (rows, outputs).
    """
    width = x.shape[1]
    groups = [list(range(width))] if width <= _MOST_JOINT_COLUMNS else [[i] for i in range(width)]
    periodograms = [Periodogram(x, columns) for columns in groups]
    degree = min(2, len(x) // (5 * width))
    trend = np.hstack([np.ones((len(x), 1)), *((x - 0.5) ** (i + 1) for i in range(degree))])

    lines: list[np.ndarray] = []
    slopes, residual = _fit(trend, y)
    while len(lines) < count and residual.var() > 1e-10 * y.var():
        peaks = [(*each.peak(residual, lines), each.columns) for each in periodograms]
        power, frequency, columns = max(peaks, key=lambda peak: peak[0])
        if not power:
            break
        lines.append(_sharpen(x, residual, frequency, columns))
        slopes, residual = _fit(np.hstack([trend, *(_wave(x, line) for line in lines)]), y)

    span, size = np.ones(width), trend.shape[1]
    parts = [Component(np.mean((trend @ slopes[:size]) ** 2), span / 20 / width, span)]
    for line, pair in zip(lines, slopes[size:].reshape(-1, 2, y.shape[1]), strict=True):
        parts.append(Component(np.mean(pair**2), line, span))
    number = max(count - len(parts), 1)
    if len(periodograms) == 1:
        parts += _bands(periodograms[0], residual, number)
    else:
        parts += _scales(x, residual, number)
    return sorted(parts, key=lambda part: -part.weight)[:count]


def _wave(x: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    angle = 2 * np.pi * x @ frequency
    return np.column_stack([np.cos(angle), np.sin(angle)])


def _fit(features: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    slopes = np.linalg.lstsq(features, y, rcond=1e-4)[0]
    return slopes, y - features @ slopes


def _sharpen(x: np.ndarray, y: np.ndarray, start: np.ndarray, columns: list[int]) -> np.ndarray:
    """The frequency near ``start`` whose wave fits best."""

    def moved(shift: np.ndarray) -> np.ndarray:
        return start + np.bincount(columns, shift, len(start))

    def misfit(shift: np.ndarray) -> float:
        return np.mean(_fit(_wave(x, moved(shift)), y)[1] ** 2) / np.mean(y**2)

    bounds = [(-0.5, 0.5)] * len(columns)
    return moved(optimize.minimize(misfit, np.zeros(len(columns)), bounds=bounds).x)


def _bands(periodogram: Periodogram, residual: np.ndarray, count: int) -> list[Component]:
    """Splits what rises above the noise into shells of frequency, each with half the last's power."""
    power = periodogram.power(residual)
    background = periodogram.background(power)
    floor = np.median(background)
    signal = np.where(background > 3 * floor, power, 0) + floor / 100
    frequencies = periodogram.frequencies.reshape(power.size, -1)
    order = np.argsort(np.linalg.norm(frequencies, axis=1), kind="stable")
    frequencies, signal = frequencies[order], signal.ravel()[order]
    shares = 0.5 ** np.arange(count)
    shares /= shares.sum()
    ends = np.searchsorted(signal.cumsum() / signal.sum(), shares.cumsum())
    total = np.mean(residual**2) * min(signal.sum() / power.sum(), 1)

    bands = []
    for share, start, end in zip(shares, [0, *ends], ends, strict=False):
        rows = slice(min(start, len(signal) - 1), end + 1)
        band, weights = frequencies[rows], signal[rows] / signal[rows].sum()
        # A spectrum is symmetric: fold it along its longest axis.
        axis = np.linalg.eigh(band.T * weights @ band)[1][:, -1]
        band = band * np.where(band @ axis < 0, -1, 1)[:, None]
        mean = weights @ band
        # Wider than the shell, so that neighbouring bands overlap.
        spread = np.sqrt(weights @ (band - mean) ** 2 + (mean / 4) ** 2 + (2 * np.pi) ** -2)
        bands.append(Component(share * total, mean, 1 / (2 * np.pi * spread)))
    return bands


def _scales(x: np.ndarray, residual: np.ndarray, count: int) -> list[Component]:
    """Nearly RBF components around the typical distance, where no spectrum can be resolved."""
    typical = x.std(axis=0) * np.sqrt(x.shape[1])
    factors = np.geomspace(0.5, 2, count + 2)[1:-1]
    weight = np.mean(residual**2) / 2 / count
    return [Component(weight, 0.02 / (typical * f * x.shape[1]), typical * f) for f in factors]
