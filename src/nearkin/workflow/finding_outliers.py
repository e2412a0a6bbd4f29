"""The outliers command: the rows of a file that are unlike the others, and their odd cells."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin._utils.arrays import Positions
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks
from nearkin.auto import AutoOutlierDetector
from nearkin.diagnostics.outlier_rows import outliers_of
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole, require_rows
from nearkin.tables.containers import take_rows
from nearkin.tables.kinds import USED_KINDS
from nearkin.tables.table import FeatureRows
from nearkin.workflow.file_rows import FileRows

_BLOCK_ROWS = 1000  # An explanation holds the cells of many rows, so only so many are kept at once.


class FileOutliers(NamedTuple):
    """The rows to write, and what to tell the user."""

    cells: pa.Table
    summary: str


def describe_odd_cells(
    detector: AutoOutlierDetector, table: FeatureRows, file: FileRows, rows: Positions
) -> list[str]:
    """Name the cells that set some fitted rows apart, as they are written in the file."""
    all_cells = [
        why.cells  # type: ignore[attr-defined]
        for block in tracked("Explaining the outliers", blocks(len(rows), _BLOCK_ROWS))
        for why in detector.explain(take_rows(table, rows[block]))
    ]
    wanted: dict[str, list[int]] = defaultdict(list)
    for row, cells in zip(rows, all_cells, strict=True):
        for cell in cells:
            wanted[cell.column] += [row, cell.usual_row]
    texts = {name: iter(file.texts(name, np.array(at))) for name, at in wanted.items()}
    return [
        "; ".join(
            cell._replace(value=next(texts[cell.column]), usual=next(texts[cell.column])).describe()
            for cell in cells
        )
        for cells in all_cells
    ]


def find_outliers(
    data: Path, dialect: Dialect, kinds: Mapping[str, str], share: float | None, lists_all: bool
) -> FileOutliers:
    """Give a file's outliers, the highest score first, or else all its rows in their order."""
    whole = read_whole(data, dialect)
    require_rows(whole, data)
    detector = AutoOutlierDetector(kinds=kinds, contamination="auto" if share is None else share)
    rows, scores, n_rows = outliers_of(detector.fit(whole.features))
    file = FileRows.of(whole, np.arange(n_rows))
    odd_cells = describe_odd_cells(detector, whole.features, file, rows)

    summary = f"Found {len(rows):,} {'outlier' if len(rows) == 1 else 'outliers'} in {n_rows:,} "
    summary += f"rows, with a score above {-detector.offset_:.3g}."
    left_out = [
        f"{name} ({kind})" for name, kind in detector.kinds_.items() if kind not in USED_KINDS
    ]
    if left_out:
        summary += f" Left out: {', '.join(left_out)}."

    columns: dict[str, Any] = {"score": scores, "odd_cells": pa.array(odd_cells, pa.string())}
    if lists_all:
        places = np.full(n_rows, -1)
        places[rows] = np.arange(len(rows))
        of_all = columns["odd_cells"].take(pa.array(places, mask=places < 0))
        columns = {"score": detector.scores_, "outlier": places >= 0, "odd_cells": of_all}
        rows = file.positions
    return FileOutliers(file.listed(rows, columns), summary)
