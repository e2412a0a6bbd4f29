"""The search of a join: each query's nearest rows, under `same` and `max_distance`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin._utils.messages import option
from nearkin._utils.threads import blocks
from nearkin.index import Index
from nearkin.joining.distances import Distance, Points, without_gaps
from nearkin.joining.request import JoinRequest
from nearkin.tables.cells import as_numbers
from nearkin.tables.kinds import holds_numbers, infer_column_type
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, Table

UNMATCHED = -1

_BLOCK_RESULTS = 1 << 18  # Pairs that are searched for at once, which bounds the memory.
# Under a limit on the distance, few of a large k may be needed, so k grows by steps from here.
_FIRST_K, _K_GROWTH = 32, 8


NO_TAG = -1  # Of a row with a gap, and of a query whose values no row of the data has.


def _kind_of_key(column: Column) -> str:
    """Choose how a `same` column is compared.

    Dates, booleans and fractions are compared by value. All else is compared as text, so that long
    integers keep every digit.
    """
    with suppress(ValueError):  # A few codes among numbers are no mistake in a key.
        kind = infer_column_type(column).kind
        if kind == "date" and holds_numbers(column):  # A mistyped 20241231 is then no error.
            return "category"
        if kind in ("date", "boolean") or (kind == "number" and (as_numbers(column) % 1 > 0).any()):
            return kind
    return "date" if column.dtype.kind == "M" else "category"


def _positions(values: Ids, known: Ids) -> Ids:
    """Find values among ascending ones, or give `NO_TAG`."""
    positions = np.searchsorted(known, values)
    return np.where(np.append(known, np.nan)[positions] == values, positions, NO_TAG)


class Tagger:
    """Gives each row a tag that stands for its values in the `same` columns.

    Rows match only if their tags are equal. Only the constructor changes a tagger.
    """

    def __init__(self, data: Table, kinds: dict[str, str]) -> None:
        self._encodings = {}
        for column in data.columns:
            kind = kinds.get(column.name) or _kind_of_key(column)
            is_value = kind in ("number", "date", "boolean")
            self._encodings[column.name] = fit_encoding(column, kind if is_value else "category")
        # For each column, its values, and its combinations with the columns before it.
        self._known: list[tuple[Ids, Ids]] = []
        self.data_tags = self.tags_of(data)

    def tags_of(self, table: Table) -> Ids:
        """Give each row's tag. The constructor's call, on the data, defines the tags."""
        tags = np.zeros(table.shape[0], np.int64)
        for at, (name, encoding) in enumerate(self._encodings.items()):
            values, is_first = encoding.read(table.column(name)), at == len(self._known)
            known = np.unique(values[~np.isnan(values)]) if is_first else self._known[at][0]
            codes = _positions(values, known)
            pairs = np.where(
                (tags == NO_TAG) | (codes == NO_TAG), NO_TAG, tags * len(known) + codes
            )
            if is_first:
                self._known.append((known, np.unique(pairs[pairs != NO_TAG])))
            tags = _positions(pairs, self._known[at][1])
        return tags


class Matches(NamedTuple):
    """Pairs of a query and a row, by query and then by distance and row."""

    queries: Positions
    rows: Positions  # A query without a match is there once, with `UNMATCHED`.
    distances: Floats

    @classmethod
    def merged(cls, parts: list["Matches"]) -> "Matches":
        """Concatenate parts that have no query in common, and sort them by query."""
        nothing = cls(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))
        whole = cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))
        return whole.take(np.argsort(whole.queries, kind="stable"))

    def split(self, size: int) -> list["Matches"]:
        """Split between queries, into parts of about `size` pairs."""
        starts = np.unique(np.searchsorted(self.queries, self.queries[:: max(size, 1)])).tolist()
        return [self.take(slice(*run)) for run in pairwise([*starts, None])]

    def take(self, selection: Any) -> "Matches":
        """Select pairs."""
        return Matches(*(values[selection] for values in self))

    def ranks(self) -> Positions:
        """Number each query's pairs from 1."""
        positions = np.arange(len(self.queries))
        is_first = np.diff(self.queries, prepend=-1) != 0
        return positions - np.maximum.accumulate(positions * is_first) + 1


def _usable_rows(points: Points, tags: Ids | None) -> Positions:
    is_usable = np.ones(points.rows.shape[0], bool) if tags is None else tags != NO_TAG
    return np.flatnonzero(is_usable if points.is_empty is None else is_usable & ~points.is_empty)


class JoinSearch:
    """An index of the data's rows that can be matched."""

    def __init__(
        self, distance: Distance, tags: Ids | None, request: JoinRequest, is_self_join: bool
    ) -> None:
        rows, limit = distance.data.rows, request.max_distance
        n_choices = rows.shape[0] - is_self_join
        if request.k > n_choices and tags is None and limit is None:
            raise ValueError(
                f"{option('k', request.k)} is more than the {n_choices} "
                f"{'other ' if is_self_join else ''}rows to search."
            )
        self._is_self_join = is_self_join
        self._limit = np.inf if limit is None else limit
        self._rows = _usable_rows(distance.data, tags)
        self._k = min(request.k, len(self._rows))
        self._first_k = self._k if limit is None else min(self._k, _FIRST_K)
        self._index = None
        if len(self._rows):
            self._index = Index(
                rows if len(self._rows) == rows.shape[0] else rows[self._rows],
                distance.metric,
                distance.metric_params,
                n_jobs=request.n_jobs,
                copy=False,  # A file's rows then stay on disk.
                tags=None if tags is None else tags[self._rows],
            )

    def matches(self, points: Points, tags: Ids | None) -> Iterator[Matches]:
        """Yield the matches of all the queries, a block at a time."""
        usable = _usable_rows(points, tags)[: None if self._k else 0]
        for block in blocks(points.rows.shape[0], 1 + _BLOCK_RESULTS // (self._first_k + 1)):
            start, stop = np.searchsorted(usable, [block.start, block.stop])
            parts = list(self._within_limit(points, tags, usable[start:stop], self._first_k))
            is_unmatched = np.ones(block.stop - block.start, bool)
            for part in parts:
                is_unmatched[part.queries - block.start] = False
            queries = block.start + np.flatnonzero(is_unmatched)
            blank = Matches(
                queries, np.full(len(queries), UNMATCHED), np.full(len(queries), np.nan)
            )
            yield Matches.merged([*parts, blank])

    def _within_limit(
        self, points: Points, tags: Ids | None, queries: Positions, k: int
    ) -> Iterator[Matches]:
        for block in blocks(len(queries), 1 + _BLOCK_RESULTS // (k + 1)):
            found = self._nearest(points, tags, queries[block], k)
            ranks = found.ranks()
            # Rows are infinitely far apart if they have no column in common.
            is_kept = (ranks <= k) & (found.distances <= self._limit) & (found.distances < np.inf)
            if k < self._k:
                unfinished = found.queries[is_kept & (ranks == k)]
                is_kept &= ~np.isin(found.queries, unfinished)
                yield from self._within_limit(points, tags, unfinished, min(k * _K_GROWTH, self._k))
            yield found.take(is_kept)

    def _nearest(self, points: Points, tags: Ids | None, queries: Positions, k: int) -> Matches:
        """Give each query's k nearest rows, or all if there are fewer.

        A self-join asks for k + 1 and drops the query's own row. If that row is not among them, all
        k + 1 are returned.
        """
        assert self._index is not None
        k = min(k + self._is_self_join, len(self._rows))
        if tags is None:
            distances, ids = self._index.search(points.rows[queries], k)
            queries, distances, ids = np.repeat(queries, k), distances.ravel(), ids.ravel()
        else:
            ragged = self._index.search(points.rows[queries], k, tags=tags[queries], ragged=True)
            queries = np.repeat(queries, list(map(len, ragged[1])))
            distances, ids = map(np.concatenate, ragged)
        if points.gap_shares is not None:
            distances = without_gaps(distances, points.gap_shares[queries])
        found = Matches(queries, self._rows[ids], distances)
        return found.take(found.rows != found.queries) if self._is_self_join else found
