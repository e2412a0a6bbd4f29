"""Formatting cells, scores and tables as text that is safe to print."""

import html
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from nearkin.tables.table import shortened, to_text

_MAX_LABEL_LENGTH = 200
_ELLIPSIS = "..."
_WORD_REACH = 12  # Of a very long word, so many characters are kept on each side of a position.


def format_cell(value: Any, longest: int = 40) -> str:
    """Format a cell in at most `longest` characters."""
    if isinstance(value, float | np.floating) and value == value:
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.5g}"
    return shortened(printable(to_text(value)), longest)


def format_label(value: Any) -> str:
    """Format a class label for use in a sentence, where a long one need not be cut."""
    return format_cell(value, _MAX_LABEL_LENGTH)


def format_list(texts: list[str]) -> str:
    """Join texts as a sentence lists them: "a, b and c"."""
    *first, last = texts
    return f"{', '.join(first)} and {last}" if first else last


def shared_length(first: str, second: str) -> int:
    """Give the length of the common prefix of two texts."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def _excerpt(text: str, position: int, longest: int) -> str:
    """Cut a text to `longest` characters that include the one at `position`."""
    width = longest - len(_ELLIPSIS)
    if len(text) <= longest:
        return text
    if position < width - _WORD_REACH // 2:  # A few characters of the difference must show.
        return text[:width] + _ELLIPSIS
    start = max(text.rfind(" ", 0, position) + 1, position - width // 2)  # The word's start.
    if len(text) - start <= width:
        first_word = text.find(" ", len(text) - width - 1, start) + 1
        return _ELLIPSIS + text[first_word or -width :]
    return _ELLIPSIS + text[start : start + width - len(_ELLIPSIS)] + _ELLIPSIS


def _branch_positions(texts: list[str]) -> list[list[int]]:
    """Give each of some sorted texts every position at which another first differs from it."""
    positions: list[set[int]] = [set() for _ in texts]
    for order in range(len(texts)), range(len(texts))[::-1]:
        branches: list[int] = []
        for before, at in pairwise(order):
            shared = shared_length(texts[before], texts[at])
            branches = [*(one for one in branches if one < shared), shared]
            positions[at].update(branches)
    return list(map(sorted, positions))


def _words_at(text: str, positions: list[int]) -> str:
    """Cut a text to the words at some sorted positions."""
    result, done = "", 0
    for position in positions:
        start = max(text.rfind(" ", 0, position) + 1, position - _WORD_REACH)
        stop = min(f"{text} ".find(" ", position + 1) % (len(text) + 1), position + _WORD_REACH)
        is_gap = start - done > len(_ELLIPSIS)
        result += _ELLIPSIS + text[start:stop] if is_gap else text[done:stop]
        done = stop
    return result + (_ELLIPSIS if len(text) - done > len(_ELLIPSIS) else text[done:])


def format_distinctly(values: Iterable[Any], longest: int = 40) -> list[str]:
    """Format a few cells like `format_cell`, but so that different texts stay different.

    A long text is cut to the part where it differs from the one most like it. If that leaves some
    alike, each keeps every word in which it differs from another, even beyond `longest`.
    """
    texts = [
        printable(value) if isinstance(value, str) else format_cell(value, longest)
        for value in values
    ]
    distinct = sorted(set(texts))
    pairs = list(zip(distinct, _branch_positions(distinct), strict=True))
    excerpts = {text: _excerpt(text, max(own, default=0), longest) for text, own in pairs}
    if len(set(excerpts.values())) < len(distinct):
        excerpts = {
            text: text if len(text) <= longest else _words_at(text, own) for text, own in pairs
        }
    counts = Counter(excerpts.values())
    return [excerpts[text] if counts[excerpts[text]] == 1 else text for text in texts]


def text_table(lines: list[list[str]]) -> str:
    """Format rows of cells as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _html_row(cells: list[str], tag: str) -> str:
    items = (f"<{tag} style='text-align:left'>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{''.join(items)}</tr>"


def html_summary(text: str, lines: list[list[str]]) -> str:
    """Format a paragraph, and rows of cells with the header first, for a notebook."""
    header, *rows = lines
    body = "".join(_html_row(row, "td") for row in rows)
    table = f"<table><thead>{_html_row(header, 'th')}</thead><tbody>{body}</tbody></table>"
    # The class keeps a notebook from reading dollar signs as mathematics.
    return f"<div class='tex2jax_ignore mathjax_ignore'><p>{html.escape(text)}</p>{table}</div>"


def printable(text: str) -> str:
    """Escape control characters, such as terminal escape codes and line breaks."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def format_score(value: float, has_units: bool = False) -> str:
    """Format a score. Below 0.01, one that `has_units` keeps four significant digits."""
    if 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    is_fixed_point = abs(value) < 10 and (abs(value) >= 0.01 or value == 0 or not has_units)
    return f"{value:z.3f}" if is_fixed_point else f"{value:.4g}"
