"""Putting off the first use of the float32 filter, for as long as a process makes only tiny calls.

The filter's kernel takes seconds to compile and milliseconds to load, and saves a tiny call less
than a millisecond. So it is used once the calls so far would have repaid its loading, by the ski
rental rule, and so are the exact tiles and the k-d tree of a tiny index. The answers are the same
either way. The `commands` benchmark bears on the constants.
"""

from collections import Counter

from nearkin.metrics.base import Metric

_LOADING_WORK = 1 << 25  # Measuring so many values takes about as long as loading the kernel.
_MIN_CALL_WORK = 1 << 19  # What a call counts for at least, so that few calls go without.

# By the class of the metric, as each has its own kernel. A count that a race loses does no harm.
_work_done: Counter[type[Metric]] = Counter()


def has_earned_kernels(metric: Metric, n_queries: int, k: int, shape: tuple[int, ...]) -> bool:
    """Count a search of rows of some `shape`; tell whether the faster kernels are worth loading."""
    (n_rows, n_columns), kind = shape, type(metric)
    work = n_queries * n_rows * n_columns
    if 2 * k < n_rows:  # The k nearest are measured anyway, so otherwise a filter saves little.
        _work_done[kind] += max(work, _MIN_CALL_WORK)
    return max(work, _work_done[kind]) >= _LOADING_WORK
