"""Recognising *records*: rows that come as dicts or pandas Series, with a key for each column."""

import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from nearkin._utils.arrays import TableLike
from nearkin.tables.table import column_name, name_key, to_text

if TYPE_CHECKING:
    import pyarrow as pa

Record = Mapping[Any, Any]

# Cells of these types go into a column as they are. It saves testing each of them.
_COMMON_TYPES = frozenset({str, int, float, bool, type(None)})


def is_series(X: object) -> bool:
    """Tell whether something is a pandas Series, without importing pandas."""
    return isinstance(X, getattr(sys.modules.get("pandas"), "Series", ()))


def _is_dict(X: object) -> bool:
    return isinstance(X, Mapping) and not hasattr(X, "shape")  # SciPy's DOK matrices are dicts.


def _is_row(series: Any, names: Collection[str] | None) -> bool:
    """Tell whether a Series is a row, whose labels name columns, and not a column of rows."""
    labels = series.index.tolist()
    are_texts = all(isinstance(label, str) for label in labels)
    if names is None:
        return are_texts
    if not are_texts:  # A column's default labels, 0, 1 and so on, must not pass for x0 and x1.
        return len(labels) >= len(names) and all(
            isinstance(label, str) or column_name(label) in names for label in labels
        )
    if len(names) == 1 and len(labels) > 1 and column_name(series.name) in names:
        return False
    return any(label in names for label in labels) or not set(map(name_key, names)).isdisjoint(
        map(name_key, labels)
    )


def _series_record(series: Any) -> Record:
    record = dict(zip(series.index.tolist(), series.array, strict=True))
    if len(record) < len(series):
        label = series.index[series.index.duplicated()][0]
        raise ValueError(f"The Series has the label {label!r} twice; give each cell its own.")
    return record


def _holds_columns(record: Record) -> bool:
    """Tell whether a dict has a whole column under every key, as ``to_dict`` of a frame gives."""
    return bool(record) and all(
        hasattr(value, "__len__") and not isinstance(value, str | bytes)
        for value in record.values()
    )


def as_records(
    X: TableLike, names: Collection[str] | None = None, vector_names: Collection[str] = ()
) -> Sequence[Record] | None:
    """View a record or a list of them as a list of dicts. Give None for any other rows.

    `names` are the columns of a fitted model, and `vector_names` those whose cells are lists. A
    lone Series is a record only if its labels are among `names`, since it may also be a column.
    """
    if _is_dict(X):
        if _holds_columns(X) and set(vector_names).isdisjoint(map(column_name, X)):
            raise ValueError(
                "A dict is read as one row, but every value of this one is a collection. Make a "
                "data frame of it if those are columns, or put it in a list if it is one row."
            )
        return [X]
    if is_series(X):
        return [_series_record(X)] if names and _is_row(X, names) else None
    if not isinstance(X, list | tuple):
        return None
    if not X:
        return [] if names else None
    if not (_is_dict(X[0]) or (is_series(X[0]) and _is_row(X[0], names))):
        return None
    records = [_series_record(one) if is_series(one) else one for one in X]
    for position, record in enumerate(records):
        if not _is_dict(record):
            raise ValueError(
                f"Row {position} is a {type(record).__name__}, but row 0 is a record; give every "
                "row as a dict."
            )
    return records


def _cell(value: Any) -> Any:
    """Turn pandas' missing values into None."""
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def record_columns(
    records: Sequence[Record], required: Collection[str] | None = None
) -> dict[Any, Sequence[Any]]:
    """Give the cells under each key. A record that lacks a key which others have is an error.

    If `required` names some columns, a record may lack any other, and its cell is then None.
    """
    keys = dict.fromkeys(chain.from_iterable(records)) or dict.fromkeys(required or ())
    if not keys:
        raise ValueError("The records have no keys, so there is no column.")
    if any(len(record) < len(keys) for record in records):
        _refuse_absent_keys(records, keys, required)
    rows = [list(map(record.get, keys)) for record in records]
    if not _COMMON_TYPES.issuperset(map(type, chain.from_iterable(rows))):
        rows = [list(map(_cell, row)) for row in rows]
    return (
        dict(zip(keys, zip(*rows, strict=True), strict=True)) if rows else dict.fromkeys(keys, ())
    )


def _refuse_absent_keys(
    records: Sequence[Record], keys: Collection[Any], required: Collection[str] | None
) -> None:
    if required is not None:
        wanted = set(map(name_key, required))
        keys = [key for key in keys if name_key(column_name(key)) in wanted]
    for position, record in enumerate(records):
        for key in keys:
            if key not in record:
                raise ValueError(
                    f"Record {position} lacks the key {key!r}; give None for a blank cell."
                )


def records_as_arrow(records: Sequence[Record], names: Sequence[str] | None = None) -> "pa.Table":
    """Make an Arrow table, for a caller that gives cells back. Mixed cells become text.

    If `names` are given, it has those columns, in that order.
    """
    import pyarrow as pa

    def array(cells: Sequence[Any]) -> pa.Array:
        try:
            return pa.array(cells, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            return pa.array([to_text(cell) or None for cell in cells], pa.string())

    columns = {column_name(key): cells for key, cells in record_columns(records, names).items()}
    if absent := [name for name in names or () if name not in columns]:
        _refuse_absent_keys(records, absent, None)
    return pa.table({name: array(columns[name]) for name in names or columns})
