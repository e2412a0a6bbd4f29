"""Imputing a raw table: its cells as numbers for the search, and predictions as cells again."""

import datetime
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.estimators.impute.donors import Donors
from nearkin.predict.weights import Weighting
from nearkin.storage.objects import stored
from nearkin.tables.cells import is_missing, number_spellings
from nearkin.tables.dates import as_dates
from nearkin.tables.encodings import (
    CategoryEncoding,
    DateEncoding,
    NumberEncoding,
    category_keys,
    fit_encoding,
)
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.table import Column, Table, to_text

_FILLED_KINDS = ("number", "category", "boolean", "date")
_PLAIN_NUMBER = {mark: re.compile(rf"-?[0-9]+(?:[{mark}]([0-9]+))?") for mark in ".,"}
_MAX_DIGITS = 15
_NO_CELLS = np.empty(0)


class Fill(NamedTuple):
    """The gaps of one column, and their values."""

    position: int
    rows: Positions
    values: NDArray[Any]  # Floats, dates, or objects that are like the column's other cells.


def _blanked(column: Column, markers: Collection[str]) -> Column:
    """Empty the cells that are one of some texts."""
    if not markers:
        return column
    texts, inverse = column.cells
    is_marker = np.array([text in markers for text in texts], bool)[inverse]
    if not is_marker.any():
        return column
    empty: Any = np.nan if column.dtype.kind in "fiu" else None
    return replace(column, data=np.where(is_marker, empty, column.values))


def _markers_among_numbers(column: Column) -> set[str]:
    """Give the texts, such as NA, that stand for a gap in a column of numbers."""
    if column.dtype != object:
        return set()
    return set(filter(is_missing, number_spellings(column).examples.cells[0])) - {""}


def _storable(cells: NDArray[Any]) -> NDArray[Any]:
    """Give cells in types that a model file holds, which pandas' times are not."""

    def plain(cell: Any) -> Any:
        if isinstance(cell, datetime.timedelta):
            return np.timedelta64(cell, "us")
        return cell.to_pydatetime() if hasattr(cell, "to_pydatetime") else cell

    return np.fromiter(map(plain, cells), object, len(cells)) if cells.dtype == object else cells


def _plain_decimals(column: Column, mark: str) -> int | None:
    """Give the most decimals in a column of text, if all its numbers are plain, such as -1.25."""
    matches = [_PLAIN_NUMBER[mark].fullmatch(one) for one in column.cells[0] if not is_missing(one)]
    first = column.take([int(np.argmin(column.missing_mask()))]).values[0]
    if not isinstance(first, str) or not all(matches):
        return None
    return min(_MAX_DIGITS, max((len(one[1] or "") for one in matches if one), default=0))


@stored
@dataclass(frozen=True, eq=False)
class ImputedColumn:
    """How one column's cells become numbers, and how predicted numbers become cells."""

    position: int
    encoding: NumberEncoding | DateEncoding | CategoryEncoding
    # A prediction becomes the cell of the closest of these ascending numbers, if there are any.
    numbers: Floats
    cells: NDArray[Any]
    decimals: int | None  # Of plain numbers that are text.

    @classmethod
    def fit(cls, column: Column, position: int, kind: str) -> "ImputedColumn":
        """Fit to a column of one of the kinds that are filled."""
        encoding: Any = fit_encoding(column, kind, None)
        fitted = cls(position, encoding, _NO_CELLS, _NO_CELLS, None)
        if kind == "number":
            if column.dtype != object:
                return fitted
            if (decimals := _plain_decimals(column, encoding.decimal or ".")) is not None:
                return replace(fitted, decimals=decimals)
        # Of several spellings of a value, the commonest is used.
        texts, inverse = column.cells
        _, firsts, counts = np.unique(inverse, return_index=True, return_counts=True)
        numbers = fitted.encode(column)[firsts]
        order = np.lexsort((np.argsort(np.argsort(np.array(texts, object))), -counts, numbers))
        order = order[~np.isnan(numbers[order])]
        numbers, commonest = np.unique(numbers[order], return_index=True)
        cells = column.take(firsts[order[commonest]]).values
        return replace(fitted, numbers=numbers, cells=_storable(cells))

    def encode(self, column: Column) -> Floats:
        """Give numbers, days or category codes, with NaN for a gap."""
        encoding = self.encoding
        if column.dtype.kind == "f" and np.isnan(column.values).all():  # Whatever its kind.
            return np.full(column.n_rows, np.nan)
        if isinstance(encoding, NumberEncoding):
            return encoding.parse(column)
        if isinstance(encoding, DateEncoding):
            since_epoch = as_dates(column, encoding.day_first) - np.datetime64(0, "us")
            return np.asarray(since_epoch / np.timedelta64(1, "D"))
        is_empty = np.array([not key for key in category_keys(column, encoding.is_boolean)], bool)
        return np.where(is_empty[column.cells[1]], np.nan, encoding.encode(column).codes[0][0])

    def decode(self, numbers: Floats, column: Column) -> NDArray[Any]:
        """Turn predictions into cells for a column."""
        is_numeric = isinstance(self.encoding, NumberEncoding) and column.dtype != object
        if len(self.cells) and not is_numeric:
            middles = self.numbers[:-1] / 2 + self.numbers[1:] / 2
            return np.asarray(self.cells[np.searchsorted(middles, numbers)])
        if self.decimals is None or is_numeric:
            return numbers
        mark = getattr(self.encoding, "decimal", None) or "."
        texts = (f"{number:z.{self.decimals}f}".replace(".", mark) for number in numbers.tolist())
        return np.fromiter(texts, object, len(numbers))


def _kind_to_fill(column: Column, kind: str, is_given: bool) -> str:
    """Give a column's kind. A constant is filled by vote, and an empty column has no donors."""
    if kind == "constant" and not is_given:
        return "empty" if all(map(is_missing, column.cells[0])) else "category"
    return "empty" if kind in _FILLED_KINDS and column.missing_mask().all() else kind


@stored
@dataclass(frozen=True, eq=False)
class TableDonors:
    """The fitted rows of a table."""

    kinds: list[str]  # Of every column.
    markers: list[str]  # The texts that stand for a gap in any column, besides the empty one.
    columns: list[ImputedColumn]
    donors: Donors

    @classmethod
    def fit(
        cls, table: Table, kinds: Mapping[Any, str] | None, markers: list[Any], n_jobs: int | None
    ) -> "TableDonors":
        """Fit to a table, in which `markers` stand for gaps."""
        if not table.shape[0]:
            raise ValueError("The table has no rows to fill gaps from.")
        texts = {to_text(marker).strip() for marker in markers} - {""}
        types = infer_column_types(table, kinds)
        columns = [
            column if types[column.name].kind == "ignore" else _blanked(column, texts)
            for column in table.columns
        ]
        table = replace(table, columns=columns)
        types = infer_column_types(table, kinds)  # Without its markers, a column may be numbers.
        # Where NA marks the gaps among numbers, it does among categories too.
        for column in table.columns:
            if types[column.name].kind == "number":
                texts |= _markers_among_numbers(column)

        all_kinds, fitted, numbers = [], [], []
        for position, column in enumerate(table.columns):
            kind, note = types[column.name]
            column = column if kind in ("number", "ignore") else _blanked(column, texts)
            all_kinds.append(kind := _kind_to_fill(column, kind, is_given=not note))
            if kind in _FILLED_KINDS:
                fitted.append(ImputedColumn.fit(column, position, kind))
                numbers.append(fitted[-1].encode(column))
        if not fitted:
            raise ValueError("No column holds numbers, categories or dates to fill gaps from.")
        categories = tuple(
            at for at, one in enumerate(fitted) if isinstance(one.encoding, CategoryEncoding)
        )
        donors = Donors(np.column_stack(numbers), "gower", n_jobs, categories)
        return cls(all_kinds, sorted(texts), fitted, donors)

    def gaps(self, table: Table) -> NDArray[np.bool_]:
        """Mark the gaps of a table like the fitted one, except in its ignored columns."""
        fitted = {one.position: one for one in self.columns}
        is_gap = np.zeros(table.shape, bool)
        for position, kind in enumerate(self.kinds):
            if kind != "ignore":
                column = _blanked(table.columns[position], self.markers)
                own = fitted.get(position)
                is_gap[:, position] = np.isnan(own.encode(column)) if own else column.missing_mask()
        return is_gap

    def fills(self, table: Table, k: int, weights: Weighting) -> list[Fill]:
        """Predict the gaps of a table like the fitted one."""
        columns = [_blanked(table.columns[one.position], self.markers) for one in self.columns]
        numbers = np.column_stack(list(map(ImputedColumn.encode, self.columns, columns)))
        is_gap = np.isnan(numbers) & (self.donors.counts > 0)
        numbers[is_gap] = self.donors.predict_gaps(numbers, k, weights)
        return [
            Fill(one.position, np.flatnonzero(own_gaps), one.decode(values[own_gaps], column))
            for one, column, values, own_gaps in zip(
                self.columns, columns, numbers.T, is_gap.T, strict=True
            )
            if own_gaps.any()
        ]
