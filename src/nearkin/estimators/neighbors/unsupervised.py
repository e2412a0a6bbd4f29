"""Neighbours without targets: the plain estimator, and graphs of a data set."""

from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import ArrayLike

from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import (
    NeighborsBase,
    check_optional_count,
    if_rows_can_be_added,
    training_set_of,
)
from nearkin.estimators.neighbors.mixins import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.estimators.trees import BinaryTree
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin):
    """Find nearest rows, behind scikit-learn's interface.

    Parameters
    ----------
    n_neighbors : int, default=5
        The default for `kneighbors`.
    radius : float, default=1.0
        The default for `radius_neighbors`.
    $metric
    $search
    $window

    Attributes
    ----------
    n_samples_fit_, n_features_in_, feature_names_in_, effective_metric_, effective_metric_params_
        As in scikit-learn.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]]).kneighbors([[4]])
    (array([[1., 3.]]), array([[2, 1]]))
    """

    n_neighbors: int = 5
    radius: float = 1.0
    window: int | None = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_optional_count(self.window, "window")

    def _in_window(self, training_set: TrainingSet) -> TrainingSet:
        return training_set.newest(self.window)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn rows, forgetting any earlier ones.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows, which are copied. A `KDTree` or `BallTree` gives its rows and its metric.
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors().fit([[0], [1]]).n_samples_fit_
        2
        """
        return self._fit(X, finish=self._in_window)

    @if_rows_can_be_added
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn more rows, which get the next ids.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors(window=2).fit([[0], [1]]).partial_fit([[2]]).ids_
        array([1, 2])
        """
        return self._partial_fit(X, None, None, self._in_window)

    def forget(self, ids: ArrayLike) -> Self:
        """Drop fitted rows. The other rows keep their ids.

        Parameters
        ----------
        ids : int or array-like of int
            As `kneighbors` reports them: rows are numbered from 0 in the order they were learned.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors().fit([[0], [1], [2]]).forget([0]).ids_
        array([1, 2])
        """
        return self._forget(ids)


def _model_and_queries(
    X: Any, include_self: bool | str, mode: str, n_jobs: int | None, recall: float, **metric: Any
) -> tuple[Any, Any]:
    if include_self not in (True, False, "auto"):
        raise ValueError(f"include_self must be True, False or 'auto'; got {include_self!r}.")
    if isinstance(X, NeighborsBase):
        for name, value in metric.items():
            if value is not getattr(X, name) and value != getattr(X, name):
                raise ValueError(
                    f"Got {value} for {name}, while the estimator has {getattr(X, name)}; pass "
                    "the same."
                )
        model = X
        X = training_set_of(model).index.rows()
    else:
        model = NearestNeighbors(n_jobs=n_jobs, recall=recall, **metric).fit(X)
        X = training_set_of(model).index.rows() if isinstance(X, BinaryTree) else X
    if include_self == "auto":
        include_self = mode == "connectivity"
    return model, X if include_self else None


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    recall: float = 1.0,
) -> Any:
    """Link each row to its k nearest.

    Parameters
    ----------
    X : array-like, data frame, sparse matrix, tree, or a fitted estimator
        The rows.
    n_neighbors : int
        The number of links from each row.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the matrix holds ones or distances.
    metric, p, metric_params, n_jobs, recall
        As in `NearestNeighbors`.
    include_self : bool or "auto", default=False
        Whether a row may be its own neighbour; ``"auto"`` means so for connectivity only.

    Returns
    -------
    sparse CSR matrix of shape (n_rows, n_rows)

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.kneighbors_graph([[0], [1], [3]], 1, mode="distance").toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """
    model, queries = _model_and_queries(
        X, include_self, mode, n_jobs, recall, metric=metric, p=p, metric_params=metric_params
    )
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    recall: float = 1.0,
) -> Any:
    """Link each row to those within a radius.

    Parameters
    ----------
    X, mode, metric, p, metric_params, include_self, n_jobs, recall
        As in `kneighbors_graph`.
    radius : float
        Rows at this distance or less are linked.

    Returns
    -------
    sparse CSR matrix of shape (n_rows, n_rows)

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.radius_neighbors_graph([[0], [1], [3]], 1.5).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 0., 0.]])
    """
    model, queries = _model_and_queries(
        X, include_self, mode, n_jobs, recall, metric=metric, p=p, metric_params=metric_params
    )
    return model.radius_neighbors_graph(queries, radius, mode)
