"""Finding the table among a sheet's or a text file's records: its header, columns and rows."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from nearkin.tables.cells import is_missing, parse_number
from nearkin.tables.table import name_key

Record = tuple[int, list[str]]  # A row's number, as a spreadsheet shows it, and its cells.

HEAD_RECORDS = 1000

_MAX_TITLE_ROWS = 50


class Grid(NamedTuple):
    """A table of text."""

    names: list[str]
    has_names: bool
    head: list[Record]  # The first rows, which `rows` gives too.
    rows: Iterator[Record]


def _is_value(cell: str) -> bool:
    return is_missing(cell) or any(parse_number(cell, mark) is not None for mark in ".,")


def _non_empty(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _header_position(head: list[Record], expected: Collection[str]) -> int:
    """Skip titles: take the row with the most expected names, or the first well-filled one."""
    keys = set(map(name_key, expected))
    candidates = [_non_empty(cells) for _, cells in head[:_MAX_TITLE_ROWS]]
    width = max(len(_non_empty(cells)) for _, cells in head)
    fits = [(len(keys.intersection(map(name_key, cells))), len(cells)) for cells in candidates]
    if max(fits)[0] and 2 * max(fits)[1] > width:
        return fits.index(max(fits))
    is_wide = [
        3 * len(cells) >= 2 * width and not "".join(cells).startswith("# ") for cells in candidates
    ]
    return is_wide.index(True) if any(is_wide) else 0


def _rows(records: Iterable[Record], kept: list[int], width: int, source: str) -> Iterator[Record]:
    dropped = sorted(set(range(width)) - set(kept))
    for number, cells in records:
        if len(cells) != width or dropped:
            cells = cells + [""] * (width - len(cells))
            extra = _non_empty(cells[width:] + [cells[position] for position in dropped])
            if extra:
                raise ValueError(
                    f"Row {number} of {source} has {extra[0]!r} where the header has no column; "
                    "a cell that holds the delimiter needs quotes around it."
                )
            cells = [cells[position] for position in kept]
        yield number, cells


def _has_row_names(header: list[str], head: list[Record]) -> bool:
    """Tell whether each row starts with a unique name that has no header cell, as R writes."""
    return (
        len(head) > 1
        and all(len(_non_empty(cells)) == len(cells) == len(header) + 1 for _, cells in head)
        and len({cells[0] for _, cells in head}) == len(head)
    )


def find_grid(records: Iterable[Record], expected: Collection[str], source: str) -> Grid:
    """Find the header, and leave out titles above it and empty rows and columns."""
    # A lone pair of quotes is how a missing value is written in a table of one column.
    records = (record for record in records if "".join(record[1]).strip() or record[1] == [""])
    head = list(islice(records, HEAD_RECORDS))
    if not head:
        raise ValueError(f"{source} is empty.")
    position = _header_position(head, expected)
    header = [cell.strip() for cell in head[position][1]]
    is_expected = set(map(name_key, header)) & set(map(name_key, expected))
    has_names = bool(is_expected) or not all(map(_is_value, header))
    skipped = []
    if has_names:  # Where files were concatenated, the header comes again.
        skipped.append(head[position][1])
    if len(header) > 1:
        skipped.append([""])
    first_row = position + 1 if has_names else position
    head = [record for record in head[first_row:] if record[1] not in skipped]
    records = (record for record in records if record[1] not in skipped)
    if _has_row_names(header, head):
        header = ["", *header]

    kept = [
        at
        for at, name in enumerate(header)
        if name or any(_non_empty(cells[at : at + 1]) for _, cells in head)
    ]
    names = [
        (header[at] or f"unnamed {position + 1}") if has_names else f"x{position}"
        for position, at in enumerate(kept)
    ]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{source} has two columns named {twice!r}; rename or delete one.")
    head = list(_rows(head, kept, len(header), source))
    return Grid(names, has_names, head, chain(head, _rows(records, kept, len(header), source)))
