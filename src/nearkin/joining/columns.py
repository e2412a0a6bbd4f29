"""Pairing the columns of two tables, and choosing which of them a join compares, and as what."""

import difflib
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.messages import for_caller, option
from nearkin.joining.keys import links_rows
from nearkin.joining.places import Place, find_places, holds_points
from nearkin.joining.request import ColumnPair, JoinRequest, TableNames
from nearkin.tables.cells import parse_numbers
from nearkin.tables.dates import as_dates, infer_day_first, looks_like_date
from nearkin.tables.kinds import (
    USED_KINDS,
    holds_numbers,
    infer_column_type,
    infer_column_types,
    kind_by_name,
    require_exact_integers,
    resolve_overrides,
)
from nearkin.tables.table import Column, Table, name_key, name_words
from nearkin.tables.vectors import holds_vectors

NUMERIC_KINDS = ("number", "vector")
CODE = "code"  # The kind of digits that name something, such as a postcode or a customer.

_MAX_LEVELS = 100  # With more distinct names than this, a category is taken for text.
_SAMPLE_CELLS = 1000
_MAX_DIGIT_SHARE = 0.1  # Of the characters of names. Codes have more.
_MIN_NAME_BYTES = 3.5  # On average. Codes of countries and airports are shorter.
_MAX_STRAY_SHARE = 0.1  # Of the cells of a column of numbers, such as "on request" among prices.
_MIN_TYPO_SIMILARITY = 0.8  # By difflib's ratio; a name of five letters may have one wrong.
_NUMBERING_WORDS = re.compile(
    r"(?:.* )?(?:(?:house|street)? ?(?:number|num|no|nr)|house|building|flat|apartment|apt|suite)"
)


def _same_places(data: Table, queries: Table) -> dict[str, str]:
    """Pair the columns of places that are spelled differently, as ``lat`` and ``latitude`` are."""
    ours, theirs = find_places(data.names), find_places(queries.names)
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
        keys = set(map(name_key, queries.names))  # A failed `find` reads all the names.
        found = {one: queries.find(one) if name_key(one) in keys else None for one in data.names}
        by_name = {
            name: column.name
            for name, column in found.items()
            if column is not None and (column.name == name or column.name not in found)
        }
        if queries.has_names and (data.has_names or len(by_name) == len(found)):
            self.query_names = _same_places(data, queries) | by_name
        elif data.shape[1] == queries.shape[1]:
            self.query_names = dict(zip(found, queries.names, strict=True))
        else:
            raise ValueError(
                f"Columns without names are paired by position, but there are {data.shape[1]} in "
                f"{table_names.data} and {queries.shape[1]} in {table_names.queries}."
            )

    def resolve(self, pair: ColumnPair, argument: str) -> ColumnPair:
        """Give the exact names of a column that the user named."""
        if pair.data == pair.query:
            ours, theirs = self._data.find(pair.data), self._queries.find(pair.query)
            if ours and ours.name in self.query_names:
                return ColumnPair(ours.name, self.query_names[ours.name])
            data_names = {query_name: name for name, query_name in self.query_names.items()}
            if not ours and theirs and theirs.name in data_names:
                return ColumnPair(data_names[theirs.name], theirs.name)
        is_whole = self._data.find(pair.data) and self._queries.find(pair.query)
        if not is_whole and self._data.find(pair.query) and self._queries.find(pair.data):
            raise ValueError(
                f"{option(argument)} has its two names in the wrong order: {pair.query!r} is in "
                f"{self.table_names.data}, and {pair.data!r} in {self.table_names.queries}."
            )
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

    def columns(self, pair: ColumnPair) -> tuple[Column, Column | None]:
        """Give a pair's column in the data, and that in the queries unless it is a self-join."""
        in_queries = None if self._queries is self._data else self._queries.column(pair.query)
        return self._data.column(pair.data), in_queries

    def unpaired_in_queries(self) -> list[str]:
        """List the queries' columns that the data does not have."""
        paired = set(self.query_names.values())
        return [name for name in self._queries.names if name not in paired]

    def refuse_misspellings(self, unpaired: list[str]) -> None:
        """Raise if an unpaired column has a near namesake in the queries, which may be a typo."""
        others = {name_key(name): name for name in self.unpaired_in_queries()}
        for name in unpaired:
            for close in difflib.get_close_matches(name_key(name), others, 3, _MIN_TYPO_SIMILARITY):
                if _is_respelling(name, others[close]):
                    tables = self.table_names
                    raise ValueError(
                        f"There is a column {name!r} in {tables.data} and {others[close]!r} in "
                        f"{tables.queries}; give them one name, or choose the columns with "
                        f"{option('on')}."
                    )


def _is_respelling(name: str, other: str) -> bool:
    """Tell whether two names are alike even without the words that they share.

    So ``price`` and ``prices`` are, and ``birthYear`` and ``deathYear`` are not.
    """
    ours, theirs = name_words(name), name_words(other)
    own, others = (
        "".join(one for one in a if one not in b) for a, b in [(ours, theirs), (theirs, ours)]
    )
    are_numbered = bool(re.search("[0-9]", own + others)) and own != others
    ratio = difflib.SequenceMatcher(None, own, others).ratio()
    return not are_numbered and ratio >= _MIN_TYPO_SIMILARITY


def paired_column(queries: Table, pair: ColumnPair) -> Column:
    """Give a column of the queries, under its name in the data."""
    column = queries.column(pair.query)
    return column if column.name == pair.data else replace(column, name=pair.data)


class Choice(NamedTuple):
    """The columns to compare, by their names in the data."""

    pairs: list[ColumnPair]
    kinds: dict[str, str]  # Each one of `USED_KINDS`, or `CODE`.
    places: list[Place]  # Their columns are among the numbers.
    left_out: dict[str, str]  # The reason for each other column, of either table.

    @property
    def has_text(self) -> bool:
        """Whether any column is compared by its spelling."""
        return bool({"text", CODE} & set(self.kinds.values()))

    @property
    def is_one_place(self) -> bool:
        """Whether a place is all that is compared."""
        return len(self.places) == 1 and set(self.kinds) == set(self.places[0])

    @property
    def has_units(self) -> bool:
        """Whether the columns are numbers alone, one date or one place."""
        kinds = list(self.kinds.values())
        is_numeric = not self.places and (kinds == ["date"] or set(kinds) <= set(NUMERIC_KINDS))
        return is_numeric or self.is_one_place


def _is_mostly_distinct(column: Column) -> bool:
    return bool(2 * len(list(filter(None, column.cells[0]))) > (~column.missing_mask()).sum())


def _sample(column: Column) -> list[str]:
    texts = column.cells[0]
    return list(filter(None, texts[:: 1 + len(texts) // _SAMPLE_CELLS]))


def _is_long_enough_for_typos(column: Column) -> bool:
    sample = _sample(column)
    return len("".join(sample).encode(errors="replace")) > _MIN_NAME_BYTES * len(sample)


def _holds_names(column: Column) -> bool:
    """Tell names from codes, which have digits or are short."""
    if column.dtype != object or _is_id(column) or not _is_long_enough_for_typos(column):
        return False
    joined = "".join(_sample(column))
    return len(re.findall("[0-9]", joined)) <= _MAX_DIGIT_SHARE * len(joined)


def _is_id(column: Column) -> bool:
    return bool({"id", "uuid", "guid"} & set(name_words(column.name)))


def _holds_digits(column: Column) -> bool:
    sample = _sample(column)
    return sum(text.removesuffix(".0").isdecimal() for text in sample) > 0.9 * len(sample)


def _is_numbering(column: Column) -> bool:
    """Tell whether a column's integers name things, as house numbers do, and measure nothing."""
    is_named = _NUMBERING_WORDS.fullmatch(" ".join(name_words(column.name)))
    return bool(is_named) and _holds_digits(column)


def is_stray_text(column: Column) -> NDArray[np.bool_]:
    """Mark the cells that are neither numbers nor missing."""
    if column.dtype != object:
        return np.zeros(column.n_rows, bool)
    return np.array([one is None for one in parse_numbers(column)], bool)[column.cells[1]]


def _holds_untidy_numbers(column: Column) -> bool:
    """Tell whether a column holds numbers, but for a few cells."""
    if column.dtype != object or column.is_categorical:
        return False
    if sum(text[-1].isdigit() for text in _sample(column)) <= len(_sample(column)) / 2:
        return False
    return 0 < is_stray_text(column).sum() <= _MAX_STRAY_SHARE * (~column.missing_mask()).sum()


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
    kind = kind_by_name(column, infer_column_type(column).kind)
    is_key = kind == "number" and name_words(column.name)[-1:] == ["key"]
    return (
        "identifier" if is_key and _holds_digits(column) and _is_mostly_distinct(column) else kind
    )


def _places(
    data: Table, pairs: list[ColumnPair], given: dict[str, str], request: JoinRequest
) -> list[Place]:
    """Find columns of points, and pairs of latitude and longitude by their names in either table.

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
    places += [Place(name, name) for name, _ in pairs if holds_points(data.column(name))]
    return [place for place in places if not given.keys() & set(place)]


def _is_text(column: Column, kind: str) -> bool:
    """Tell whether a column holds free text or names, which may be misspelled."""
    if kind == "category" and not column.order:
        is_varied = _is_mostly_distinct(column) or len(column.cells[0]) > _MAX_LEVELS
        return is_varied and _holds_names(column)
    return kind == "text" or (kind == "identifier" and _holds_names(column))


def _worth_comparing(
    columns: dict[str, tuple[Column, Column | None]],
    kinds: dict[str, str],
    has_text: bool,
    metric: str | None,
) -> dict[str, str]:
    """Keep the columns that can tell a match, and give the reason for leaving out each other."""

    def is_useful(name: str) -> bool:
        column, kind = columns[name][0], kinds[name]
        if column.is_identifier:  # Such as the word before a vector.
            return False
        if kind != "identifier" or _holds_names(column):
            return kind != "constant"
        # Model and phone numbers are written in many ways, so few need be equal for them to help.
        is_described = has_text and not _is_id(column) and not _holds_digits(column)
        return metric is None and (is_described or links_rows(*columns[name]))

    kept = list(filter(is_useful, kinds))
    for last_resort in "identifier", "constant":
        kept = kept or [name for name, kind in kinds.items() if kind == last_resort]
    left_out = {name: kind for name, kind in kinds.items() if name not in kept}
    if metric is not None:  # A metric compares numbers and categories, or else one text.
        labels = [name for name in kept if kinds[name] in ("text", "identifier")]
        left_out |= dict.fromkeys(labels[1:] if labels == kept else labels, "a label")
    return left_out


def _are_valid_dates(column: Column, in_queries: Column | None) -> bool:
    try:
        as_dates(column)
        if in_queries is not None:
            as_dates(in_queries, infer_day_first(column))
    except ValueError:
        return False
    return True


def _compared_kind(
    columns: tuple[Column, Column | None],
    kind: str,
    is_alone: bool,
    has_text: bool,
    metric: str | None,
) -> str:
    """Give the kind that a column is compared as. Beside text, typos are expected in any column."""
    column = columns[0]
    if kind == "constant":
        kind = "category" if column.order else _kind_of_cells(column)
    if kind == "number" and has_text and metric is None and _is_numbering(column):
        return CODE
    if kind == "date" and not is_alone:
        # Days such as 20241231 are no more than digits, even without any text.
        may_have_typos = has_text or all(map(holds_numbers, filter(None, columns)))
        if metric is None and may_have_typos and not _are_valid_dates(*columns):
            return CODE if _holds_digits(column) else "text"
    if kind not in ("category", "identifier") or column.order:
        return kind
    if metric is not None:
        if kind == "identifier" and holds_numbers(column):
            return "number"
        return "text" if is_alone and metric not in ("gower", "hamming") else "category"
    has_typos = kind == "identifier" or is_alone or _is_text(column, kind)
    if has_typos or (has_text and _is_long_enough_for_typos(column)):
        return CODE if _holds_digits(column) else "text"
    return "category"


def _candidates(
    data: Table, pairing: Pairing, taken: set[str], given: dict[str, str]
) -> tuple[list[ColumnPair], dict[str, str]]:
    """Give the columns that both tables have, and why the others are left out."""
    pairs, left_out, unpaired = [], {}, []
    for name in (one for one in data.names if one not in taken):
        if given.get(name, "number") not in USED_KINDS:
            left_out[name] = given[name]
        elif name in pairing.query_names:
            pairs.append(ColumnPair(name, pairing.query_names[name]))
        else:
            left_out[name] = f"not in {pairing.table_names.queries}"
            unpaired.append(name)
    pairing.refuse_misspellings([name for name in unpaired if "id" not in name_words(name)])
    left_out |= dict.fromkeys(pairing.unpaired_in_queries(), f"not in {pairing.table_names.data}")
    return pairs, left_out


def _inferred_kinds(
    data: Table, names: list[str], settled: dict[str, str], metric: str | None
) -> tuple[dict[str, str], bool]:
    """Give the kind of each column, and tell whether any is text."""
    columns = [data.column(name) for name in names if name not in settled]
    untidy = [one for one in columns if metric is None and _holds_untidy_numbers(one)]
    tidy = [one for one in columns if one not in untidy]
    if tidy:
        infer_column_types(Table(tidy), None)  # On threads; the columns keep the results.
    kinds = {one.name: _inferred_kind(one, data.has_names) for one in tidy}
    has_text = any(_is_text(one, kinds[one.name]) for one in tidy)
    has_text |= any(settled.get(name) == "text" for name in names)
    for one in untidy:  # Without text, a word among numbers is more likely a mistake.
        is_quantity = has_text and kind_by_name(one, "category") == "category"
        kinds[one.name] = "number" if is_quantity else _inferred_kind(one, data.has_names)
    return {name: settled.get(name) or kinds[name] for name in names}, has_text


def choose_columns(
    data: Table, pairing: Pairing, same: list[ColumnPair], request: JoinRequest
) -> Choice:
    """Take the columns in `on`, or else choose among those that both tables have."""
    tables, given = request.table_names, resolve_overrides(data, request.kinds)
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
        index = " A pandas index counts as a column only if it has a name; see rename_axis."
        raise ValueError(
            f"No column is left that is in both {tables.data} and {tables.queries}; give them "
            f"headers that agree, or name those to compare, as in {two_names_example('on')}."
            + for_caller(python=index, command_line="")
        )
    for pair in same:
        left_out.pop(pair.query, None)
    places = _places(data, pairs, given, request)
    settled = given | {name: "number" for place in places for name in place}
    columns = {pair.data: pairing.columns(pair) for pair in pairs}
    kinds, has_text = _inferred_kinds(data, list(columns), settled, request.metric)
    if not request.on:
        left_out |= _worth_comparing(columns, kinds, has_text, request.metric)
        kinds = {name: kind for name, kind in kinds.items() if name not in left_out}
    for name in kinds.keys() - settled.keys():
        is_alone = len(kinds) == 1
        kinds[name] = _compared_kind(columns[name], kinds[name], is_alone, has_text, request.metric)
        if kinds[name] == "number" and not has_text:
            require_exact_integers(data.column(name))
    return Choice([pair for pair in pairs if pair.data in kinds], kinds, places, left_out)
