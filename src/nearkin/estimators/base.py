"""What the estimators share: an index built from scikit-learn's arguments, and its edits."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from nearkin.index.index import Index
from nearkin.index.ties import LeaveOneOutIds
from nearkin.index.validation import check_count, checked_radii
from nearkin.metrics import allows_nan
from nearkin.predict.online import OnlineBuffer
from nearkin.predict.targets import as_sample_weight
from nearkin.predict.training_set import TrainingSet

Method = TypeVar("Method")

SEARCH_PARAMETERS = """algorithm : str, default="auto"
        Any of `Index`'s. Under the default `recall`, it affects speed only.
    leaf_size : int, default=30
        Accepted as in scikit-learn. Leaves are sized to the CPU's vectors, so it has no effect.
    metric : str or callable, default="minkowski"
        Any name that scikit-learn accepts, ``"gower"``, or a function of two rows.
    p : float, default=2
        The exponent of ``"minkowski"``.
    metric_params : dict, optional
        The metric's other parameters.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    recall : float, default=1.0
        Below 1, search approximately, finding this share of the true neighbours on average.
    algorithm_params : dict, optional
        For experts, as in `Index`.
    device : str, default="cpu"
        ``"cuda"`` searches on a GPU, with the same answers."""

WINDOW_PARAMETER = """window : int, optional
        Keep only this many of the newest rows."""

_NORM_NAMES = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


def documented(**parts: str) -> Any:
    """Fill the ``$name`` fields of a class's docstring with shared parameters."""

    def fill(cls: type) -> type:
        for name, text in {
            "search": SEARCH_PARAMETERS,
            "window": WINDOW_PARAMETER,
            **parts,
        }.items():
            cls.__doc__ = cls.__doc__ and cls.__doc__.replace(f"${name}", text)
        return cls

    return fill


class Estimator(BaseEstimator):
    """Any of our estimators."""

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments untouched, as scikit-learn asks."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name != "self")


class NeighborsBase(Estimator):
    """An estimator that holds a `TrainingSet`. A call reads it once, so no edit splits a call."""

    algorithm: str
    leaf_size: int
    metric: Any
    p: float | None
    metric_params: dict[str, Any] | None
    n_jobs: int | None
    recall: float
    device: str
    algorithm_params: dict[str, int] | None
    _memory: TrainingSet | OnlineBuffer

    def _check_parameters(self) -> None:
        check_count(self.leaf_size, "leaf_size")
        for name in "n_neighbors", "window":
            if getattr(self, name, None) is not None:
                check_count(getattr(self, name), name)
        if getattr(self, "radius", None) is not None:
            checked_radii(self.radius, 1)

    def _effective_metric(self) -> tuple[Any, dict[str, Any]]:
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
            warnings.warn(message, SyntaxWarning, stacklevel=5)
        parameters = {"p": self.p, "w": None, **parameters}
        p = parameters["p"]
        if isinstance(p, int | float | np.number):
            if 0 < p < 1 and self.algorithm in ("kd_tree", "ball_tree"):
                raise ValueError(
                    f'algorithm="{self.algorithm}" does not support 0 < p < 1 for the Minkowski '
                    "metric. "
                    'To resolve this problem either set p >= 1 or algorithm="brute".'
                )
            if p in _NORM_NAMES and parameters["w"] is None and len(parameters) == 2:
                return _NORM_NAMES[float(p)], {}
        return self.metric, parameters

    def _fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        classes: Any = None,
        is_whole: bool = False,
    ) -> Self:
        """Build everything first, so that a refusal leaves the estimator as it was."""
        self._check_parameters()
        metric, parameters = self._effective_metric()
        if isinstance(X, NeighborsBase):
            X = X._fitted().snapshot.rows()
        index = Index(
            X,
            metric,
            parameters,
            self.algorithm,
            self.recall,
            self.n_jobs,
            device=self.device,
            algorithm_params=self.algorithm_params,
        )
        n_rows, n_columns = len(index), index._snapshot.config.empty_rows.shape[1]
        if n_rows == 0:
            raise ValueError(
                f"Found array with 0 sample(s) (shape={(0, n_columns)}) while a minimum of 1 is "
                "required."
            )
        memory = self._first_memory(
            index, self._targets(y, n_rows), as_sample_weight(sample_weight, n_rows)
        )
        if is_whole:
            self._check_fit(memory)
        memory = self._declared(memory, classes).newest(getattr(self, "window", None))
        attributes = self._attributes(memory)
        validate_data(self, X, skip_check_array=True)
        estimated = {
            key: value for key, value in index.metric_params.items() if key not in parameters
        }
        self.effective_metric_, self.effective_metric_params_ = metric, {**parameters, **estimated}
        self.__dict__.update(attributes, n_features_in_=n_columns, _memory=memory)
        return self

    def _targets(self, y: Any, n_rows: int) -> NDArray[Any]:
        return np.empty((n_rows, 0))

    def _first_memory(
        self, index: Index, y: NDArray[Any], masses: NDArray[np.float64]
    ) -> TrainingSet:
        return TrainingSet.of(index, y, masses, is_classifier=False)

    def _check_fit(self, memory: TrainingSet) -> None:
        """Refuse what only makes sense while more rows may come."""
        if not memory.voters.n_rows:
            raise ValueError(
                "Every row has a weight of zero; sample_weight and class_weight must leave some "
                "row a vote."
            )

    def _declared(self, memory: TrainingSet, classes: Any) -> TrainingSet:
        return memory

    def _attributes(self, memory: TrainingSet) -> dict[str, Any]:
        """Give the fitted attributes that follow from a memory, or refuse it."""
        return {"n_samples_fit_": len(memory.index)}

    def _fitted(self) -> TrainingSet:
        try:
            memory = self._memory
            return memory if isinstance(memory, TrainingSet) else memory.memory()
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            ) from None

    def _check_names(self, X: Any) -> None:
        if hasattr(self, "feature_names_in_") or hasattr(X, "columns"):
            validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)

    def _queries(self, memory: TrainingSet, X: Any) -> tuple[Any, LeaveOneOutIds | None]:
        """Check queries; None stands for the fitted rows, each of which leaves itself out."""
        if X is None:
            return memory.snapshot.rows(), memory.selves()
        self._check_names(X)
        return memory.index._checked(X, "X", type(self).__name__), None

    @property
    def ids_(self) -> NDArray[np.int64]:
        """The ids of the fitted rows, ascending: their positions, until some are forgotten."""
        return self._fitted().index.ids

    @property
    def algorithm_(self) -> str:
        """The search algorithm in use; never ``"auto"``."""
        return self._fitted().index.algorithm

    def __getstate__(self) -> dict[str, Any]:
        # A stream changes in place, so no copy may share it.
        return super().__getstate__() | (
            {"_memory": self._fitted()} if "_memory" in vars(self) else {}
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_precomputed = isinstance(self.metric, str) and self.metric == "precomputed"
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = is_precomputed
        tags.input_tags.allow_nan = allows_nan(self.metric)
        return tags


# Edits of one estimator take turns. The locks live here because estimators are copied and pickled.
_EDIT_LOCKS: "WeakKeyDictionary[BaseEstimator, threading.RLock]" = WeakKeyDictionary()


def edit_lock(estimator: BaseEstimator) -> threading.RLock:
    """Give the lock that an estimator's edits hold."""
    return _EDIT_LOCKS.get(estimator) or _EDIT_LOCKS.setdefault(estimator, threading.RLock())


def _takes_more_rows(estimator: NeighborsBase) -> bool:
    if isinstance(estimator.metric, str) and estimator.metric == "precomputed":
        raise AttributeError(
            "Rows cannot be added under metric='precomputed'; fit again on the larger matrix."
        )
    return True


if_rows_can_be_added: Callable[[Method], Method] = available_if(_takes_more_rows)


class OnlineMixin(NeighborsBase):
    """Learning and forgetting rows after the first fit."""

    window: int | None

    def _adopt(self, memory: TrainingSet) -> Self:
        self.__dict__.update(self._attributes(memory), _memory=memory)
        return self

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, classes: Any = None
    ) -> Self:
        with edit_lock(self):
            if not hasattr(self, "_memory"):
                return self._fit(X, y, sample_weight, classes)
            memory = self._fitted()
            window = None if self.window is None else check_count(self.window, "window")
            self._check_names(X)
            rows = memory.index._checked_rows(X, "X", type(self).__name__)
            memory = memory.added(
                rows,
                self._targets(y, rows.shape[0]),
                as_sample_weight(sample_weight, rows.shape[0]),
            )
            return self._adopt(self._declared(memory, classes).newest(window))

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
        >>> model = nk.KNeighborsRegressor(1).fit([[0], [1], [2]], [10, 20, 30])
        >>> model.forget([0]).predict([[0]]), model.ids_
        (array([20.]), array([1, 2]))
        """
        with edit_lock(self):
            return self._adopt(self._fitted().forgetting(ids))
