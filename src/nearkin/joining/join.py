"""`join`: its arguments, and the data frame that it returns."""

import datetime
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from nearkin._utils.arrays import Positions, TableLike
from nearkin.joining.matcher import Matcher, Side
from nearkin.joining.request import ColumnPair, JoinRequest, TableNames
from nearkin.joining.search import UNMATCHED, Matches
from nearkin.tables.conversion import as_table
from nearkin.tables.records import as_records, records_as_arrow
from nearkin.tables.table import column_name

Columns = str | Iterable[str] | Mapping[str, str] | None
Frame = nw.DataFrame[Any]

_LOGGER = logging.getLogger(__name__)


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


def _results(matches: Matches, clusters: Positions | None, first_query: int, backend: Any) -> Frame:
    is_matched = matches.rows != UNMATCHED
    found = {"rank": matches.ranks(), "row": matches.rows, "distance": matches.distances}
    own = _take(
        nw.from_dict(found, backend=backend),
        np.where(is_matched, np.arange(len(is_matched)), UNMATCHED),
    )
    queries = nw.from_dict({"query": first_query + matches.queries}, backend=backend)
    parts = [queries, own]
    if clusters is not None:
        parts.append(nw.from_dict({"cluster": clusters[matches.queries]}, backend=backend))
    return nw.concat(parts, how="horizontal")


def matches_frame(
    matches: Matches,
    clusters: Positions | None,
    cells: Mapping[str, tuple[Frame, Positions]],
    backend: Any,
    first_query: int = 0,
) -> Any:
    """Make a frame of the columns ``query``, ``rank``, ``row``, ``distance``, and more.

    `cells` maps a suffix to a frame and the rows to take from it. Their columns follow, and one
    whose name is already taken gets the suffix.
    """
    parts = [_results(matches, clusters, first_query, backend)]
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


def _as_frame(table: TableLike, name: str, other: TableLike = None) -> Frame:
    """View a table as a data frame. Records become one of the same library as the `other` table."""
    if (records := as_records(table)) is not None:
        like = nw.from_native(other, allow_series=True, pass_through=True)
        return nw.from_arrow(
            records_as_arrow(records), backend=getattr(like, "implementation", "pyarrow")
        )
    frame = nw.from_native(table, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    elif isinstance(frame, nw.Series):
        frame = frame.to_frame()
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"{name} must be a data frame, an Arrow table or records; got "
            f"{type(table).__name__}. For arrays, use nearkin.Index."
        )
    index = nw.maybe_get_index(frame)
    if index is not None:  # Its named levels are columns, unless they repeat one.
        levels = [
            level for level in index.names if level is not None and level not in frame.columns
        ]
        frame = nw.from_native(frame.to_native().reset_index(levels), eager_only=True)
    return frame


def _pairs(columns: Any, argument: str) -> tuple[ColumnPair, ...]:
    if columns is None:
        return ()
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        columns = [columns]
    items = columns.items() if isinstance(columns, Mapping) else ((one, one) for one in columns)
    pairs = tuple(ColumnPair(column_name(right), column_name(left)) for left, right in items)
    if not pairs and argument == "on":
        raise ValueError("on must name a column, or be None for those that both tables have.")
    return pairs


def join(
    left: TableLike,
    right: TableLike = None,
    on: Columns = None,
    same: Columns = None,
    k: int = 1,
    max_distance: float | str | datetime.timedelta | None = None,
    *,
    one_to_one: bool = False,
    metric: str | None = None,
    kinds: Mapping[str, str] | None = None,
    model: Any = None,
    n_jobs: int | None = None,
) -> Any:
    """Join each row of a table with its nearest rows in another, or in the table itself.

    Numbers alone are compared by Euclidean distance, and a place in kilometres. Texts and mixed
    columns are compared by the evidence that two rows are the same thing, from 0 to 1. Unless `on`
    or `model` names the columns, a note on the logger ``nearkin`` says which were compared.

    Parameters
    ----------
    left : data frame, Arrow table, dict or list of dicts
        The queries. Every row is in the result, in order.
    right : data frame, Arrow table or list of dicts, optional
        The rows to search. By default they are those of `left`, and no row finds itself.
    on : str, list of str or dict, optional
        The columns to compare. A dict maps their names in `left` to those in `right`. By default,
        they are the columns that both tables have, less constants and ids that link no rows.
    same : str, list of str or dict, optional
        Columns whose values must be equal, whatever their case and spacing. A gap equals nothing.
    k : int, default=1
        The most matches for each row.
    max_distance : float, timedelta or "auto", optional
        Rows that are further apart than this do not match. ``"auto"`` finds the distance up to
        which two rows are likely the same thing, and the note gives it.
    one_to_one : bool, default=False
        Use no row of `right` twice, and make the total distance the least.
    metric : str, optional
        The name of a metric, in place of the one that suits the columns.
    kinds : dict, optional
        Overrides how columns of `right` are read, from a name to ``"number"``, ``"category"``,
        ``"boolean"``, ``"date"``, ``"text"``, ``"vector"`` or ``"ignore"``.
    model : AutoClassifier or AutoRegressor, optional
        A fitted model, whose columns and learned distance take the place of `on`, `metric` and
        `kinds`.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.

    Returns
    -------
    data frame of the same library as `left`
        A row for each match, the nearest first. ``query`` and ``row`` are the positions in `left`
        and `right`, and ``rank`` counts from 1. After ``distance`` come the columns of `left` and
        of `right`, with ``_left`` or ``_right`` after a name that is taken. A row of `left` without
        a match is there once, beside nulls. A self-join with `max_distance` also has ``cluster``,
        which is equal for the rows of `left` that are one thing. A pandas frame has ``compared``,
        ``left_out`` and ``max_distance`` in its ``attrs``.

    Notes
    -----
    A row with nothing in the compared columns matches nothing. Among numbers, a gap adds the
    squared difference that is expected of a random value of its column. Of rows that are equally
    far, the first comes first. In a self-join, two rows that match each other appear twice.

    Examples
    --------
    >>> import pandas as pd
    >>> import nearkin as nk
    >>> airports = pd.DataFrame({"name": ["Albany Intl", "John F Kennedy Intl", "La Guardia"]})
    >>> asked = pd.DataFrame({"name": ["John Kenedy Intl", "LaGuardia", "Heathrow"]})
    >>> nk.join(asked, airports, max_distance="auto")[["name", "name_right", "row"]]
                   name           name_right   row
    0  John Kenedy Intl  John F Kennedy Intl     1
    1         LaGuardia           La Guardia     2
    2          Heathrow                  NaN  <NA>
    """
    if not isinstance(kinds, Mapping | None):
        raise ValueError(f"kinds must be a dict from columns to kinds; got {kinds!r}.")
    request = JoinRequest(
        table_names=TableNames(data="left" if right is None else "right", queries="left"),
        k=k,
        on=_pairs(on, "on"),
        same=_pairs(same, "same"),
        max_distance=max_distance,
        one_to_one=one_to_one,
        metric=metric,
        kinds={column_name(label): kind for label, kind in (kinds or {}).items()},
        model=model,
        n_jobs=n_jobs,
    )
    left_frame = _as_frame(left, "left", right)
    right_frame = left_frame if right is None else _as_frame(right, "right", left)
    data = Side(as_table(right_frame.to_native()), right_frame)
    queries = None if right is None else Side(as_table(left_frame.to_native()), left_frame)
    matcher = Matcher(data, queries, request)
    matches = Matches.merged(list(matcher.matches(queries and queries.rows)))
    # Without any set-up of logging, a warning is printed to standard error, and INFO is not.
    has_news = (on is None and model is None) or request.is_auto or not matcher.is_optimal
    _LOGGER.log(logging.WARNING if has_news else logging.INFO, matcher.summary())
    backend = left_frame.implementation
    if right_frame.implementation != backend:
        right_frame = nw.from_arrow(nw.maybe_reset_index(right_frame).to_arrow(), backend=backend)
    cells = {"_left": (left_frame, matches.queries), "_right": (right_frame, matches.rows)}
    result = matches_frame(matches, matcher.clusters, cells, backend)
    if backend.is_pandas():
        limit = None if max_distance is None else matcher.limit
        result.attrs = {
            "compared": matcher.columns,
            "left_out": matcher.left_out,
            "max_distance": limit,
        }
    return result
