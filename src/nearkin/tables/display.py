"""Cells, figures and tables as short, safe text."""

from typing import Any

import numpy as np

from nearkin.tables.frames import spelled

_LONGEST_CELL = 40


def brief(value: Any) -> str:
    """Write a cell short enough for a table."""
    if isinstance(value, float | np.floating) and value == value:
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.5g}"
    text = printable(spelled(value))
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def text_table(lines: list[list[str]]) -> str:
    """Line cells up in columns."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """Escape what would steer a terminal or break a line."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def figure(value: float) -> str:
    """Write a score with the digits that matter."""
    return (
        f"{value:,.0f}"
        if 1000 <= abs(value) < 1e15
        else f"{value:.3f}"
        if 0.01 <= abs(value) < 10 or value == 0
        else f"{value:.4g}"
    )
