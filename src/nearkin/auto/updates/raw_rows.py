"""The training rows before encoding, by id, for explanations and baselines."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Ids
from nearkin.storage.objects import stored
from nearkin.tables.schema import Schema, concatenate_rows
from nearkin.tables.table import Column, FeatureRows, Table

# Part of the model file format: the ids, and then each kept column's values or the sparse matrix.
_Segment = list[Any]


def _concatenate(segments: Sequence[_Segment]) -> _Segment:
    return list(map(concatenate_rows, zip(*segments, strict=True)))


def _take(segment: _Segment, rows: NDArray[Any]) -> _Segment:
    return [array[rows] for array in segment]


@stored
class RawRows(NamedTuple):
    """Parsed rows, in segments of ascending ids. An edit makes a new object.

    A new segment is merged with the last until it is less than half as long (the Bentley-Saxe
    method), so adding a row takes amortised logarithmic time.
    """

    column_names: list[str]  # Of the columns that are kept; empty for a sparse matrix.
    segments: list[_Segment]
    # The id at which rows with late keys began to be added, and the number of such rows since their
    # offsets were last fitted. They tell `late_offsets` when to fit again.
    first_late_id: int | None = None
    n_pending: int = 0
    # The rows from this id on were added lately, and are not yet donors to queries with gaps.
    donor_id_limit: int | None = None
    # A cache that is not stored: `erasure.key_counts` of the rows.
    key_counts: Mapping[tuple[str | None, bool], NDArray[np.int64]] | None = None

    @classmethod
    def of(cls, rows: FeatureRows, schema: Schema) -> "RawRows":
        """Hold rows under the ids from 0. Columns that the user asked to ignore are not kept."""
        names = [name for name, (kind, _) in schema.column_types.items() if kind != "ignore"]
        return cls(names, []).added(np.arange(rows.shape[0]), rows, schema)

    def added(self, ids: Ids, rows: FeatureRows, schema: Schema) -> "RawRows":
        """Add rows that have the schema's columns."""
        if self.column_names:
            names = self.column_names
            new: _Segment = [
                ids,
                *(schema.encoding_of(name).parse(rows.column(name)) for name in names),
            ]
        else:
            new = [ids, rows]
        segments = list(self.segments)
        while segments and len(segments[-1][0]) <= 2 * len(new[0]):
            new = _concatenate([segments.pop(), new])
        return self._replace(segments=[*segments, new])

    def removed(self, ids: Ids) -> "RawRows":
        """Drop rows by id."""
        segments = []
        for segment in self.segments:
            is_kept = ~np.isin(segment[0], ids)
            segments.append(segment if is_kept.all() else _take(segment, is_kept))
        return self._replace(segments=segments, donor_id_limit=None)

    def column(self, name: str) -> tuple[Ids, Column]:
        """Give the ids and one kept column, without reading the others."""
        position = 1 + self.column_names.index(name)
        ids, values = _concatenate([[one[0], one[position]] for one in self.segments])
        return ids, Column(name, values, is_parsed=True)

    def oldest(self, schema: Schema) -> FeatureRows:
        """Give the row of the lowest id, or no row if there is none, without reading the others."""
        segment = next((one for one in self.segments if len(one[0])), self.segments[0])
        return self._replace(segments=[[array[:1] for array in segment]]).rows(schema)

    def rows(self, schema: Schema, ids: Ids | None = None) -> FeatureRows:
        """Give the rows of `ids` in that order, or all by ascending id; ignored cells are empty."""
        if ids is None:
            found = _concatenate(self.segments)
        else:
            found = _concatenate(
                [_take(one, np.flatnonzero(np.isin(one[0], ids))) for one in self.segments]
            )
            found = _take(found, np.searchsorted(found[0], ids))
        found_ids, *arrays = found
        if not self.column_names:
            return arrays[0]
        kept = dict(zip(self.column_names, arrays, strict=True))
        empty = np.full(len(found_ids), None)
        encodings = {name: schema.encoding_of(name) for name in schema.column_types}
        columns = [
            Column(
                name, kept.get(name, empty), one.has_exact_levels, is_parsed=True, order=one.order
            )
            for name, one in encodings.items()
        ]
        return Table(columns, schema.has_names)


def parsed_rows(rows: FeatureRows, schema: Schema) -> FeatureRows:
    """Parse the cells of rows as a schema reads them, without encoding them."""
    return RawRows.of(rows, schema).rows(schema)
