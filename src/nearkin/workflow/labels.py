"""A file's target column as class labels or values."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.tables.cells import as_numbers, parse_numbers
from nearkin.tables.kinds import BOOLEAN_WORDS, holds_numbers, looks_like_classes
from nearkin.tables.table import Column, Table, normalize_text, to_text

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")
_INTEGER = re.compile("0|-?[1-9][0-9]{0,14}")  # With no leading zero, and exact as a float.


class LabeledRows(NamedTuple):
    """The rows that have a target."""

    table: Table
    y: NDArray[Any]
    is_classification: bool
    n_unlabeled: int
    positions: NDArray[np.intp]  # Among all the rows.


def _refuse_totals(table: Table) -> None:
    """Refuse a last row whose first filled cell is a word like "Total", found in no other row."""
    for column in table.columns:
        last = normalize_text(to_text(column.values[-1]))
        if not last:
            continue
        if _TOTAL.fullmatch(last):
            _, inverse = column.cells
            if np.count_nonzero(inverse == inverse[-1]) == 1:
                raise ValueError(f"The last row is a total, by {column.place(-1)}; delete it.")
        return


def _distinct_texts(column: Column) -> list[str]:
    """Give the distinct cells as text; if all are numbers, "1" and "1.0" become the same."""
    if column.values.dtype != bool and holds_numbers(column):
        numbers = parse_numbers(column)
        if None not in numbers:
            return list(map(to_text, numbers))
    texts, _ = column.cells
    return texts


def _commonest_spellings(texts: list[str], inverse: NDArray[np.intp]) -> dict[str, Any]:
    """Map each normalised text to its commonest spelling."""
    counts = dict(zip(texts, np.bincount(inverse, minlength=len(texts)), strict=True))
    rarest_first = sorted(counts, key=lambda text: (counts[text], text))
    return {normalize_text(text): text for text in rarest_first}


def _class_spellings(classes: list[Any]) -> dict[str, Any]:
    """Map normalised texts to classes. A true and a false class take every word for those."""
    by_text = {normalize_text(to_text(label)): label for label in classes}
    if {BOOLEAN_WORDS.get(text) for text in by_text} != {"true", "false"}:
        return by_text
    by_truth = {BOOLEAN_WORDS[text]: label for text, label in by_text.items()}
    return {word: by_truth[truth] for word, truth in BOOLEAN_WORDS.items()}


def _class_labels(column: Column, known: NDArray[Any] | None) -> NDArray[np.object_]:
    """Give each label one spelling: a known class's, or its commonest. A missing one is None."""
    _, inverse = column.cells
    texts = _distinct_texts(column)
    classes = [] if known is None else known.tolist()
    exact = {to_text(label): label for label in classes}
    spellings = _commonest_spellings(texts, inverse) | _class_spellings(classes) | {"": None}
    labels = [exact.get(text, spellings[normalize_text(text)]) for text in texts]
    return np.array(labels, object)[inverse]


def _refuse_too_many_labels(column: Column, y: NDArray[Any]) -> None:
    n_labels = len(set(y))
    if n_labels > max(20, len(y) / 2):
        raise ValueError(
            f"The column {column.name!r} has {n_labels:,} different labels in {len(y):,} rows, "
            f"such as {y[0]!r}; choose a target of classes or numbers, or pass --task "
            "classification."
        )


def labeled_rows(
    table: Table, target: str, is_classification: bool | None, known: NDArray[Any] | None = None
) -> LabeledRows:
    """Split the target off, and leave out the rows without one. `known` are a model's classes."""
    column = table.column(target)
    if not table.shape[0] or len(table.columns) < 2:
        raise ValueError(f"The table needs rows, and a column besides {column.name!r}.")
    _refuse_totals(table)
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
        elif known is not None and known.dtype.kind in "iuf":
            y = as_numbers(column)[has_target]
    features = Table([other for other in table.columns if other is not column], table.has_names)
    n_unlabeled = len(has_target) - len(y)
    positions = np.flatnonzero(has_target)
    return LabeledRows(features.take(has_target), y, is_classification, n_unlabeled, positions)
