"""Reading Weka's ARFF files, dense or sparse."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice

import arff
import numpy as np
import pyarrow as pa

from nearkin.io.batches import Batch, check_cell_count, rows_per_batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, cause_of

_MAX_BATCH_CELLS = 1 << 20  # Fewer than usual, as each cell is a Python object.
_QUOTED = re.compile(r"'(?:\\.|[^'\\])*'" r'|"(?:\\.|[^"\\])*"')
_ATTRIBUTE = re.compile(
    rf"\s* @attribute \s+ (?P<name> {_QUOTED.pattern} | [^\s{{]+ ) \s* (?P<type> .* )",
    re.IGNORECASE | re.VERBOSE,
)
_SCALAR_TYPE = re.compile("numeric|real|integer|date|string", re.IGNORECASE)
_NOMINAL_TYPE = re.compile(r"\{(.*)\}\s*(?:%.*)?")


def _escape_spaces(quoted: re.Match[str]) -> str:
    return re.sub(r"\s", lambda space: f"\\u{ord(space[0]):04x}", quoted[0])


def _simplified_type(declared: str) -> str:
    """Rewrite an attribute's type as STRING, or as a list of levels without spaces.

    On a list with spaces, liac-arff can take exponential time.
    """
    if _SCALAR_TYPE.match(declared):
        return "STRING"
    if nominal := _NOMINAL_TYPE.fullmatch(_QUOTED.sub(_escape_spaces, declared).strip()):
        values = ",".join(value.strip() for value in nominal[1].split(","))
        if not re.search(r"\s", values):
            return f"{{{values}}}"
    return "INVALID"


class _Lines:
    """Gives liac-arff a file's lines, and counts them. It belongs to one reader.

    Every attribute but a nominal one is declared as text. That keeps the cells as written:
    liac-arff would refuse a date, and cut 1.5 to an integer.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            if attribute := _ATTRIBUTE.match(line):
                yield f"@attribute {attribute['name']} {_simplified_type(attribute['type'])}"
            elif line.lstrip().lower().startswith("@relation"):
                yield "@relation unused"
            else:
                yield line


@contextmanager
def _naming_the_line(lines: _Lines, source: str) -> Iterator[None]:
    """Turn liac-arff's errors into ones that name the file and the line."""
    try:
        yield
    except UnicodeError:
        raise
    except arff.ArffException as error:
        # The library formats its messages with %, which a cell may hold too.
        message = error.message.replace("%d", str(lines.number))
        cause = cause_of(message)
        if cause != message:
            cause += f" (line {lines.number})"
        raise ValueError(f"{source} is not valid ARFF: {cause}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"{source} is not valid ARFF, at line {lines.number}: {cause_of(error)}."
        ) from None


def read_arff(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read the rows as text. A nominal attribute is a category, even if its levels are numbers."""
    file_format = FileFormat("ARFF", source.encoding, decimal=".")
    with source.open_text() as file:
        lines = _Lines(file)
        with _naming_the_line(lines, source.name):
            content = arff.load(lines, return_type=arff.DENSE_GEN)
        attributes = dict(content["attributes"])
        nominal = frozenset(name for name, kind in attributes.items() if kind != "STRING")
        rows = ((lines.number, row) for row in content["data"])
        size = rows_per_batch(len(attributes), _MAX_BATCH_CELLS)
        for n_before in count(0, size):
            with _naming_the_line(lines, source.name):
                block = list(islice(rows, size))
            check_cell_count(source, n_before + len(block), len(attributes))
            columns = {
                name: pa.array([row[position] for _, row in block], pa.string())
                for position, name in enumerate(attributes)
            }
            row_numbers = np.array([number for number, _ in block], np.int64)
            yield Batch(pa.table(columns), row_numbers, file_format, categorical=nominal)
            if len(block) < size:
                return
