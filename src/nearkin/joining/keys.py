"""Keys: columns whose values are equal or not, such as those of `same`, and ids."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nearkin._utils.arrays import Ids
from nearkin.tables.cells import as_numbers
from nearkin.tables.encodings import UNSEEN, Encoding, category_keys
from nearkin.tables.kinds import holds_numbers, infer_column_type
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, Table

NO_TAG = -1  # Of a row with a gap, and of a query whose values no row of the data has.

_MIN_TIMES_CHANCE = 3  # Two tables' ids link them if they agree this much more than by chance.
_MAX_COUNTER_DIGITS = 15
_NOT_DIGITS = re.compile("[^0-9]+")


def without_leading_zeros(key: str) -> str:
    """Spell 02139 as 2139, which is what a reader that takes it for a number makes of it."""
    return key.lstrip("0") or "0" if key.isdecimal() else key


def read_values(encoding: Encoding, column: Column) -> np.ndarray:
    """Read a column, and find a level such as 02139 among fitted levels that have 2139."""
    values = encoding.read(column)
    is_unseen = values == UNSEEN
    if not encoding.vocabulary or not is_unseen.any():
        return values
    bare = np.array(list(map(without_leading_zeros, category_keys(column))), object)
    return np.where(is_unseen, encoding.read(replace(column, data=bare))[column.cells[1]], values)


def links_rows(ids: Column, query_ids: Column | None) -> bool:
    """Tell whether equal ids are evidence of a match, in two tables or within one.

    Ids that each table counts up by itself agree by chance, and so say nothing.
    """

    def distinct(column: Column) -> set[str]:
        return set(map(without_leading_zeros, filter(None, category_keys(column))))

    ours = distinct(ids)
    if query_ids is None:
        keys, n_filled = ours, int((~ids.missing_mask()).sum())
        n_shared, n_pairs = n_filled - len(ours), n_filled**2 / 2
    else:
        theirs = distinct(query_ids)
        keys, n_shared, n_pairs = ours | theirs, len(ours & theirs), len(ours) * len(theirs)
    if not n_shared:
        return False
    digits = [_NOT_DIGITS.sub("", key) for key in keys]
    if not all(0 < len(one) <= _MAX_COUNTER_DIGITS for one in digits):
        return True
    numbers = list(map(int, digits))
    return n_shared > _MIN_TIMES_CHANCE * n_pairs / (max(numbers) - min(numbers) + 1)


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
            values, is_first = read_values(encoding, table.column(name)), at == len(self._known)
            known = np.unique(values[~np.isnan(values)]) if is_first else self._known[at][0]
            codes = _positions(values, known)
            pairs = np.where(
                (tags == NO_TAG) | (codes == NO_TAG), NO_TAG, tags * len(known) + codes
            )
            if is_first:
                self._known.append((known, np.unique(pairs[pairs != NO_TAG])))
            tags = _positions(pairs, self._known[at][1])
        return tags
