"""Formatting cells, scores and tables as text that is safe to print."""

from typing import Any

import numpy as np

from nearkin.tables.table import to_text


def format_cell(value: Any, longest: int = 40) -> str:
    """Format a cell in at most `longest` characters."""
    if isinstance(value, float | np.floating) and value == value:
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.5g}"
    text = printable(to_text(value))
    return text if len(text) <= longest else text[: longest - 3] + "..."


def text_table(lines: list[list[str]]) -> str:
    """Format rows of cells as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """Escape control characters, such as terminal escape codes and line breaks."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def format_score(value: float, has_units: bool = False) -> str:
    """Format a score. Only one that `has_units` keeps its significant digits below 0.01."""
    if 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    is_plain = abs(value) < 10 and (abs(value) >= 0.01 or value == 0 or not has_units)
    return f"{value:z.3f}" if is_plain else f"{value:.4g}"
