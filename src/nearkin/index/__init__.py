"""The index: validation, ids, edits, filters, duplicate rows and ties, around any algorithm.

Other packages import from this module, and never from the modules inside it.
"""

from nearkin.index.core.duplicates import concatenated_ranges
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.base import Filter, NoFilter
from nearkin.index.filters.parse import FilterFactory, filter_factory
from nearkin.index.index import Index, column_names_of, freeze, search_flat, unfreeze
from nearkin.index.labels.tables import IdTable
from nearkin.index.search.prepared import DenseBuffer, PreparedCall, PreparedCalls
from nearkin.index.search.radius import RadiusResult, Ragged
from nearkin.index.search.sums import RadiusSums
from nearkin.index.search.ties import LeaveOneOutIds, Neighborhoods, has_open_tie
from nearkin.index.validation import (
    as_series_matrix,
    checked_queries,
    checked_radii,
    column_names,
    select_columns,
)
from nearkin.index.warm_up import (
    LARGE_CALL,
    REPEATS,
    SMALL_CALLS,
    has_room_for,
    in_each_form,
    recording_indexes,
    similar_rows,
    use_index,
    use_similar_indexes,
)

__all__ = [
    "LARGE_CALL",
    "REPEATS",
    "SMALL_CALLS",
    "DenseBuffer",
    "Filter",
    "FilterFactory",
    "FrozenIndex",
    "IdTable",
    "Index",
    "LeaveOneOutIds",
    "Neighborhoods",
    "NoFilter",
    "PreparedCall",
    "PreparedCalls",
    "RadiusResult",
    "RadiusSums",
    "Ragged",
    "as_series_matrix",
    "checked_queries",
    "checked_radii",
    "column_names",
    "column_names_of",
    "concatenated_ranges",
    "filter_factory",
    "freeze",
    "has_open_tie",
    "has_room_for",
    "in_each_form",
    "recording_indexes",
    "search_flat",
    "select_columns",
    "similar_rows",
    "unfreeze",
    "use_index",
    "use_similar_indexes",
]
