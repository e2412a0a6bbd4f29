"""The rows that lie far from the ordinary ones."""

from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Positions, TableLike, check_count
from nearkin._utils.hashes import content_hashes
from nearkin._utils.progress import as_job
from nearkin.auto import AutoOutlierDetector, Reference, outlier_threshold
from nearkin.diagnostics.sample import Sample
from nearkin.metrics import require_distance
from nearkin.storage.objects import stored
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import as_rows


@stored
class Outliers(NamedTuple):
    """The rows that lie far from the ordinary ones, the highest score first."""

    rows: Positions
    scores: Floats  # Mean distances to the nearest ordinary rows.
    n_checked: int


def _above(scores: Floats, threshold: float) -> Outliers:
    rows = np.flatnonzero(scores > threshold)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    return Outliers(rows, scores[rows], len(scores))


def outliers_of(detector: AutoOutlierDetector) -> Outliers:
    """Rank the outliers among a detector's fitted rows."""
    return _above(detector.scores_, -detector.offset_)


@as_job("Looking for outliers")
def outliers(
    X: TableLike, metric: Any = None, k: int | None = None, max_rows: int | None = None
) -> Outliers:
    """Rank the rows that `AutoOutlierDetector` calls outliers.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    metric : str or callable, optional
        A fixed distance, in place of the detector's own scaling of the columns.
    k : int, optional
        The detector's `n_neighbors`.
    max_rows : int, optional
        How many rows to check; by default all.

    Returns
    -------
    named tuple of ``rows``, ``scores`` and ``n_checked``

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.diagnostics.outliers([[size] for size in [*range(10), 99]]).rows
    array([10])
    """
    k = None if k is None else check_count(k, "k")
    max_rows = None if max_rows is None else max(check_count(max_rows, "max_rows"), 2)
    if metric is None:
        rows = as_rows(X)
        if max_rows is None:
            return outliers_of(AutoOutlierDetector(n_neighbors=k).fit(rows))
        positions = Sample.of(rows, None, "euclidean", max_rows=max_rows).positions
        found = outliers(take_rows(rows, positions), k=k)
    else:
        require_distance(metric, "An outlier score")
        sample = Sample.of(X, None, metric, max_rows=max_rows)
        positions, points_of = sample.positions, sample.rows.__getitem__
        reference = Reference.of(content_hashes(sample.rows), points_of, metric, k, n_jobs=None)
        scores = reference.scores(sample.size, points_of)
        found = _above(scores, outlier_threshold(scores))
    return found._replace(rows=positions[found.rows])
