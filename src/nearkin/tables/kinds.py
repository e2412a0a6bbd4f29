"""Inferring the kind of each column, and which columns to leave out."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER
from nearkin._utils.messages import option
from nearkin._utils.threads import run_each
from nearkin.storage.objects import stored
from nearkin.tables.cells import (
    as_numbers,
    has_dotted_times,
    is_missing,
    is_number,
    locate_text,
    number_spellings,
    parse_numbers,
)
from nearkin.tables.conversion import as_column
from nearkin.tables.dates import (
    could_be_date,
    count_compact_dates,
    looks_like_date,
    split_iso_dates,
)
from nearkin.tables.months import are_short_months, are_year_spans, holds_numbered_months
from nearkin.tables.table import (
    Column,
    Table,
    cached_per_column,
    name_words,
    normalize_text,
    to_text,
)
from nearkin.tables.vectors import as_vectors, could_be_vector, holds_vectors

USED_KINDS = ("number", "category", "boolean", "date", "text", "vector")
UNUSED_KINDS = ("ignore", "identifier", "constant", "copy")

# Part of the model file format: the values are the stored levels of a boolean column.
BOOLEAN_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "0"], "false"),
}

# Chinese and Japanese put no spaces between words, so each of these characters is a token.
# Part of the model file format, through the token pattern.
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"

IDEOGRAPH = re.compile(f"[{IDEOGRAPHS}]")
_CODE = re.compile(r"'?0[0-9]+|[0-9]{17,}")
_ID_NAME = re.compile(
    r"(?i:(?:.*[ _.-])?(?:id|uuid|guid)|index|row ?(?:names?|num|number|no)?|no\.?|#|unnamed.*|)"
    r"|.*[a-z](?:Id|ID)"
)
# A column with such a name is no row number, even if it counts 1, 2, 3 down the table.
_QUANTITY_NAME = re.compile(
    r"(?i)(?<![a-z])(?:age|rank|dose|size|time|hour|day|week|month|quarter|year|period)s?(?![a-z])"
)
# These two match the words of a name, in lower case and with single spaces.
_KEY_WORDS = re.compile(
    r"(?:.* )?(?:id|uuid|guid|ssn|isbn|iban|sku|e ?mail|(?:tele)?phone)|id .*"
    r"|(?:.* )?(?:account|customer|client|user|member|patient|student|employee|order|invoice|serial"
    r"|ticket|phone) ?(?:id|key|no|nr|num|number)"
)
_CODE_WORDS = re.compile(r"(?:.* )?(?:zip ?5?|(?:zip|post|postal) ?code|postal|plz|fips|code)")
_DATE_NAME = re.compile(r"(?i)date|datum|day|birth|(?<![a-z])(?:dob|dt)(?![a-z])")
_MAX_INTEGER_CLASSES = 12  # Enough for months and for ratings from 0 to 10.
_MIN_ROWS_FOR_PATTERN = 20  # With fewer rows, a pattern may be chance.
_SAMPLE_SIZES = (500, 10_000)  # The second is for a column with many missing values.
_MIN_SAMPLE_CELLS = 100  # The error bound of `_is_ruled_out` rests on this.
_MIN_THREADED_ROWS = 100_000  # Shorter columns are too quick to be worth threads.


@stored
class ColumnType(NamedTuple):
    """A column's kind, and a note for the user."""

    kind: str
    note: str = ""


_CONSTANT = ColumnType("constant", "the same in every row")
_EMPTY = ColumnType("constant", "empty")


def _is_mostly(texts: list[str], counts: NDArray[np.int64], matches: list[bool]) -> bool:
    """Tell whether the cells that do not match a kind are few enough to be typos.

    The arguments have one entry for each distinct cell. Missing values are ignored.
    """
    present = [at for at, text in enumerate(texts) if not is_missing(text)]
    mismatched = [at for at in present if not matches[at]]
    n_present = counts[present].sum()
    n_mismatched = counts[mismatched].sum()
    # A rare level such as 3+, or codes such as C536379, have digits; typos seldom do.
    are_words = not any(map(str.isdigit, "".join(texts[at] for at in mismatched)))
    are_rare = n_mismatched == 1 or n_mismatched <= n_present / (50 if are_words else 200)
    # Among many distinct matches, a few repeated cells are placeholders such as "unknown".
    are_placeholders = len(present) - len(mismatched) > 20 and (
        len(mismatched) <= 3 or (are_words and n_mismatched <= n_present / 10)
    )
    return bool(2 * n_mismatched < n_present and (are_rare or are_placeholders))


@cached_per_column
def _sample(column: Column) -> list[str]:
    """Draw random non-missing cells from a long column of text. A short column gives none."""
    if column.arrow is None:
        return []
    generator = np.random.default_rng(0)
    for size in _SAMPLE_SIZES:
        rows = np.unique(generator.integers(column.n_rows, size=size))
        values = generator.permutation(column.arrow[rows].to_numpy())
        texts = [text for value in values if not is_missing(text := to_text(value).strip())]
        if len(texts) >= _MIN_SAMPLE_CELLS:
            break
    return texts


def _is_ruled_out(column: Column, matches: Callable[[str], bool]) -> bool:
    """Tell whether a sample shows that a kind cannot match most cells, which saves parsing them.

    If half of the cells do match, the chance that so few in the sample do is below 1e-17.
    """
    sample = _sample(column)[:_MIN_SAMPLE_CELLS]
    return len(sample) == _MIN_SAMPLE_CELLS and sum(map(matches, sample)) < len(sample) / 10


def _are_distinct(numbers: NDArray[Any]) -> bool:
    ordered = np.sort(numbers)
    return bool((ordered[1:] != ordered[:-1]).all())


def _numeric_column_type(name: str, numbers: NDArray[Any]) -> ColumnType:
    least = np.fmin.reduce(numbers, initial=np.inf)
    most = np.fmax.reduce(numbers, initial=-np.inf)
    has_gaps = bool(np.isnan(numbers).any())
    if least > most:
        return _EMPTY
    if least == most and not has_gaps:
        return _CONSTANT
    has_id_name = _ID_NAME.fullmatch(name)
    is_row_number = (
        0 <= least < _MIN_ROWS_FOR_PATTERN
        and most < 1.3 * len(numbers)
        and not _QUANTITY_NAME.search(name)
        and bool((numbers[1:] > numbers[:-1]).all())
    )
    if len(numbers) < _MIN_ROWS_FOR_PATTERN or not (has_id_name or is_row_number):
        return ColumnType("number")
    if least % 1 or (numbers > np.floor(numbers)).any():
        return ColumnType("number")
    if is_row_number:
        return ColumnType("identifier", "a row number")
    if not has_gaps and most - least >= len(numbers) - 1 and _are_distinct(numbers):
        return ColumnType("identifier", "different in every row")
    return ColumnType("category" if name.lower().endswith("id") else "number")


def _holds_compact_dates(column: Column) -> bool:
    """Tell whether numbers such as 20241231 are dates.

    All must be valid dates. Two distinct ones are enough if the column's name suggests a date.
    """
    if _DATE_NAME.search(column.name):
        return count_compact_dates(column) > 1
    is_id = _ID_NAME.fullmatch(column.name)
    return not is_id and count_compact_dates(column) >= _MIN_ROWS_FOR_PATTERN


def _count_words(text: str) -> float:
    return len(text.split()) + len(IDEOGRAPH.findall(text)) / 2


def _type_by_words(n_filled: int, n_keys: int, n_words: float) -> ColumnType:
    """Tell text, identifiers and categories apart, by the counts over the non-empty cells."""
    mean_words = n_words / n_filled
    if (mean_words >= 2.5 and 2 * n_keys > n_filled) or (mean_words >= 4 and n_keys > 100):
        return ColumnType("text")
    if n_keys > 0.95 * n_filled and n_keys >= _MIN_ROWS_FOR_PATTERN:
        return ColumnType("identifier", "different in nearly every row")
    return ColumnType("category")


def _has_many_keys(column: Column) -> bool:
    """Tell from a sample, by the Chao1 estimator, whether over 2% of the cells are distinct."""
    counts = list(Counter(map(normalize_text, _sample(column))).values())
    n_singles = counts.count(1)
    estimate = len(counts) + n_singles * (n_singles - 1) / (2 * counts.count(2) + 2)
    return len(counts) >= _MIN_SAMPLE_CELLS and estimate > column.n_rows / 50


def _string_column_type(column: Column) -> ColumnType:
    # A column of many distinct cells is neither constant nor boolean, so it is counted in bulk.
    if column.arrow is not None and _has_many_keys(column):
        n_filled, n_words, min_keys = column.arrow.count_words(normalize_text, _count_words)
        column_type = _type_by_words(n_filled, min_keys, n_words)
        if column_type == _type_by_words(n_filled, n_filled, n_words):
            return column_type
        return _type_by_words(n_filled, column.arrow.count_keys(normalize_text), n_words)
    all_texts, inverse = column.cells
    if all(map(is_missing, all_texts)):
        return _EMPTY
    texts = [text for text in all_texts if text]
    counts = np.bincount(inverse)[[bool(text) for text in all_texts]]
    keys = set(map(normalize_text, texts))
    if len(texts if column.is_categorical else keys) < 2 and counts.sum() == column.n_rows:
        return _CONSTANT
    if {BOOLEAN_WORDS.get(key) for key in keys if not is_missing(key)} == {"true", "false"}:
        return ColumnType("boolean")
    n_words = float(np.dot(list(map(_count_words, texts)), counts))
    return _type_by_words(int(counts.sum()), len(keys), n_words)


def holds_numbers(column: Column) -> bool:
    """Tell whether a column holds numbers, allowing a few typos but not codes such as 007."""
    if column.dtype != object:
        return column.dtype.kind in "fiu"
    if _is_ruled_out(column, is_number):
        return False
    spellings = number_spellings(column)
    examples = spellings.examples
    counts = spellings.counts
    texts, _ = examples.cells
    is_code = [bool(_CODE.fullmatch(text)) for text in texts]
    lengths = {len(text) for text in texts if not is_missing(text)}
    if any(is_code) and (len(lengths) == 1 or counts[is_code].sum() > counts.sum() / 100):
        return False
    numbers = parse_numbers(examples)
    if None in numbers and examples is not column:  # Typos are judged by the distinct cells.
        texts, inverse = column.cells
        counts = np.bincount(inverse)
        numbers = parse_numbers(column)
    return _is_mostly(texts, counts, [number is not None for number in numbers])


def _date_column_type(column: Column) -> ColumnType | None:
    """Return the type of a column of text, if it holds dates, or times that look like them."""
    if _is_ruled_out(column, could_be_date):
        return None
    if split := split_iso_dates(column):
        dates, others = split
        present = dates[~np.isnat(dates)] if others.n_rows else dates
        are_all_dates = all(is_missing(text) or looks_like_date(text) for text in others.cells[0])
        if are_all_dates and (present != present[:1]).any():
            return ColumnType("date")
    texts, inverse = column.cells
    counts = np.bincount(inverse, minlength=len(texts))
    if any(map(looks_like_date, texts)) and has_dotted_times(column):
        return ColumnType("number") if len(texts) > 1 else _CONSTANT
    is_date = could_be_date if are_short_months(texts) else looks_like_date
    if are_year_spans(texts) or not _is_mostly(texts, counts, list(map(is_date, texts))):
        return None
    return ColumnType("date") if len(texts) > 1 else _CONSTANT


def _vector_column_type(column: Column) -> ColumnType | None:
    """Return the type of a column, if it holds vectors."""
    if _is_ruled_out(column, could_be_vector):
        return None
    if not holds_vectors(column):
        return None
    matrix = as_vectors(column)
    if np.isnan(matrix[:, 0]).all():
        return _EMPTY
    return _CONSTANT if (matrix == matrix[0]).all() else ColumnType("vector")


def looks_like_classes(values: Any) -> bool:
    """Tell whether a target holds class labels: text, or a few distinct integers."""
    column = as_column(values, "y")
    if column.dtype == bool or column.is_categorical or not holds_numbers(column):
        return True
    numbers = as_numbers(column)
    present = numbers[~np.isnan(numbers)]
    distinct = np.unique(present)
    is_few = len(distinct) <= max(2, min(_MAX_INTEGER_CLASSES, len(present) / 3))
    return bool(is_few and (distinct == np.floor(distinct)).all())


@cached_per_column
def infer_column_type(column: Column) -> ColumnType:
    """Infer a column's type from its name and cells. Only a row number depends on their order."""
    if column.is_identifier:
        return ColumnType("identifier", "the names of the rows")
    if column.name.startswith("__index_level_"):
        return ColumnType("identifier", "the index of a data frame")
    if column.dtype.kind == "M":
        return ColumnType("date") if len(np.unique(column.values)) > 1 else _CONSTANT
    if column.is_categorical or column.dtype.kind == "b":
        by_cells = _string_column_type(column)
        # The levels of a scale may be phrases, such as "neither agree nor disagree".
        return ColumnType("category") if column.order and by_cells.kind == "text" else by_cells
    if column.dtype == object:
        column_type = _vector_column_type(column) or _date_column_type(column)
        if column_type is not None:
            return column_type
    if holds_numbers(column):
        if _holds_compact_dates(column) or holds_numbered_months(column):
            return ColumnType("date")
        return _numeric_column_type(column.name, as_numbers(column))
    return _string_column_type(column)


def kind_by_name(column: Column, kind: str) -> str:
    """Correct the inferred kind of ids and of codes such as postcodes, which are no quantities.

    Their cells alone may not show that, as with a few rows or with gaps.
    """
    words = " ".join(name_words(column.name))
    is_key = _KEY_WORDS.fullmatch(words)
    if (
        kind not in ("number", "category")
        or column.order
        or not (is_key or _CODE_WORDS.fullmatch(words))
    ):
        return kind
    if kind == "number" and (as_numbers(column) % 1 > 0).any():
        return kind
    texts, inverse = column.cells
    counts = np.bincount(inverse)[[not is_missing(text) for text in texts]]
    return "identifier" if is_key and 2 * len(counts) > counts.sum() else "category"


def _normalized_cells(column: Column) -> NDArray[np.object_]:
    texts, inverse = column.cells
    return np.array(list(map(normalize_text, texts)), object)[inverse]


def _check_leakage(
    column: Column, column_type: ColumnType, target: Column, is_regression: bool
) -> ColumnType:
    """Detect target leakage: leave out a copy of the target, and note a recoding of it."""
    kind = column_type.kind
    values: NDArray[Any]
    targets: NDArray[Any]
    if kind == "number" and target.dtype.kind in "fiu":
        values = as_numbers(column)
        targets = as_numbers(target)
    elif kind in ("number", "category", "boolean") and not is_regression:
        values = as_numbers(column) if kind == "number" else _normalized_cells(column)
        targets = _normalized_cells(target)
    else:
        return column_type
    if np.mean(values == targets) >= 0.99:
        return ColumnType("copy", "a copy of the target")
    if is_regression:
        with np.errstate(all="ignore"):
            leaks = abs(np.corrcoef(as_numbers(column), as_numbers(target))[0, 1]) > 1 - 1e-6
    elif len(set(values[:1000])) > len(target.cells[0]):
        leaks = False
    else:  # The values correspond one to one with the classes.
        n_pairs = len(set(zip(values, targets, strict=True)))
        leaks = len(set(values)) == len(target.cells[0]) == n_pairs
    if leaks:
        return ColumnType(kind, "gives the target away; ignore it unless it is known in advance")
    return column_type


def resolve_overrides(table: Table, given: Mapping[Any, str] | None) -> dict[str, str]:
    """Validate the user's kinds, and key them by exact column name."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"kinds must be a dict from columns to kinds; got {given!r}.")
    overrides = {}
    for key, kind in (given or {}).items():
        if kind not in USED_KINDS + UNUSED_KINDS:
            raise ValueError(
                f"The kind of {key!r} must be one of {', '.join(USED_KINDS)} or ignore; got "
                f"{kind!r}."
            )
        overrides[_column_by_key(table, key).name] = kind
    return overrides


def _column_by_key(table: Table, key: Any) -> Column:
    """Look a column up by name. An integer is a data frame's label, or else a position."""
    if isinstance(key, int):
        if labeled := table.find(f"x{key}"):
            return labeled
        if 0 <= key < len(table.columns):
            return table.columns[key]
    return table.column(str(key))


def _infer_on_threads(columns: list[Column]) -> None:
    """Infer and cache the types of a file's long columns on all cores.

    Reading the file used all cores too. A data frame's columns are skipped, because its estimator
    may have been given fewer threads.
    """

    def infer(column: Column) -> None:
        with contextlib.suppress(ValueError):  # The caller raises it again, in column order.
            infer_column_type(column)

    long = [one for one in columns if one.n_rows >= _MIN_THREADED_ROWS and not one.hints.is_assumed]
    if long:
        run_each(infer, long, None)


def infer_column_types(
    table: Table,
    given: Mapping[Any, str] | None,
    target: Column | None = None,
    is_regression: bool = False,
) -> dict[str, ColumnType]:
    """Return each column's type. `given` overrides some kinds, by name or by position."""
    overrides = resolve_overrides(table, given)
    _infer_on_threads([column for column in table.columns if column.name not in overrides])
    types = {}
    for column in table.columns:
        if column.name in overrides:
            types[column.name] = ColumnType(overrides[column.name])
            continue
        column_type = infer_column_type(column)
        if target is not None and table.shape[0] >= _MIN_ROWS_FOR_PATTERN:
            column_type = _check_leakage(column, column_type, target, is_regression)
        types[column.name] = column_type
    if not any(column_type.kind in USED_KINDS for column_type in types.values()):
        # No column would be left, so identifiers and copies must be meant as features.
        for column in table.columns:
            if types[column.name].kind in ("identifier", "copy") and column.name not in overrides:
                all_parse = column.dtype != object or None not in parse_numbers(column)
                types[column.name] = ColumnType("number" if all_parse else "text")
    return types


def check_long_integers(rows: Any, given: Mapping[Any, str] | None) -> None:
    """Apply `require_exact_integers` to each number or constant whose kind is not `given`."""
    if not isinstance(rows, Table):
        return
    column_types = infer_column_types(rows, dict.fromkeys(given or {}, "ignore"))
    for name, (kind, _) in column_types.items():
        if kind in ("number", "constant"):
            require_exact_integers(rows.column(name))


def require_exact_integers(column: Column) -> None:
    """Raise if two different integers of a column would round to the same float."""
    if column.dtype.kind not in "iuO" or not _may_be_rounded(column):
        return
    integers: dict[float, int] = {}
    for text in column.cells[0]:
        if not text.removeprefix("-").isdecimal():
            continue
        value = int(text)
        if (other := integers.setdefault(float(text), value)) != value:
            place = locate_text(column, text)
            raise ValueError(
                f"Found {value} in {place}, which a float cannot tell from {other}; pass "
                f"{option('kinds', {column.name: 'category'})} for codes, or "
                f"{option('kinds', {column.name: 'number'})} if rounding does no harm."
            )


def _may_be_rounded(column: Column) -> bool:
    try:
        return bool((np.abs(as_numbers(column)) >= MAX_EXACT_INTEGER).any())
    except ValueError:  # A constant may be a word.
        return False
