"""Panels: runs of rows, transposed so that a scan takes one column of them all at once."""

import math
from typing import Any

from numpy.typing import NDArray


def coprime_step(n_panels: int) -> int:
    """Give a step that visits every panel once, modulo `n_panels`, spread by the golden ratio.

    Rows that are sorted by class or by time then shrink the worst distance as fast as shuffled
    ones.
    """
    step = max(1, round(0.618 * n_panels))
    while math.gcd(step, n_panels) != 1:
        step += 1
    return step


def write_panels(panels: NDArray[Any], first_row: int, table: NDArray[Any]) -> None:
    """Transpose a table, padded to whole panels, into the panels from `first_row` on."""
    _, depth, panel_rows = panels.shape
    grouped = table.reshape(-1, panel_rows, table.shape[1])[:, :, :depth]
    first = first_row // panel_rows
    panels[first : first + len(grouped)] = grouped.transpose(0, 2, 1)
