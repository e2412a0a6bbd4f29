"""Joining tables whose rows are time series."""

from dataclasses import replace

from nearkin.joining.pairing import Pairing
from nearkin.joining.request import JoinRequest
from nearkin.tables.series import require_no_gaps, require_steps, step_kinds
from nearkin.tables.table import Table


class SeriesJoin:
    """A join of whole series. `request` is the given one, with the kind of each column settled."""

    def __init__(self, data: Table, queries: Table, request: JoinRequest) -> None:
        say = request.wording
        pairing = Pairing(data, queries, say)
        if request.on:
            pairs = [pairing.resolve(pair, say.on) for pair in request.on]
            self.request, steps = request, dict(pairs)
        else:
            self.request, steps = self._settle(data, queries, pairing, request)
        require_no_gaps([data.column(name) for name in steps])
        self._query_steps = list(steps.values())

    @staticmethod
    def _settle(
        data: Table, queries: Table, pairing: Pairing, request: JoinRequest
    ) -> tuple[JoinRequest, dict[str, str]]:
        """Give the request, and the queries' name for each step of the data."""
        say = request.wording
        same = [pairing.resolve(pair, say.same) for pair in request.same]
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
        unpaired = [(name, say.data) for name in steps if name not in pairing.query_names]
        unpaired += [
            (name, say.queries) for name in step_kinds(queries, query_kinds) if name not in paired
        ]
        if unpaired:
            name, side = unpaired[0]
            raise ValueError(
                f"The dtw metric compares whole series, but the column {name!r} is only in "
                f"{side}. Give both the same steps, with empty cells after a shorter series, or "
                f"pass {say.kind.format(name, 'ignore')}."
            )
        others = {one.name: "ignore" for one in data.columns if one.name not in keys}
        kinds = others | steps | {name: given[name] for name in keys & given.keys()}
        return replace(request, kinds=kinds), {name: pairing.query_names[name] for name in steps}

    def check(self, queries: Table) -> None:
        """Refuse queries with a gap inside a series."""
        require_no_gaps([queries.column(name) for name in self._query_steps])
