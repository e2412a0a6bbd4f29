"""Kernel density estimation (Rosenblatt, 1956; Parzen, 1962)."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammainc
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._utils.arrays import Floats, RowsLike, TargetsLike, check_count
from nearkin.estimators.density.kernel_sums import check_kernel, check_tolerances, checked_bandwidth
from nearkin.estimators.docstrings import documented
from nearkin.estimators.trees import BallTree, BinaryTree, KDTree
from nearkin.metrics.base import FLOAT64
from nearkin.storage.objects import stored

_TREES = {"auto": KDTree, "kd_tree": KDTree, "ball_tree": BallTree}
_RULES = ("scott", "silverman")


def _sample_size(weights: Floats) -> float:
    """Count weighted rows: whole weights are counts, and others give Kish's effective size."""
    if (weights == np.floor(weights)).all():
        return float(weights.sum())
    shares = weights / weights.max()
    return float(shares.sum() ** 2 / np.square(shares).sum())


def _deviation(points: Floats, weights: Floats, n_columns: int) -> float:
    """Give the root of the columns' mean variance, without Bessel's correction. NaN is skipped."""
    size = np.fmax.reduce(np.abs(points), axis=None, initial=0.0)
    shares = (weights / weights.max())[:, None] * ~np.isnan(points)
    shares /= np.maximum(shares.sum(axis=0), FLOAT64.tiny)
    # Dividing by the size keeps squares finite, and the offset makes a constant column exactly 0.
    offsets = np.nan_to_num((points - np.fmin.reduce(points)) / (size or 1.0))
    offsets -= (shares * offsets).sum(axis=0)
    return float(size * math.sqrt((shares * np.square(offsets)).sum() / n_columns))


def _rule_of_thumb(rule: str, tree: BinaryTree) -> float:
    """Apply Scott's (1992) or Silverman's (1986) rule, for one bandwidth in all the columns."""
    space, n_columns = tree._index.space, tree._index.n_features
    weights = np.ones(len(tree.data)) if tree.sample_weight is None else tree.sample_weight
    n_rows = _sample_size(weights)
    deviation = _deviation(
        space.coordinates(tree.data[weights > 0]), weights[weights > 0], n_columns
    )
    if deviation and n_rows > 1:
        deviation *= math.sqrt(n_rows / (n_rows - 1))
        if space.name == "haversine":  # Its coordinates are on a sphere of radius 1.
            deviation *= space.parameters.get("radius", 1.0)
    else:  # Identical rows show no scale.
        deviation = 1.0
    size = n_rows if rule == "scott" else n_rows * (n_columns + 2) / 4
    return checked_bandwidth(deviation * size ** (-1 / (n_columns + 4)), f"The {rule} bandwidth")


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class KernelDensity(BaseEstimator):
    """Estimate a probability density, as the mean of a smoothing kernel around each row.

    Parameters
    ----------
    bandwidth : float, "scott" or "silverman", default=1.0
        The width of the kernel, or a rule of thumb for it. Unlike in scikit-learn, a rule scales
        with the standard deviation of the rows, and counts their weights. For n rows of d columns,
        Scott's is ``s * n ** (-1 / (d + 4))``, where ``s ** 2`` is the columns' mean variance.
        Silverman's has ``n * (d + 2) / 4`` in place of n. With weights, n is their sum if they are
        whole numbers, and otherwise the effective sample size.
    algorithm : {"auto", "kd_tree", "ball_tree"}, default="auto"
        The class of `tree_`.
    kernel : str, default="gaussian"
        ``"gaussian"``, ``"tophat"``, ``"epanechnikov"``, ``"exponential"``, ``"linear"`` or
        ``"cosine"``.
    metric : str or callable, default="euclidean"
        As in `KDTree`. The density integrates to 1 under Euclidean distance only.
    atol, rtol : float, default=0
        A density may fall short by `atol` plus `rtol` times itself, which saves time. By default
        it is exact, up to rounding.
    breadth_first : bool, default=True
        Accepted as in scikit-learn. It has no effect.
    leaf_size : int, default=40
        Accepted as in scikit-learn. It has no effect.
    metric_params : dict, optional
        The metric's parameters.
    $n_jobs

    Attributes
    ----------
    bandwidth_ : float
        The bandwidth in use.
    tree_ : KDTree or BallTree
        The fitted rows and their weights.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> model = nk.KernelDensity(bandwidth=0.5).fit([[0], [1], [1.5]])
    >>> np.exp(model.score_samples([[1], [3]])).round(3)
    array([0.463, 0.003])
    """

    bandwidth: float | str = 1.0
    algorithm: str = "auto"
    kernel: str = "gaussian"
    metric: Any = "euclidean"
    atol: float = 0
    rtol: float = 0
    breadth_first: bool = True
    leaf_size: int = 40
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None

    def _check_parameters(self) -> None:
        if not (isinstance(self.bandwidth, str) and self.bandwidth in _RULES):
            checked_bandwidth(self.bandwidth, "bandwidth, unless it is 'scott' or 'silverman',")
        if not (isinstance(self.algorithm, str) and self.algorithm in _TREES):
            raise ValueError(
                f"algorithm must be one of {', '.join(_TREES)}; got {self.algorithm!r}."
            )
        if not isinstance(self.metric_params, dict | None):
            raise ValueError(f"metric_params must be a dict or None; got {self.metric_params!r}.")
        check_kernel(self.kernel)
        check_tolerances(atol=self.atol, rtol=self.rtol)

    def fit(
        self, X: RowsLike, y: TargetsLike = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn rows, forgetting any earlier ones.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            The rows, which are copied.
        y : ignored
        sample_weight : array-like of shape (n_rows,), optional
            A row of weight 2 counts as two rows.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KernelDensity(bandwidth="scott").fit([[row] for row in range(32)])
        >>> round(model.bandwidth_, 2)
        4.69
        """
        self._check_parameters()
        parameters = self.metric_params or {}
        tree = _TREES[self.algorithm](
            X, self.leaf_size, self.metric, sample_weight, n_jobs=self.n_jobs, **parameters
        )
        given = self.bandwidth
        bandwidth = _rule_of_thumb(given, tree) if isinstance(given, str) else float(given)
        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = tree._index.n_features
        self.bandwidth_ = bandwidth
        self.tree_ = tree
        return self

    def score_samples(self, X: RowsLike) -> Floats:
        """Give the logarithm of the density at each query.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            Minus infinity where the density is 0.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KernelDensity(kernel="tophat").fit([[0]]).score_samples([[0], [2]]).round(3)
        array([-0.693,   -inf])
        """
        check_is_fitted(self)
        validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)
        tree, total = self.tree_, self.tree_.sum_weight
        queries = tree._checked(X, type(self).__name__)
        self._check_parameters()
        log_sums = tree._kernel_sums.log_sums(
            queries, self.bandwidth_, self.kernel, self.atol * total, self.rtol
        )
        return log_sums - math.log(total)

    def score(self, X: RowsLike, y: TargetsLike = None) -> float:
        """Give the log-likelihood of some rows, by which a search can choose the bandwidth.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)
            The rows.
        y : ignored

        Returns
        -------
        float

        Examples
        --------
        >>> import nearkin as nk
        >>> round(nk.KernelDensity().fit([[0]]).score([[0], [1]]), 3)
        -2.338
        """
        return float(self.score_samples(X).sum())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Floats:
        """Draw rows from the density, under the Gaussian or the tophat kernel.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.
        random_state : int, RandomState or None, default=None
            A seed gives the rows that it gives in scikit-learn.

        Returns
        -------
        ndarray of shape (n_samples, n_features)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KernelDensity(bandwidth=0.01).fit([[5, 7]]).sample(2, random_state=0).round(1)
        array([[5., 7.],
               [5., 7.]])
        """
        check_is_fitted(self)
        if self.kernel not in ("gaussian", "tophat"):
            raise NotImplementedError(
                f"sample takes the gaussian and tophat kernels only; got {self.kernel!r}."
            )
        if n_samples != 0:
            check_count(n_samples, "n_samples")
        rows, weights = self.tree_.data, self.tree_.sample_weight
        generator = check_random_state(random_state)
        ends = np.cumsum(np.ones(len(rows)) if weights is None else weights)
        chosen = np.searchsorted(ends, generator.uniform(size=n_samples) * ends[-1], "right")
        offsets = generator.normal(size=(n_samples, rows.shape[1]))
        if self.kernel == "tophat":
            # The chi-squared distribution function of the squared length is uniform.
            squares = np.square(offsets).sum(axis=1, keepdims=True)
            lengths = gammainc(rows.shape[1] / 2, squares / 2) ** (1 / rows.shape[1])
            offsets *= lengths / np.sqrt(squares)
        return np.asarray(rows[chosen] + self.bandwidth_ * offsets)
