"""Parsing cells that hold lists of numbers, real or spelled as text."""

import re
from collections import Counter
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.messages import option
from nearkin.tables.cells import MINUS_SIGNS, is_missing, is_number
from nearkin.tables.table import Column, cached_per_column, shortened, to_text

_BRACKETS = ("[]", "{}", "()")
_ARRAY_REPR = re.compile(r"(?:array|tensor)\((\[.*\])(?:,\s*\w+=[^\[\]]*)?\)", re.DOTALL)
_SCALAR_REPR = re.compile(r"np\.\w+\(([^()]*)\)")  # NumPy 2 prints np.float32(0.5) in a list.
_GAP = re.compile(r"\.\.\.|\u2026|None|null|NULL|NA")  # An elision, or a missing item.
_FRACTION = r"[-+]?[0-9]+\.[0-9]+(?:[eE][-+]?[0-9]+)?"
_ITEM = r"[-+]?(?:0|[1-9][0-9]*)(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?"
_BARE_LIST = re.compile(rf"{_ITEM}(?:(?:[,;] ?|\s+){_ITEM})+")
_BARE_PAIR = re.compile(rf"{_FRACTION}(?:[,;] ?|\s+){_FRACTION}")
_MIN_BARE_INTEGERS = 8  # Fewer may be a telephone number, or codes.
_MIN_INTEGER_SHARE = 0.9  # Lists of integers are vectors if this share have the same length.
_MAX_COMPONENT = 1e30  # Long vectors are held as float32.
_NO_VECTOR = np.empty(0)


def _is_bare_list(text: str) -> bool:
    """Tell whether a cell lists numbers without brackets, and is not one number like 1,234.5."""
    if not _BARE_LIST.fullmatch(text) or is_number(text):
        return False
    if "," in text and re.search(r";|[0-9]\s", text):  # The commas may be decimal marks.
        return False
    n_items = len(re.findall(_ITEM, text))
    is_long = n_items >= (3 if "." in text else _MIN_BARE_INTEGERS)
    return is_long or bool(_BARE_PAIR.fullmatch(text))


def could_be_vector(cell: Any) -> bool:
    """Tell whether a cell is evidence that its column holds vectors.

    This is stricter than `parse_vector`, which also takes "0 0" once the column is known to.
    """
    if isinstance(cell, str):
        return cell.rstrip().endswith(("]", "}", ")")) or _is_bare_list(cell.strip())
    return isinstance(cell, list | tuple | np.ndarray)


def parse_vector(text: str) -> Floats | None:
    """Parse a list of numbers, or return None. Gaps and elisions become NaN."""
    if _BARE_LIST.fullmatch(text):
        return _split_numbers(text.replace(";", ","))
    if wrapped := _ARRAY_REPR.fullmatch(text):
        text = wrapped[1]
    if text[:1] + text[-1:] not in _BRACKETS or "_" in text:  # float() would accept 1_000.
        return None
    if text[0] == "(" and is_number(text):
        return None  # An accountant's (1,234).
    inner = text[1:-1].strip()
    if inner[:1] + inner[-1:] == "[]":  # A matrix of one row.
        inner = inner[1:-1]
    if not inner.isascii():
        inner = inner.translate(MINUS_SIGNS)
    numbers = _split_numbers(inner)
    if numbers is None:
        numbers = _split_numbers(_GAP.sub("nan", _SCALAR_REPR.sub(r"\1", inner)))
    return numbers


def _split_numbers(text: str) -> Floats | None:
    items = text.removesuffix(",").split(",") if "," in text else text.split()
    try:
        return np.fromiter(map(float, items), np.float64, len(items))
    except ValueError:
        return None


def _cell_vector(cell: Any) -> NDArray[Any] | None:
    """Return a cell's numbers: an empty array for a missing cell, and None if it is no vector."""
    if isinstance(cell, np.ndarray) and cell.ndim == 1 and cell.dtype.kind in "fiub":
        return cell
    if isinstance(cell, list | tuple | np.ndarray):
        types = set(map(type, cell)) - {type(None)}
        if all(issubclass(kind, Real | Decimal | np.bool_) for kind in types):
            return np.array(cell, np.float64)
        return _cell_vector(cell[0]) if len(cell) == 1 and np.ndim(cell[0]) == 1 else None
    text = to_text(cell).strip()
    return _NO_VECTOR if is_missing(text) else parse_vector(text)


@cached_per_column
def _cell_vectors(column: Column) -> list[NDArray[Any] | None]:
    return list(map(_cell_vector, column.values))


def holds_vectors(column: Column) -> bool:
    """Tell whether most of a column's cells are lists of numbers.

    Lists of integers of many lengths are sets of codes, and not vectors.
    """
    if column.matrix is not None:
        return True
    if column.dtype != object:
        return False
    if not any(map(could_be_vector, column.values if column.arrow is None else column.cells[0])):
        return False
    pairs = zip(column.values, _cell_vectors(column), strict=True)
    present = [(value, cell) for value, cell in pairs if cell is None or len(cell)]
    vectors = [cell for value, cell in present if cell is not None and could_be_vector(value)]
    if 2 * len(vectors) <= len(present):
        return False
    n_commonest = max(Counter(map(len, vectors)).values())
    if n_commonest >= min(_MIN_INTEGER_SHARE * len(vectors), max(len(vectors) - 1, 2)):
        return True
    return any((vector != np.floor(vector)).any() for vector in vectors)


def _cell_error(column: Column, row: int, problem: str) -> ValueError:
    text = " ".join(to_text(column.take([row]).values[0]).split())
    return ValueError(
        f"Found {shortened(text, 40)!r} in {column.place(row)}, {problem}; correct or empty that "
        f"cell, or leave the column out with {option('kinds', {column.name: 'ignore'})}."
    )


def _stack(column: Column, length: int | None) -> NDArray[Any]:
    cells = _cell_vectors(column)
    if length is None:
        lengths = Counter(len(cell) for cell in cells if cell is not None and len(cell))
        length = max(lengths, key=lengths.__getitem__, default=1)
    matrix = np.full((len(cells), length), np.nan)
    for row, cell in enumerate(cells):
        if cell is None:
            raise _cell_error(column, row, "which holds lists of numbers")
        if not np.isfinite(cell).all():
            if re.search(r"\.\.\.|\u2026", to_text(column.values[row])):
                raise _cell_error(column, row, "where '...' stands for numbers that were not saved")
            if not np.isnan(cell).all():
                raise _cell_error(column, row, "which has a gap or infinity among its numbers")
        elif len(cell) == length:
            matrix[row] = cell
        elif len(cell):
            raise _length_error(column, row, len(cell), length)
    return matrix


def _length_error(column: Column, row: int, found: int, expected: int) -> ValueError:
    return _cell_error(column, row, f"a vector of length {found} where the others have {expected}")


def as_vectors(column: Column, length: int | None = None) -> NDArray[Any]:
    """Convert a column to a matrix, with a row of NaN for a missing vector. Do not change it.

    All vectors must have the given length, or else the commonest.
    """
    matrix = column.matrix
    if matrix is None or length not in (None, matrix.shape[1]):
        matrix = _stack(column, length)
    largest = np.maximum(matrix.max(axis=1), -matrix.min(axis=1)).astype(np.float64)
    too_large = np.flatnonzero(largest > _MAX_COMPONENT)
    if len(too_large):
        raise _cell_error(
            column, int(too_large[0]), f"which has a number beyond {_MAX_COMPONENT:g}"
        )
    return matrix
