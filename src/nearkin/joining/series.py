"""The rows of a file as time series, for ``--metric dtw``.

The rules for other tables would change a series: they drop a constant column or one that the
queries lack, scale each column apart, and fill the empty cells after a series' end.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.joining.columns import NUMERIC_KINDS
from nearkin.joining.pairing import Pairing
from nearkin.joining.places import name_words
from nearkin.joining.readers import NumberReader
from nearkin.joining.request import JoinRequest
from nearkin.tables.kinds import holds_numbers, infer_column_types
from nearkin.tables.table import Column, Table

DTW = "dtw"


def _step_kinds(table: Table, kinds: Mapping[str, str]) -> dict[str, str]:
    """Give the kinds of the columns that hold the steps: all the numbers, other than ids."""
    given = {table.column(name).name for name in kinds}
    steps = {}
    for name, column_type in infer_column_types(table, kinds).items():
        column, kind = table.column(name), column_type.kind
        if name not in given:
            if "id" in name_words(name):
                continue
            if kind == "constant" and (holds_numbers(column) or column.missing_mask().all()):
                kind = "number"
        if kind in NUMERIC_KINDS:
            steps[name] = kind
    return steps


def _require_steps(steps: Mapping[str, str]) -> None:
    if not steps:
        raise ValueError("--metric dtw needs a column of numbers for each step, and finds none.")


def _require_no_gaps(steps: list[Column]) -> None:
    is_empty = np.column_stack([column.missing_mask() for column in steps])
    gaps = np.argwhere(is_empty[:, :-1] & ~is_empty[:, 1:])
    if len(gaps):
        row, step = gaps[0]
        raise ValueError(
            f"Nothing is in {steps[step].place(row)}, but {steps[step + 1].name!r} has a value. "
            "Under --metric dtw, only the end of a series may be empty; fill the gap in, or pass "
            "--ignore with a column that is no step."
        )


def series_matrix(table: Table, kinds: Mapping[str, str]) -> Floats:
    """Give a row for each series, with NaN after its end."""
    steps = _step_kinds(table, kinds)
    _require_steps(steps)
    _require_no_gaps([table.column(name) for name in steps])
    readers = [NumberReader(table.column(name), kind) for name, kind in steps.items()]
    return np.hstack([reader.read(table) for reader in readers])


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
        _require_no_gaps([data.column(name) for name in steps])
        self._query_steps = list(steps.values())

    @staticmethod
    def _settle(
        data: Table, queries: Table, pairing: Pairing, request: JoinRequest
    ) -> tuple[JoinRequest, dict[str, str]]:
        """Give the request, and the queries' name for each step of the data."""
        same = [pairing.resolve(pair, request.wording.same) for pair in request.same]
        # Here --ignore may also name a column that only the queries have.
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
        steps = {name: kind for name, kind in _step_kinds(data, given).items() if name not in keys}
        _require_steps(steps)
        paired = {*pairing.query_names.values(), *(pair.query for pair in same)}
        unpaired = [(name, "data") for name in steps if name not in pairing.query_names]
        unpaired += [
            (name, "queries") for name in _step_kinds(queries, query_kinds) if name not in paired
        ]
        if unpaired:
            name, side = unpaired[0]
            raise ValueError(
                f"--metric dtw compares whole series, but the column {name!r} is only in the "
                f"{side}. Give both files the same steps, with empty cells after a shorter series, "
                f"or pass --ignore {name}."
            )
        others = {one.name: "ignore" for one in data.columns if one.name not in keys}
        kinds = others | steps | {name: given[name] for name in keys & given.keys()}
        return replace(request, kinds=kinds), {name: pairing.query_names[name] for name in steps}

    def check(self, queries: Table) -> None:
        """Refuse queries with a gap inside a series."""
        _require_no_gaps([queries.column(name) for name in self._query_steps])
