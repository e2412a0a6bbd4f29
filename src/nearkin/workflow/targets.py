"""Finding a file's target column, and reading it as class labels or as amounts."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin._utils.messages import option
from nearkin.io.dialect import Dialect
from nearkin.io.formats.libsvm import LABEL
from nearkin.io.reading import Chunk, read_whole
from nearkin.tables.cells import (
    as_numbers,
    is_missing,
    number_spellings,
    parse_number,
    parse_numbers,
)
from nearkin.tables.display import format_label
from nearkin.tables.kinds import BOOLEAN_WORDS, holds_numbers, looks_like_classes
from nearkin.tables.table import Column, FeatureRows, Table, normalize_text, to_text

_POSITION = re.compile("-?[0-9]{1,9}")

_INTEGER = re.compile("0|-?[1-9][0-9]{0,14}")  # With no leading zero, and exact as a float.
_QUOTED_NUMBER = re.compile(r"""(['"])(-?[0-9.]+)\1""")
_WHOLE_NUMBER = re.compile(r"^(-?[0-9]+)\.0$")
_LAST_FULL_STOP = re.compile(r"(?<=\w)\.$")  # UCI's adult.test has ">50K." for adult's ">50K".
# Labels are compared as numbers only below this. A float keeps every digit of a 15-digit number.
_MAX_NUMERIC_LABEL = 1e15
_NO_LABEL = "?"  # As in the UCI and ARFF files. Other words, such as None, can name a class.
_MAX_LABELS_SHOWN = 4
MAX_CLASSES_SHOWN = 12  # Where the user is to choose one of them.


class LabeledRows(NamedTuple):
    """The rows that have a target."""

    table: Table  # Without the target column.
    y: NDArray[Any]
    is_classification: bool
    n_unlabeled: int
    positions: Positions  # Of these rows, among all those of the file.


def _name_at(table: Table, position: int) -> str:
    n_columns = len(table.columns)
    if not -n_columns <= position < n_columns:
        raise ValueError(
            f"{option('target')} {position} is no column's name or position: the {n_columns} "
            "columns count from 0, and -1 is the last."
        )
    return table.columns[position].name


def _target_name(whole: Chunk, target: str | None) -> str:
    if whole.matrix is not None:
        if target is not None and target.lower() not in (LABEL, "0", "-1"):
            raise ValueError(
                f"The target of a LIBSVM file is its label; pass {option('target')} {LABEL}."
            )
        return LABEL
    if target is None:
        raise ValueError(
            f"Pass {option('target')} with the name or the position of the column to predict."
        )
    table = whole.table
    if table.find(target) is None and _POSITION.fullmatch(target):
        return _name_at(table, int(target))
    if table.find(target) is None and not table.has_names:
        raise ValueError(
            f"The column {target!r} is missing, as the file seems to have no header; pass "
            f"{option('target')} with a position, such as -1 for the last, or {option('names')}, "
            f"or {option('header')}."
        )
    return table.column(target).name


def read_with_target(
    data: Path, dialect: Dialect, target: str | None, others: list[str] | None = None
) -> tuple[Chunk, str]:
    """Read a whole file, and give the name of its target column.

    `target` is a name or a position. `others` are further column names to expect in the file.
    """
    expected = [] if target is None or _POSITION.fullmatch(target) else [target]
    whole = read_whole(data, dialect, expected + (others or []))
    return whole, _target_name(whole, target)


def _without_quotes(column: Column) -> Column:
    """Drop the quotes around numbers, if some rows have '0' and others have a bare 1."""
    if column.dtype != object:
        return column
    if not any(map(_QUOTED_NUMBER.fullmatch, number_spellings(column).examples.cells[0])):
        return column
    texts, inverse = column.cells
    bare = [quoted[2] if (quoted := _QUOTED_NUMBER.fullmatch(text)) else text for text in texts]
    if not any(map(_INTEGER.fullmatch, texts)):
        return column
    return replace(column, data=np.array(bare, object)[inverse])


def _distinct_texts(column: Column) -> list[str]:
    """Give the distinct cells as labels, of which a missing one is empty.

    Short whole numbers get one spelling, so that 1 and 1.0 are one class. Other numbers keep
    theirs, since 3.1 and 3.10 are two versions, and long codes do not fit a float.
    """
    texts = ["" if text == _NO_LABEL else text for text in column.cells[0]]
    if column.dtype.kind == "b" or not holds_numbers(column):
        return texts
    numbers = np.array(parse_numbers(column), np.float64)
    texts = ["" if is_missing(text) else text for text in texts]
    present = numbers[[bool(text) for text in texts]]
    if ((present == np.floor(present)) & (np.abs(present) < _MAX_NUMERIC_LABEL)).all():
        return list(map(to_text, numbers + 0.0))
    return texts


def _label_key(text: str) -> str:
    """Normalise a label, so that the spellings of one class have the same key."""
    return _WHOLE_NUMBER.sub(r"\1", _LAST_FULL_STOP.sub("", normalize_text(text)))


def _commonest_spellings(texts: list[str], inverse: Positions) -> dict[str, Any]:
    """Map each normalised text to its commonest spelling."""
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(inverse, minlength=len(texts)), strict=True):
        counts[text] += count
    rarest_first = sorted(counts, key=lambda text: (counts[text], text))
    return {_label_key(text): text for text in rarest_first}


def _class_spellings(classes: list[Any]) -> dict[str, Any]:
    """Map the key of each class to that class.

    If the classes mean true and false, every word for those maps to them, such as yes and no.
    """
    by_text = {_label_key(to_text(label)): label for label in classes}
    if {BOOLEAN_WORDS.get(text) for text in by_text} != {"true", "false"}:
        return by_text
    by_truth = {BOOLEAN_WORDS[text]: label for text, label in by_text.items()}
    return {word: by_truth[truth] for word, truth in BOOLEAN_WORDS.items()}


def _equal_numbers(texts: list[str], classes: dict[str, Any], decimal: str) -> dict[str, Any]:
    """Match a label such as 2.50 with the class 2.5.

    A number that either side spells in two ways is left unmatched, as those may be two classes.
    """

    def by_number(spellings: Iterable[str], mark: str) -> dict[float, list[str]]:
        found = defaultdict(list)
        for text in dict.fromkeys(spellings):
            number = parse_number(text, mark)
            if number is not None and abs(number) < _MAX_NUMERIC_LABEL:
                found[number].append(text)
        return found

    known = by_number(classes, ".")
    return {
        _label_key(spellings[0]): classes[known[number][0]]
        for number, spellings in by_number(texts, decimal).items()
        if len(spellings) == len(known.get(number, ())) == 1
    }


def _class_labels(column: Column, known: NDArray[Any] | None) -> NDArray[np.object_]:
    """Give the labels, with one spelling for each class and None for a missing one.

    The spelling is that of the `known` class, if there is one, and otherwise the commonest.
    """
    _, inverse = column.cells
    texts = _distinct_texts(column)
    classes = [] if known is None else known.tolist()
    exact = {to_text(label): label for label in classes}
    if column.is_categorical and known is None:  # Declared levels may differ only in case.
        exact = {text: text for text in texts}
    spellings = _commonest_spellings(texts, inverse)
    if classes:
        spellings |= _equal_numbers(texts, exact, column.hints.decimal or ".")
        spellings |= _class_spellings(classes)
    labels = [exact.get(text, spellings[_label_key(text)]) if text else None for text in texts]
    return np.array(labels, object)[inverse]


def _refuse_too_many_labels(column: Column, y: NDArray[Any]) -> None:
    """Refuse a column that looks like ids or free text, and not like classes."""
    n_labels = len(set(y))
    if n_labels > max(20, len(y) / 2):
        raise ValueError(
            f"The column {column.name!r} has {n_labels:,} different labels in {len(y):,} rows, "
            f"such as {y[0]!r}; choose a target of classes or numbers, or pass {option('task')} "
            "classification."
        )


def listed_labels(labels: Collection[Any], most: int = _MAX_LABELS_SHOWN) -> str:
    """Quote the first `most` labels for a message."""
    shown = [repr(format_label(to_text(label))) for label in islice(labels, most)]
    return ", ".join(shown) + (", ..." if len(labels) > most else "")


def _as_known_type(column: Column, y: NDArray[Any], known: NDArray[Any]) -> NDArray[Any]:
    """Convert labels to the type of a model's classes. Refuse labels that cannot be its own."""
    labels = set(y)
    is_numeric = known.dtype.kind in "iuf"
    unknown = labels - set(known.tolist())
    if unknown == labels or (is_numeric and any(parse_number(one, ".") is None for one in unknown)):
        raise ValueError(
            f"The column {column.name!r} has the labels "
            f"{listed_labels(sorted(map(to_text, unknown)))}, and the model has "
            f"{listed_labels(known)}; spell them as the model does, or pass {option('target')} "
            "with the right column."
        )
    if not is_numeric:
        return y
    numbers = {one: int(one) if one.isdecimal() else parse_number(one, ".") for one in unknown}
    return np.array([numbers.get(label, label) for label in y])


def labeled_rows(
    table: Table, target: str, is_classification: bool | None, known: NDArray[Any] | None = None
) -> LabeledRows:
    """Split the target from the other columns, and leave out the rows that have none.

    If `is_classification` is None, the column decides. `known` are a fitted model's classes.
    """
    column = table.column(target)
    if not table.shape[0] or len(table.columns) < 2:
        advice = (
            f"; if its rows were not split, pass {option('delimiter')}" if table.shape[0] else ""
        )
        raise ValueError(f"The table needs rows, and a column besides {column.name!r}{advice}.")
    features = Table([other for other in table.columns if other is not column], table.has_names)
    column = _without_quotes(column)
    is_inferred = is_classification is None
    if is_classification is None:
        is_classification = looks_like_classes(column)
    y: NDArray[Any] = _class_labels(column, known) if is_classification else as_numbers(column)
    has_target = np.not_equal(y, None) if is_classification else ~np.isnan(y)  # type: ignore[call-overload]
    y = y[has_target]
    if not len(y):
        raise ValueError(f"No row has a value in the column {column.name!r}.")
    if is_classification:
        if is_inferred:
            _refuse_too_many_labels(column, y)
        if known is None and all(map(_INTEGER.fullmatch, set(y))):
            y = y.astype(np.int64)
        elif known is not None and known.ndim == 1:
            y = _as_known_type(column, y, known)
    n_unlabeled = len(has_target) - len(y)
    positions = np.flatnonzero(has_target)
    if n_unlabeled:
        features = features.take(has_target)
    return LabeledRows(features, y, is_classification, n_unlabeled, positions)


def class_number(text: str, classes: NDArray[Any], option_name: str) -> int:
    """Find the class that an option names, by the rules that match a file's labels to classes."""
    cell = np.array([text], object)
    try:
        table = Table([Column("x", cell), Column("y", cell)])
        (label,) = labeled_rows(table, "y", True, classes).y.tolist()
        return classes.tolist().index(label)
    except ValueError:
        spellings = list(map(to_text, classes))
        if text in spellings:  # Such as "?", which in a file marks a row without a target.
            return spellings.index(text)
        raise ValueError(
            f"{option(option_name)} {text!r} is not a class of the model, which has "
            f"{listed_labels(classes, MAX_CLASSES_SHOWN)}."
        ) from None


def features_of(whole: Chunk, labeled: LabeledRows) -> FeatureRows:
    """Give the labelled rows as a table, or as a sparse matrix if the file holds one."""
    return labeled.table if whole.matrix is None else whole.matrix[labeled.positions]
