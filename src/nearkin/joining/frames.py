"""Matches as a data frame, beside the cells of the rows that they pair."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from nearkin._utils.arrays import Positions
from nearkin.joining.search import UNMATCHED, Matches

Frame = nw.DataFrame[Any]


def _take(frame: Frame, rows: Positions) -> Frame:
    """Select rows, with a row of nulls for `UNMATCHED`."""
    is_null = rows == UNMATCHED
    if not is_null.any():
        return nw.maybe_reset_index(frame[rows])
    native, positions = frame.to_native(), pa.array(rows, mask=is_null)
    if frame.implementation.is_pyarrow():
        return nw.from_native(native.take(positions), eager_only=True)
    if frame.implementation.is_polars():
        polars = nw.get_native_namespace(frame)
        taken = native.select(polars.all().gather(polars.Series(positions)))
        return nw.from_native(taken, eager_only=True)
    # pandas would turn integers into floats, which rounds long ids, and booleans into objects.
    nullable = {
        name: native[name].iloc[:0].convert_dtypes().dtype
        for name, dtype in native.dtypes.items()
        if isinstance(dtype, np.dtype) and dtype.kind in "iub"
    }
    taken = native.astype(nullable).reset_index(drop=True).reindex(rows)
    return nw.from_native(taken.reset_index(drop=True), eager_only=True)


def _results(matches: Matches, first_query: int, backend: Any) -> Frame:
    is_matched = matches.rows != UNMATCHED
    found = {"rank": matches.ranks(), "row": matches.rows, "distance": matches.distances}
    own = _take(
        nw.from_dict(found, backend=backend),
        np.where(is_matched, np.arange(len(is_matched)), UNMATCHED),
    )
    queries = nw.from_dict({"query": first_query + matches.queries}, backend=backend)
    return nw.concat([queries, own], how="horizontal")


def matches_frame(
    matches: Matches,
    cells: Mapping[str, tuple[Frame, Positions]],
    backend: Any,
    first_query: int = 0,
) -> Any:
    """Give the columns ``query``, ``rank``, ``row`` and ``distance``, and then rows of frames.

    A column whose name is taken gets its frame's key in `cells` as a suffix.
    """
    parts = [_results(matches, first_query, backend)]
    taken = set(parts[0].columns)
    for suffix, (frame, rows) in cells.items():
        new_names = {}
        unavailable = taken | set(frame.columns)
        for name in filter(taken.__contains__, frame.columns):
            new_name = f"{name}{suffix}"
            while new_name in unavailable:
                new_name += suffix
            new_names[name] = new_name
            unavailable.add(new_name)
        parts.append(_take(frame, rows).rename(new_names))
        taken = unavailable
    return nw.concat(parts, how="horizontal").to_native()
