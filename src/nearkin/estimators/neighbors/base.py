"""The base of the estimators that hold an index: fitting, editing, and checking queries.

Estimators are dataclasses. Each parameter is then declared once, in the class that uses it, and
scikit-learn finds it in the generated constructor.
"""

import copy
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from nearkin._utils.arrays import CheckedRows, Floats, Ids, RowsLike, TargetsLike, check_count
from nearkin._utils.threads import ProcessLock
from nearkin.algorithms.config import SearchParams, search_params_of
from nearkin.estimators.protocols import not_fitted_error
from nearkin.estimators.trees import BinaryTree, rows_and_metric
from nearkin.index import FrozenIndex, LeaveOneOutIds
from nearkin.metrics import allows_nan
from nearkin.predict.targets import as_sample_weight
from nearkin.predict.training_set import TrainingSet

Method = TypeVar("Method")
Estimator = TypeVar("Estimator", bound="NeighborsBase")

_NORM_NAMES = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}
_WITHOUT_COLUMN_NAMES = (np.ndarray, list, sparse.sparray, sparse.spmatrix)

# Edits of one estimator take turns. The locks live here because estimators are copied and pickled.
_EDIT_LOCKS: "WeakKeyDictionary[BaseEstimator, ProcessLock]" = WeakKeyDictionary()


def edit_lock(estimator: BaseEstimator) -> threading.Lock:
    """Give the lock that an estimator's edits hold."""
    return (_EDIT_LOCKS.get(estimator) or _EDIT_LOCKS.setdefault(estimator, ProcessLock()))()


class OwnRows(NamedTuple):
    """Stands for some fitted rows as queries, each of which leaves itself out."""

    ids: Ids


@dataclass(kw_only=True, eq=False, repr=False)
class NeighborsBase(SearchParams, BaseEstimator):
    """An estimator that holds a `TrainingSet`.

    Edits replace the training set, under `edit_lock`. A query reads it once and takes no lock, so
    it sees an edit on another thread whole or not at all.
    """

    metric: Any = "minkowski"
    p: float | None = 2
    metric_params: dict[str, Any] | None = None
    leaf_size: int = 30

    _training_set: TrainingSet | None = field(default=None, init=False)

    # What subclasses override, in the order in which a fit calls it.

    def _check_parameters(self) -> None:
        check_count(self.leaf_size, "leaf_size")

    def _validate_y(self, y: TargetsLike, n_rows: int) -> NDArray[Any]:
        return np.empty((n_rows, 0))

    def _new_training_set(
        self, index: FrozenIndex, y: NDArray[Any], sample_weight: Floats
    ) -> TrainingSet:
        return TrainingSet.of(index, y, sample_weight, is_classifier=False)

    def _fitted_attributes(self, training_set: TrainingSet) -> dict[str, Any]:
        """Give the attributes that follow from a training set, or refuse it."""
        return {"n_samples_fit_": training_set.index.n_rows}

    # Fitting and editing.

    def _effective_metric(self) -> tuple[Any, dict[str, Any]]:
        """Give the metric and its parameters as scikit-learn reports them."""
        if not isinstance(self.metric_params, dict | None):
            raise ValueError(f"metric_params must be a dict or None; got {self.metric_params!r}.")
        parameters = dict(self.metric_params or {})
        if not (isinstance(self.metric, str) and self.metric == "minkowski"):
            return self.metric, parameters
        if "p" in parameters and self.p is not None:
            message = (
                "Parameter p is found in metric_params. The corresponding parameter from "
                "__init__ is ignored."
            )
            warnings.warn(message, SyntaxWarning, stacklevel=4)
        parameters = {"p": self.p, "w": None, **parameters}
        p = parameters["p"]
        is_number = isinstance(p, int | float | np.number)
        if is_number and 0 < p < 1 and self.algorithm in ("kd_tree", "ball_tree"):
            raise ValueError(
                f'algorithm="{self.algorithm}" does not support 0 < p < 1 for the Minkowski '
                'metric. To resolve this problem either set p >= 1 or algorithm="brute".'
            )
        return _by_common_name(self.metric, parameters)

    def _fit(
        self,
        X: RowsLike,
        y: TargetsLike = None,
        sample_weight: ArrayLike | None = None,
        finish: Callable[[TrainingSet], TrainingSet] = lambda training_set: training_set,
    ) -> Self:
        """Build everything first, so that a refusal leaves the estimator as it was.

        `finish` may check or edit the training set before the estimator takes it.
        """
        self._check_parameters()
        metric, parameters = self._effective_metric()
        if isinstance(X, NeighborsBase):
            X = X._fitted().index.rows()
        elif isinstance(X, BinaryTree):
            X, metric, parameters = _from_tree(X, metric, parameters)
        index = FrozenIndex.build(X, metric, parameters, search_params_of(self))
        n_rows = index.n_rows
        index.check_has_rows()
        y = self._validate_y(y, n_rows)
        training_set = finish(
            self._new_training_set(index, y, as_sample_weight(sample_weight, n_rows))
        )
        attributes = self._fitted_attributes(training_set)

        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = index.n_features
        self.effective_metric_ = metric
        self.effective_metric_params_ = index.metric_params() | parameters
        return self._replace_training_set(training_set, attributes)

    def _replace_training_set(self, training_set: TrainingSet, attributes: dict[str, Any]) -> Self:
        for name, value in attributes.items():
            setattr(self, name, value)
        self._training_set = training_set
        return self

    def _partial_fit(
        self,
        X: RowsLike,
        y: TargetsLike,
        sample_weight: ArrayLike | None,
        finish: Callable[[TrainingSet], TrainingSet],
    ) -> Self:
        """Add rows, or fit if there are none yet. The caller holds the edit lock."""
        if self._training_set is None:
            return self._fit(X, y, sample_weight, lambda first: finish(self._check_first(first)))
        self._check_parameters()
        known = self._fitted()
        self._check_column_names(X)
        rows = known.index.validate_new_rows(X, "X", type(self).__name__)
        y = self._validate_y(y, rows.shape[0])
        edited = finish(known.added(rows, y, as_sample_weight(sample_weight, rows.shape[0])))
        return self._replace_training_set(edited, self._fitted_attributes(edited))

    def _check_first(self, first: TrainingSet) -> TrainingSet:
        """Refuse a first batch that is too small for the scales that the metric keeps from it."""
        index, given = first.index, self.metric_params or {}
        if index.n_rows > index.n_features or given.keys() & {"ranges", "V", "VI"}:
            return first
        found = index.metric_params()
        if "VI" in found:  # It would be singular, and ignore some directions for good.
            raise ValueError(
                "mahalanobis takes its covariance from the first call of partial_fit, which needs "
                f"more rows than the {index.n_features} columns; got {index.n_rows}. Start with a "
                "batch of typical rows, or pass metric_params={'V': ...}."
            )
        if index.n_rows == 1 and "ranges" in found and len(found["categorical"]) < index.n_features:
            raise ValueError(
                "Gower's distance takes each column's range from the first call of partial_fit, "
                "and one row has no range. Start with a batch of typical rows, or pass "
                "metric_params={'ranges': [...]}."
            )
        return first

    def _forget(self, ids: ArrayLike) -> Self:
        with edit_lock(self):
            edited = self._fitted().removed(ids)
            return self._replace_training_set(edited, self._fitted_attributes(edited))

    # Querying.

    def _fitted(self) -> TrainingSet:
        training_set = self._training_set
        if training_set is None:
            raise not_fitted_error(self)
        return training_set

    def _check_column_names(self, X: RowsLike) -> None:
        # scikit-learn's check takes longer than a search for one row, so skip it where it is void.
        if hasattr(self, "feature_names_in_") or not isinstance(X, _WITHOUT_COLUMN_NAMES):
            validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)

    def _validate_queries(
        self, training_set: TrainingSet, X: RowsLike
    ) -> tuple[CheckedRows, LeaveOneOutIds | None]:
        """Check queries; None stands for the fitted rows, each of which leaves itself out."""
        if X is None:
            return training_set.index.rows(), training_set.leave_one_out_ids()
        if isinstance(X, OwnRows):
            ascending, positions = np.unique(X.ids, return_inverse=True)
            return training_set.index.rows_of(ascending)[positions], training_set.left_out(X.ids)
        self._check_column_names(X)
        return training_set.index.validate(X, "X", type(self).__name__), None

    @property
    def ids_(self) -> NDArray[np.int64]:
        """The ids of the fitted rows, ascending: their positions, until some are forgotten."""
        return self._fitted().index.ids()

    @property
    def algorithm_(self) -> str:
        """The search algorithm in use; never ``"auto"``."""
        return self._fitted().index.algorithm

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = _is_precomputed(self)
        tags.input_tags.allow_nan = allows_nan(self.metric)
        return tags


def _by_common_name(metric: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Give a Minkowski distance under its own name, if it has one."""
    p = parameters.get("p", 2)
    is_unweighted = parameters.get("w") is None and parameters.keys() <= {"p", "w"}
    if metric == "minkowski" and is_unweighted and isinstance(p, int | float | np.number):
        return (_NORM_NAMES[float(p)], {}) if p in _NORM_NAMES else (metric, parameters)
    return metric, parameters


def _from_tree(
    tree: BinaryTree, metric: Any, parameters: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """Give a tree's rows and metric. The estimator's own must be the default, or the same."""
    rows, *of_tree = rows_and_metric(tree)
    tree_metric, tree_parameters = _by_common_name(*of_tree)
    is_same = metric == tree_metric and all(
        np.array_equal(value, np.asarray(tree_parameters.get(key)))
        for key, value in parameters.items()
    )
    if not is_same and (metric != "euclidean" or parameters):
        raise ValueError(
            f"The tree has metric={tree_metric!r}, and the estimator has another metric or other "
            "parameters for it. Leave the estimator's at the default, or fit on tree.data."
        )
    return rows, tree_metric, tree_parameters


def training_set_of(estimator: NeighborsBase) -> TrainingSet:
    """Give what a fitted estimator has learned."""
    return estimator._fitted()


def with_moved_rows(estimator: Estimator, rows: CheckedRows) -> Estimator:
    """Copy a fitted estimator, with new coordinates for each of its ids, of any width."""
    training_set = training_set_of(estimator)
    index = training_set.index.moved_to(rows)
    moved = copy.copy(estimator)
    attributes = {"n_features_in_": index.n_features}
    return moved._replace_training_set(replace(training_set, index=index), attributes)


def with_sample_weight(estimator: Estimator, sample_weight: Floats) -> Estimator:
    """Copy a fitted estimator, with a new sample weight for each of its ids."""
    training_set = training_set_of(estimator).reweighted(sample_weight)
    return copy.copy(estimator)._replace_training_set(training_set, {})


def checked_k(k: Any, training_set: TrainingSet, n_queries: int, leaves_one_out: bool) -> int:
    """Refuse a number of neighbours that the fitted rows cannot supply."""
    count = check_count(k, "n_neighbors")
    n_rows = training_set.weighted_rows.n_rows
    if count + leaves_one_out > n_rows:
        n_weightless = training_set.index.n_rows - n_rows
        note = f" ({n_weightless} rows of weight 0 do not count)" if n_weightless else ""
        raise ValueError(
            f"Expected n_neighbors {'<' if leaves_one_out else '<='} n_samples_fit, but "
            f"n_neighbors = {k}, n_samples_fit = {n_rows}, n_samples = {n_queries}. Lower "
            f"n_neighbors or fit more rows{note}."
        )
    return count


def check_optional_count(value: object, name: str) -> None:
    """Refuse anything but None or a whole number from 1 up."""
    if value is not None:
        check_count(value, name)


def _is_precomputed(estimator: NeighborsBase) -> bool:
    return isinstance(estimator.metric, str) and estimator.metric == "precomputed"


def _takes_more_rows(estimator: NeighborsBase) -> bool:
    if _is_precomputed(estimator):
        raise AttributeError(
            "Rows cannot be added under metric='precomputed'; fit again on the larger matrix."
        )
    return True


if_rows_can_be_added: Callable[[Method], Method] = available_if(_takes_more_rows)
