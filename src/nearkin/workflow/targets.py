"""Reading a file whose target is given by name or by position."""

import re
from pathlib import Path
from typing import Any

from nearkin._utils.messages import option
from nearkin.io.dialect import Dialect
from nearkin.io.formats.libsvm import LABEL
from nearkin.io.reading import Chunk, read_whole
from nearkin.tables.table import Table
from nearkin.workflow.labels import LabeledRows

_POSITION = re.compile("-?[0-9]{1,9}")


def _name_at(table: Table, position: int) -> str:
    n_columns = len(table.columns)
    if not -n_columns <= position < n_columns:
        raise ValueError(
            f"{option('target')} {position} is no column's name or position: the {n_columns} "
            "columns count from 0, and -1 is the last."
        )
    return table.columns[position].name


def _target_name(whole: Chunk, target: str | None) -> str:
    if whole.matrix is not None:
        if target is not None and target.lower() not in (LABEL, "0", "-1"):
            raise ValueError(
                f"The target of a LIBSVM file is its label; pass {option('target')} {LABEL}."
            )
        return LABEL
    if target is None:
        raise ValueError(
            f"Pass {option('target')} with the name or the position of the column to predict."
        )
    table = whole.table
    if table.find(target) is None and _POSITION.fullmatch(target):
        return _name_at(table, int(target))
    if table.find(target) is None and not table.has_names:
        raise ValueError(
            f"The column {target!r} is missing, as the file seems to have no header; pass "
            f"{option('target')} with a position, such as -1 for the last, or {option('names')}, "
            f"or {option('header')}."
        )
    return table.column(target).name


def read_with_target(
    data: Path, dialect: Dialect, target: str | None, others: list[str] | None = None
) -> tuple[Chunk, str]:
    """Read a file, and give its target's name. `others` are further names to expect in it."""
    expected = [] if target is None or _POSITION.fullmatch(target) else [target]
    whole = read_whole(data, dialect, expected + (others or []))
    return whole, _target_name(whole, target)


def features_of(whole: Chunk, labeled: LabeledRows) -> Any:
    """Give the labelled rows as a table, or as a sparse matrix if the file holds one."""
    return labeled.table if whole.matrix is None else whole.matrix[labeled.positions]
