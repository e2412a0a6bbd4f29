"""The curse of dimensionality: how much "nearest" still means."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import skew

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.hashes import content_hashes
from nearkin.diagnostics.sample import MAX_ASKED, Sample
from nearkin.estimators.unsupervised import NearestNeighbors
from nearkin.index.index import Index
from nearkin.index.validation import check_count

_PAIRED_ROWS, _PAIRED_QUERIES, _WIDEST_UNIFORM = 1000, 200, 4096
_HUB_ROWS, _MAX_HUBS = 5000, 10
_SQUARED_METRICS = ("cosine", "correlation", "sqeuclidean")


class Distances(NamedTuple):
    """The distances from some rows to a thousand others."""

    n_columns: int
    spread: float  # Their standard deviation over their mean.
    contrast: float  # How much further a typical row's furthest is than its nearest, as a multiple.
    relative: Floats  # The distances over their mean.


class Concentration(NamedTuple):
    """The distances in the data, beside those in uniform random data."""

    data: Distances
    uniform: Distances


def distances_among(rows: Any, metric: Any) -> Distances:
    """Summarise the distances from the first rows to all the others."""
    distances = Index(rows, metric).search(rows[:_PAIRED_QUERIES], rows.shape[0])[0][:, 1:]
    distances = np.where(np.isfinite(distances), distances, 0.0)
    relative = distances / (distances.mean() or 1.0)
    nearest = np.where(relative > 0, relative, np.inf).min(axis=1)
    contrast = np.median(np.maximum(relative.max(axis=1) / nearest - 1, 0))
    return Distances(rows.shape[1], float(relative.std()), float(contrast), relative.ravel())


def concentration(X: Any, metric: Any = "euclidean") -> Concentration:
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
    sample = Sample.of(X, None, metric, most=_PAIRED_ROWS)
    uniform = np.random.default_rng(0).random(
        (sample.size, min(sample.rows.shape[1], _WIDEST_UNIFORM))
    )
    if sample.rows.dtype == bool:
        uniform = uniform.round()
    return Concentration(
        distances_among(sample.rows, sample.metric), distances_among(uniform, sample.metric)
    )


def intrinsic_dimension(X: Any, metric: Any = "euclidean", k: int = 10) -> float:
    """Estimate in how many directions the rows vary locally, by Levina and Bickel's likelihood.

    It reads low where the true value is above about 15.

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
    rows = sample.rows[np.unique(content_hashes(sample.rows), return_index=True)[1]]
    k = min(check_count(k, "k"), rows.shape[0] - 1)
    distances = Index(rows, sample.metric).search(rows[:MAX_ASKED], k + 1)[0][:, 1:]
    distances = distances[((distances > 0) & np.isfinite(distances)).all(axis=1)]
    logs = np.log(distances[:, -1:] / distances[:, :-1])
    return (1 + (sample.metric in _SQUARED_METRICS)) / float(logs.mean()) if logs.any() else np.nan


class Hubness(NamedTuple):
    """How unevenly rows turn up among other rows' neighbours."""

    skewness: float  # Of the number of times; above about 2, a few hubs sway many answers.
    never: float  # The share of rows that are nobody's neighbour.
    hubs: Positions  # The rows that turn up most often,
    counts: Positions  # and how often.


def hubness(X: Any, metric: Any = "euclidean", k: int = 10) -> Hubness:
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
    sample = Sample.of(X, None, metric, most=_HUB_ROWS)
    # Of identical rows, the first would always be picked, and pass for a hub.
    distinct = np.sort(np.unique(content_hashes(sample.rows), return_index=True)[1])
    if len(distinct) < 2:
        return Hubness(0.0, 0.0, distinct[:0], distinct[:0])
    sample, k = sample.part(distinct), min(check_count(k, "k"), len(distinct) - 1)
    ids = NearestNeighbors(n_neighbors=k, metric=sample.metric).fit(sample.rows).kneighbors()[1]
    counts = np.bincount(ids.ravel(), minlength=sample.size)
    hubs = np.argsort(-counts, kind="stable")[:_MAX_HUBS]
    return Hubness(
        float(skew(counts)) if np.ptp(counts) else 0.0,
        float(np.mean(counts == 0)),
        sample.positions[hubs],
        counts[hubs],
    )
