"""The cells of one column, in one form whatever library or type held them."""

import datetime
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np

from numpyro_bnn._src.model.arguments import frames

Kind = Literal["number", "duration", "date", "zoned date", "text"]

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")
_OTHER_DATE = re.compile(
    r"(\d{1,2}[/.-]\d{1,2}[/.-]\d{2}(\d\d)?|\d{4}[/.-]\d{1,2}[/.-]\d{1,2}|(19|20)\d\d-(0[1-9]|1[0-2])$"
    rf"|\d{{1,2}}[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}})([T ].*)?",
    re.IGNORECASE,
)
_FORMATTED = re.compile(r"[-+(]?[$€£¥]? ?[-+]?\d[\d.,' ]*(%|[$€£¥])?\)?")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MISSING = ("", "nan", "NaN", "<NA>", "NaT")  # What a gap becomes when a column is made text.
_TRUTHS = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True)
class Cells:
    """A column as its distinct values, and the place of each row's value among them.

    Attributes:
        values: Python objects, with None for a missing one. A numeric column is just its array.
        codes: The index of each row's value, or None for a numeric column.
        is_categorical: Whether its type says that it holds categories.
    """

    values: Any
    codes: np.ndarray | None = None
    is_categorical: bool = False

    @classmethod
    def of(cls, column: Any) -> "Cells":
        """Reads a vector, or a column of a pandas, Polars or Arrow table."""
        if isinstance(column, np.ndarray):
            if column.dtype.kind in "biufV":
                return cls(column)
            unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(column.dtype.kind)
            return cls._of_objects(column.astype(unit or object).tolist())
        if not frames.is_series(column):  # Such as a column of an Arrow record batch.
            return cls._of_objects(column.to_pylist(), hasattr(column, "dictionary"))
        series = nw.from_native(column, series_only=True)
        if (series.dtype.is_integer() or series.dtype.is_float()) and not series.null_count():
            return cls.of(series.to_numpy())
        objects = np.fromiter(series.to_list(), object, len(series))
        objects[series.is_null().to_numpy().astype(bool)] = None
        return cls._of_objects(objects.tolist(), series.dtype in (nw.Categorical, nw.Enum))

    @classmethod
    def _of_objects(cls, objects: list[Any], is_categorical: bool = False) -> "Cells":
        places: dict[Any, int] = {}
        codes = [places.setdefault(_plain(x), len(places)) for x in objects]
        return cls(list(places), np.array(codes, int), is_categorical)

    def distinct(self) -> "Cells":
        """The same cells with `codes`, even if they are numeric."""
        if self.codes is not None:
            return self
        values, codes = np.unique(self.values, return_inverse=True)
        return Cells([_plain(x) for x in values], codes)

    def by_row(self, each: Any) -> np.ndarray:
        """Spreads one result for each of the `values` over the rows."""
        return np.asarray(each) if self.codes is None else np.asarray(each)[self.codes]

    def first_row(self, place: int) -> int:
        """The first row that has the value at this place."""
        return place if self.codes is None else int(np.argmax(self.codes == place))


def _plain(value: Any) -> Any:
    """A value as a hashable Python object. Every spelling of a missing one is None."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.str[:3]}[us]")
    if isinstance(value, np.float32):
        value = float(str(value))  # So that 0.1 is the same category in either precision.
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip())
        return None if text in _MISSING else text
    if type(value).__name__ == "Period":
        return value.start_time
    if type(value).__name__ == "Interval":
        return str(value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Real | Decimal):
        return None if value != value else value
    is_time = isinstance(value, datetime.date | datetime.timedelta | datetime.time)
    return value if is_time else _Unreadable(repr(value))


@dataclass(frozen=True)
class _Unreadable:
    """A cell that holds, say, a list."""

    text: str

    def __repr__(self) -> str:
        return self.text


def is_unreadable(value: Any) -> bool:
    """Whether a value is no number, text, time or date."""
    return isinstance(value, _Unreadable)


def parse(value: Any) -> tuple[Kind, float]:
    """What a value is, with its number. That of a time is in seconds, and that of text is NaN."""
    try:
        if isinstance(value, str):
            if _ISO_DATE.fullmatch(value):
                return parse(datetime.datetime.fromisoformat(value))
            if "_" not in value:  # Python reads "1_2" as 12.
                return "number", float(_TRUTHS.get(value.casefold(), value))
    except ValueError:
        pass
    if isinstance(value, Real | Decimal):
        return "number", float(value)
    if isinstance(value, datetime.time):
        return "number", 3600 * value.hour + 60 * value.minute + value.second
    if isinstance(value, datetime.timedelta):
        return "duration", value.total_seconds()
    if isinstance(value, datetime.datetime):
        if value.tzinfo is not None:
            return "zoned date", (value - _EPOCH).total_seconds()
        return "date", (value.replace(tzinfo=datetime.UTC) - _EPOCH).total_seconds()
    if isinstance(value, datetime.date):
        return parse(datetime.datetime.combine(value, datetime.time()))
    return "text", np.nan


def looks_like_a_date(value: Any) -> bool:
    """Whether text spells a date in a way that leaves the order of day and month to a guess."""
    return isinstance(value, str) and bool(_OTHER_DATE.fullmatch(value))


def looks_like_a_number(value: Any) -> bool:
    """Whether a value is a number, if only with a currency, a percent sign or any separators."""
    return isinstance(value, Real | Decimal) or bool(_FORMATTED.fullmatch(str(value)))


def as_level(value: Any, folds_case: bool) -> str | None:
    """The name of a category, which is the same for 3, 3.0 and "3"."""
    if value is None:
        return None
    if isinstance(value, Real | Decimal) and float(value).is_integer():
        return str(int(value))  # type: ignore[arg-type]
    text = str(value)
    if re.fullmatch(r"-?\d+\.0", text):
        return text[:-2]
    if text.casefold() in _TRUTHS:
        return str(int(_TRUTHS[text.casefold()]))
    return text.casefold() if folds_case else text
