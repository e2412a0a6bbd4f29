"""Imputing a raw table: its cells as numbers for the search, and predictions as cells again."""

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.estimators.impute.donors import Donors
from nearkin.predict.weights import Weighting
from nearkin.storage.objects import stored
from nearkin.tables.cells import are_equal_numbers, is_missing, number_spellings
from nearkin.tables.encodings import (
    Encoding,
)
from nearkin.tables.kinds import (
    check_long_integers,
    infer_column_types,
    kind_by_name,
    resolve_overrides,
)
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, Table, to_text

_FILLED_KINDS = ("number", "category", "boolean", "date")
_NO_CELLS = np.empty(0)


class Fill(NamedTuple):
    """The gaps of one column, and their values."""

    position: int
    rows: Positions
    values: NDArray[Any]  # Floats, dates, or objects that are like the column's other cells.


def _blanked(column: Column, markers: Collection[str]) -> Column:
    """Empty the cells that are one of `markers`, as text or as a number."""
    if not markers:
        return column
    texts, inverse = column.cells
    is_marker = np.array([text in markers for text in texts], bool)
    is_marker = (is_marker | np.array(are_equal_numbers(column, markers), bool))[inverse]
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
    """Convert pandas' timestamps and durations to types that a model file can hold."""

    def built_in(cell: Any) -> Any:
        if isinstance(cell, datetime.timedelta):
            return np.timedelta64(cell, "us")
        return cell.to_pydatetime() if hasattr(cell, "to_pydatetime") else cell

    return np.fromiter(map(built_in, cells), object, len(cells)) if cells.dtype == object else cells


@stored
@dataclass(frozen=True, eq=False)
class ImputedColumn:
    """How one column's cells become numbers, and how predicted numbers become cells."""

    position: int
    encoding: Encoding
    # The column's distinct values in ascending order, and a cell that spells each. A prediction
    # becomes the cell of the nearest value. Both are empty if any number can be written.
    numbers: Floats
    cells: NDArray[Any]
    decimals: int | None  # Decimal places, if the column is numbers written as text.

    @classmethod
    def fit(cls, column: Column, position: int, kind: str) -> "ImputedColumn":
        """Fit to a column of one of the kinds that are filled."""
        encoding = fit_encoding(column, kind)
        fitted = cls(position, encoding, _NO_CELLS, _NO_CELLS, None)
        if encoding.reads_as_is(column):
            return fitted
        if (decimals := encoding.count_decimals(column)) is not None:
            return replace(fitted, decimals=decimals)
        # Of several spellings of a value, the commonest is used.
        texts, inverse = column.cells
        _, firsts, counts = np.unique(inverse, return_index=True, return_counts=True)
        numbers = encoding.read(column)[firsts]
        order = np.lexsort((np.argsort(np.argsort(np.array(texts, object))), -counts, numbers))
        order = order[~np.isnan(numbers[order])]
        numbers, commonest = np.unique(numbers[order], return_index=True)
        cells = column.take(firsts[order[commonest]]).values
        return replace(fitted, numbers=numbers, cells=_storable(cells))

    def gaps(self, column: Column, numbers: Floats) -> NDArray[np.bool_]:
        """Mark a column's gaps, given what `read` made of it. A level with no rank is no gap."""
        return column.missing_mask() if self.encoding.order else np.isnan(numbers)

    def decode(self, numbers: Floats, column: Column) -> NDArray[Any]:
        """Turn predictions into cells for a column."""
        if self.encoding.reads_as_is(column):
            return numbers
        if len(self.cells):
            middles = self.numbers[:-1] / 2 + self.numbers[1:] / 2
            return np.asarray(self.cells[np.searchsorted(middles, numbers)])
        if self.decimals is None:
            return numbers
        mark = self.encoding.decimal or "."
        texts = (f"{number:z.{self.decimals}f}".replace(".", mark) for number in numbers.tolist())
        return np.fromiter(texts, object, len(numbers))


def _kind_to_fill(column: Column, kind: str, is_given: bool) -> str:
    """Give a column's kind. A constant is filled by vote, and an empty column has no donors."""
    if kind == "constant" and not is_given:
        return "empty" if all(map(is_missing, column.cells[0])) else "category"
    if kind in _FILLED_KINDS and column.missing_mask().all():
        return "empty"
    return kind if is_given else kind_by_name(column, kind)


@stored
@dataclass(frozen=True, eq=False)
class TableDonors:
    """The fitted rows of a table, as numbers, and how each column is read and written."""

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
        check_long_integers(table, kinds)
        # Where NA marks the gaps among numbers, it does among categories too.
        for column in table.columns:
            if types[column.name].kind == "number":
                texts |= _markers_among_numbers(column)

        given = resolve_overrides(table, kinds)
        all_kinds, fitted, numbers = [], [], []
        for position, column in enumerate(table.columns):
            kind = types[column.name].kind
            column = column if kind in ("number", "ignore") else _blanked(column, texts)
            all_kinds.append(kind := _kind_to_fill(column, kind, is_given=column.name in given))
            if kind == "category" and types[column.name].kind == "number":
                column = _blanked(column, texts)
            if kind in _FILLED_KINDS:
                fitted.append(ImputedColumn.fit(column, position, kind))
                numbers.append(fitted[-1].encoding.read(column))
        if not fitted:
            raise ValueError("No column holds numbers, categories or dates to fill gaps from.")
        categories = tuple(at for at, one in enumerate(fitted) if not one.encoding.is_ordered)
        ordinals = tuple(at for at, one in enumerate(fitted) if one.encoding.order)
        donors = Donors(np.column_stack(numbers), "gower", n_jobs, categories, ordinals=ordinals)
        return cls(all_kinds, sorted(texts), fitted, donors)

    def gaps(self, table: Table) -> NDArray[np.bool_]:
        """Mark the gaps of a table like the fitted one, except in its ignored columns."""
        fitted = {one.position: one for one in self.columns}
        is_gap = np.zeros(table.shape, bool)
        for position, kind in enumerate(self.kinds):
            if kind != "ignore":
                column = _blanked(table.columns[position], self.markers)
                own = fitted.get(position)
                is_gap[:, position] = (
                    own.gaps(column, own.encoding.read(column)) if own else column.missing_mask()
                )
        return is_gap

    def fills(self, table: Table, k: int, weights: Weighting) -> list[Fill]:
        """Predict the gaps of a table like the fitted one."""
        columns = [_blanked(table.columns[one.position], self.markers) for one in self.columns]
        numbers = np.column_stack(
            [one.encoding.read(column) for one, column in zip(self.columns, columns, strict=True)]
        )
        has_donors = self.donors.counts > 0
        gaps = map(ImputedColumn.gaps, self.columns, columns, numbers.T)
        is_gap = np.column_stack(list(gaps)) & has_donors
        numbers[np.isnan(numbers) & has_donors] = self.donors.predict_gaps(numbers, k, weights)
        return [
            Fill(one.position, np.flatnonzero(own_gaps), one.decode(values[own_gaps], column))
            for one, column, values, own_gaps in zip(
                self.columns, columns, numbers.T, is_gap.T, strict=True
            )
            if own_gaps.any()
        ]
