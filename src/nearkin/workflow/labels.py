"""A file's target column as labels or amounts."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.tables.cells import as_numbers, parse_numbers
from nearkin.tables.kinds import BOOLEAN_WORDS, holds_numbers, looks_like_classes
from nearkin.tables.table import Column, Table, normalize_text, to_text

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")


class Labelled(NamedTuple):
    """The rows that have a target."""

    table: Table
    y: NDArray[Any]
    is_classes: bool
    n_unlabeled: int
    positions: NDArray[np.intp]  # Among all the rows.


def _refuse_totals(table: Table) -> None:
    for column in table.columns:
        last = normalize_text(to_text(column.values[-1]))
        if last:
            texts, places = column.cells if _TOTAL.fullmatch(last) else ([], np.zeros(0))
            if texts and np.count_nonzero(places == places[-1]) == 1:
                raise ValueError(f"The last row is a total, by {column.place(-1)}; delete it.")
            return


def _class_labels(column: Column, known: NDArray[Any] | None) -> NDArray[np.object_]:
    """Give each label one spelling: that of a known class, or its commonest. Gaps become None."""
    texts, places = column.cells
    numbers = (
        parse_numbers(column) if column.values.dtype != bool and holds_numbers(column) else [None]
    )
    if None not in numbers:
        texts = list(map(to_text, numbers))
    spellings: dict[str, Any] = {}
    counts = Counter(dict(zip(texts, np.bincount(places, minlength=len(texts)), strict=True)))
    for text in sorted(counts, key=lambda text: (counts[text], text)):
        spellings[normalize_text(text)] = text
    classes = (
        {} if known is None else {normalize_text(to_text(name)): name for name in known.tolist()}
    )
    if {BOOLEAN_WORDS.get(key) for key in classes} == {"true", "false"}:
        by_truth = {BOOLEAN_WORDS[key]: name for key, name in classes.items()}
        classes = {key: by_truth[truth] for key, truth in BOOLEAN_WORDS.items()}
    exact = {} if known is None else {to_text(name): name for name in known.tolist()}
    spellings |= classes | {"": None}
    return np.array([exact.get(text, spellings[normalize_text(text)]) for text in texts], object)[
        places
    ]


def labeled_rows(
    table: Table, target: str, is_classes: bool | None, known: NDArray[Any] | None = None
) -> Labelled:
    """Split the target off, and leave out the rows without one. `known` are a model's classes."""
    column = table.column(target)
    if not table.shape[0] or len(table.columns) < 2:
        raise ValueError(f"The table needs rows, and a column besides {column.name!r}.")
    _refuse_totals(table)
    is_inferred = is_classes is None
    if is_classes is None:
        is_classes = looks_like_classes(column)
    y: NDArray[Any] = _class_labels(column, known) if is_classes else as_numbers(column)
    has_target = np.not_equal(y, None) if is_classes else ~np.isnan(y)  # type: ignore[call-overload]
    y = y[has_target]
    if not len(y):
        raise ValueError(f"No row has a value in the column {column.name!r}.")
    if is_classes and is_inferred and len(set(y)) > max(20, len(y) / 2):
        raise ValueError(
            f"The column {column.name!r} has {len(set(y)):,} different labels in {len(y):,} rows, "
            f"such as {y[0]!r}; choose a target of classes or numbers, or pass --task "
            "classification."
        )
    if (
        is_classes
        and known is None
        and all(re.fullmatch("0|-?[1-9][0-9]{0,14}", name) for name in set(y))
    ):
        y = y.astype(np.int64)
    elif is_classes and known is not None and known.dtype.kind in "iuf":
        y = as_numbers(column)[has_target]
    rest = Table([one for one in table.columns if one is not column], table.has_names)
    return Labelled(
        rest.take(has_target), y, is_classes, len(has_target) - len(y), np.flatnonzero(has_target)
    )
