"""`Matcher`: the one implementation of `join` and of ``nearkin neighbors``."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from nearkin._utils.arrays import Ids, Positions
from nearkin._utils.messages import option
from nearkin.joining.assignment import assign
from nearkin.joining.clusters import find_clusters
from nearkin.joining.columns import NUMERIC_KINDS, Choice, Pairing, choose_columns, paired_column
from nearkin.joining.distances import (
    DenseDistance,
    Distance,
    ModelDistance,
    PlaceDistance,
    Points,
    TextDistance,
)
from nearkin.joining.fields import read_fields
from nearkin.joining.keys import Tagger
from nearkin.joining.limits import find_limit
from nearkin.joining.linking import RecordSearch
from nearkin.joining.records import DECIMALS, TIE_BREAK, Records
from nearkin.joining.request import AUTO, ColumnPair, JoinRequest
from nearkin.joining.search import UNMATCHED, Matches, MetricSearch, RowIndex, Search
from nearkin.tables.dates import looks_like_date
from nearkin.tables.kinds import resolve_overrides
from nearkin.tables.table import Column, FeatureRows, Table
from nearkin.tables.time_series import DTW, require_no_gaps, require_steps, step_kinds

_MAX_NAMED_COLUMNS = 12
_HALF_MICROSECOND = 0.5e-6 / 86_400  # In days, whose floats are rounded by less than this.
_ZONE = re.compile(
    r":[0-9.,]+\s*(?:[ap]m\s*)?(?:Z|UTC|GMT|(?:UTC|GMT)?\s*[-+][0-9])", re.IGNORECASE
)


def _paired(queries: Table, pairs: list[ColumnPair]) -> Table:
    return Table([paired_column(queries, pair) for pair in pairs])


class SeriesJoin:
    """Prepares a join under the dtw metric, where each row is one time series.

    Its `request` is the user's, with a kind for every column, so that exactly the steps are
    compared.
    """

    def __init__(self, data: Table, queries: Table, request: JoinRequest) -> None:
        pairing = Pairing(data, queries, request.table_names)
        if request.on:
            pairs = [pairing.resolve(pair, "on") for pair in request.on]
            self.request, steps = request, dict(pairs)
        else:
            self.request, steps = self._settle(data, queries, pairing, request)
        require_no_gaps([data.column(name) for name in steps])
        self._query_steps = list(steps.values())

    @staticmethod
    def _settle(
        data: Table, queries: Table, pairing: Pairing, request: JoinRequest
    ) -> tuple[JoinRequest, dict[str, str]]:
        """Give the request with its kinds filled in, and the queries' name for each step."""
        tables = request.table_names
        same = [pairing.resolve(pair, "same") for pair in request.same]
        # Here a column that only the queries have may be ignored too.
        query_kinds = {
            name: kind
            for name, kind in request.kinds.items()
            if kind == "ignore" and queries.find(name) and not data.find(name)
        }
        given = {
            data.column(name).name: kind
            for name, kind in request.kinds.items()
            if name not in query_kinds
        }
        keys = {pair.data for pair in same}
        steps = {name: kind for name, kind in step_kinds(data, given).items() if name not in keys}
        require_steps(steps)
        paired = {*pairing.query_names.values(), *(pair.query for pair in same)}
        unpaired = [(name, tables.data) for name in steps if name not in pairing.query_names]
        unpaired += [
            (name, tables.queries)
            for name in step_kinds(queries, query_kinds)
            if name not in paired
        ]
        if unpaired:
            name, side = unpaired[0]
            raise ValueError(
                f"The dtw metric compares whole series, but the column {name!r} is only in "
                f"{side}. Give both the same steps, with empty cells after a shorter series, or "
                f"pass {option('kinds', {name: 'ignore'})}."
            )
        others = {one.name: "ignore" for one in data.columns if one.name not in keys}
        kinds = others | steps | {name: given[name] for name in keys & given.keys()}
        return replace(request, kinds=kinds), {name: pairing.query_names[name] for name in steps}

    def check(self, queries: Table) -> None:
        """Refuse queries with a gap inside a series."""
        require_no_gaps([queries.column(name) for name in self._query_steps])


class Side(NamedTuple):
    """The rows of one table."""

    rows: FeatureRows
    frame: nw.DataFrame[Any] | None = None  # Their source, which knows the time zones.


def _is_zoned(column: Column, frame: nw.DataFrame[Any] | None) -> bool | None:
    """Tell whether a column's times name their zone, or give None if it holds no times."""
    if column.dtype.kind == "M":
        dtype = None if frame is None else frame.schema.get(column.name)
        return isinstance(dtype, nw.Datetime) and dtype.time_zone is not None
    if column.dtype != object:
        return None
    texts = filter(None, column.take(slice(100)).cells[0])
    times = [text for text in texts if looks_like_date(text)]
    return any(map(_ZONE.search, times)) if times else None


def _metric_distance(tables: list[Table], choice: Choice, request: JoinRequest) -> Distance:
    """Give the distance for the user's metric, or for columns that have units."""
    kinds, metric, data = choice.kinds, request.metric, tables[0]
    if choice.is_one_place:
        return PlaceDistance(data, choice.places[0])
    if metric == "gower":
        kinds = {name: "category" if kind == "text" else kind for name, kind in kinds.items()}
    elif metric is not None and list(kinds.values()) == ["text"]:
        return TextDistance([table.columns[0] for table in tables], metric, request.n_jobs)
    allowed = NUMERIC_KINDS + (("category", "boolean", "date") if metric == "hamming" else ())
    for name, kind in kinds.items():
        if metric not in (None, "gower") and kind not in allowed:
            raise ValueError(
                f"{option('metric')} {metric} needs numbers, and the column {name!r} is a {kind}; "
                f"use gower, or choose the columns with {option('on')}."
            )
    return DenseDistance(data, kinds, metric)


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_NAMED_COLUMNS else f"{len(names):,} columns"


class Matcher:
    """Matches queries with the rows of the data, which is a table or a matrix of numbers.

    The constructor takes the queries, or None to join the data to itself. Unless
    `needs_all_queries`, they may be the first of several chunks with the same columns. A matcher
    belongs to one join, and `matches` records in it what it found.
    """

    def __init__(self, data: Side, queries: Side | None, request: JoinRequest) -> None:
        self.columns: list[str] = []  # The names of those that are compared.
        self.left_out: dict[str, str] = {}  # The reason for each other column.
        self.limit = request.limit
        self.clusters: Positions | None = None  # Of each row, in a self-join with a limit.
        self._data, self._is_self_join = data.rows, queries is None
        self._choice: Choice | None = None
        self._same: list[ColumnPair] = []
        self._tagger: Tagger | None = None
        self._distance: Distance | None = None
        self._index: RowIndex | None = None
        self._n_queries = self._n_matched = 0
        self.is_optimal = True  # Whether a one-to-one matching is known to be the best.

        rows, other = data.rows, (queries or data).rows
        tables = request.table_names
        if not rows.shape[0]:
            raise ValueError(f"There are no rows in {tables.data}.")
        self._series = None
        if request.metric == DTW and isinstance(rows, Table):
            self._series = SeriesJoin(rows, other, request)
            request = self._series.request
        self._request = request
        if request.same:
            pairing = Pairing(rows, other, tables)
            self._same = list(dict.fromkeys(pairing.resolve(one, "same") for one in request.same))
            if len({pair.data for pair in self._same}) < len(self._same):
                raise ValueError(f"{option('same')} pairs one column of {tables.data} twice.")
            keys = Table([rows.column(pair.data) for pair in self._same])
            self._tagger = Tagger(keys, resolve_overrides(rows, request.kinds))
        dates = list(self._same)
        if request.model is not None:
            self._distance = ModelDistance(request.model, rows)
            self.columns = self._distance.columns
        elif isinstance(rows, Table):
            choice = choose_columns(rows, Pairing(rows, other, tables), self._same, request)
            self._choice, self.columns, self.left_out = choice, list(choice.kinds), choice.left_out
            dates += [pair for pair in choice.pairs if choice.kinds[pair.data] == "date"]
        else:
            self._distance = Distance(Points(rows), request.metric or "euclidean")
        self._check_options()
        if queries is not None:
            self._check_zones(data, queries, dates)

    @property
    def _links_records(self) -> bool:
        """Whether the distance is the evidence distance."""
        choice = self._choice
        return choice is not None and self._request.metric is None and not choice.has_units

    @property
    def needs_all_queries(self) -> bool:
        """Whether a query's matches depend on the other queries."""
        has_text = self._choice is not None and self._choice.has_text
        return self._links_records or has_text or self._request.one_to_one or self._request.is_auto

    def _check_options(self) -> None:
        request = self._request
        n_choices = self._data.shape[0] - self._is_self_join
        if request.k > n_choices and not self._same and request.max_distance is None:
            raise ValueError(
                f"{option('k', request.k)} is more than the {n_choices} "
                f"{'other ' if self._is_self_join else ''}rows to search."
            )
        if request.one_to_one and self._is_self_join:
            raise ValueError(
                f"{option('one_to_one', True)} needs two tables. To cluster the rows of one, pass "
                f"{option('max_distance', AUTO)}."
            )
        kinds = list(self._choice.kinds.values()) if self._choice else []
        if request.is_duration and (kinds != ["date"] or request.metric is not None):
            raise ValueError(
                f"{option('max_distance')} is a length of time, so one column of dates must be all "
                f"that is compared; name it with {option('on')}."
            )
        if self._links_records and 1 < request.limit < np.inf:
            raise ValueError(  # It must be meant in kilometres, or in the units of the numbers.
                f"{option('max_distance')} is {request.limit:g}, but the distance of texts and "
                f"mixed columns is from 0 to 1; lower it, or choose the columns with "
                f"{option('on')}."
            )

    def _check_zones(self, data: Side, queries: Side, pairs: list[ColumnPair]) -> None:
        for pair in pairs:
            ours = _is_zoned(data.rows.column(pair.data), data.frame)
            theirs = _is_zoned(queries.rows.column(pair.query), queries.frame)
            if {ours, theirs} == {True, False}:
                zoned, naive = self._request.table_names[:: 1 if ours else -1]
                raise ValueError(
                    f"The times of the column {pair.data!r} have a time zone in {zoned} and none "
                    f"in {naive}, so they cannot be compared; give both a zone, or neither."
                )

    def _search(self, queries: FeatureRows | None) -> Search:
        request, choice, n_rows = self._request, self._choice, self._data.shape[0]
        tags: tuple[Ids, Ids] | None = None
        if self._tagger is not None:
            own = self._tagger.data_tags
            tags = (
                own,
                own if queries is None else self._tagger.tags_of(_paired(queries, self._same)),
            )
        if choice is not None:
            tables = [Table([self._data.column(pair.data) for pair in choice.pairs])]
            if queries is not None:
                if self._series is not None:
                    self._series.check(queries)
                queries = _paired(queries, choice.pairs)
                tables.append(queries)
            if self._links_records:
                n_records = sum(table.shape[0] for table in tables)
                records = Records(read_fields(tables, choice), n_records, request.n_jobs)
                return RecordSearch(records, n_rows, tags, request.n_jobs)
            self._distance = self._distance or _metric_distance(tables, choice, request)
        distance, (row_tags, query_tags) = self._distance, tags or (None, None)
        assert distance is not None
        self._index = self._index or RowIndex(
            distance.data, row_tags, distance.metric, distance.metric_params, request.n_jobs
        )
        points = distance.own_queries() if queries is None else distance.encode(queries)
        return MetricSearch(self._index, points, query_tags, self._is_self_join)

    def _find(self, search: Search) -> Iterator[Matches]:
        request = self._request
        if request.is_auto:
            self.limit = find_limit(search, request.one_to_one)
        # A pair at the limit must match, in spite of the tie-break and of rounding.
        limit = self.limit + 2 * TIE_BREAK * self._links_records
        limit += _HALF_MICROSECOND * request.is_duration
        if self._is_self_join and request.max_distance is not None:
            self.clusters = find_clusters(search, limit)
        if request.one_to_one:
            found, self.is_optimal = assign(search, request.k, limit)
            yield found.with_unmatched(slice(0, search.n_queries))
        else:
            yield from search.within(request.k, limit)

    def matches(self, queries: FeatureRows | None) -> Iterator[Matches]:
        """Yield the matches of a chunk of queries, numbered from 0; or, for None, of the data."""
        if queries is not None and not queries.shape[0]:
            return
        search = self._search(queries)
        self._n_queries += search.n_queries
        for found in self._find(search):
            self._n_matched += int(((found.ranks() == 1) & (found.rows != UNMATCHED)).sum())
            is_rounded = self._links_records
            yield found._replace(distances=found.distances.round(DECIMALS)) if is_rounded else found

    def summary(self) -> str:
        """Say what was compared and, after `matches`, what was found."""
        is_table = isinstance(self._data, Table)
        columns = _listed(self.columns) if is_table else f"{self._data.shape[1]:,} columns"
        by_reason = defaultdict(list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        left_out = "".join(
            f"; left out {_listed(names)} ({reason})" for reason, names in by_reason.items()
        )
        distance = "evidence distance" if self._links_records else self._distance or "distance"
        text = f"By {distance} on {columns}{left_out}."
        if self._request.is_auto and self._n_queries:
            text += f" Found {option('max_distance', self.limit)}."
        if n_unmatched := self._n_queries - self._n_matched:
            text += f" No match for {n_unmatched:,} of {self._n_queries:,} queries."
        if self.clusters is not None:
            text += f" {self._n_queries:,} rows form {self.clusters.max() + 1:,} clusters."
        if not self.is_optimal:
            text += (
                " So many queries want the same rows that the total distance may not be the least;"
                f" pass {option('max_distance')} or {option('same')}."
            )
        return text
