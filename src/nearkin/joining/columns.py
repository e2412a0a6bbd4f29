"""Pairing the columns of two tables, and choosing which of them a join compares, and as what."""

import difflib
import re
from dataclasses import replace
from typing import NamedTuple

from nearkin._utils.messages import for_caller, option
from nearkin.joining.places import Place, find_places
from nearkin.joining.request import ColumnPair, JoinRequest, TableNames
from nearkin.tables.dates import as_dates, looks_like_date
from nearkin.tables.kinds import (
    USED_KINDS,
    holds_numbers,
    infer_column_type,
    infer_column_types,
    require_exact_integers,
)
from nearkin.tables.table import Column, Table, name_key, name_words
from nearkin.tables.vectors import holds_vectors

NUMERIC_KINDS = ("number", "vector")
LABEL = "a label"  # The reason for leaving out a text beside numbers or a place.

_MAX_LEVELS = 100  # With more distinct names than this, a category is taken for text.
_SAMPLE_CELLS = 1000
_MAX_DIGIT_SHARE = 0.1  # Of the characters of names. Codes have more.
_MIN_NAME_BYTES = 3.5  # On average. Codes of countries and airports are shorter.
_MIN_TYPO_SIMILARITY = 0.8  # By difflib's ratio; a name of five letters may have one wrong.


def _names(table: Table) -> list[str]:
    return [column.name for column in table.columns]


def _same_places(data: Table, queries: Table) -> dict[str, str]:
    """Pair the columns of places that are spelled differently, as ``lat`` and ``latitude`` are."""
    ours, theirs = find_places(_names(data)), find_places(_names(queries))
    pairs = [(ours[rest], theirs[rest]) for rest in ours if rest in theirs]
    if len(ours) == len(theirs) == 1:
        pairs = list(zip(ours.values(), theirs.values(), strict=True))
    return {name: other for one in pairs for name, other in zip(*one, strict=True)}


def two_names_example(argument: str) -> str:
    """Show how `argument` takes a column that has a different name in each table."""
    pair = for_caller(python="={left_name: right_name}", command_line=" DATA_COL=QUERY_COL")
    return option(argument) + pair


class Pairing:
    """The columns that two tables share: by name or, if one has no names, by position."""

    def __init__(self, data: Table, queries: Table, table_names: TableNames) -> None:
        self._data, self._queries, self.table_names = data, queries, table_names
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
                f"{table_names.data} and {queries.shape[1]} in {table_names.queries}."
            )

    def resolve(self, pair: ColumnPair, argument: str) -> ColumnPair:
        """Give the exact names of a column that the user named."""
        if pair.data == pair.query:
            ours, theirs = self._data.find(pair.data), self._queries.find(pair.query)
            for name, query_name in self.query_names.items():
                if name == ours.name if ours else theirs and query_name == theirs.name:
                    return ColumnPair(name, query_name)
        names = []
        for table, name, title in zip(
            (self._data, self._queries), pair, self.table_names, strict=True
        ):
            try:
                names.append(table.column(name).name)
            except ValueError as error:
                hint = f" If it has two names, write {two_names_example(argument)}."
                is_in_one = self._data.find(name) or self._queries.find(name)
                raise ValueError(
                    f"{option(argument)} names a column that is not in {title}. {error}"
                    + (hint if is_in_one else "")
                ) from None
        return ColumnPair(*names)

    def query_column(self, pair: ColumnPair) -> Column:
        """Give a pair's column in the queries."""
        return self._queries.column(pair.query)

    def refuse_misspellings(self, unpaired: list[str]) -> None:
        """Raise if an unpaired column has a near namesake in the queries, which may be a typo."""
        paired = set(self.query_names.values())
        others = {name_key(name): name for name in _names(self._queries) if name not in paired}
        for name in unpaired:
            if close := difflib.get_close_matches(name_key(name), others, 1, _MIN_TYPO_SIMILARITY):
                tables = self.table_names
                raise ValueError(
                    f"There is a column {name!r} in {tables.data} and {others[close[0]]!r} in "
                    f"{tables.queries}; give them one name, or choose the columns with "
                    f"{option('on')}."
                )


def paired_column(queries: Table, pair: ColumnPair) -> Column:
    """Give a column of the queries, under its name in the data."""
    column = queries.column(pair.query)
    return column if column.name == pair.data else replace(column, name=pair.data)


class Choice(NamedTuple):
    """The columns to compare, by their names in the data."""

    pairs: list[ColumnPair]
    kinds: dict[str, str]  # Each one of `USED_KINDS`.
    places: list[Place]  # Their columns are among the numbers.
    left_out: dict[str, str]  # The reason for each other column.


def _is_mostly_distinct(column: Column) -> bool:
    return bool(2 * len(list(filter(None, column.cells[0]))) > (~column.missing_mask()).sum())


def _holds_names(column: Column) -> bool:
    """Tell names, which may be misspelled, from codes, which are equal or not."""
    if column.dtype != object or "id" in name_words(column.name):
        return False
    texts = column.cells[0]
    sample = list(filter(None, texts[:: 1 + len(texts) // _SAMPLE_CELLS]))
    joined = "".join(sample)
    is_long = len(joined.encode(errors="replace")) > _MIN_NAME_BYTES * len(sample)
    return is_long and len(re.findall("[0-9]", joined)) <= _MAX_DIGIT_SHARE * len(joined)


def _kind_of_cells(column: Column) -> str:
    """Give the kind of an identifier or a constant that must be compared all the same."""
    if holds_numbers(column):
        return "number"
    if holds_vectors(column):
        return "vector"
    texts = filter(None, column.cells[0])
    is_date = column.cells[0] != [""] and all(map(looks_like_date, texts))
    return "date" if column.dtype.kind == "M" or is_date else "text"


def _inferred_kind(column: Column, has_names: bool) -> str:
    if not has_names and column.dtype != object:
        return "number"  # In an array, a constant column still adds to a query's distance.
    kind = infer_column_type(column).kind
    # `infer_column_type` needs many rows to recognise an identifier, and a join may have few.
    if kind in ("number", "category") and "id" in name_words(column.name):
        texts = column.cells[0]
        if len(texts) == column.n_rows and not any("." in text for text in texts):
            return "identifier"
    return kind


def given_kinds(data: Table, request: JoinRequest) -> dict[str, str]:
    """Check the user's kinds, and give them by exact name."""
    columns = [data.column(name) for name in request.kinds]
    types = infer_column_types(Table(columns), request.kinds) if columns else {}
    return {name: one.kind for name, one in types.items()}


def _places(
    data: Table, pairs: list[ColumnPair], given: dict[str, str], request: JoinRequest
) -> list[Place]:
    """Find the pairs of latitude and longitude, by their names in either table.

    If the user gives a metric, or a kind for one of the two columns, they are ordinary columns.
    """
    if request.metric is not None:
        return []
    by_query_name = {pair.query: pair.data for pair in pairs}
    places = list(find_places(by_query_name.values()).values())
    for latitude, longitude in find_places(by_query_name).values():
        place = Place(by_query_name[latitude], by_query_name[longitude])
        if not any(set(place) & set(known) for known in places):
            places.append(place)
    return [place for place in places if not given.keys() & set(place)]


def _labels(data: Table, kinds: dict[str, str], places: list[Place]) -> list[str]:
    """List the columns that only name the rows of a table of numbers or places.

    Comparing those too would turn kilometres, or the numbers' own units, into Gower's distance.
    """
    labels = [name for name, kind in kinds.items() if kind in ("text", "identifier")]
    rest = {name: kind for name, kind in kinds.items() if name not in labels}
    if rest and all(kind in NUMERIC_KINDS for kind in rest.values()):
        return labels
    others = [name for name in rest if not any(name in place for place in places)]
    are_labels = (
        rest[name] == "category" and _is_mostly_distinct(data.column(name)) for name in others
    )
    return labels + others if places and all(are_labels) else []


def _default_kinds(
    data: Table, kinds: dict[str, str], places: list[Place], metric: str | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Give the kinds of the columns that are worth comparing, and why the others are not."""
    kept = {
        name: kind
        for name, kind in kinds.items()
        if kind in USED_KINDS or (kind == "identifier" and _holds_names(data.column(name)))
    }
    for last_resort in "identifier", "constant":
        kept = kept or {name: kind for name, kind in kinds.items() if kind == last_resort}
    left_out = {name: kind for name, kind in kinds.items() if name not in kept}
    if metric is None:
        labels = _labels(data, kept, places)
    else:  # A metric compares numbers and codes, or else one text.
        labels = [name for name, kind in kept.items() if kind in ("text", "identifier")]
        labels = labels[1:] if len(labels) == len(kept) else labels
    left_out |= dict.fromkeys(labels, LABEL)
    return {name: kind for name, kind in kept.items() if name not in labels}, left_out


def _compared_kind(column: Column, kind: str, is_alone: bool, metric: str | None) -> str:
    """Give the kind that a column is compared as. Names become text, so that typos match."""
    if kind not in USED_KINDS:
        kind = _kind_of_cells(column)
        is_code = kind == "text" and not is_alone and not _holds_names(column)
        return "category" if is_code else kind
    if kind != "category" or metric in ("gower", "hamming"):
        return kind
    if is_alone and not holds_numbers(column):
        return "text"
    is_varied = _is_mostly_distinct(column) or len(column.cells[0]) > _MAX_LEVELS
    return "text" if metric is None and is_varied and _holds_names(column) else kind


def _are_mistyped_days(column: Column, in_queries: Column) -> bool:
    """Tell whether dates are written as numbers such as 20241231, and a query's is invalid.

    Record linkage must expect such typos, so the caller then compares the column as numbers.
    """
    if not (holds_numbers(column) and holds_numbers(in_queries)):
        return False
    try:
        as_dates(in_queries)
    except ValueError:
        return True
    return False


def _candidates(
    data: Table, pairing: Pairing, taken: set[str], given: dict[str, str]
) -> tuple[list[ColumnPair], dict[str, str]]:
    """Give the columns that both tables have, and why the data's others are left out."""
    pairs, left_out, unpaired = [], {}, []
    for name in (column.name for column in data.columns if column.name not in taken):
        if given.get(name, "number") not in USED_KINDS:
            left_out[name] = given[name]
        elif name in pairing.query_names:
            pairs.append(ColumnPair(name, pairing.query_names[name]))
        else:
            left_out[name] = "not in the queries"
            unpaired.append(name)
    pairing.refuse_misspellings([name for name in unpaired if "id" not in name_words(name)])
    return pairs, left_out


def choose_columns(
    data: Table, pairing: Pairing, same: list[ColumnPair], request: JoinRequest
) -> Choice:
    """Take the columns in `on`, or else choose among those that both tables have."""
    tables, given = request.table_names, given_kinds(data, request)
    left_out: dict[str, str] = {}
    pairs = list(dict.fromkeys(pairing.resolve(pair, "on") for pair in request.on))
    names = [pair.data for pair in pairs]
    for name in names:
        if names.count(name) > 1 or given.get(name, "number") not in USED_KINDS:
            raise ValueError(
                f"{option('on')} names {name!r}, which is also ignored or paired again."
            )
    if not pairs:
        pairs, left_out = _candidates(data, pairing, {pair.data for pair in same}, given)
    if not pairs:
        raise ValueError(
            f"No column is left that is in both {tables.data} and {tables.queries}; give them "
            f"headers that agree, or name those to compare, as in {two_names_example('on')}."
        )
    places = _places(data, pairs, given, request)
    settled = given | {name: "number" for place in places for name in place}
    columns = [data.column(pair.data) for pair in pairs]
    if unsettled := [column for column in columns if column.name not in settled]:
        infer_column_types(Table(unsettled), None)  # On threads; the columns keep the results.
    kinds = {
        one.name: settled.get(one.name) or _inferred_kind(one, data.has_names) for one in columns
    }
    if not request.on:
        kinds, unused = _default_kinds(data, kinds, places, request.metric)
        left_out |= unused
    for name in kinds.keys() - settled.keys():
        kinds[name] = _compared_kind(
            data.column(name), kinds[name], len(kinds) == 1, request.metric
        )
    pairs = [pair for pair in pairs if pair.data in kinds]
    for pair in pairs:
        is_inferred_date = kinds[pair.data] == "date" and pair.data not in settled
        both = data.column(pair.data), pairing.query_column(pair)
        if is_inferred_date and len(pairs) > 1 and _are_mistyped_days(*both):
            kinds[pair.data] = "number"
        if kinds[pair.data] == "number" and pair.data not in settled:
            require_exact_integers(data.column(pair.data))
    return Choice(pairs, kinds, places, left_out)
