"""Finding the decimal mark and the date order that a file's cells show."""

from collections.abc import Iterable

import pyarrow as pa
from pyarrow import compute

from nearkin.io.cell_values import ArrowColumn, with_json_as_text
from nearkin.tables.cells import count_decimal_marks
from nearkin.tables.dates import date_order_examples
from nearkin.tables.table import ParseHints

# These bound the cells that are parsed in Python, which is slow.
_MAX_CELLS = 2000  # In each column.
_MAX_FIRST_CELLS = 100_000  # In the first rows of all columns.
# Cells that differ only in these digits show the same mark, so only one of them is parsed.
_DIGIT_SHAPES = str.maketrans("23456789", "11111111")
_AMBIGUOUS_NUMBER = r"^[^0-9.,]{0,4}[1-9][0-9]{0,2}[.,][0-9]{3}[^0-9.,]{0,4}$"
_MARKED_NUMBER = r"^[^0-9.,]{0,4}[0-9 ']*[.,][0-9.,]+[^0-9.,]{0,4}$"
_NUMERIC_DATE = r"^ *[0-9]{1,2}[-/][0-9]{1,2}[-/][0-9]{2}"
_DATE_WITH_ORDER = r"^ *(?:[0-9]{1,2}[-/])?(?:1[3-9]|2[0-9]|3[01])[-/]"


def _matching(cells: ArrowColumn, pattern: str, unless: str | None = None) -> list[str]:
    """Give the distinct cells that match `pattern`, and do not match `unless`."""
    cells = compute.unique(cells.filter(compute.match_substring_regex(cells, pattern)))
    if unless is not None:
        cells = cells.filter(compute.invert(compute.match_substring_regex(cells, unless)))
    return [cell.strip() for cell in cells[:_MAX_CELLS].to_pylist()]


def find_notation(first_cells: Iterable[str], later_columns: Iterable[ArrowColumn]) -> ParseHints:
    """Give the decimal mark, and whether dates start with the day.

    Each is None if no cell shows it, or if cells disagree. `later_columns` are read only while the
    first cells are ambiguous, as they are in a file that is sorted by date.
    """
    texts = list({cell.strip() for cell in first_cells})
    shapes = {text.translate(_DIGIT_SHAPES) for text in texts}
    marks = set(count_decimal_marks(shapes))
    orders = set(date_order_examples(texts))
    cells = pa.array(texts, pa.string())
    needs_mark = not marks and bool(_matching(cells, _AMBIGUOUS_NUMBER))
    needs_order = not orders and bool(_matching(cells, _NUMERIC_DATE))
    for column in later_columns if needs_mark or needs_order else []:
        if needs_mark:
            marks = set(count_decimal_marks(_matching(column, _MARKED_NUMBER, _AMBIGUOUS_NUMBER)))
            needs_mark = not marks
        if needs_order:
            orders = set(date_order_examples(_matching(column, _DATE_WITH_ORDER)))
            needs_order = not orders
        if not needs_mark and not needs_order:
            break
    decimal = marks.pop() if len(marks) == 1 else None
    return ParseHints(decimal, orders.pop() if len(orders) == 1 else None)


def find_table_notation(table: pa.Table) -> ParseHints:
    """Apply `find_notation` to the text columns of an Arrow table."""
    columns = [
        one
        for one in with_json_as_text(table).columns
        if one.type in (pa.string(), pa.large_string())
    ]
    n_rows = min(_MAX_CELLS, _MAX_FIRST_CELLS // max(len(columns), 1) + 1)
    first_cells = (cell for one in columns for cell in one[:n_rows].drop_null().to_pylist())
    return find_notation(first_cells, columns)
