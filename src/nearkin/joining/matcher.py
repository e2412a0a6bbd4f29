"""`Matcher`: the one implementation of `join` and of ``nearkin neighbors``."""

from collections.abc import Iterator
from dataclasses import replace

from nearkin._utils.messages import option
from nearkin.joining.columns import Pairing, choose_columns, given_kinds, paired_column
from nearkin.joining.distances import Distance, ModelDistance, Points, distance_for
from nearkin.joining.request import ColumnPair, JoinRequest
from nearkin.joining.search import JoinSearch, Matches, Tagger
from nearkin.tables.table import FeatureRows, Table
from nearkin.tables.time_series import DTW, require_no_gaps, require_steps, step_kinds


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


class Matcher:
    """Matches queries with the rows of the data, which is a table or a matrix of numbers.

    Queries may come in chunks with the same columns. The constructor takes the first chunk, to
    choose the columns, or None to join the data to itself. A matcher does not change after
    construction.
    """

    def __init__(
        self, data: FeatureRows, queries: FeatureRows | None, request: JoinRequest
    ) -> None:
        self.columns: list[str] = []  # The names of those that are compared.
        self.left_out: dict[str, str] = {}  # The reason for each other column.
        self._pairs: list[ColumnPair] = []
        self._same: list[ColumnPair] = []
        self._tagger = None
        tables, other = request.table_names, data if queries is None else queries
        if not data.shape[0]:
            raise ValueError(f"There are no rows in {tables.data}.")
        self._series = None
        if request.metric == DTW and isinstance(data, Table):
            self._series = SeriesJoin(data, other, request)
            request = self._series.request
        if request.same:
            pairing = Pairing(data, other, tables)
            self._same = list(dict.fromkeys(pairing.resolve(one, "same") for one in request.same))
            if len({pair.data for pair in self._same}) < len(self._same):
                raise ValueError(f"{option('same')} pairs one column of {tables.data} twice.")
            keys = Table([data.column(pair.data) for pair in self._same])
            self._tagger = Tagger(keys, given_kinds(data, request))

        self.distance: Distance
        if request.model is not None:
            self.distance = ModelDistance(request.model, data)
            self.columns = self.distance.columns
        elif isinstance(data, Table):
            choice = choose_columns(data, Pairing(data, other, tables), self._same, request)
            self.distance = distance_for(data, choice, request)
            self.columns, self.left_out = list(choice.kinds), choice.left_out
            self._pairs = choice.pairs
        else:
            self.distance = Distance(Points(data), request.metric or "euclidean")
        self._tags = self._tagger.data_tags if self._tagger else None
        self._search = JoinSearch(self.distance, self._tags, request, queries is None)

    def matches(self, queries: FeatureRows | None) -> Iterator[Matches]:
        """Yield the matches of a chunk of queries, numbered from 0; or, for None, of the data."""
        if queries is None:
            yield from self._search.matches(self.distance.own_queries(), self._tags)
        elif queries.shape[0]:
            if self._series is not None:
                self._series.check(queries)
            points = self.distance.encode(_paired(queries, self._pairs) if self._pairs else queries)
            tags = self._tagger.tags_of(_paired(queries, self._same)) if self._tagger else None
            yield from self._search.matches(points, tags)
