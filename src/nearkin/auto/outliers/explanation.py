"""Why a row has its outlier score: the nearest ordinary rows, and the cells that differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.explain.explanation import Explanation
from nearkin.storage.objects import stored
from nearkin.tables.display import format_cell, format_distinctly
from nearkin.tables.table import Column

_MAX_CELLS = 3
_MIN_CELL_SHARE = 0.15  # The first cell is named whatever its share.


@stored
class OddCell(NamedTuple):
    """A cell in which a row differs from its nearest ordinary rows."""

    column: str
    value: Any
    usual: Any  # A typical cell of those rows.
    usual_row: int  # The position, among the fitted rows, of one that has it.
    share: float  # Of the row's score.

    def describe(self) -> str:
        """Give the column, the cell and the usual one, as text."""
        value, usual = (text or "blank" for text in format_distinctly([self.value, self.usual]))
        return f"{format_cell(self.column)}: {value}, against {usual}"


def odd_cells(
    contributions: Floats,
    columns: list[str],
    query: Mapping[str, Any],
    rows: Mapping[str, NDArray[Any]],
    ids: Positions,
) -> tuple[OddCell, ...]:
    """Choose the cells that add most to a row's distances, from the fields of its explanation.

    The usual cell is at the median distance, among the neighbours that differ in that column. It is
    a gap only if theirs all are.
    """
    totals = contributions.sum(axis=0)
    cells: list[OddCell] = []
    for column in np.argsort(-totals, kind="stable")[:_MAX_CELLS].tolist():
        if totals[column] > (_MIN_CELL_SHARE * totals.sum() if cells else 0):
            name, share = columns[column], float(totals[column] / totals.sum())
            parts = contributions[:, column]
            is_filled = ~Column(name, rows[name]).missing_mask()
            if parts[is_filled].any():
                parts = parts * is_filled
            at = np.argsort(parts, kind="stable")[-((np.count_nonzero(parts) + 1) // 2)]
            cells.append(OddCell(name, query[name], rows[name][at], int(ids[at]), share))
    return tuple(cells)


@stored
@dataclass(frozen=True, eq=False, repr=False)
class OutlierExplanation(Explanation):
    """An `Explanation` whose prediction is -1 for an outlier and 1 for any other row.

    The rows have equal shares, so the score is ``shares @ distances``. Their targets are all 1.
    """

    score: float = 0.0
    threshold: float = 0.0
    cells: tuple[OddCell, ...] = ()

    def _opening_sentences(self) -> list[str]:
        verdict, side = ("An outlier", "above") if self.is_far_out else ("Not an outlier", "within")
        return [
            f"{verdict}: its score, {self.score:.3g}, is {side} the limit of {self.threshold:.3g}.",
            *(f"{cell.describe()} ({cell.share:.0%} of the score)." for cell in self.cells),
        ]

    def _closing_sentences(self) -> list[str]:
        return [f"The score is the mean distance to the {len(self.ids):,} nearest ordinary rows."]

    def table(self) -> list[list[str]]:
        """Give the header, the query and the nearest ordinary rows, as lines of text cells."""
        return [[key, distance, *cells] for key, _, distance, _, *cells in super().table()]

    def to_dict(self) -> dict[str, Any]:
        """Give everything as dicts, lists and scalars."""
        cells = [cell._asdict() for cell in self.cells]
        return super().to_dict() | {
            "score": self.score,
            "threshold": self.threshold,
            "cells": cells,
        }
