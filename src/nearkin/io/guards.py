"""Refusals that several readers share: of a damaged file, and of a table out of proportion."""

from collections.abc import Iterator
from contextlib import contextmanager

from nearkin.io.source import Source
from nearkin.tables.errors import shortened

# A table may have the larger of these numbers of cells. Most formats need not write empty ones.
_MAX_CELLS = 2_000_000
_MAX_CELLS_PER_BYTE = 100
_CAUSE_LENGTH = 200


def cause_of(error: object) -> str:
    """Give a library's message, which may quote a whole line or header, at a readable length."""
    return shortened(str(error).strip() or "a part is missing", _CAUSE_LENGTH)


@contextmanager
def refusing_damage(name: str, format_name: str) -> Iterator[None]:
    """Name the file in a library's error. On damaged bytes, libraries raise errors of any class."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"{name} cannot be read as {format_name}: {cause_of(error)}") from None


def check_cell_count(source: Source, n_rows: int, n_columns: int) -> None:
    """Refuse a table that would take far more time and memory than its file suggests."""
    if n_rows * n_columns > max(_MAX_CELLS, _MAX_CELLS_PER_BYTE * source.path.stat().st_size):
        raise ValueError(
            f"{source.name} reaches {n_rows:,} rows by {n_columns:,} columns, which is over the "
            f"limit of {_MAX_CELLS:,} cells and {_MAX_CELLS_PER_BYTE} for each of its bytes; "
            "delete any cells far outside the table, or save sparse data as LIBSVM."
        )
