"""Finding the columns of the queries that go with those of the data."""

import difflib
from dataclasses import replace

from nearkin.joining.places import find_places
from nearkin.joining.request import ColumnPair, Wording
from nearkin.tables.table import Column, Table, name_key

_MIN_TYPO_SIMILARITY = 0.8


def _names(table: Table) -> list[str]:
    return [column.name for column in table.columns]


def _same_places(data: Table, queries: Table) -> dict[str, str]:
    """Pair the columns of places that are spelled differently, as ``lat`` and ``latitude`` are."""
    ours, theirs = find_places(_names(data)), find_places(_names(queries))
    pairs = [(ours[rest], theirs[rest]) for rest in ours if rest in theirs]
    if len(ours) == len(theirs) == 1:
        pairs = list(zip(ours.values(), theirs.values(), strict=True))
    return {name: other for one in pairs for name, other in zip(*one, strict=True)}


class Pairing:
    """The columns that two tables share: by name or, if one has no names, by position."""

    def __init__(self, data: Table, queries: Table, wording: Wording) -> None:
        self._data, self._queries, self._wording = data, queries, wording
        keys = set(map(name_key, _names(queries)))  # A failed `find` reads all the names.
        found = {one: queries.find(one) if name_key(one) in keys else None for one in _names(data)}
        by_name = {
            name: column.name
            for name, column in found.items()
            if column is not None and (column.name == name or column.name not in found)
        }
        if queries.has_names and (data.has_names or len(by_name) == len(found)):
            self.query_names = _same_places(data, queries) | by_name
        elif data.shape[1] == queries.shape[1]:
            self.query_names = dict(zip(found, _names(queries), strict=True))
        else:
            raise ValueError(
                f"Columns without names are paired by position, but there are {data.shape[1]} in "
                f"{wording.data} and {queries.shape[1]} in {wording.queries}."
            )

    def resolve(self, pair: ColumnPair, argument: str) -> ColumnPair:
        """Give the exact names of a column that the user named."""
        say = self._wording
        if pair.data == pair.query:
            ours, theirs = self._data.find(pair.data), self._queries.find(pair.query)
            for name, query_name in self.query_names.items():
                if name == ours.name if ours else theirs and query_name == theirs.name:
                    return ColumnPair(name, query_name)
        names = []
        for table, name, title in zip(
            (self._data, self._queries), pair, (say.data, say.queries), strict=True
        ):
            try:
                names.append(table.column(name).name)
            except ValueError as error:
                hint = f" If it has two names, write {argument}{say.pair}."
                is_in_one = self._data.find(name) or self._queries.find(name)
                raise ValueError(
                    f"{argument} names a column that is not in {title}. {error}"
                    + (hint if is_in_one else "")
                ) from None
        return ColumnPair(*names)

    def query_column(self, pair: ColumnPair) -> Column:
        """Give a pair's column in the queries."""
        return self._queries.column(pair.query)

    def refuse_misspellings(self, unpaired: list[str]) -> None:
        """Raise if the queries seem to misspell one of some columns, which would be left out."""
        paired = set(self.query_names.values())
        others = {name_key(name): name for name in _names(self._queries) if name not in paired}
        for name in unpaired:
            if close := difflib.get_close_matches(name_key(name), others, 1, _MIN_TYPO_SIMILARITY):
                say = self._wording
                raise ValueError(
                    f"There is a column {name!r} in {say.data} and {others[close[0]]!r} in "
                    f"{say.queries}; give them one name, or choose the columns with {say.on}."
                )


def paired_column(queries: Table, pair: ColumnPair) -> Column:
    """Give a column of the queries, under its name in the data."""
    column = queries.column(pair.query)
    return column if column.name == pair.data else replace(column, name=pair.data)
