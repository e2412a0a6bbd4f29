"""The report's tables, as lines of text cells with the header first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin.diagnostics.outlier_rows import Outliers
from nearkin.diagnostics.suspect_rows import Suspects
from nearkin.explain.explanation import Explanation, leading_rows
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.model_selection.splits.cv_splits import time_columns
from nearkin.tables.display import format_label, shared_length
from nearkin.tables.table import to_text
from nearkin.workflow.file_rows import FileRows
from nearkin.workflow.fitting import Fitted

Lines = list[list[str]]

MAX_SHOWN_COLUMNS = 8  # Of the file's own, in each table.
_MAX_CELL_LENGTH = 10_000
_MAX_VECTOR_LENGTH = 30
_MAX_SHARED_WORDS = 12
_MIN_PREFIX_LENGTH = 16  # A shorter prefix is not worth removing.


def _cut(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    return f"{text[:longest]}... ({len(text) - longest:,} more characters)"


class ClassNames(NamedTuple):
    """Shortens class names, by leaving out a long prefix that all of them share."""

    prefix: str

    @classmethod
    def of(cls, labels: NDArray[Any]) -> "ClassNames":
        """Find the whole words with which every label begins."""
        texts = list(map(to_text, np.unique(labels)))
        first, last = min(texts), max(texts)
        shared = first[: min(shared_length(first, last), len(first) - 1)]
        words = re.match(r"(?s).*[\s/\\.:_|>-]", shared)
        return cls(words[0] if words and len(words[0]) >= _MIN_PREFIX_LENGTH else "")

    def name(self, label: Any) -> str:
        """Name a class."""
        text = to_text(label).removeprefix(self.prefix)
        return _cut(f"...{text}" if self.prefix else text, _MAX_CELL_LENGTH)


class RowTables(NamedTuple):
    """Makes the tables that list rows of the file."""

    file: FileRows
    id_names: list[str]
    target: str
    shown: list[str]  # The group and the time, and then the columns of largest weight.
    kinds: dict[str, str]

    @classmethod
    def of(cls, fitted: Fitted, file: FileRows) -> "RowTables":
        """Choose the columns of the file that the tables show."""
        model = fitted.model
        named = [fitted.job.group or model.group_column_]
        if time := fitted.job.time or model.time_column_:
            year, parts = time_columns(time, fitted.file.table)
            named += [year, *parts.values()]
        id_names = file.id_names(model.kinds_)
        keys = [fitted.table.column(name).name for name in named if name]
        shown = dict.fromkeys([*keys, *list(model.column_weights_)[:MAX_SHOWN_COLUMNS]])
        names = [name for name in shown if name not in id_names]
        return cls(file, id_names, str(model.target_name_), names, model.kinds_)

    @property
    def key_names(self) -> list[str]:
        """The names of the leading columns, which identify a row: its ids and its place."""
        return [*self.id_names, self.file.place_name]

    def _column(self, name: str, rows: Positions) -> list[str]:
        longest = _MAX_VECTOR_LENGTH if self.kinds.get(name) == "vector" else _MAX_CELL_LENGTH
        return [name, *(_cut(text, longest) for text in self.file.texts(name, rows))]

    def lines(
        self,
        rows: Positions,
        before: Mapping[str, Sequence[str]] = {},
        after: Mapping[str, Sequence[str]] = {},
    ) -> Lines:
        """Make a table of rows.

        Its columns are the ids, the place and the target, then `before`, the `shown` columns of the
        file, and `after`.
        """
        columns = [
            *(self._column(name, rows) for name in self.id_names),
            [self.file.place_name, *map(str, self.file.places[rows])],
            self._column(self.target, rows),
            *([name, *texts] for name, texts in before.items()),
            *(self._column(name, rows) for name in self.shown),
            *([name, *texts] for name, texts in after.items()),
        ]
        return list(map(list, zip(*columns, strict=True)))

    def suspects(self, suspects: Suspects, most: int, is_classification: bool) -> Lines:
        """List the first suspects."""
        before = {"neighbours say": list(map(format_label, suspects.suggested[:most]))}
        scores = suspects.scores[:most]
        if is_classification:
            before["doubt"] = [f"{score:.0%}" for score in scores]
        else:
            before["z-score"] = [f"{score:,.0f}" for score in scores]
        return self.lines(suspects.rows[:most], before)

    def outliers(self, outliers: Outliers, odd_cells: list[str]) -> Lines:
        """List the first outliers, each with its text of `odd_cells`."""
        scores = [f"{score:.3g}" for score in outliers.scores[: len(odd_cells)]]
        return self.lines(
            outliers.rows[: len(odd_cells)], {"odd cells": odd_cells, "score": scores}
        )

    def explanation(self, row: int, why: Explanation, learned: Positions) -> Lines:
        """List a row, and then the neighbours that predict it. `learned` is the row of each id."""
        shown = leading_rows(why.shares)
        before = {
            "share": ["", *(f"{why.shares[at]:.1%}" for at in shown)],
            "distance": ["", *(f"{why.distances[at]:.3g}" for at in shown)],
        }
        after = {}
        if why.shared:
            words = (why.shared[at][:_MAX_SHARED_WORDS] for at in shown)
            after["shared words"] = ["", *(", ".join(map(str, own)) for own in words)]
        after["differs most in"] = ["", *map(why.largest_differences, shown)]
        lines = self.lines(np.append(row, learned[why.ids[shown]]), before, after)
        if n_hidden := len(why.ids) - len(shown):
            share = f"{np.delete(why.shares, shown).sum():z.1%}"
            rest = [f"{n_hidden:,} more", *[""] * len(self.key_names), share]
            lines.append(rest + [""] * (len(lines[0]) - len(rest)))
        return lines


def class_lines(evaluation: Evaluation, names: ClassNames, most: int) -> Lines:
    """List the `most` largest classes."""
    per_class = evaluation.per_class
    largest = set(sorted(per_class, key=lambda label: -per_class[label]["rows"])[:most])
    is_missed = evaluation.truth != evaluation.predictions
    header, *all_lines = evaluation.class_table(len(per_class))
    lines = [[*header, "most often taken for"]]
    for label, (_, *scores) in zip(per_class, all_lines, strict=True):
        if label not in largest:
            continue
        mistakes = evaluation.predictions[is_missed & (evaluation.truth == label)]
        others, counts = np.unique(mistakes, return_counts=True)
        taken_for = ""
        if len(others):
            taken_for = f"{names.name(others[counts.argmax()])} ({counts.max():,})"
        lines.append([names.name(label), *scores, taken_for])
    # Of two classes, each can only be taken for the other.
    return lines if len(per_class) > 2 else [line[:-1] for line in lines]
