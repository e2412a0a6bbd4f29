"""Times and durations such as 14:30 and 1:00:05, and whether 59:59 counts hours or minutes."""

import re
from collections.abc import Collection, Iterable

_CLOCK = re.compile(
    r"""
    (?P<first> [0-9]{1,2} )
    (?: : (?P<middle> [0-5][0-9] ) )?
    : (?P<last> [0-5][0-9] (?: \.[0-9]+ )? )
    """,
    re.VERBOSE,
)
_DOTTED_TIME = re.compile(r"([01]?[0-9]|2[0-3])\.([0-5][0-9])\.[0-5][0-9]")
_MIN_LATE_HOUR = 6  # From this hour on, h:mm:ss is more likely a time of day than a duration.

# Part of the model file format: a number column stores the clues that its cells gave.
TWO_PARTS = "two_parts"  # 14:30
_OVER_24 = "over_24"  # 59:59
_FRACTION = "fraction"  # 1:23.45
_EARLY = "early"  # 1:00:05
_LATE = "late"  # 14:05:10
_DAYS = "days"  # 40:15:30
THREE_PARTS = frozenset([_EARLY, _LATE, _DAYS])


def parse_clock(text: str, is_minutes: bool = False) -> float | None:
    """Parse a time as seconds, or return None. `is_minutes` reads 14:30 as 14 minutes."""
    parts = _CLOCK.fullmatch(text)
    if not parts:
        return None
    if parts["middle"]:
        return int(parts["first"]) * 3600 + int(parts["middle"]) * 60 + float(parts["last"])
    seconds = int(parts["first"]) * 60 + float(parts["last"])
    return seconds if is_minutes or "." in text else 60 * seconds


def are_dotted_times(texts: Collection[str], is_expected: bool) -> bool:
    """Tell whether all the cells are times such as 18.00.00.

    10.03.24 is a date too. So unless times are expected, over a tenth must be impossible as dates.
    """
    fields = []
    for text in texts:
        if not (parts := _DOTTED_TIME.fullmatch(text)):
            return False
        fields.append(sorted(map(int, parts.groups())))
    n_impossible = sum(not 0 < lower <= 12 or higher > 31 for lower, higher in fields)
    return bool(fields) and (is_expected or 10 * n_impossible > len(fields))


def clock_clues(texts: Iterable[str]) -> dict[str, str]:
    """Find what the cells show about whether 14:30 is hours and minutes, or minutes and seconds.

    The result maps each clue to the first cell that gives it.
    """
    clues: dict[str, str] = {}
    for text in texts:
        if ":" not in text or not (parts := _CLOCK.fullmatch(text)):
            continue
        first = int(parts["first"])
        if parts["middle"]:
            clue = _EARLY if first < _MIN_LATE_HOUR else _LATE
            clues.setdefault(_DAYS if first > 24 else clue, text)
            continue
        clues.setdefault(TWO_PARTS, text)
        if "." in text:
            clues.setdefault(_FRACTION, text)
        elif first > 24:
            clues.setdefault(_OVER_24, text)
    return clues


def counts_minutes(clues: Collection[str]) -> bool | None:
    """Tell whether two-part times are minutes and seconds; None if the clues leave it open."""
    if _FRACTION in clues:
        return True
    if _OVER_24 in clues:
        return None if _DAYS in clues else True
    if _DAYS in clues or (_EARLY in clues and _LATE not in clues):
        return None
    return False
