"""Reading the compared columns of both tables as the fields of records.

The records of the data come first, and then those of the queries unless it is a self-join.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from nearkin._utils.arrays import MAX_EXACT_INTEGER, Floats, Positions, SparseRows
from nearkin._utils.hashes import content_hashes
from nearkin.joining.columns import CODE, Choice, is_stray_text
from nearkin.joining.keys import read_values, without_leading_zeros
from nearkin.joining.places import Place, PlaceReader, coordinates
from nearkin.joining.texts import ones_matrix
from nearkin.tables.encodings import UNSEEN, category_keys
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, Table

Cells = tuple[list[str], Positions]  # As `Column.cells` gives them.

# Beside text, a number such as a price starts with this weight, as sources seldom agree on it.
_NUMBER_WEIGHT = 0.3
_MIN_DIGITS_FOR_TYPOS = 4  # A typo in a shorter integer cannot be told from another value.
_MIN_CODE_DIGITS = 6  # Beside text, integers that are all this long, and equally so, are codes.
_SAMPLE_VALUES = 1 << 17
_GRID_AXES = 3
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples shift the grids, so that no two share an edge.


class Quantity:
    """Numbers, dates, ranks, places or vectors, which can be near without being equal.

    Two values are as alike as it is rare for two random ones to be so near. The similarity is the
    log of that chance, over the log of the chance that two are equal. So no scale is needed, and
    outliers do no harm. A quantity does not change after construction.
    """

    def __init__(self, points: Floats) -> None:
        self._points = points
        self._present = np.flatnonzero(~np.isnan(points[:, 0]))
        # Drawn in the order of their hashes, the pairs do not depend on the order of the rows.
        rows = self._present[np.argsort(content_hashes(points[self._present]))]
        size = 2 + _SAMPLE_VALUES // points.shape[1] if len(rows) else 0
        gaps = self._gaps(*np.random.default_rng(0).choice(rows, (2, size)))
        n_equal = int((gaps == 0).sum())
        self._log_equal = np.log(np.clip(n_equal / (size + 1), 1 / (len(rows) + 2), 0.999))
        steps, counts = np.unique(gaps[gaps > 0], return_counts=True)
        self._steps = np.append(0.0, steps)
        # Half of the ties count as nearer, so that the greatest gap of a few keeps some similarity.
        self._shares = np.append(0.0, (np.cumsum(counts) - counts / 2) / max(size - n_equal, 1))

    def _gaps(self, firsts: Positions, seconds: Positions) -> Floats:
        differences = self._points[firsts] - self._points[seconds]
        if differences.shape[1] == 1:
            return np.abs(differences[:, 0])
        return np.sqrt(np.einsum("ij,ij->i", differences, differences))

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return self._points.shape[1]

    def similarities(self, firsts: Positions, seconds: Positions) -> Floats:
        """Compare pairs of records, from 0 to 1. A gap gives 0."""
        shares = np.interp(self._gaps(firsts, seconds), self._steps, self._shares)
        equal = np.exp(self._log_equal)
        return np.nan_to_num(np.log(equal + (1 - equal) * shares) / np.log(equal))

    def grid_terms(self) -> SparseRows:
        """Give vectors of length 1, in which near values share the cells of ever finer grids."""
        points = self._points[self._present]
        if self.width > _GRID_AXES and len(points):
            sample = points[:: 1 + len(points) // 1000]
            axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2]
            points = points @ axes[:_GRID_AXES].T
        ranks = rankdata(points, axis=0) / (len(points) + 1)
        n_grids = max(1, round(-self._log_equal / np.log(4)))  # Each has four times the cells.
        columns, width = np.empty((len(points), n_grids), np.int64), 0
        for grid in range(n_grids):
            side = 4 ** ((grid + 1) / ranks.shape[1])
            cells = (ranks * side + grid * _GOLDEN_RATIO % 1).astype(np.int64)
            shape = [int(side) + 2] * ranks.shape[1]
            columns[:, grid] = width + np.ravel_multi_index(tuple(cells.T), shape)
            width += int(np.prod(shape))
        starts = n_grids * np.searchsorted(self._present, np.arange(len(self._points) + 1))
        return ones_matrix(columns.ravel(), starts, width) / np.float32(n_grids**0.5)


class Field(NamedTuple):
    """A column, or the two of a place. With no texts and no quantity, it is equal or not."""

    values: NDArray[np.int32] | None = None  # Equal where the cells are, and 0 for a blank.
    texts: list[Cells] | None = None  # Of each table.
    is_code: bool = False  # Parts of a code mean nothing, but it may have a typo.
    quantity: Quantity | None = None
    weight: float = 1.0  # Before any is learned.


def _numbered(points: Floats) -> NDArray[np.int32]:
    """Number the distinct rows from 1, with 0 for a gap."""
    _, numbers = np.unique(content_hashes(points), return_inverse=True)
    return np.where(np.isnan(points[:, 0]), 0, numbers + 1).astype(np.int32)


def _code_cells(column: Column) -> Cells:
    return list(map(without_leading_zeros, category_keys(column))), column.cells[1]


def _integer_cells(numbers: Floats) -> Cells:
    distinct, inverse = np.unique(numbers, return_inverse=True)
    return ["" if np.isnan(one) else str(int(one)) for one in distinct.tolist()], inverse


def _day_cells(days: Floats) -> Cells:
    """Spell days as 20241231, so that typos in their digits can be found."""
    distinct, inverse = np.unique(np.floor(days), return_inverse=True)
    dates = np.nan_to_num(distinct).astype(np.int64).astype("datetime64[D]")
    texts = np.char.replace(dates.astype(str), "-", "")
    return np.where(np.isnan(distinct), "", texts).tolist(), inverse


def _read(columns: list[Column], kind: str) -> Floats:
    encoding = fit_encoding(columns[0], kind)
    values = np.concatenate([read_values(encoding, column) for column in columns])
    return values.astype(np.float64).reshape(len(values), -1)


def _number_field(columns: list[Column]) -> Field:
    """Read numbers that stand beside text. A cell such as "on request" counts as a blank."""
    is_number = [~is_stray_text(column) for column in columns]
    numbers = np.full((sum(map(len, is_number)), 1), np.nan)
    parts = [
        one if own.all() else one.take(own) for one, own in zip(columns, is_number, strict=True)
    ]
    numbers[np.concatenate(is_number)] = _read(parts, "number")
    present = numbers[~np.isnan(numbers)]
    field = Field(_numbered(numbers), quantity=Quantity(numbers), weight=_NUMBER_WEIGHT)
    if not len(present) or (present % 1).any():
        return field
    if np.abs(present).max() >= MAX_EXACT_INTEGER:  # Floats cannot tell such integers apart.
        return _column_field(columns, CODE, is_beside_text=True)
    shortest, longest = np.floor(np.log10(np.quantile(np.abs(present), [0.2, 0.99]) + 1)) + 1
    if shortest < _MIN_DIGITS_FOR_TYPOS:
        return field
    is_code = shortest == longest >= _MIN_CODE_DIGITS
    field = field._replace(texts=[_integer_cells(numbers[:, 0])], is_code=True)
    return field._replace(quantity=None, weight=1.0) if is_code else field


def _column_field(columns: list[Column], kind: str, is_beside_text: bool) -> Field:
    if kind == "text":
        return Field(texts=[column.cells for column in columns])
    if kind == CODE:
        return Field(texts=list(map(_code_cells, columns)), is_code=True)
    if kind == "number" and is_beside_text:
        return _number_field(columns)
    values = _read(columns, kind)
    if kind == "boolean" or (kind == "category" and not columns[0].order):
        # Unseen levels share one number, which no record of the data has.
        return Field(np.nan_to_num(values[:, 0] - UNSEEN + 1).astype(np.int32))
    field = Field(_numbered(values), quantity=Quantity(values))
    if kind == "date" and is_beside_text and not (values % 1 > 0).any():
        return field._replace(texts=[_day_cells(values[:, 0])], is_code=True)
    return field


def _place_field(tables: list[Table], place: Place) -> Field:
    reader = PlaceReader(tables[0], place)
    points = coordinates(np.concatenate([reader.read(table) for table in tables]))
    return Field(_numbered(points), quantity=Quantity(points))


def read_fields(tables: list[Table], choice: Choice) -> list[Field]:
    """Read the data, and the queries if there are any. Their columns have the data's names."""
    fields = [
        _column_field([table.column(name) for table in tables], kind, choice.has_text)
        for name, kind in choice.kinds.items()
        if not any(name in place for place in choice.places)
    ]
    return fields + [_place_field(tables, place) for place in choice.places]
