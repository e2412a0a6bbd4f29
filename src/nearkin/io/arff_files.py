"""Reading Weka's ARFF files, dense or sparse."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import arff
import numpy as np
import pyarrow as pa

from nearkin.io.batch import BLOCK_ROWS, Batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source

_BLOCK_CELLS = 1 << 20
_ATTRIBUTE = re.compile(
    r"""\s* @attribute \s+ (?P<name> '[^']*' | "[^"]*" | [^\s{]+ ) \s* (?P<type> .* )""",
    re.IGNORECASE | re.VERBOSE,
)
_SCALAR_TYPE = re.compile("numeric|real|integer|date|string", re.IGNORECASE)


class _Lines:
    """A file's lines, counted, with every attribute but a nominal one declared as text.

    That keeps the cells as written: liac-arff would refuse a date, and cut 1.5 to an integer.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            if attribute := _ATTRIBUTE.match(line):
                declared = "STRING" if _SCALAR_TYPE.match(attribute["type"]) else attribute["type"]
                yield f"@attribute {attribute['name']} {declared.strip()}"
            elif line.lstrip().lower().startswith("@relation"):
                yield "@relation unused"
            else:
                yield line


def read_arff(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read the rows as text. A nominal attribute is a category, though its values be numbers."""
    file_format = FileFormat("ARFF", source.encoding, decimal=".")
    with source.open_text() as file:
        lines = _Lines(file)
        try:
            content = arff.load(lines, return_type=arff.DENSE_GEN)
            attributes = dict(content["attributes"])
            nominal = frozenset(name for name, kind in attributes.items() if kind != "STRING")
            rows = ((lines.number, row) for row in content["data"])
            size = min(BLOCK_ROWS, _BLOCK_CELLS // len(attributes) + 1)
            while True:
                block = list(islice(rows, size))
                columns = {
                    name: pa.array([row[position] for _, row in block], pa.string())
                    for position, name in enumerate(attributes)
                }
                row_numbers = np.array([number for number, _ in block], np.int64)
                yield Batch(pa.table(columns), row_numbers, file_format, categorical=nominal)
                if len(block) < size:
                    return
        except arff.ArffException as error:
            error.line = lines.number
            # The library formats its messages with %, which a cell may hold too.
            cause = error.message.replace("%d", str(lines.number))
            raise ValueError(f"{source.name} is not valid ARFF: {cause}") from None
