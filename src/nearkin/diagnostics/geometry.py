"""The curse of dimensionality: distance concentration, intrinsic dimension and hubness."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import skew

from nearkin._utils.arrays import CheckedRows, Floats, Positions, TableLike, check_count
from nearkin._utils.hashes import content_hashes
from nearkin._utils.progress import as_job
from nearkin._utils.threads import blocks
from nearkin.algorithms.collector import MAX_SORTED_LIST
from nearkin.diagnostics.sample import MAX_QUERIES, Sample
from nearkin.estimators.neighbors.unsupervised import NearestNeighbors
from nearkin.index import Index
from nearkin.metrics import require_distance
from nearkin.storage.objects import stored

# Samples of these sizes keep a diagnostic quick on large data.
_MAX_CONCENTRATION_ROWS = 1000
_MAX_CONCENTRATION_QUERIES = 200
_MAX_UNIFORM_COLUMNS = 4096
_MAX_HUBNESS_ROWS = 5000
_MAX_HUBS = 10
# These grow as the square of a length, which halves an estimate of the dimension.
_SQUARED_METRICS = ("cosine", "correlation", "sqeuclidean")


@stored
class Distances(NamedTuple):
    """The distances from some rows to a thousand others."""

    n_columns: int
    spread: float  # Their coefficient of variation: the standard deviation over the mean.
    contrast: float  # The median relative contrast: (furthest - nearest) / nearest.
    relative: Floats  # The distances over their mean.


@stored
class Concentration(NamedTuple):
    """The distances in the data, beside those in uniform random data."""

    data: Distances
    uniform: Distances


def _distinct_positions(rows: CheckedRows) -> Positions:
    """Give the position of the first row of each duplicate set, in the order of the hashes."""
    _, positions = np.unique(content_hashes(rows), return_index=True)
    return positions


def distances_among(rows: CheckedRows, metric: Any) -> Distances:
    """Summarise the distances from the first rows to all the others."""
    require_distance(metric, "Comparing distances")
    index = Index(rows, metric)
    queries, ids = rows[:_MAX_CONCENTRATION_QUERIES], np.arange(rows.shape[0])
    # The rows are searched in parts. A larger k needs another kernel, which would take longer to
    # compile than this takes to run.
    parts = [ids[block] for block in blocks(len(ids), MAX_SORTED_LIST)]
    distances = np.hstack([index.search(queries, len(part), allow=part)[0] for part in parts])
    distances = np.sort(distances, axis=1)[:, 1:]
    distances = np.where(np.isfinite(distances), distances, 0.0)
    relative = distances / (distances.mean() or 1.0)
    nearest = np.where(relative > 0, relative, np.inf).min(axis=1)
    contrast = np.median(np.maximum(relative.max(axis=1) / nearest - 1, 0))
    return Distances(rows.shape[1], float(relative.std()), float(contrast), relative.ravel())


@as_job("Comparing distances")
def concentration(X: TableLike, metric: Any = "euclidean") -> Concentration:
    """Measure how alike all distances are, beside uniform random data of the same width.

    Where spread and contrast are near 0, every row is about as near as any other.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    metric : str or callable, default="euclidean"

    Returns
    -------
    named tuple of ``data`` and ``uniform``
        Each has ``spread``, ``contrast``, ``n_columns`` (at most 4,096 for the uniform data) and
        the ``relative`` distances.

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> line = np.linspace(0, 1, 500)[:, None] * np.ones(100)
    >>> found = nk.diagnostics.concentration(line)
    >>> round(found.data.spread, 1), round(found.uniform.spread, 2)
    (0.7, 0.06)
    """
    sample = Sample.of(X, None, metric, max_rows=_MAX_CONCENTRATION_ROWS)
    n_columns = min(sample.rows.shape[1], _MAX_UNIFORM_COLUMNS)
    uniform = np.random.default_rng(0).random((sample.size, n_columns))
    if sample.rows.dtype == bool:
        uniform = uniform.round()
    elif sample.rows.dtype == np.float32:  # Another type would need a kernel of its own.
        uniform = uniform.astype(np.float32)
    return Concentration(
        distances_among(sample.rows, sample.metric), distances_among(uniform, sample.metric)
    )


@as_job("Estimating the dimension")
def intrinsic_dimension(X: TableLike, metric: Any = "euclidean", k: int = 10) -> float:
    """Estimate in how many directions the rows vary locally.

    This is Levina and Bickel's maximum-likelihood estimator, with the inverses of the rows'
    estimates averaged. It reads low where the true value is above about 15.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    metric : str or callable, default="euclidean"
    k : int, default=10
        The neighbours whose distances are compared.

    Returns
    -------
    float
        NaN if too few distances differ.

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> rng = np.random.default_rng(0)
    >>> round(nk.diagnostics.intrinsic_dimension(rng.random((2000, 2)) @ rng.random((2, 50))))
    2
    """
    sample = Sample.of(X, None, metric)
    rows = sample.rows[_distinct_positions(sample.rows)]
    k = min(check_count(k, "k"), rows.shape[0] - 1)
    require_distance(sample.metric, "Comparing distances")
    distances, _ = Index(rows, sample.metric).search(rows[:MAX_QUERIES], k + 1)
    distances = distances[:, 1:]  # Each row finds itself first.
    distances = distances[((distances > 0) & np.isfinite(distances)).all(axis=1)]
    log_ratios = np.log(distances[:, -1:] / distances[:, :-1])
    if not log_ratios.any():
        return np.nan
    power = 2 if sample.metric in _SQUARED_METRICS else 1
    return power / float(log_ratios.mean())


@stored
class Hubness(NamedTuple):
    """The distribution of k-occurrences: how often a row is among other rows' k nearest."""

    skewness: float  # Above about 2, a few hubs sway many predictions.
    never: float  # The share of antihubs: rows that are nobody's neighbour.
    hubs: Positions  # The rows that are a neighbour most often.
    counts: Positions  # How often each of those is.


@as_job("Looking for hubs")
def hubness(X: TableLike, metric: Any = "euclidean", k: int = 10) -> Hubness:
    """Measure whether a few rows are everybody's neighbours.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    metric : str or callable, default="euclidean"
    k : int, default=10

    Returns
    -------
    named tuple of ``skewness``, ``never``, ``hubs`` and ``counts``

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> star = np.vstack([np.eye(30), np.zeros(30)])
    >>> int(nk.diagnostics.hubness(star, k=1).hubs[0])
    30
    """
    sample = Sample.of(X, None, metric, max_rows=_MAX_HUBNESS_ROWS)
    # Of identical rows, the first would always be picked, and pass for a hub.
    distinct = np.sort(_distinct_positions(sample.rows))
    if len(distinct) < 2:
        return Hubness(0.0, 0.0, np.empty(0, np.intp), np.empty(0, np.intp))
    sample = sample.take(distinct)
    k = min(check_count(k, "k"), sample.size - 1)
    _, ids = NearestNeighbors(n_neighbors=k, metric=sample.metric).fit(sample.rows).kneighbors()
    counts = np.bincount(ids.ravel(), minlength=sample.size)
    hubs = np.argsort(-counts, kind="stable")[:_MAX_HUBS]
    return Hubness(
        float(skew(counts)) if np.ptp(counts) else 0.0,
        float(np.mean(counts == 0)),
        sample.positions[hubs],
        counts[hubs],
    )
