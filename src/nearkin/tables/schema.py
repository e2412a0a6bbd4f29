"""`Schema`: the fitted encodings that turn a table into `Features`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Floats32, SparseRows, TableLike, check_n_features
from nearkin._utils.hashes import content_hashes, mix_bits
from nearkin._utils.messages import option
from nearkin._utils.threads import cached_property
from nearkin.storage.objects import stored
from nearkin.tables.conversion import as_table, records_as_table
from nearkin.tables.encodings import (
    CategoryEncoding,
    DateEncoding,
    Encoding,
    NumberEncoding,
    OrdinalEncoding,
    VectorEncoding,
)
from nearkin.tables.kinds import USED_KINDS, ColumnType, infer_column_types
from nearkin.tables.late_encoding import LateEncoding
from nearkin.tables.months import YearParts, decimal_years, find_year_parts
from nearkin.tables.records import as_records
from nearkin.tables.table import Column, FeatureRows, Table
from nearkin.tables.text_encodings import SentenceEncoding, TfidfEncoding

_MAX_DENSE_COLUMNS = 400  # With more sparse columns, a dense copy would be mostly zeros.
_MAX_SPARSE_COLUMNS = 1 << 24  # A model stores coefficients for each, even if it is empty.
# A learned distance tells up to so many levels apart by rank alone, even if the target does not
# follow their order, as with an enum of places. More levels need their codes too.
_MAX_RANKED_LEVELS = 32
_MAX_CHANCE_DUPLICATES = 0.05  # If a row is expected to have this many, duplicates are no surprise.
_MIN_DUPLICATE_SHARE = 0.01  # Fewer duplicates hardly move a validation score.
_MIN_DISTINCT_ROWS = 20  # With fewer, the columns have so few values that rows must repeat.


def stack_columns(
    parts: Sequence[Any], max_dense_columns: int, dtype: DTypeLike | None = None
) -> Any:
    """Stack dense and sparse matrices side by side.

    The result is a CSR array if the sparse parts have more than `max_dense_columns` columns in
    all, and dense otherwise. By default its dtype is the common type of the parts.
    """
    if sum(part.shape[1] for part in parts if sparse.issparse(part)) > max_dense_columns:
        return sparse.hstack([sparse.csr_array(part) for part in parts], "csr", dtype)
    dense = [part.toarray() if sparse.issparse(part) else part for part in parts]
    return np.hstack(dense, dtype=dtype)


def concatenate_rows(parts: Sequence[Any]) -> Any:
    """Join arrays, or else sparse matrices, along their first axis."""
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


class Features(NamedTuple):
    """Encoded rows."""

    numbers: Floats  # (row, number), with the median for a missing value.
    codes: NDArray[np.int32]  # (row, category)
    vectors: list[Any]  # A sparse or dense matrix for each vector-valued column.
    n_levels: list[int]  # Of each category.
    sources: tuple[list[str], ...]  # The source column of each number, category and matrix.
    # By column, as (row, coordinate): those of `Schema.missing_offsets`, and then of late keys.
    offsets: Mapping[str, Floats32] = {}
    has_late_key: Mapping[str, NDArray[np.bool_]] = {}  # For each column with a `LateEncoding`.
    # Marks the missing cells, by column. A column that has none may be left out.
    missing: Mapping[str, NDArray[np.bool_]] = {}

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.numbers)

    def take(self, rows: Any) -> "Features":
        """Select rows."""
        return self._replace(
            numbers=self.numbers[rows],
            codes=self.codes[rows],
            vectors=[block[rows] for block in self.vectors],
            offsets={name: values[rows] for name, values in self.offsets.items()},
            has_late_key={name: mask[rows] for name, mask in self.has_late_key.items()},
            missing={name: mask[rows] for name, mask in self.missing.items()},
        )

    def missing_matrix(self, names: Sequence[str]) -> NDArray[np.bool_]:
        """Mark the missing cells of some columns, as (row, column)."""
        matrix = np.zeros((self.n_rows, len(names)), bool)
        for place, name in enumerate(names):
            matrix[:, place] = self.missing.get(name, False)
        return matrix

    def with_cells(self, others: "Features", masks: Mapping[str, NDArray[np.bool_]]) -> "Features":
        """Take some cells from as many other rows. `masks` marks them, by column."""

        def merged(name: str, own: Any, other: Any) -> Any:
            if name not in masks:
                return own
            return concatenate_rows([own, other])[
                np.arange(self.n_rows) + self.n_rows * masks[name]
            ]

        def by_name(own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
            return {name: merged(name, own[name], other[name]) for name in own}

        number_names, category_names, vector_names = self.sources
        is_taken = self._replace(missing=masks).missing_matrix
        return self._replace(
            numbers=np.where(is_taken(number_names), others.numbers, self.numbers),
            codes=np.where(is_taken(category_names), others.codes, self.codes),
            vectors=list(map(merged, vector_names, self.vectors, others.vectors)),
            offsets=by_name(self.offsets, others.offsets),
            has_late_key=by_name(self.has_late_key, others.has_late_key),
        )

    def one_hot(self) -> Any:
        """One-hot encode the categories, as a sparse matrix. An unseen level is all zeros."""
        offsets = np.cumsum([0, *self.n_levels])
        is_seen = self.codes >= 0
        starts = np.concatenate([[0], np.cumsum(is_seen.sum(axis=1))])
        columns = (self.codes + offsets[:-1])[is_seen]
        values = np.ones(len(columns), np.float32)
        return sparse.csr_array((values, columns, starts), (self.n_rows, offsets[-1]))

    def standardized(self) -> Any:
        """Return one float32 matrix: standardised numbers, one-hot categories and vectors."""
        ordered = np.sort(self.numbers, axis=0)  # So that rounding does not depend on row order.
        # Dividing by the largest magnitude first keeps the variance from overflowing.
        magnitudes = np.maximum(np.abs(ordered).max(axis=0, initial=0), 1e-300)
        scaled = ordered / magnitudes
        deviations = scaled.std(axis=0)
        centered = self.numbers / magnitudes - scaled.mean(axis=0)
        numbers = centered[:, deviations > 0] / deviations[deviations > 0]
        parts = [numbers, self.one_hot(), *self.vectors]
        return stack_columns(parts, _MAX_DENSE_COLUMNS, np.float32)

    def has_chance_duplicates(self) -> bool:
        """Tell whether duplicate rows are expected by chance, were the columns independent."""
        parts = [*self.numbers.T, *self.codes.T, *map(content_hashes, self.vectors)]
        expected = float(self.n_rows)
        for values in parts:
            expected *= np.square(np.unique(values, return_counts=True)[1] / self.n_rows).sum()
            if expected < _MAX_CHANCE_DUPLICATES:
                return False
        return True

    def with_number(self, values: NDArray[Any]) -> "Features":
        """Append a numeric column, such as the target, so that it is hashed too."""
        return self._replace(numbers=np.column_stack([self.numbers, values]))

    def copies(self) -> NDArray[np.intp] | None:
        """Give each row the number of its duplicate set, so that a split can keep a set together.

        Return None if duplicates are rare, or are expected by chance.
        """
        _, sets, sizes = np.unique(self.hashes(), return_inverse=True, return_counts=True)
        is_low_cardinality = len(sizes) < _MIN_DISTINCT_ROWS or sizes.max() > 0.1 * self.n_rows
        are_rare = len(sizes) > (1 - _MIN_DUPLICATE_SHARE) * self.n_rows
        return None if are_rare or is_low_cardinality or self.has_chance_duplicates() else sets

    def fingerprints(self) -> NDArray[np.uint64]:
        """Hash rows at float32 precision, so that they match after a round trip through a file."""
        with np.errstate(over="ignore"):
            rounded = self.numbers.astype(np.float32).astype(np.float64)
            return self._replace(numbers=rounded).hashes()

    def hashes(self, seed: int = 0) -> NDArray[np.uint64]:
        """Hash each row's content."""
        # Part of the model file format: the order of the parts decides the hashes.
        hashes = np.zeros(self.n_rows, np.uint64)
        for matrix in self.numbers, self.codes, *self.vectors:
            hashes = mix_bits(hashes + content_hashes(matrix, int(seed)))
        return hashes


def canonical_csr(X: TableLike) -> SparseRows:
    """Copy a sparse matrix as float64 CSR with no duplicates or zeros, refusing NaN."""
    if X.ndim != 2 or X.dtype.kind == "c":
        raise ValueError(f"A sparse X must be 2D and real; got {X.dtype} of shape {X.shape}.")
    matrix = sparse.csr_array(X, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    non_finite = np.flatnonzero(~np.isfinite(matrix.data))
    if len(non_finite):
        at = non_finite[0]
        row = np.searchsorted(matrix.indptr, at, "right") - 1
        raise ValueError(
            f"Found NaN or infinity in row {row}, column {matrix.indices[at]} of X; a sparse "
            "matrix cannot have gaps."
        )
    return matrix


def as_rows(X: TableLike) -> FeatureRows:
    """Return a `Table`, or a checked copy of a sparse matrix."""
    return canonical_csr(X) if sparse.issparse(X) else as_table(X)


def fit_encoding(
    column: Column, kind: str, text_encoder: Any = None, has_target: bool = False
) -> Encoding:
    """Fit the encoding for a column whose kind is in `USED_KINDS`."""
    if kind == "category" and column.order:
        return OrdinalEncoding.fit(column)
    if kind in ("category", "boolean"):
        return CategoryEncoding.fit(column, kind == "boolean")
    if kind == "vector":
        return VectorEncoding.fit(column)
    if kind == "text":
        if text_encoder is None:
            return TfidfEncoding.fit(column, has_fragments=has_target)
        return SentenceEncoding.fit(text_encoder)
    return (DateEncoding if kind == "date" else NumberEncoding).fit(column)


@stored
@dataclass(frozen=True, eq=False)
class Schema:
    """Each column's type and fitted encoding. A sparse matrix has none, and is used whole.

    A schema never changes; `partial_fit` and `forget` make a new one.
    """

    column_types: dict[str, ColumnType]
    encodings: dict[str, Encoding]
    n_columns: int
    has_names: bool
    # The stored form of `late_encodings`: a column's name, and then its `LateEncoding`'s fields.
    late_columns: tuple[tuple[Any, ...], ...] = ()
    # For each column of years that has its month or the like in other columns, those columns.
    year_parts: Mapping[str, YearParts] = field(default_factory=dict)
    # For each column whose first missing cells came after `fit`: the offset of such a cell.
    missing_offsets: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        rows: FeatureRows,
        kinds: Mapping[Any, str] | None = None,
        text_encoder: Any = None,
        target: Column | None = None,
        is_regression: bool = False,
    ) -> "Schema":
        """Fit to the result of `as_rows`."""
        if not isinstance(rows, Table):
            if kinds:
                raise ValueError(
                    f"{option('kinds')} does not apply to a sparse matrix, which is read whole."
                )
            if rows.shape[1] > _MAX_SPARSE_COLUMNS:
                raise ValueError(
                    f"The sparse rows have {rows.shape[1]:,} columns, and a learned distance takes "
                    f"up to {_MAX_SPARSE_COLUMNS:,}. Drop the empty ones, or hash to fewer."
                )
            return cls({}, {}, rows.shape[1], False)
        column_types = infer_column_types(rows, kinds, target, is_regression)
        encodings: dict[str, Encoding] = {}
        for name, (kind, note) in column_types.items():
            column = rows.column(name)
            if kind == "category" and len(column.order) > _MAX_RANKED_LEVELS:
                encodings[name] = CategoryEncoding.fit(column, is_boolean=False)
            elif kind in USED_KINDS:
                encodings[name] = fit_encoding(column, kind, text_encoder, target is not None)
                column_types[name] = ColumnType(kind, note or encodings[name].note(column))
        found = find_year_parts([rows.column(name) for name in encodings])
        year_parts = {
            name: parts for name, parts in found.items() if column_types[name].kind == "number"
        }
        return cls(column_types, encodings, len(column_types), rows.has_names, (), year_parts)

    @property
    def kinds(self) -> dict[str, str]:
        """Each column's kind, by name."""
        return {name: kind for name, (kind, _) in self.column_types.items()}

    def feature_names(self) -> NDArray[np.object_]:
        """Give an estimator's `feature_names_in_`, which it lacks if the columns had no names."""
        if not self.has_names:
            raise AttributeError("The fitted columns had no names.")
        return np.array(list(self.column_types), object)

    def column(self, rows: Table, name: str) -> Column:
        """Give a column for its encoding to read. A year with `year_parts` gets its fraction."""
        column = rows.column(name)
        if name not in self.year_parts:
            return column
        years = decimal_years(self.encodings[name].read(column), rows, self.year_parts[name])
        return replace(column, data=years)

    def encoding_of(self, name: str) -> Encoding:
        """Give any column's encoding. That of an unused column gives no features."""
        return self.encodings.get(name) or Encoding()

    @cached_property
    def late_encodings(self) -> dict[str, LateEncoding]:
        """By column, the encodings of the levels, words and values that came after `fit`."""
        return {name: LateEncoding(*fields) for name, *fields in self.late_columns}

    def with_late_encodings(self, encodings: Mapping[str, LateEncoding]) -> "Schema":
        """Replace `late_encodings`."""
        columns = tuple((name, one.keys, one.edges, one.offsets) for name, one in encodings.items())
        return replace(self, late_columns=columns)

    def late_indicators(self, rows: FeatureRows) -> dict[str, SparseRows]:
        """Mark each row's late keys, in a sparse matrix for each of `late_encodings`."""
        indicators = {}
        for name, late in self.late_encodings.items():
            column = rows.column(name)
            keys = self.encoding_of(name).keys(column)
            indicators[name] = late.indicators(keys, column.cells[1])
        return indicators

    def require_columns(self) -> None:
        """Raise if no column is used."""
        if self.column_types and not self.encodings:
            raise ValueError(
                "No column is left to measure distances by: each is constant or ignored."
            )

    @cached_property
    def _vector_names(self) -> list[str]:
        return [name for name, (kind, _) in self.column_types.items() if kind == "vector"]

    def align_columns(self, X: TableLike, owner: str) -> FeatureRows:
        """Convert rows, and align them with the fitted columns, by name or else by position.

        Rows that are matched by name may lack the unused columns. Records are never matched by
        position, as the order of their keys is arbitrary. `owner` is for error messages.
        """
        if (records := as_records(X, self.column_types, self._vector_names)) is not None:
            table = records_as_table(records, self.encodings)
            if self.has_names and table.names == list(self.column_types):
                return table
            if not self._matches_by_name(table):
                raise ValueError(
                    f"{owner} was fitted on columns without names, so it cannot look up the keys "
                    "of a record; pass a list of rows, each a list of its cells."
                )
            return self._with_fitted_names(self._columns_by_name(table))
        rows = as_rows(X)
        if self._matches_by_name(rows):
            return self._with_fitted_names(self._columns_by_name(rows))
        check_n_features(rows.shape[1], self.n_columns, "X", owner)
        if self.column_types:
            table = rows if isinstance(rows, Table) else as_table(rows.toarray())
            return self._with_fitted_names(table.columns)
        if isinstance(rows, Table):  # The schema was fitted to a sparse matrix.
            return canonical_csr(np.column_stack([column.values for column in rows.columns]))
        return rows

    def _matches_by_name(self, rows: FeatureRows) -> bool:
        if not isinstance(rows, Table) or not rows.has_names:
            return False
        return self.has_names or (
            bool(self.column_types) and all(map(rows.find, self.column_types))
        )

    def _columns_by_name(self, table: Table) -> list[Column]:
        """Find each fitted column. An unused one that is absent is replaced by an empty one."""
        found = {
            name: table.column(name) if name in self.encodings else table.find(name)
            for name in self.column_types
        }
        for name, column in found.items():
            if column is not None and column.name != name and column.name in found:
                found[name] = None  # The inexact match is another fitted column.
                if name in self.encodings:
                    raise ValueError(f"The column {name!r} is missing.")
        n_rows = table.shape[0]
        return [column or Column("", np.full(n_rows, None)) for column in found.values()]

    def _with_fitted_names(self, columns: Sequence[Column]) -> Table:
        renamed = [
            column if column.name == name else replace(column, name=name)
            for name, column in zip(self.column_types, columns, strict=True)
        ]
        return Table(renamed, self.has_names)

    def layout(self, rows: Table) -> Features:
        """Encode one row, only to show which features each column has. Text is not encoded."""
        return self.encode_without_text(rows.take([0]))

    def encode_without_text(self, rows: FeatureRows) -> Features:
        """Encode rows as `encode` does, but give each text an empty vector."""
        no_terms = TfidfEncoding([""], np.ones(1))  # A sentence encoder is slow to load.
        encodings = {name: no_terms if one.is_text else one for name, one in self.encodings.items()}
        return replace(self, encodings=encodings).encode(rows)

    def encode(self, rows: FeatureRows) -> Features:
        """Encode rows that have the fitted columns."""
        n_rows = rows.shape[0]
        encoded = {
            name: one.encode(self.column(rows, name)) for name, one in self.encodings.items()
        }
        numbers = [values for column in encoded.values() for values in column.numbers]
        codes = [pair for column in encoded.values() for pair in column.codes]
        vectors = [matrix for column in encoded.values() for matrix in column.vectors]
        number_sources = [name for name, column in encoded.items() for _ in column.numbers]
        code_sources = [name for name, column in encoded.items() for _ in column.codes]
        vector_sources = [name for name, column in encoded.items() for _ in column.vectors]
        if not self.column_types:  # A sparse matrix is one vector-valued column.
            vectors = [rows]
            vector_sources = ["X"]
        missing = {name: one.missing for name, one in encoded.items() if one.missing is not None}
        offsets = {
            name: np.full((n_rows, 1), offset, np.float32) * np.c_[missing.get(name, False)]
            for name, offset in self.missing_offsets.items()
        }
        late = self.late_indicators(rows)
        offsets |= {name: self.late_encodings[name].mean_offsets(one) for name, one in late.items()}
        return Features(
            np.array(numbers, np.float64).reshape(len(numbers), n_rows).T,
            np.array([values for values, _ in codes], np.int32).reshape(len(codes), n_rows).T,
            vectors,
            [n_levels for _, n_levels in codes],
            (number_sources, code_sources, vector_sources),
            offsets,
            {name: np.diff(one.indptr) > 0 for name, one in late.items()},
            missing,
        )
