"""Refusing a last row of totals, which would be learned, scored or matched like any other."""

import re
from collections.abc import Iterator

from nearkin.io.batch import Batch
from nearkin.io.detect.header import is_value
from nearkin.io.plain_cells import plain_values, with_json_as_text
from nearkin.tables.conversion import as_column
from nearkin.tables.table import normalize_text, to_text

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")
_MIN_ROWS = 3


def _check_last_row(batches: list[Batch], source: str) -> None:
    """Raise if the row has a number, and starts with a word like "Total" that no other row has."""
    last = batches[-1]
    if sum(batch.cells.num_rows for batch in batches) < _MIN_ROWS:
        return
    row = with_json_as_text(last.cells[-1:])
    cells = ((name, to_text(as_column(row[name], name).values[0])) for name in row.column_names)
    filled = ((name, normalize_text(text)) for name, text in cells if text.strip())
    name, word = next(filled, ("", ""))
    if not _TOTAL.fullmatch(word) or not any(is_value(text) for _, text in filled):
        return
    texts = (to_text(one) for batch in batches for one in plain_values(batch.cells[name]))
    if sum(normalize_text(text) == word for text in texts) == 1:
        raise ValueError(
            f"The last row of {source} is a total, by row {last.row_numbers[-1]} of the column "
            f"{name!r}; delete it."
        )


def refusing_totals(batches: Iterator[Batch], source: str) -> Iterator[Batch]:
    """Pass batches on, one behind, so that the last is checked before it is used."""
    held = [next(batches)]
    for batch in batches:
        if batch.cells.num_rows:
            yield held[-1]
            held = [held[-1], batch]  # The last batch alone may be too short to judge by.
    _check_last_row(held, source)
    yield held[-1]
