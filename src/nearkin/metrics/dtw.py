"""Dynamic time warping (Sakoe and Chiba, 1978) as a metric, on series of any lengths."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from nearkin.metrics.base import Metric, Queries
from nearkin.metrics.series import as_rectangle, check_padding, without_padding
from nearkin.metrics.space import Space
from nearkin.metrics.warping import UNLIMITED, Window, warping_path


def _checked_window(window: object) -> int | float:
    if isinstance(window, Integral):
        if not isinstance(window, bool) and int(window) >= 0:
            return min(int(window), UNLIMITED)
    elif isinstance(window, Real) and 0 <= float(window) <= 1:
        return float(window)
    remedy = ""
    if isinstance(window, list | tuple | range | np.ndarray):
        remedy = " To try several, give a CV estimator a list of dicts as metric_params."
    raise ValueError(
        "metric_params['window'] must be a whole number of steps from 0 up, or a share of the "
        f"length from 0.0 to 1.0; got {window!r}.{remedy}"
    )


class DTWSpace(Space):
    """Time series under DTW. Its kernels need scratch space, so no `Metric` measures them."""

    parameter_names = ("window",)
    allows_nan = True
    is_series = True
    keeps_compact_rows = False
    max_value = 1e150

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        size = _checked_window(self.parameters.get("window", 1.0))
        if self.parameters:
            self.parameters["window"] = size
        self.window = Window(size, 0.0) if isinstance(size, int) else Window(0, size)

    def as_rectangle(self, data: Any, name: str) -> Any:
        return as_rectangle(data, name)

    def check(self, rows: Any, name: str) -> None:
        check_padding(rows, name)

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        """Charge each step of the query with the squared differences of the steps matched to it."""
        values = without_padding(query[0])
        parts = np.zeros(rows.shape)
        for part, row in zip(parts, rows, strict=True):
            query_steps, row_steps = warping_path(self.window, values, without_padding(row)).T
            gaps = np.abs(values[query_steps] - row[row_steps])
            part[: len(values)] = np.bincount(query_steps, (gaps / (gaps.max() or 1)) ** 2)
        return parts
