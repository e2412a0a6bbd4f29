"""Reading Weka's ARFF files, dense or sparse.

As in Weka, values are split at commas and at white space, and ``%`` starts a comment.
"""

import datetime
import re
from collections.abc import Callable, Collection, Iterator
from itertools import count, islice, takewhile
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import compute

from nearkin.io.batches import MAX_BATCH_OBJECTS, Batch, check_cell_count, rows_per_batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, unsupported
from nearkin.tables.table import shortened

Item = TypeVar("Item")
Lines = Iterator[tuple[int, str]]  # With their numbers.

_TOKEN = re.compile(
    r"""
    ' (?: \\. | [^'\\] )*+ ' | " (?: \\. | [^"\\] )*+ "
    | [{}] | %.* | ['"]
    | [^\s,{}%]++ (?: % (?= [,}] | \r?$ ) )?     # The sign of 5% is no comment.
    """,
    re.VERBOSE | re.ASCII,
)
# A row that needs only a split at commas.
_SIMPLE_ROW = re.compile(r"""[^\s{}%'"]*[^\s{}%'",]""", re.ASCII)
_DATA_LINE = re.compile(r"\s*@data\b", re.IGNORECASE)
_EMPTY_VALUE = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|(?:^|(?<=,))\s*+(?=,|$)""")
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|[0-7]{1,3}|[bfnrt\\'"])|\\(.)""")

# The fields of Java's SimpleDateFormat, as those of strptime. Another length counts as one letter.
_DATE_FIELDS = {
    "y": "%Y", "yy": "%y", "M": "%m", "MMM": "%b", "MMMM": "%B", "d": "%d", "D": "%j", "E": "%a",
    "EEEE": "%A", "H": "%H", "h": "%I", "a": "%p", "m": "%M", "s": "%S", "SSS": "%f", "Z": "%z",
    "X": "%z",
}  # fmt: skip
_ISO_FORMAT = re.compile(r"(?:yyyy-MM-dd(?:(?:'T'| )HH:mm(?::ss(?:\.S+)?)?(?:'Z'|[XZ]*))?)?")
_DATE_PART = re.compile(r"'([^']*)'|([A-Za-z])\2*|%")


class _Attribute(NamedTuple):
    """A declared column."""

    name: str
    omitted: str = "0"  # The value of a cell that a sparse row leaves out.
    levels: list[str] | None = None
    date_format: str | None = None  # For strptime.


def _invalid(source: Source, number: int, cause: object) -> ValueError:
    return ValueError(f"{source.name} is not valid ARFF, at line {number}: {cause}.")


def _tokens(line: str) -> list[str]:
    """Split a line, without its comment. A quoted token keeps its quotes."""
    tokens = _TOKEN.findall(line)
    if "'" in tokens or '"' in tokens:
        raise ValueError("a quote is not closed")
    return tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] not in (None, "%"):
        raise ValueError(f"{escape[0]} is no escape")
    return escape[1] or escape[0].encode().decode("unicode_escape")


def _unquoted(token: str) -> str:
    return _ESCAPE.sub(_unescaped, token[1:-1]) if token[0] in "'\"" else token


def _without_weight(tokens: list[str], start: int) -> list[str]:
    """Drop a weight such as ``{1}`` that follows the first `start` tokens, and refuse any other."""
    if len(tokens) < start + 3 or tokens[-3::2] != ["{", "}"]:
        return tokens
    if not re.fullmatch(r"1(?:\.0*)?", tokens[-2]):
        raise NotImplementedError("instance or attribute weights")
    return tokens[:-3]


def _strptime_part(part: re.Match[str]) -> str:
    if part[2] is None:  # Literal text, in which two apostrophes stand for one.
        return (part[0].strip("'") or "'").replace("%", "%%")
    if field := _DATE_FIELDS.get(part[0]) or _DATE_FIELDS.get(part[2]):
        return field
    raise NotImplementedError(f"the date field {shortened(part[0])!r}")


def _attribute(tokens: list[str]) -> _Attribute:
    """Parse the tokens that follow ``@attribute``."""
    name, kind, *rest = [*map(_unquoted, _without_weight(tokens, 2)), "", ""]
    kind, rest = kind.lower(), rest[:-2]
    if kind == "{" and rest[-1:] == ["}"]:
        return _Attribute(name, rest[0], list(dict.fromkeys(rest[:-1])))
    if kind == "date" and not _ISO_FORMAT.fullmatch(" ".join(rest)):
        pattern = _DATE_PART.sub(_strptime_part, " ".join(rest))
        epoch = datetime.datetime.fromtimestamp(0, datetime.UTC)
        return _Attribute(name, epoch.strftime(pattern), date_format=pattern)
    if kind == "date":  # In ISO 8601, which needs no format.
        return _Attribute(name, "1970-01-01")
    if kind == "relational":
        raise NotImplementedError("a relational attribute")
    if not kind.startswith(("numeric", "real", "integer", "string")):
        raise ValueError("an attribute needs a name, and a known type or levels in braces")
    return _Attribute(name)


def _declared(line: str) -> list[_Attribute]:
    """Give the attribute that a line of the header declares, if any."""
    if line.lower().startswith("@relation") or not (tokens := _tokens(line)):
        return []
    if tokens[0].lower() != "@attribute":
        raise ValueError(f"{shortened(tokens[0])!r} is neither @attribute nor @data")
    return [_attribute(tokens[1:])]


def _row(line: str, attributes: list[_Attribute]) -> list[str | None]:
    """Give a row's cells, with None for a missing one. A comment has no cells."""
    tokens = line.split(",") if _SIMPLE_ROW.fullmatch(line) else _tokens(line)
    tokens = _without_weight(tokens, 1)
    if tokens[:1] == ["{"]:
        cells: list[str | None] = [one.omitted for one in attributes]
        if tokens[-1] != "}" or len(tokens) % 2:
            raise ValueError("a sparse row needs pairs of an index and a value, in braces")
        for index, token in zip(tokens[1:-1:2], tokens[2:-1:2], strict=True):
            if not index.isdecimal() or int(index) >= len(cells):
                raise ValueError(f"no attribute has the index {shortened(index)!r}")
            cells[int(index)] = None if token == "?" else _unquoted(token)
        return cells
    if 0 < len(tokens) < len(attributes):  # Some programs write nothing for a missing value.
        tokens = _tokens(_EMPTY_VALUE.sub(lambda found: found[1] or "?", line))
    if tokens and len(tokens) != len(attributes):
        raise ValueError(f"it has {len(tokens)} values for {len(attributes)} attributes")
    return [None if token in ("?", "") else _unquoted(token) for token in tokens]


def _iso_text(cell: str, pattern: str) -> str | None:
    """Rewrite a date in ISO 8601, or give None if it does not fit the pattern."""
    try:
        moment = datetime.datetime.strptime(cell, pattern)
    except (ValueError, re.error):
        return None
    if not re.search("%[YymbBdj]", pattern):
        return moment.time().isoformat()
    return (moment if re.search("%[HI]", pattern) else moment.date()).isoformat()


def _column(
    cells: list[str | None], attribute: _Attribute, numbers: list[int], source: Source
) -> pa.Array:
    """Convert cells as they are declared. `numbers` are those of their lines."""
    texts = converted = pa.array(cells, pa.string())
    if attribute.levels is not None:
        levels = pa.array(attribute.levels, pa.string())
        converted = pa.DictionaryArray.from_arrays(compute.index_in(texts, levels), levels)
    elif attribute.date_format is not None:
        dates = {cell: _iso_text(cell, attribute.date_format) for cell in set(cells) if cell}
        converted = pa.array([dates.get(cell or "") for cell in cells], pa.string())
    if converted.null_count > texts.null_count:
        row = compute.index(compute.xor(converted.is_null(), texts.is_null()), True).as_py()
        cause = (
            f"{shortened(str(cells[row]))!r} is not as {shortened(attribute.name)!r} is declared"
        )
        raise _invalid(source, numbers[row], cause)
    return converted


def _parsed(
    parse: Callable[[str], list[Item]], lines: Lines, source: Source
) -> Iterator[tuple[int, list[Item]]]:
    """Parse lines, and leave out those that give nothing. An error names its line."""
    for number, line in lines:
        try:
            items = parse(line.strip())
        except NotImplementedError as error:
            raise unsupported(source.name, f"ARFF with {error} (line {number})") from None
        except ValueError as error:
            raise _invalid(source, number, error) from None
        if items:
            yield number, items


def read_arff(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read the rows as text. A nominal attribute is a category, even if its levels are numbers."""
    file_format = FileFormat("ARFF", source.encoding, decimal=".")
    with source.open_text() as file:
        lines = enumerate(file, 1)
        header = takewhile(lambda line: not _DATA_LINE.match(line[1]), lines)
        attributes = [one for _, (one,) in _parsed(_declared, header, source)]
        if len({one.name for one in attributes}) < max(len(attributes), 1):
            raise ValueError(
                f"{source.name} is not valid ARFF: it needs attributes of different names."
            )
        rows = _parsed(lambda line: _row(line, attributes), lines, source)
        size = rows_per_batch(len(attributes), MAX_BATCH_OBJECTS)
        for n_before in count(0, size):
            block = list(islice(rows, size))
            check_cell_count(source, n_before + len(block), len(attributes))
            numbers = [number for number, _ in block]
            columns = {
                one.name: _column([cells[position] for _, cells in block], one, numbers, source)
                for position, one in enumerate(attributes)
            }
            yield Batch(pa.table(columns), np.array(numbers, np.int64), file_format)
            if len(block) < size:
                return
