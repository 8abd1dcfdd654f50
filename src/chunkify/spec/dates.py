"""Dates: how one is named, and `Times`, which says which of them a sample gets."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from chunkify.errors import UsageError, check_choice, check_count, shown
from chunkify.spec.times import COUNTER_LIMIT, parse_times

_MOST_DATES = 1000
_PICKS = ("random", "clearest", "even", "consecutive")


def is_counter(time: float) -> bool:
    return 0 <= time < COUNTER_LIMIT


def format_time(time: int) -> str:
    if is_counter(time):
        return str(time)
    return str(np.datetime_as_string(np.datetime64(time, "s"), unit="auto"))


class Date(NamedTuple):
    """One date of one case. It is converted and stored much as a case is."""

    case: str
    time: int
    """In Unix seconds, or a counter."""

    @property
    def name(self) -> str:
        return f"{self.case} at {format_time(self.time)}"


class _Row(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def date(self) -> Date | None: ...


_R = TypeVar("_R", bound=_Row)


def whole_series(rows: Sequence[_R], has_dates: bool) -> list[_R]:
    """Drop the dates whose case is not among the rows, and the cases that have no date left."""
    if not has_dates:
        return list(rows)
    cases = {row.name for row in rows} & {row.date.case for row in rows if row.date}
    return [row for row in rows if (row.date.case if row.date else row.name) in cases]


@dataclass(frozen=True)
class Times:
    """Which of its case's dates each sample gets. They come oldest first.

    Args:
        count: How many. A case with fewer is padded at the end, where `time_mask` is false.
        pick: `"random"` dates; the `"clearest"` in the window; `"even"` steps from the first to the
            last; or `"consecutive"` ones from a random start.
        lead: For a forecast: each target is the one date that lies so many after the sample's last.
        between: Use only the dates from the first up to, and without, the second. Each is text such
            as `"2023-06-01"`, a `datetime`, a counter, or None.

    Example:
        >>> chunkify.Times(3, pick="consecutive", lead=6).count
        3
    """

    count: int
    pick: str = "random"
    _: KW_ONLY
    lead: int | None = None
    between: tuple[Any, Any] = (None, None)

    def __post_init__(self) -> None:
        check_count("count", self.count, _MOST_DATES)
        check_choice("pick", self.pick, _PICKS)
        is_count = isinstance(self.lead, int | np.integer) and self.lead >= 0
        if self.lead is not None and not is_count:
            raise UsageError(f"lead cannot be {shown(self.lead)}. Give a number of dates, from 0.")
        span_of(self)  # It raises if `between` is wrong.


def span_of(times: Times) -> tuple[float, float]:
    """Return the ends of `times.between` in seconds."""
    ends = [times.between] if isinstance(times.between, str) else times.between
    try:
        first, stop = (None if end is None else _seconds(end) for end in ends)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(
            f"between cannot be {shown(times.between)}. Give two dates, either of which may be "
            "None, as in ('2023-01-01', None)."
        ) from None
    return -np.inf if first is None else first, np.inf if stop is None else stop


def _seconds(time: Any) -> int:
    if isinstance(time, int | np.integer) and len(str(time)) != len("20230601"):
        return int(np.int64(time))
    if isinstance(time, str | int | np.integer):
        return parse_times([str(time)])[str(time)]
    date = np.datetime64(time, "s")
    if np.isnat(date):
        raise ValueError(time)
    return int(date.astype(int))
