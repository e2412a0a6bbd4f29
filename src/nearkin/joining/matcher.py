"""`Matcher`: the one implementation of `join` and of ``nearkin neighbors``."""

from collections.abc import Iterator
from typing import Any

from nearkin.joining.columns import choose_columns, given_kinds
from nearkin.joining.distances import Distance, ModelDistance, Points, distance_for
from nearkin.joining.pairing import Pairing, paired_column
from nearkin.joining.request import ColumnPair, JoinRequest
from nearkin.joining.same import Tagger
from nearkin.joining.search import JoinSearch, Matches
from nearkin.joining.series import SeriesJoin
from nearkin.tables.series import DTW
from nearkin.tables.table import Table


def _paired(queries: Table, pairs: list[ColumnPair]) -> Table:
    return Table([paired_column(queries, pair) for pair in pairs])


class Matcher:
    """Matches queries with the rows of the data, which is a table or a matrix of numbers.

    `queries` is the first part of the queries, whose columns all the others have. If it is None,
    the data is joined to itself.
    """

    def __init__(self, data: Any, queries: Any, request: JoinRequest) -> None:
        self.columns: list[str] = []  # The names of those that are compared.
        self.left_out: dict[str, str] = {}  # The reason for each other column.
        self._pairs: list[ColumnPair] = []
        self._same: list[ColumnPair] = []
        self._tagger = None
        say, other = request.wording, data if queries is None else queries
        if not data.shape[0]:
            raise ValueError(f"There are no rows in {say.data}.")
        self._series = None
        if request.metric == DTW and isinstance(data, Table):
            self._series = SeriesJoin(data, other, request)
            request = self._series.request
        if request.same:
            pairing = Pairing(data, other, say)
            self._same = list(dict.fromkeys(pairing.resolve(one, say.same) for one in request.same))
            if len({pair.data for pair in self._same}) < len(self._same):
                raise ValueError(f"{say.same} pairs one column of {say.data} twice.")
            keys = Table([data.column(pair.data) for pair in self._same])
            self._tagger = Tagger(keys, given_kinds(data, request))

        self.distance: Distance
        if request.model is not None:
            self.distance = ModelDistance(request.model, data)
            self.columns = self.distance.columns
        elif isinstance(data, Table):
            choice = choose_columns(data, Pairing(data, other, say), self._same, request)
            self.distance = distance_for(data, choice, request)
            self.columns, self.left_out = list(choice.kinds), choice.left_out
            self._pairs = choice.pairs
        else:
            self.distance = Distance(Points(data), request.metric or "euclidean")
        self._tags = self._tagger.data_tags if self._tagger else None
        self._search = JoinSearch(self.distance, self._tags, request, queries is None)

    def matches(self, queries: Any) -> Iterator[Matches]:
        """Yield the matches of some queries, which count from 0, or of the data's own rows."""
        if queries is None:
            yield from self._search.matches(self.distance.own_queries(), self._tags)
        elif queries.shape[0]:
            if self._series is not None:
                self._series.check(queries)
            points = self.distance.encode(_paired(queries, self._pairs) if self._pairs else queries)
            tags = self._tagger.tags_of(_paired(queries, self._same)) if self._tagger else None
            yield from self._search.matches(points, tags)
