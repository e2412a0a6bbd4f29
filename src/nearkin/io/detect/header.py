"""Telling titles, a header and data apart in the first rows of a sheet or a text file.

Here a *value* is a number, a date or a vector, and a *word* is any other cell that is not missing.
The main sign of a header is a word above a column of values.
"""

import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from nearkin._utils.messages import option
from nearkin.io.dialect import Dialect
from nearkin.tables.cells import is_missing, is_number
from nearkin.tables.dates import looks_like_date
from nearkin.tables.table import name_key

Record = tuple[int, list[str]]  # A row's number, as a spreadsheet shows it, and its cells.

MAX_TITLE_ROWS = 50  # The header is looked for in this many records.

_PROFILE_ROWS = 60  # The rows that show which columns hold values.
_YEARS = range(1900, 2101)
_MIN_SENTENCE_WORDS = 4
_DECIMAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_VECTOR = re.compile(r"\[\s*[-+.0-9][-+.,0-9eE\s]*\]")
_MAX_HEADER_ROWS = 4  # More are read only if the user gives their number.
_MIN_LABELS = 2  # In a header's lower row. A single one may be a stray word in the data.
_QUALTRICS_ID = re.compile(r"""\{["']ImportId["']:""")  # Each cell of its third row starts so.
_SURVEYMONKEY_LABELS = {"Response", "Open-Ended Response"}  # In its second row.
_ORANGE_TYPE = re.compile("[cdst]|continuous|discrete|string|text|time|basket")
_ORANGE_FLAGS = re.compile(r"(?:(?:[cimw]|class|meta|ignore|weight|[^\s=]+=\S*)(?: +|$))*")


class Header(NamedTuple):
    """Where a table starts."""

    position: int  # Of its first record, below any titles.
    n_rows: int  # That the header takes, with any empty ones. It is 0 if there is no header.


@lru_cache(1 << 12)
def is_value(cell: str) -> bool:
    """Tell whether a stripped cell is a number, a date or a vector."""
    return bool(_VECTOR.fullmatch(cell)) or is_number(cell) or looks_like_date(cell)


def _is_date(cell: str) -> bool:
    return not _DECIMAL.fullmatch(cell) and looks_like_date(cell)  # The first test is the quicker.


def _is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) >= _MIN_SENTENCE_WORDS


def _n_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or (cells[0] == "#" and len(cells) == 1)


def _column(rows: list[list[str]], position: int) -> list[str]:
    return [row[position] for row in rows if position < len(row) and row[position]]


def _has_few_levels(cells: list[str]) -> bool:
    return 3 * len(set(cells)) <= len(cells) > 0


class _Head:
    """The first rows with their cells stripped, and the kinds of columns that they show.

    Methods take `at`, the position of a row. `expected` holds column names that the caller knows.
    """

    def __init__(self, records: list[Record], expected: Collection[str]) -> None:
        self.numbers = [number for number, _ in records]
        self.rows = [[cell.strip() for cell in cells] for _, cells in records]
        self._keys = set(map(name_key, expected))
        # The later rows are the likeliest to be data.
        body = self.rows[len(self.rows) // 3 or 1 :][-_PROFILE_ROWS:] or self.rows
        # The usual number of cells in a row, and the most of them that any row fills.
        self._length = Counter(map(len, reversed(body))).most_common(1)[0][0]
        self._width = min(self._length, max(map(_n_filled, self.rows)))
        self._has_dates = {}  # Its keys are the positions of the columns that hold values.
        for position in range(max(map(len, body))):
            present = [cell for cell in _column(body, position) if not is_missing(cell)]
            if 3 * sum(map(is_value, present)) > 2 * len(present):
                self._has_dates[position] = any(map(_is_date, present))

    def _is_wide(self, at: int) -> bool:
        """Tell whether a row fills at least two thirds of the columns."""
        return 3 * _n_filled(self.rows[at]) >= 2 * self._width

    def _follows_gap(self, at: int) -> bool:
        """Tell whether there is an empty row just above a row."""
        return at > 0 and self.numbers[at] > self.numbers[at - 1] + 1

    def _count_words_and_values(self, at: int) -> tuple[int, int]:
        """Count a row's words and its values, in the columns that hold values."""
        row = self.rows[at]
        n_words = 0
        n_values = 0
        for position, has_dates in self._has_dates.items():
            cell = row[position] if position < len(row) else ""
            # A date above a column of numbers is that column's name.
            if _is_word(cell) or (not has_dates and _is_date(cell)):
                n_words += 1
            elif is_value(cell):
                n_values += 1
        return n_words, n_values

    def _n_expected(self, at: int) -> int:
        """Count a row's expected names. A number counts only if the row has all the names."""
        found = self._keys.intersection(map(name_key, self.rows[at]))
        if len(found) == len(self._keys) > 1:
            return len(found)
        return sum(not is_value(key) for key in found)

    def _below(self, at: int) -> list[list[str]]:
        """Give the rows below one, without the repeats of it that concatenated files have."""
        return [row for row in self.rows[at + 1 :] if row != self.rows[at]]

    def _recurring_words(self, at: int) -> list[str]:
        """Give a row's words that come again below, in the same column. Names seldom do."""
        below = self._below(at)
        tops = enumerate(self.rows[at])
        return [top for position, top in tops if _is_word(top) and top in _column(below, position)]

    def _has_numbers_as_names(self, at: int) -> bool:
        """Tell whether a row names its columns by years, or by 0, 1, 2 and so on.

        The numbers below must be unlike those, or else the row could be data.
        """
        row = self.rows[at]
        tops = {position: cell for position, cell in enumerate(row) if is_value(cell)}
        if not tops or not all(re.fullmatch("[0-9]{1,6}", cell) for cell in tops.values()):
            return False
        numbers = list(map(int, tops.values()))
        is_rising = all(first < second for first, second in pairwise(numbers))
        are_years = is_rising and all(number in _YEARS for number in numbers)
        are_positions = len(numbers) > 1 and numbers == list(range(len(numbers)))
        if not (are_years or are_positions) or self._recurring_words(at):
            return False
        below = self._below(at)
        n_unlike = 0
        for position, top in tops.items():
            cells = [cell for cell in _column(below, position) if is_value(cell)]
            if are_years:
                n_unlike += bool(cells) and not any(re.fullmatch("[12][0-9]{3}", c) for c in cells)
            else:
                n_fractions = sum(not cell.lstrip("-").isdigit() for cell in cells)
                n_unlike += top not in cells and 2 * n_fractions > len(cells)
        return 2 * n_unlike > len(tops) or (are_positions and len(numbers) >= 8)

    def first_table_row(self) -> int:
        """Find the header, or else the first well-filled row of data.

        Each row above the first row of data that could be a header is a candidate. The best by
        `_rank` wins, and the rows above it are titles.
        """
        candidates = []
        first_data = None
        for at, row in enumerate(self.rows[:MAX_TITLE_ROWS]):
            n_words, n_values = self._count_words_and_values(at)
            n_expected = self._n_expected(at)
            is_full = self._is_wide(at) and not _is_comment(row)
            if first_data is not None:
                # Lines such as "Year,2024" look like data; an empty row sets them apart.
                is_block = at <= 5 and self._follows_gap(at) and row != self.rows[first_data]
                is_named = n_expected or not self._keys
                if is_block and is_named and n_words and not n_values and not candidates:
                    return at
            elif is_full and n_values >= n_words and (n_values or len(row) >= self._length):
                first_data = at
            elif (is_full and n_words) or (n_expected and 2 * _n_filled(row) > self._width):
                candidates.append(at)
        if first_data is not None and self._is_better_header(first_data, candidates):
            return first_data
        if candidates:
            return max(candidates, key=self._rank)
        return first_data or 0

    def _rank(self, at: int) -> tuple[int, int, bool]:
        """Rank a candidate header by its expected names, its filled cells, and a gap above it."""
        return self._n_expected(at), _n_filled(self.rows[at]), self._follows_gap(at)

    def _is_better_header(self, at: int, candidates: list[int]) -> bool:
        """Tell whether a row that looked like data is the header, and all `candidates` titles."""
        if any(
            len(self.rows[one]) >= self._length - 1 and self._n_expected(one) for one in candidates
        ):
            return False
        is_longest = all(len(self.rows[one]) < len(self.rows[at]) - 1 for one in candidates)
        return is_longest and self.is_header(at, None)

    def is_header(self, at: int, default: bool | None) -> bool:
        """Tell whether a row holds names. `default` decides if nothing shows it either way."""
        if self._has_numbers_as_names(at):
            return True
        row = self.rows[at]
        n_words, n_values = self._count_words_and_values(at)
        recurring = self._recurring_words(at)
        # A label may be spelled as a column is named, but then it comes again below.
        n_names = self._n_expected(at) - len(self._keys.intersection(map(name_key, recurring)))
        if n_names > 0:
            return True
        if n_values:
            if recurring:
                return n_words > n_values
            return n_words >= n_values or self._has_rising_values(at, n_words)
        if n_words or (self._n_expected(at) and self._has_unrepeated_word(at)):
            return True
        if self.rows[at + 1 : at + 2] == [row]:  # As in a sorted table of categories.
            return False
        return self._is_unlike_rows_below(at, default)

    def _is_unlike_rows_below(self, at: int, default: bool | None) -> bool:
        """Tell whether a row is a header, in a table where no column holds values.

        A cell looks like data if it comes again below. It looks like a name if it does not,
        although its column repeats a few levels. The majority decides, and then `default`.
        """
        row = self.rows[at]
        below = self._below(at)
        n_like_data = 0
        n_unlike_data = 0
        for position, top in enumerate(row):
            cells = _column(below, position)
            if top in cells or is_value(top):
                n_like_data += 1
            elif top and _has_few_levels(cells):
                n_unlike_data += 1
        if n_like_data != n_unlike_data:
            return n_unlike_data > n_like_data
        if default is not None:
            return default
        return not n_like_data and any(map(_is_word, row))

    def _has_unrepeated_word(self, at: int) -> bool:
        """Tell whether a row has a word that is not found below it, and is no sentence."""
        words = {top for top in self.rows[at] if _is_word(top) and not _is_sentence(top)}
        return not words.issubset(self._recurring_words(at))

    def _has_rising_values(self, at: int, n_words: int) -> bool:
        """Tell whether a row is like ``id,400,410,420``: a name, and then a rising scale."""
        values = [cell for cell in self.rows[at] if is_value(cell)]
        is_rising = all((len(one), one) < (len(two), two) for one, two in pairwise(values))
        return n_words > 0 and is_rising and _is_word(self.rows[at][0])

    def first_data_row(self, at: int) -> int:
        """Move up from a well-filled row of data, over rows of data that have many gaps."""
        while at > 0 and not _is_comment(self.rows[at - 1]):
            n_words, n_values = self._count_words_and_values(at - 1)
            if n_words > n_values or not (n_values or len(self.rows[at - 1]) >= self._length):
                break
            at -= 1
        return at

    def has_commented_header(self, at: int) -> bool:
        """Tell whether the comment above a row of data names its columns, as NumPy writes it."""
        if at == 0 or not _is_comment(self.rows[at - 1]):
            return False
        comment = self.rows[at - 1]
        return _n_filled(comment) == len(self.rows[at]) > 1 and not any(map(is_value, comment))

    def survey_header(self) -> Header | None:
        """Find the header of an export from Qualtrics or SurveyMonkey, by its last row."""
        for at, row in enumerate(self.rows[1:MAX_TITLE_ROWS], 1):
            if all(_QUALTRICS_ID.match(cell) for cell in row if cell) and any(row):
                return Header(max(at - 2, 0), min(at, 2) + 1)
            labels = _SURVEYMONKEY_LABELS.intersection(row)
            if labels and self._is_second_header_row(at):
                return None if labels.intersection(self._recurring_words(at)) else Header(at - 1, 2)
        return None

    def _is_header_part(self, at: int) -> bool:
        """Tell whether a row could be one of a header's: it has no value, and is no lone title."""
        return any(self.rows[at][1:]) and not any(map(is_value, self.rows[at]))

    def _is_second_header_row(self, at: int) -> bool:
        """Tell whether a row could be a header's second, which leaves the first column empty."""
        if at == 0 or self._follows_gap(at) or self.rows[at][0] or not self.rows[at - 1][0]:
            return False
        return self._is_header_part(at - 1) and self._is_header_part(at)

    def labels_check_boxes(self, at: int) -> bool:
        """Tell whether a row is a header's second, with labels that come again as ticked boxes."""
        return self._is_second_header_row(at) and len(self._recurring_words(at)) > 1

    def _count_labels(self, top: int, at: int) -> int:
        """Count the cells of a row that are more like the names in row `top` than like the data.

        One cell that is plainly data makes the count 0.
        """
        below = self.rows[at + 1 :]
        is_sparse = sum(not is_missing(cell) for cell in self.rows[at]) == 1 < len(self.rows[at])
        n_labels = 0
        for position, (name, cell) in enumerate(zip(self.rows[top], self.rows[at], strict=False)):
            if is_missing(cell):
                continue
            cells = [one for one in _column(below, position) if not is_missing(one)]
            counts = Counter(cells)
            if is_value(cell) or (cell in counts and len(counts) > 1):
                return 0
            # The header's further rows are among the cells, so a few exceptions are allowed.
            n_exceptions = _MAX_HEADER_ROWS - 2
            holds_values = sum(map(is_value, cells)) >= max(len(cells) - n_exceptions, 1)
            n_rare = sum(count == 1 for count in counts.values())
            is_closed = _has_few_levels(cells) and n_rare <= n_exceptions + len(cells) / 100
            is_unlike = holds_values or (is_closed and cell not in counts)
            if holds_values and is_sparse:
                return _MIN_LABELS  # A lone unit, in a row that holds nothing else.
            is_check_box = not name and cell in counts  # It holds nothing but its label.
            n_labels += is_unlike or is_check_box or name_key(cell) == name_key(name)
        return n_labels

    def count_header_rows(self, top: int, min_labels: int) -> int:
        """Count a header's first row, and the rows just below it that have `min_labels` labels."""
        at = top + 1
        while (
            at < min(len(self.rows), top + _MAX_HEADER_ROWS)
            and not self._follows_gap(at)
            and self.rows[at] != self.rows[top]
            and self._count_labels(top, at) >= min_labels
        ):
            at += 1
        return at - top

    def header_of(self, n_rows: int, at: int) -> Header:
        """Place a header of a given height, whose upper rows may have been taken for titles."""
        n_found = self.count_header_rows(at, 1) if self.is_header(at, True) else 0
        first = max(at - n_rows + n_found, 0)
        while at > first and self._is_header_part(at - 1) and not self._follows_gap(at):
            at -= 1
        return Header(at, n_rows)

    def has_orange_header(self, at: int) -> bool:
        """Tell whether a row of names is followed by Orange's rows of types and of flags."""
        by_number = dict(zip(self.numbers, self.rows, strict=True))
        types = by_number.get(self.numbers[at] + 1, [])
        flags = by_number.get(self.numbers[at] + 2, [""])
        n_types = sum(bool(_ORANGE_TYPE.fullmatch(cell)) for cell in types)
        # A discrete column may list its values in place of a type.
        n_others = sum(not cell or " " in cell for cell in types)
        if not n_types or n_types + n_others < len(types) or len(types) < 2:
            return False
        return ("" in flags or "class" in flags) and all(map(_ORANGE_FLAGS.fullmatch, flags))


def _checked_header(head: _Head, position: int, dialect: Dialect, source: str) -> Header:
    """Give the header that starts at a record, and refuse one that seems to have further rows.

    An earlier file settles that it has them, and then less evidence is enough.
    """
    n_remembered = dialect.remembered.header_rows
    n_rows = head.count_header_rows(position, 1 if n_remembered > 1 else _MIN_LABELS)
    if n_rows > max(n_remembered, 1):
        first = head.numbers[position]
        raise ValueError(
            f"Rows {first} to {first + n_rows - 1} of {source} all look like a header; pass "
            f"{option('header_rows', n_rows)} if they are, or {option('header_rows', 1)} if row "
            f"{first + 1} is data."
        )
    return Header(position, n_rows)


def find_header(
    records: list[Record], dialect: Dialect, expected: Collection[str], source: str
) -> Header:
    """Find the first record below any titles, and the header that starts there, if any."""
    head = _Head(records, [*expected, *(dialect.names or ())])
    position = head.first_table_row()
    if dialect.header is False:
        return Header(head.first_data_row(position), 0)
    if survey := head.survey_header():
        return survey._replace(n_rows=dialect.header_rows or survey.n_rows)
    if dialect.header_rows is not None:
        return head.header_of(dialect.header_rows, position)
    if dialect.header is None and head.has_orange_header(position):
        if dialect.remembered.header_rows == 3:
            return Header(position, 3)
        raise ValueError(
            f"{source} has Orange's header of three rows; pass {option('header_rows', 3)} to skip "
            f"rows {head.numbers[position] + 1} and {head.numbers[position] + 2}, which hold the "
            "types and the flags."
        )
    default = False if dialect.names else dialect.remembered.header
    position -= head.labels_check_boxes(position)
    if head.is_header(position, default):
        return _checked_header(head, position, dialect, source)
    position = head.first_data_row(position)
    if head.has_commented_header(position):
        return Header(position - 1, 1)
    return Header(position, int(bool(dialect.header)))
