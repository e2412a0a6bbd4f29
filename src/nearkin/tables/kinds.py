"""Recognising what kind each column is, and which to leave out."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.storage.objects import stored
from nearkin.tables.cells import as_numbers, is_missing, number_cells
from nearkin.tables.dates import looks_like_date
from nearkin.tables.frames import Column, Table, as_column, normalize_text

USED_KINDS = ("number", "category", "boolean", "date", "text")
UNUSED_KINDS = ("ignore", "identifier", "constant", "copy")

TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "0"], "false"),
}

IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese put no spaces between words.

_IDEOGRAPH = re.compile(f"[{IDEOGRAPHS}]")
_CODE = re.compile(r"'?0[0-9]+|[0-9]{17,}")
_ID_NAME = re.compile(
    r"(?i:(?:.*[ _.-])?(?:id|uuid|guid)|index|row ?(?:names?|num|number|no)?|no\.?|#|unnamed.*|)"
    r"|.*[a-z](?:Id|ID)"
)
_MAX_INTEGER_CLASSES = 12
_MIN_ROWS_FOR_PATTERN = 20  # With fewer rows, a pattern may be chance.


@stored
class ColumnType(NamedTuple):
    """How a column is read, with anything that the user should hear about it."""

    kind: str
    note: str = ""


def _is_mostly(texts: list[str], counts: NDArray[np.int64], fits: list[bool]) -> bool:
    """Tell whether the distinct cells that do not fit a kind, gaps aside, are mere slips."""
    values = [at for at, text in enumerate(texts) if not is_missing(text)]
    odd = [at for at in values if not fits[at]]
    strays, total, is_varied = counts[odd].sum(), counts[values].sum(), len(values) - len(odd) > 20
    # A rare level such as 3+, or codes such as C536379, have digits; slips seldom do.
    are_words = not any(map(str.isdigit, "".join(texts[at] for at in odd)))
    is_few = strays == 1 or strays <= total / (50 if are_words else 200)
    is_listed = is_varied and (len(odd) <= 3 or (are_words and strays <= total / 10))
    return bool(2 * strays < total and (is_few or is_listed))


def _numeric_column_type(name: str, numbers: NDArray[Any]) -> ColumnType:
    present = numbers[~np.isnan(numbers)]
    values = np.unique(present)
    if len(values) < 2 and len(present) in (0, len(numbers)):
        return ColumnType("constant", "the same in every row" if len(values) else "empty")
    if len(numbers) < _MIN_ROWS_FOR_PATTERN or (values != np.floor(values)).any():
        return ColumnType("number")
    is_named_so, is_unique = _ID_NAME.fullmatch(name), len(values) == len(numbers)
    if is_unique and 0 <= values[0] < _MIN_ROWS_FOR_PATTERN and values[-1] < 1.3 * len(values):
        return ColumnType("identifier", "a row number")
    if is_named_so and is_unique:
        return ColumnType("identifier", "different in every row")
    return ColumnType("category" if is_named_so and name.lower().endswith("id") else "number")


def _string_column_type(texts: list[str], counts: NDArray[np.int64], n_rows: int) -> ColumnType:
    keys = set(map(normalize_text, texts))
    if len(keys) < 2 and counts.sum() in (0, n_rows):
        return ColumnType("constant", "the same in every row" if keys else "empty")
    if {TRUTH.get(key) for key in keys if not is_missing(key)} == {"true", "false"}:
        return ColumnType("boolean")
    words = np.average(
        [len(text.split()) + len(_IDEOGRAPH.findall(text)) / 2 for text in texts], weights=counts
    )
    if (words >= 2.5 and 2 * len(keys) > counts.sum()) or (words >= 4 and len(keys) > 100):
        return ColumnType("text")
    if len(keys) > 0.95 * counts.sum() and len(keys) >= _MIN_ROWS_FOR_PATTERN:
        return ColumnType("identifier", "different in nearly every row")
    return ColumnType("category")


def holds_numbers(column: Column) -> bool:
    """Tell whether a column is meant as numbers: slips aside, and with no codes such as 007."""
    if column.values.dtype != object:
        return column.values.dtype.kind in "fiu"
    texts, inverse = column.cells
    counts, is_code = (
        np.bincount(inverse, minlength=len(texts)),
        [bool(_CODE.fullmatch(text)) for text in texts],
    )
    lengths = {len(text) for text in texts if not is_missing(text)}
    if any(is_code) and (len(lengths) == 1 or counts[is_code].sum() > counts.sum() / 100):
        return False
    return _is_mostly(texts, counts, [number is not None for number in number_cells(column)])


def looks_like_classes(values: Any) -> bool:
    """Tell whether a target holds words, or a few whole numbers."""
    column = as_column(values, "y")
    if column.values.dtype == bool or column.is_categorical or not holds_numbers(column):
        return True
    numbers = as_numbers(column)
    present = numbers[~np.isnan(numbers)]
    distinct = np.unique(present)
    is_few = len(distinct) <= max(2, min(_MAX_INTEGER_CLASSES, len(present) / 3))
    return bool(is_few and (distinct == np.floor(distinct)).all())


def infer_column_type(column: Column) -> ColumnType:
    """Tell a column's kind from its cells, whatever their order."""
    values = column.values
    if column.name.startswith("__index_level_"):
        return ColumnType("identifier", "the index of a data frame")
    if values.dtype.kind == "M":
        is_constant = len(np.unique(values)) < 2
        return (
            ColumnType("constant", "the same in every row") if is_constant else ColumnType("date")
        )
    if values.dtype.kind in "fiu" and not column.is_categorical:
        return _numeric_column_type(column.name, as_numbers(column))
    texts, inverse = column.cells
    counts = np.bincount(inverse, minlength=len(texts))
    is_value = np.array([not is_missing(text) for text in texts], bool)
    if is_value.any() and not column.is_categorical:
        if _is_mostly(texts, counts, list(map(looks_like_date, texts))):
            return (
                ColumnType("date")
                if len(texts) > 1
                else ColumnType("constant", "the same in every row")
            )
        if holds_numbers(column):
            return _numeric_column_type(column.name, as_numbers(column))
    filled = [at for at, text in enumerate(texts) if text and is_value.any()]
    return _string_column_type([texts[at] for at in filled], counts[filled], len(values))


def _keys(column: Column) -> NDArray[np.object_]:
    texts, inverse = column.cells
    return np.array(list(map(normalize_text, texts)), object)[inverse]


def _check_leakage(
    column: Column, reading: ColumnType, target: Column, is_amount: bool
) -> ColumnType:
    """Leave out a copy of the target, and point out a column that is the target in other terms."""
    own: NDArray[Any]
    truth: NDArray[Any]
    if reading.kind == "number" and target.values.dtype.kind in "fiu":
        own, truth = as_numbers(column), as_numbers(target)
    elif reading.kind in ("number", "category", "boolean") and not is_amount:
        own, truth = (
            as_numbers(column) if reading.kind == "number" else _keys(column),
            _keys(target),
        )
    else:
        return reading
    if np.mean(own == truth) >= 0.99:
        return ColumnType("copy", "a copy of the target")
    if is_amount:
        with np.errstate(all="ignore"):
            tells_all = abs(np.corrcoef(as_numbers(column), as_numbers(target))[0, 1]) > 1 - 1e-6
    else:
        n_values, n_classes = len(set(own)), len(target.cells[0])
        tells_all = n_values == n_classes == len(set(zip(own, truth, strict=True)))
    note = "gives the target away; ignore it unless it is known in advance"
    return reading._replace(note=note) if tells_all else reading


def read_kinds(
    table: Table,
    given: Mapping[Any, str] | None,
    target: Column | None = None,
    is_amount: bool = False,
) -> dict[str, ColumnType]:
    """Give every column's reading; `given` overrides some, by name or by position."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"kinds must be a dict from columns to kinds; got {given!r}.")
    chosen = {}
    for name, kind in (given or {}).items():
        if kind not in USED_KINDS + UNUSED_KINDS:
            raise ValueError(
                f"The kind of {name!r} must be one of {', '.join(USED_KINDS)} or ignore; got "
                f"{kind!r}."
            )
        name = f"x{name}" if isinstance(name, int) and table.find(f"x{name}") else name
        is_position = isinstance(name, int) and 0 <= name < len(table.columns)
        chosen[(table.columns[int(name)] if is_position else table.column(str(name))).name] = kind

    readings = {}
    has_target = target is not None and table.shape[0] >= _MIN_ROWS_FOR_PATTERN
    for column in table.columns:
        reading = (
            ColumnType(chosen[column.name]) if column.name in chosen else infer_column_type(column)
        )
        if has_target and target is not None and column.name not in chosen:
            reading = _check_leakage(column, reading, target, is_amount)
        readings[column.name] = reading
    if not any(reading.kind in USED_KINDS for reading in readings.values()):
        for column in table.columns:  # With nothing else to go by, these are meant as data.
            if readings[column.name].kind in ("identifier", "copy") and column.name not in chosen:
                is_number = column.values.dtype != object or None not in number_cells(column)
                readings[column.name] = ColumnType("number" if is_number else "text")
    return readings
