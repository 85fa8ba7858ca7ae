"""The kinds of column, the features that each gives, and the choice of kind from training data."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.stats import skew

from numpyro_bnn._src.model.arguments.frames import warn
from numpyro_bnn._src.models.tables.cells import (
    Cells,
    Kind,
    as_level,
    is_unreadable,
    looks_like_a_date,
    looks_like_a_number,
    parse,
)

#: The length of each cycle of a date, in seconds.
CYCLES = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400}
_MOST_LEVELS = 128  # Rarer categories than these share one feature.
_FEW_VALUES = 10  # Text with up to so many values may be categories, whatever they look like.
_ALMOST_ALL = 0.9  # Of the rows. With as many categories, a column only names its rows.
_SKEWED = 2.0


@dataclass(frozen=True)
class Number:
    """A column of numbers, booleans or durations.

    Attributes:
        has_gaps: Whether a second feature marks the missing values.
        unit: If it is set, the feature is asinh(x / unit), which evens out a skewed column.
        is_duration: Whether the numbers are the seconds of durations.
    """

    has_gaps: bool = False
    unit: float | None = None
    is_duration: bool = False

    @property
    def _kind(self) -> Kind:
        return "duration" if self.is_duration else "number"

    def __str__(self) -> str:
        return self._kind + ", on a log scale" * bool(self.unit) + ", with gaps" * self.has_gaps

    @property
    def features(self) -> list[str]:
        """What follows the column's name in that of each feature. Only a number has nothing."""
        return ["", " (missing)"][: 1 + self.has_gaps]

    def read(self, cells: Cells, where: str) -> np.ndarray:
        """The features of each row. A missing number is NaN."""
        x = _numbers(cells, self._kind, where)
        x = np.arcsinh(x / self.unit) if self.unit else x
        return np.column_stack([x, np.isnan(x)][: 1 + self.has_gaps])


@dataclass(frozen=True)
class Date:
    """A column of dates: the time itself, and its phase in each of some `CYCLES`.

    Attributes:
        has_zone: Whether the dates have a time zone. They are then read in UTC.
    """

    has_gaps: bool = False
    has_zone: bool = False
    cycles: tuple[str, ...] = ()

    def __str__(self) -> str:
        cycles = f", and the time of {', '.join(self.cycles)}" if self.cycles else ""
        return "date" + " in UTC" * self.has_zone + cycles + ", with gaps" * self.has_gaps

    @property
    def features(self) -> list[str]:
        """As for `Number`."""
        phases = [f" ({wave} of {cycle})" for cycle in self.cycles for wave in ("sin", "cos")]
        return ["", *phases] + [" (missing)"] * self.has_gaps

    def read(self, cells: Cells, where: str) -> np.ndarray:
        """As for `Number`."""
        seconds = _numbers(cells, "zoned date" if self.has_zone else "date", where)
        angles = [2 * np.pi * seconds / CYCLES[cycle] for cycle in self.cycles]
        phases = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([seconds, *phases] + [np.isnan(seconds)] * self.has_gaps)


@dataclass(frozen=True)
class Category:
    """A column of categories, with an indicator for each and one for any that is new.

    No training row has the last indicator, so its weights keep their prior and widen a prediction.

    Attributes:
        levels: The categories that have their own indicator. None stands for a missing value.
        rare: Those that share one.
        folds_case: Whether letter case is ignored.
    """

    levels: tuple[str | None, ...]
    rare: tuple[str | None, ...] = ()
    folds_case: bool = True

    def __str__(self) -> str:
        names = [level or "(missing)" for level in self.levels]
        shown = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        pooled = f"; the {len(self.rare)} rarest are pooled" if self.rare else ""
        return f"{len(names) + len(self.rare)} categories: {shown}{pooled}"

    @property
    def features(self) -> list[str]:
        """As for `Number`."""
        own = [" (missing)" if level is None else f"={level}" for level in self.levels]
        return own + [" (rare)"] * bool(self.rare) + [" (unseen)"]

    def read(self, cells: Cells, where: str) -> np.ndarray:
        """As for `Number`."""
        cells, count = cells.distinct(), len(self.features)
        _refuse_unreadable(cells, where)
        places = {level: i for i, level in enumerate(self.levels)}
        places |= dict.fromkeys(self.rare, len(self.levels))
        # A file may have turned "007" into 7, or a date into text.
        parsed = {level: parse(level.upper()) for level in places if level}
        alike = Counter(parsed.values())
        by_value = {
            x: places[level] for level, x in parsed.items() if x[0] != "text" and alike[x] < 2
        }
        found = cells.by_row(
            [
                places.get(as_level(x, self.folds_case), by_value.get(parse(x), count - 1))
                for x in cells.values
            ]
        )
        if len(found) > _FEW_VALUES and np.all(found == count - 1) and len(cells.values) > 1:
            warn(
                f"{where} has only categories that were not seen in training, such as "
                f"{cells.values[-1]!r}. The model was built with {self}."
            )
        return np.eye(count)[found]


@dataclass(frozen=True)
class Ignored:
    """A column that is empty, or whose text differs in each row."""

    def __str__(self) -> str:
        return "ignored"

    @property
    def features(self) -> list[str]:
        """One feature that is always zero, so that even a table of such columns has one."""
        return [" (ignored)"]

    def read(self, cells: Cells, where: str) -> np.ndarray:
        """As for `Number`."""
        return np.zeros((len(cells.values if cells.codes is None else cells.codes), 1))


Column = Number | Date | Category | Ignored


def _numbers(cells: Cells, kind: Kind, where: str) -> np.ndarray:
    if cells.codes is None and kind == "number":
        return cells.values.astype(np.float64)
    cells = cells.distinct()
    parsed = [(kind, np.nan) if x is None else parse(x) for x in cells.values]
    for place, (own, number) in enumerate(parsed):
        if own != kind and not (own == "number" and np.isnan(number)):
            wanted = {
                "number": "numbers. Give a number",
                "duration": "durations. Give a duration",
                "date": "dates with no time zone. Give such a date, as a date or as 2024-12-31",
                "zoned date": "dates with a time zone. Give such a date",
            }[kind]
            raise ValueError(
                f"{where} has {cells.values[place]!r} in row {cells.first_row(place)}, but the "
                f"model was built with {wanted}, or leave the cell empty."
            )
    return cells.by_row([number for _, number in parsed]).astype(np.float64)


def _refuse_unreadable(cells: Cells, where: str) -> None:
    for place, value in enumerate(cells.values):
        if is_unreadable(value):
            raise ValueError(
                f"{where} has {value!r} in row {cells.first_row(place)}, which is not a real "
                "number, text or a date. Give each cell one of those."
            )


def choose_column(cells: Cells, where: str, has_cycles: bool) -> Column:
    """The kind of a training column, which ``where`` names in any message."""
    if cells.codes is None:
        gaps = np.isnan(_numbers(cells, "number", where))
        return Ignored() if gaps.all() else Number(bool(gaps.any()))
    _refuse_unreadable(cells, where)
    counts = np.bincount(cells.codes)
    parsed = {i: parse(x) for i, x in enumerate(cells.values) if x is not None}
    if not parsed:
        return Ignored()
    rows: Counter[Kind] = Counter()
    for place, (kind, _) in parsed.items():
        rows[kind] += int(counts[place])
    usual = rows.most_common(1)[0][0]
    if cells.is_categorical:
        return _category(cells, where)
    if len(rows) == 1 and usual != "text":
        x = _numbers(cells, usual, where)
        has_gaps = bool(np.isnan(x).any())
        if usual in ("number", "duration"):
            return Ignored() if np.isnan(x).all() else Number(has_gaps, None, usual == "duration")
        return Date(has_gaps, usual == "zoned date", _cycles(x[~np.isnan(x)]) * has_cycles)
    dates = [place for place in parsed if looks_like_a_date(cells.values[place])]
    if 2 * counts[dates].sum() > rows.total():
        raise ValueError(
            f"{where} holds dates as text, such as {cells.values[dates[0]]!r}, in a spelling that "
            "is not ISO 8601. Convert them to dates, as with `pandas.to_datetime` and a `format`."
        )
    if usual != "text":
        odd = next(place for place, (kind, _) in parsed.items() if kind != usual)
        fault = (
            f"{where} is mostly {usual}s, but has {cells.values[odd]!r} in row "
            f"{cells.first_row(odd)}"
        )
        remedy = "Correct or empty such cells, or give the column a categorical type."
        if usual != "number" or len(parsed) > _FEW_VALUES:
            raise ValueError(f"{fault}. {remedy}")
        warn(f"{fault}, so it is read as categories. {remedy}")
    elif len(parsed) > _FEW_VALUES:
        numbers = [place for place in parsed if looks_like_a_number(cells.values[place])]
        if 2 * counts[numbers].sum() > rows.total():
            example = next(cells.values[i] for i in parsed if parsed[i][0] == "text")
            raise ValueError(
                f"{where} is mostly numbers in a format of their own, such as {example!r}. Convert "
                "them to numbers, or give the column a categorical type."
            )
    return _category(cells, where)


def _cycles(seconds: np.ndarray) -> tuple[str, ...]:
    """The cycles that the dates go round, and that are over twice their usual spacing."""
    steps = np.diff(np.unique(seconds))
    if not len(steps):
        return ()
    finest = np.quantile(steps, 0.25, method="lower")
    return tuple(name for name, x in CYCLES.items() if 2 * finest <= x <= np.ptp(seconds))


def _category(cells: Cells, where: str) -> Category | Ignored:
    spellings: dict[str | None, set[Any]] = {}
    for value in cells.values:
        spellings.setdefault(as_level(value, True), set()).add(as_level(value, False))
    alike = next((sorted(own) for own in spellings.values() if len(own) > 1), None)
    folds_case = not (alike and cells.is_categorical)
    if alike and folds_case:
        warn(
            f"{where} has {alike[0]!r} and {alike[1]!r}, which are read as one category. To keep "
            "them apart, give the column a categorical type."
        )
    counts = Counter(cells.by_row([as_level(x, folds_case) or "" for x in cells.values]).tolist())
    known, distinct = counts.total() - counts[""], len(counts) - ("" in counts)
    if distinct > max(_FEW_VALUES, _ALMOST_ALL * known):
        warn(
            f"{where} has a new value in almost every row, as a name or free text does, so it is "
            "ignored. Drop it, or derive numbers or categories from it."
        )
        return Ignored()
    ranked = sorted(counts, key=lambda level: (-counts[level], level))
    levels, rare = (sorted(x) for x in (ranked[:_MOST_LEVELS], ranked[_MOST_LEVELS:]))
    return Category(tuple(x or None for x in levels), tuple(x or None for x in rare), folds_case)


def evened(column: Column, cells: Cells, where: str) -> Column:
    """A numeric column on a log scale, if that takes away most of a strong skew."""
    if not isinstance(column, Number):
        return column
    x = _numbers(cells, column._kind, where)
    x = x[np.isfinite(x)]
    if len(np.unique(x)) <= _FEW_VALUES or np.ptp(x) < np.median(np.abs(x)):
        return column
    # A power of two, so that the folds of one table mostly share their compiled code.
    unit = float(2 ** np.round(np.log2(np.quantile(np.abs(x[x != 0]), 0.25))))
    before, after = abs(skew(x / unit)), abs(skew(np.arcsinh(x / unit)))
    return replace(column, unit=unit) if before > max(_SKEWED, 2 * after) else column
