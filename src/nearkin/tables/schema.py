"""A whole table as features, the same way each time that rows arrive."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin._utils.hashes import content_hashes, mix_bits
from nearkin.storage.objects import stored
from nearkin.tables.encodings import Encoding, fit_encoding
from nearkin.tables.frames import Column, Table, as_table
from nearkin.tables.kinds import USED_KINDS, ColumnType, read_kinds

_MAX_DENSE_COLUMNS = 400
_MAX_CHANCE_DUPLICATES, _MIN_DUPLICATE_SHARE, _MIN_DISTINCT_ROWS = 0.05, 0.01, 20


class Features(NamedTuple):
    """Encoded rows."""

    numbers: Floats  # (row, number), with no gaps.
    codes: NDArray[np.int32]  # (row, category)
    blocks: list[Any]  # Of vectors, sparse or dense.
    n_levels: list[int]  # Of each category.
    owners: tuple[list[str], ...]  # The column behind each number, each category and each block.

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.numbers)

    def take(self, rows: Any) -> "Features":
        """Pick some rows."""
        blocks = [block[rows] for block in self.blocks]
        return self._replace(numbers=self.numbers[rows], codes=self.codes[rows], blocks=blocks)

    def indicators(self) -> Any:
        """Give a sparse column for each level of each category."""
        offsets, is_seen = np.cumsum([0, *self.n_levels]), self.codes >= 0
        starts = np.concatenate([[0], np.cumsum(is_seen.sum(axis=1))])
        columns = (self.codes + offsets[:-1])[is_seen]
        values = np.ones(len(columns), np.float32)
        return sparse.csr_array((values, columns, starts), (self.n_rows, offsets[-1]))

    def standardized(self) -> Any:
        """Give one matrix, in which a number has unit variance and a mismatch counts as much."""
        ordered = np.sort(self.numbers, axis=0)  # So that row order does not change a bit.
        units = np.maximum(np.abs(ordered).max(axis=0, initial=0), 1e-300)
        spreads = (ordered / units).std(axis=0)
        numbers = (self.numbers / units - (ordered / units).mean(axis=0))[:, spreads > 0] / spreads[
            spreads > 0
        ]
        parts = [numbers, self.indicators(), *self.blocks]
        if sum(part.shape[1] for part in parts if sparse.issparse(part)) > _MAX_DENSE_COLUMNS:
            return sparse.hstack([sparse.csr_array(part) for part in parts], "csr", np.float32)
        return np.hstack(
            [part.toarray() if sparse.issparse(part) else part for part in parts], dtype=np.float32
        )

    def repeats_by_chance(self) -> bool:
        """Tell whether the columns have so few values that equal rows are to be expected."""
        parts = [*self.numbers.T, *self.codes.T, *map(content_hashes, self.blocks)]
        expected = float(self.n_rows)
        for values in parts:
            expected *= np.square(np.unique(values, return_counts=True)[1] / self.n_rows).sum()
            if expected < _MAX_CHANCE_DUPLICATES:
                return False
        return True

    def with_number(self, values: NDArray[Any]) -> "Features":
        """Add a number, such as the target, for hashing."""
        return self._replace(numbers=np.column_stack([self.numbers, values]))

    def copies(self) -> NDArray[np.intp] | None:
        """Number the distinct rows, if many were entered more than once and not by chance."""
        _, numbers, sizes = np.unique(self.hashes(), return_inverse=True, return_counts=True)
        is_plausible = len(sizes) < _MIN_DISTINCT_ROWS or sizes.max() > 0.1 * self.n_rows
        is_rare = len(sizes) > (1 - _MIN_DUPLICATE_SHARE) * self.n_rows
        return None if is_rare or is_plausible or self.repeats_by_chance() else numbers

    def fingerprints(self) -> NDArray[np.uint64]:
        """Hash rows to float32's precision, so that they are known again after a trip to a file."""
        with np.errstate(over="ignore"):
            return self._replace(
                numbers=self.numbers.astype(np.float32).astype(np.float64)
            ).hashes()

    def hashes(self, seed: int = 0) -> NDArray[np.uint64]:
        """Give each row a random number that depends on its content alone."""
        hashes = np.zeros(self.n_rows, np.uint64)
        for matrix in self.numbers, self.codes, *self.blocks:
            hashes = mix_bits(hashes + content_hashes(matrix, int(seed)))
        return hashes


def _canonical_csr(X: Any) -> Any:
    if X.ndim != 2 or X.dtype.kind == "c":
        raise ValueError(f"A sparse X must be 2D and real; got {X.dtype} of shape {X.shape}.")
    matrix = sparse.csr_array(X, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    for at in np.flatnonzero(~np.isfinite(matrix.data))[:1]:
        row = np.searchsorted(matrix.indptr, at, "right") - 1
        raise ValueError(
            f"Found NaN or infinity in row {row}, column {matrix.indices[at]} of X; a sparse "
            "matrix cannot have gaps."
        )
    return matrix


def as_rows(X: Any) -> Any:
    """Give a `Table`, or a checked copy of a sparse matrix."""
    return _canonical_csr(X) if sparse.issparse(X) else as_table(X)


@stored
@dataclass(frozen=True, eq=False)
class Schema:
    """How each column was read. A sparse matrix is one block, and has no columns of its own."""

    readings: dict[str, ColumnType]
    encodings: dict[str, Encoding]
    n_columns: int
    has_names: bool

    @classmethod
    def of(
        cls,
        rows: Any,
        kinds: Mapping[Any, str] | None = None,
        text_encoder: Any = None,
        target: Column | None = None,
        is_amount: bool = False,
    ) -> "Schema":
        """Learn from what `as_rows` gave."""
        if not isinstance(rows, Table):
            if kinds:
                raise ValueError("kinds does not apply to a sparse matrix, which is read whole.")
            return cls({}, {}, rows.shape[1], False)
        readings = read_kinds(rows, kinds, target, is_amount)
        encodings = {
            name: fit_encoding(rows.column(name), kind, text_encoder)
            for name, (kind, _) in readings.items()
            if kind in USED_KINDS
        }
        return cls(readings, encodings, len(readings), rows.has_names)

    def require_columns(self) -> None:
        """Refuse a table of which nothing is used."""
        if self.readings and not self.encodings:
            raise ValueError(
                "No column is left to measure distances by: each is constant or ignored."
            )

    def conformed(self, rows: Any, owner: str) -> Any:
        """Give what `as_rows` gave the fitted names; a table with names may lack unused columns."""
        if (
            isinstance(rows, Table)
            and rows.has_names
            and (self.has_names or (self.readings and all(map(rows.find, self.readings))))
        ):
            found = {
                name: rows.column(name) if name in self.encodings else rows.find(name)
                for name in self.readings
            }
            for name, column in found.items():
                if column is not None and column.name != name and column.name in found:
                    found[name] = None  # It only looks like this column, and is another.
                    if name in self.encodings:
                        raise ValueError(f"The column {name!r} is missing.")
            empty = Column("", np.full(rows.shape[0], None))
            pairs = [(name, column or empty) for name, column in found.items()]
        elif rows.shape[1] != self.n_columns:
            raise ValueError(
                f"X has {rows.shape[1]} features, but {owner} is expecting {self.n_columns} "
                "features as input."
            )
        elif not self.readings:
            is_table = isinstance(rows, Table)
            return (
                _canonical_csr(np.column_stack([one.values for one in rows.columns]))
                if is_table
                else rows
            )
        else:
            table = rows if isinstance(rows, Table) else as_table(rows.toarray())
            pairs = list(zip(self.readings, table.columns, strict=True))
        columns = [one if one.name == name else replace(one, name=name) for name, one in pairs]
        return Table(columns, self.has_names)

    def encode(self, rows: Any) -> Features:
        """Encode rows that are like the fitted ones."""
        n_rows = rows.shape[0]
        encoded = {name: one.encode(rows.column(name)) for name, one in self.encodings.items()}
        owners = tuple(
            [name for name, parts in encoded.items() for _ in parts[sort]] for sort in range(3)
        )
        numbers, codes, blocks = (
            [part for parts in encoded.values() for part in parts[sort]] for sort in range(3)
        )
        if not self.readings:
            blocks, owners = [rows], ([], [], ["X"])
        return Features(
            np.array(numbers, np.float64).reshape(len(numbers), n_rows).T,
            np.array([values for values, _ in codes], np.int32).reshape(len(codes), n_rows).T,
            blocks,
            [n_levels for _, n_levels in codes],
            owners,
        )
