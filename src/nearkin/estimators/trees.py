"""scikit-learn's `KDTree` and `BallTree`, as interfaces to an index."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from nearkin._utils.arrays import DenseRows, Floats, Ids, RowsLike, check_count, read_only
from nearkin._utils.threads import cached_property
from nearkin.algorithms.config import SearchParams
from nearkin.estimators.density.kernel_sums import (
    KernelSums,
    check_kernel,
    check_tolerances,
    checked_bandwidth,
)
from nearkin.estimators.docstrings import documented
from nearkin.index import (
    FrozenIndex,
    RadiusSums,
    checked_radii,
    column_names,
    column_names_of,
    freeze,
    select_columns,
    unfreeze,
)
from nearkin.metrics import METRIC_NAMES, is_distance
from nearkin.predict.targets import as_sample_weight
from nearkin.storage.objects import stored

_PARAMETERS = """data : array-like or data frame of shape (n_rows, n_columns)
        The rows, which are copied. A later data frame with the same column names is matched by
        name, and any other by position.
    leaf_size : int, default=40
        Accepted as in scikit-learn. Leaves are sized to the CPU's vectors, so it has no effect.
    metric : str or callable, default="minkowski"
        Any of `valid_metrics`, or a function of two rows.
    sample_weight : array-like of shape (n_rows,), optional
        Each row's weight in `kernel_density`.
    $n_jobs
    **kwargs
        The metric's parameters, such as ``p=3``."""
_ATTRIBUTES = """sample_weight : ndarray of shape (n_rows,) or None
        The weights, if any were given.
    valid_metrics : list of str
        The names of the metrics."""


def _refuse_sparse(rows: RowsLike) -> None:
    if sparse.issparse(rows):
        raise TypeError(
            "Sparse rows are not supported here; pass X.toarray(), or search them with Index."
        )


class BinaryTree:
    """The base of the two trees, which differ only in how they search under a user's function.

    A tree's rows never change. Its cached properties take no lock: two threads may each compute
    one, and get equal results.
    """

    valid_metrics: ClassVar[list[str]] = [
        name for name in METRIC_NAMES if is_distance(name) and name != "precomputed"
    ]
    _algorithm_for_functions: ClassVar[str]

    def __init__(
        self,
        data: RowsLike,
        leaf_size: int = 40,
        metric: Any = "minkowski",
        sample_weight: ArrayLike | None = None,
        *,
        n_jobs: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_count(leaf_size, "leaf_size")
        if isinstance(metric, str) and metric not in self.valid_metrics:
            raise ValueError(
                f"metric must be a callable or one of {', '.join(self.valid_metrics)}; got "
                f"{metric!r}."
            )
        _refuse_sparse(data)
        is_function = callable(metric) or metric == "pyfunc"
        algorithm = self._algorithm_for_functions if is_function else "auto"
        params = SearchParams(algorithm=algorithm, n_jobs=n_jobs)
        index = FrozenIndex.build(data, metric, kwargs, params)
        self._set_rows(index, column_names(data), sample_weight)

    def _set_rows(
        self, index: FrozenIndex, names: list[str] | None, sample_weight: ArrayLike | None
    ) -> None:
        index.check_has_rows()
        self._index, self._column_names = index, names
        self.sample_weight: Floats | None = None
        if sample_weight is not None:
            self.sample_weight = read_only(as_sample_weight(sample_weight, index.n_rows))
            if not np.any(self.sample_weight):
                raise ValueError("sample_weight is zero in every row; give some row a weight.")

    def __repr__(self) -> str:
        index = self._index
        return (
            f"<{type(self).__name__} of {index.n_rows} x {index.n_features}, "
            f"metric={index.space.name!r}>"
        )

    @cached_property
    def data(self) -> Floats:
        """The rows, as a read-only array of float64."""
        return read_only(np.asarray(self._index.rows(), np.float64))

    @property
    def sum_weight(self) -> float:
        """The total weight of the rows."""
        weights = self.sample_weight
        return float(self._index.n_rows if weights is None else weights.sum())

    @cached_property
    def _counts(self) -> RadiusSums:
        return RadiusSums(self._index)

    @cached_property
    def _kernel_sums(self) -> KernelSums:
        return KernelSums(self._index, self.sample_weight)

    def _checked(self, X: RowsLike, owner: str = "") -> DenseRows:
        _refuse_sparse(X)
        # As in scikit-learn, a tree on "lat" and "lon" takes queries on "latitude" and "longitude".
        if self._column_names and set(self._column_names) == set(column_names(X) or ()):
            X = select_columns(X, self._column_names)
        return self._index.validate(X, "X", owner or type(self).__name__)

    def query(
        self,
        X: RowsLike,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Find the `k` nearest rows of each query.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_columns)
            The queries.
        k : int, default=1
            The number of neighbours.
        return_distance : bool, default=True
            With False, only the positions are returned.
        dualtree, breadth_first, sort_results : bool
            Accepted as in scikit-learn. They have no effect.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, k)
        positions : ndarray of int64, of shape (n_queries, k)
            Each row of the two is sorted by distance, and then by position.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KDTree([[0], [1], [3]]).query([[2.5]], k=2)
        (array([[0.5, 1.5]]), array([[2, 1]]))
        """
        index = self._index
        k = check_count(k, "k")
        if k > index.n_rows:
            raise ValueError(f"k is {k}, but the tree has only {index.n_rows} rows.")
        small = index.bufferable(X)
        found = index.try_nearest(small, k) if small is not None else None
        if found is None:
            found = index.nearest(self._checked(X), k)
        return found if return_distance else found[1]

    def query_radius(
        self,
        X: RowsLike,
        r: ArrayLike,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
    ) -> Any:
        """Find, or only count, the rows at `r` or less from each query.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_columns)
            The queries.
        r : float or array-like of shape (n_queries,)
            The radius.
        return_distance : bool, default=False
            Give the distances too, *after* the positions, as scikit-learn does here.
        count_only : bool, default=False
            Give only the number of rows, which takes no memory for each.
        sort_results : bool, default=False
            Sort by distance and then by position, rather than by position alone.

        Returns
        -------
        counts : ndarray of int64, of shape (n_queries,)
            Only with `count_only`.
        positions, distances : ndarray of shape (n_queries,)
            Each holds an array for every query.

        Examples
        --------
        >>> import nearkin as nk
        >>> tree = nk.KDTree([[0], [1], [3]])
        >>> tree.query_radius([[0.5]], r=1)[0]
        array([0, 1])
        >>> tree.query_radius([[0.5], [9]], r=1, count_only=True)
        array([2, 0])
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be True.")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        queries = self._checked(X)
        radii = checked_radii(r, len(queries), is_distance=True)
        if count_only:
            return self._counts.within(queries, radii).astype(np.int64)
        found = self._index.within(queries, radii, by_id=not sort_results)
        distances, ids = found.arrays(with_distances=return_distance)
        return (ids, distances) if return_distance else ids

    def kernel_density(
        self,
        X: RowsLike,
        h: float,
        kernel: str = "gaussian",
        atol: float = 0,
        rtol: float = 1e-8,
        breadth_first: bool = True,
        return_log: bool = False,
    ) -> Floats:
        """Sum a smoothing kernel over the rows. Divided by `sum_weight`, that is a density.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_columns)
            The queries.
        h : float
            The bandwidth.
        kernel : str, default="gaussian"
            As in `KernelDensity`.
        atol, rtol : float, default=0 and 1e-8
            A sum may fall short by `atol` plus `rtol` times itself, which saves time.
        breadth_first : bool, default=True
            Accepted as in scikit-learn. It has no effect.
        return_log : bool, default=False
            Give the logarithm, which stays accurate far from the rows.

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KDTree([[0], [1], [3]]).kernel_density([[0.5]], h=2, kernel="tophat")
        array([0.5])
        """
        bandwidth = checked_bandwidth(h, "h")
        check_kernel(kernel)
        check_tolerances(atol=atol, rtol=rtol)
        log_sums = self._kernel_sums.log_sums(self._checked(X), bandwidth, kernel, atol, rtol)
        return log_sums if return_log else np.exp(log_sums)

    def two_point_correlation(self, X: RowsLike, r: ArrayLike, dualtree: bool = False) -> Ids:
        """Count the pairs of a query and a row that are within each of some radii.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_columns)
            The queries.
        r : float or array-like of shape (n_radii,)
            The radii, in any order.
        dualtree : bool, default=False
            Accepted as in scikit-learn. It has no effect.

        Returns
        -------
        ndarray of int64, of shape (n_radii,)

        Examples
        --------
        >>> import nearkin as nk
        >>> rows = [[0], [1], [3]]
        >>> nk.KDTree(rows).two_point_correlation(rows, r=[0.5, 1, 2])
        array([3, 5, 7])
        """
        if np.ndim(r) > 1:
            raise ValueError(f"r must be a number or a flat list; got shape {np.shape(r)}.")
        radii, order = np.unique(checked_radii(r, np.size(r), True), return_inverse=True)
        return self._counts.pair_counts(self._checked(X), radii)[order]

    def __getstate__(self) -> dict[str, Any]:
        index = unfreeze(self._index, self._column_names)
        return {"index": index, "sample_weight": self.sample_weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        index = freeze(state["index"])
        if index.is_sparse or not index.is_exact or index.next_id != index.n_rows:
            raise ValueError("The stored index is not that of a tree.")
        self._set_rows(index, column_names_of(state["index"]), state["sample_weight"])


def rows_and_metric(tree: BinaryTree) -> tuple[NDArray[Any], Any, dict[str, Any]]:
    """Give a tree's rows, its metric and the metric's parameters, for an estimator to fit on."""
    index = tree._index
    rows = index.space.as_given(index.stored_rows_of(index.ids()))
    return rows, index.space.name, index.metric_params()


@stored
@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class KDTree(BinaryTree):
    """Exact search behind the interface of scikit-learn's k-d tree.

    It takes any metric, and searches as `Index` does: by a tree only where that is the quickest.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.KDTree([[0, 0], [3, 4], [6, 8]]).query([[3, 0]], k=2)
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _algorithm_for_functions = "auto"


@stored
@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class BallTree(BinaryTree):
    """Exact search behind the interface of scikit-learn's ball tree.

    It differs from `KDTree` in one way: a function given as the metric must obey the triangle
    inequality, which the search then uses to skip rows.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> oslo, rome, bern = np.radians([[59.91, 10.75], [41.9, 12.5], [46.95, 7.45]])
    >>> angles, positions = nk.BallTree([oslo, rome], metric="haversine").query([bern])
    >>> (6371 * angles).round(), positions
    (array([[690.]]), array([[1]]))
    """

    _algorithm_for_functions = "ball_tree"
