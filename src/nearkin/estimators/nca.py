"""Neighbourhood components analysis (Goldberger, Roweis, Hinton and Salakhutdinov, 2004)."""

import time
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._utils.arrays import Floats, Positions, check_count
from nearkin._utils.linear_algebra import euclidean_backward, softmax_backward
from nearkin._utils.threads import (
    blocks,
    check_n_jobs,
    map_each,
    single_threaded_blas,
    thread_count,
)
from nearkin.estimators.density.kernel_sums import check_tolerances
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import check_optional_count
from nearkin.predict.targets import as_label_targets, single_output
from nearkin.storage.objects import stored

_INITS = ("auto", "pca", "lda", "identity", "random")
_BLOCK_PAIRS = 1 << 16  # A block's matrices stay in the cache.
_MIN_BLOCK_ROWS = 16
_ROW_MULTIPLE = 32  # The rows are padded to a multiple of this, to fill whole SIMD registers.
_MAX_TASKS = 32  # Fixed, so that the order of the sums does not depend on the threads.
_MAX_EXCESS = 100.0  # Smaller weights change nothing, and would slow the arithmetic.
# L-BFGS keeps some 40 copies of the map, so one of this many numbers takes 1.3 GB.
_MAX_MAP_SIZE = 4_000_000


def _softmax_of_minus(distances: Floats) -> Floats:
    """Replace each row of distances by the softmax of their negatives, in place."""
    np.subtract(distances.min(axis=1, keepdims=True), distances, out=distances)
    np.exp(np.maximum(distances, -_MAX_EXCESS, out=distances), out=distances)
    distances *= 1 / distances.sum(axis=1, keepdims=True)
    return distances


def expected_hits(
    components: Floats, rows: Floats, classes: Positions, n_jobs: int | None
) -> tuple[float, Floats]:
    """Give NCA's objective, and its gradient in the components, from a block of pairs at a time.

    Each row picks another by a softmax of minus the squared distance. The objective is the expected
    number of rows that pick one of their own class.
    """
    n_rows = len(rows)
    padding = 0, -n_rows % _ROW_MULTIPLE  # The padding is infinitely far, and of no class.
    points = np.pad(components @ rows.T, ((0, 0), padding))
    squares = np.einsum("ij,ij->j", points, points)
    squares[n_rows:] = np.inf
    classes = np.pad(classes, padding, constant_values=-1)

    def differentiate(task: list[slice]) -> tuple[float, Floats]:
        hits = 0.0
        point_gradient = np.zeros_like(points)
        for block in task:
            queries = points[:, block]
            # The query's own square is left out, as it does not change a softmax.
            distances = (-2 * queries.T) @ points
            distances += squares
            np.fill_diagonal(distances[:, block], np.inf)
            weights = _softmax_of_minus(distances)
            is_hit = np.equal(classes[block, None], classes, out=np.empty_like(weights))
            predictions = np.einsum("ij,ij->i", weights, is_hit)
            factors = np.full(len(weights), 2.0)  # From the derivative of a square.
            pair_gradient = softmax_backward(predictions, is_hit, factors, weights)
            of_queries, of_references = euclidean_backward(queries, points, pair_gradient)
            point_gradient[:, block] += of_queries
            point_gradient += of_references
            hits += float(predictions.sum())
        return hits, point_gradient[:, :n_rows] @ rows

    all_blocks = blocks(n_rows, max(_MIN_BLOCK_ROWS, _BLOCK_PAIRS // n_rows))
    tasks = [all_blocks[first::_MAX_TASKS] for first in range(min(_MAX_TASKS, len(all_blocks)))]
    total_hits = 0.0
    total_gradient = np.zeros(components.shape)
    # Each result is as large as the map, so only so many are held as fit within its limit.
    for some in blocks(len(tasks), max(thread_count(n_jobs), _MAX_MAP_SIZE // components.size)):
        for hits, gradient in map_each(differentiate, tasks[some], n_jobs):
            total_hits += hits
            total_gradient += gradient
    return total_hits, total_gradient


def _check_map_size(n_components: int, n_columns: int) -> None:
    if n_components * n_columns > _MAX_MAP_SIZE:
        most = _MAX_MAP_SIZE // n_columns
        remedy = f"Pass n_components={most} or fewer, or reduce" if most else "Reduce"
        raise ValueError(
            f"n_components times the columns of X is {n_components:,} x {n_columns:,}, and NCA "
            f"learns up to {_MAX_MAP_SIZE:,} numbers. {remedy} the columns first, as with PCA."
        )


@stored
@documented()
@dataclass(eq=False, repr=False)
class NeighborhoodComponentsAnalysis(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator
):
    """Learn a linear map under which each row's near neighbours are of its own class.

    Time grows with the square of the rows, and memory only with the rows.

    Parameters
    ----------
    n_components : int, optional
        The number of output columns; by default, as many as there are input columns. The two
        numbers multiplied may be up to 4,000,000.
    init : str or ndarray of shape (n_components, n_features), default="auto"
        The map to start from: ``"pca"``, ``"lda"``, ``"identity"`` or ``"random"``. ``"auto"`` is
        LDA if there are more classes than components, or else PCA if it has columns to drop, or
        else the identity.
    warm_start : bool, default=False
        Whether a later `fit` starts from the last one's map.
    max_iter : int, default=50
        The most iterations of L-BFGS.
    tol : float, default=1e-5
        The tolerance at which it stops.
    callback : callable, optional
        Called after each iteration, with the flattened map and the iteration's number.
    verbose : int, default=0
        Above 0, print the progress, and warn if the fit does not converge.
    random_state : int, RandomState or None, default=None
        Seeds the random and the PCA start.
    $n_jobs

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map.
    n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> X, y = load_iris(return_X_y=True)
    >>> points = nk.NeighborhoodComponentsAnalysis(2).fit_transform(X, y)
    >>> nk.KNeighborsClassifier(1).fit(points, y).score(None, y) > 0.97
    True
    """

    n_components: int | None = None
    _: KW_ONLY
    init: Any = "auto"
    warm_start: bool = False
    max_iter: int = 50
    tol: float = 1e-5
    callback: Callable[[Floats, int], object] | None = None
    verbose: int = 0
    random_state: Any = None
    n_jobs: int | None = None

    def _check_parameters(self, n_columns: int) -> None:
        check_optional_count(self.n_components, "n_components")
        if (self.n_components or 0) > n_columns:
            raise ValueError(
                f"n_components is {self.n_components}, but X has only {n_columns} feature(s)."
            )
        if not (isinstance(self.init, np.ndarray) or self.init in _INITS):
            raise ValueError(
                f"init must be an array or one of {', '.join(_INITS)}; got {self.init!r}."
            )
        if not (self.callback is None or callable(self.callback)):
            raise ValueError(f"callback must be a function or None; got {self.callback!r}.")
        check_count(self.max_iter, "max_iter")
        check_tolerances(tol=self.tol)
        check_n_jobs(self.n_jobs)

    def _given_start(self, n_columns: int) -> Floats | None:
        """Give the map of a warm start or of `init`, refusing one of the wrong shape."""
        if self.warm_start and hasattr(self, "components_"):
            if self.components_.shape[1] != n_columns:
                raise ValueError(
                    f"X has {n_columns} features, but warm_start continues from a fit on "
                    f"{self.components_.shape[1]}."
                )
            return self.components_
        if isinstance(self.init, str):
            return None
        start = check_array(self.init, dtype=np.float64, input_name="init")
        if len(start) > n_columns or start.shape != (self.n_components or len(start), n_columns):
            n_rows = self.n_components or f"at most {n_columns}"
            raise ValueError(
                f"init must have {n_rows} rows, one for each component, and {n_columns} columns, "
                f"one for each of X; got shape {start.shape}."
            )
        return np.asarray(start)

    def _named_start(self, rows: Floats, classes: Positions) -> Floats:
        shape = self.n_components or rows.shape[1], rows.shape[1]
        name = self.init
        if name == "auto":
            can_drop_columns = shape[0] < min(rows.shape)
            name = "lda" if shape[0] <= classes.max() else "pca" if can_drop_columns else "identity"
        if name == "identity":
            return np.eye(*shape)
        if name == "random":
            return np.asarray(self.random_state_.standard_normal(shape))
        started = time.perf_counter()
        if name == "pca":
            start = PCA(shape[0], random_state=self.random_state_).fit(rows).components_
        else:
            lda = LinearDiscriminantAnalysis(n_components=shape[0]).fit(rows, classes)
            start = lda.scalings_.T[: shape[0]]
        if self.verbose:
            what = "principal" if name == "pca" else "most discriminative"
            print(f"Finding {what} components... done in {time.perf_counter() - started:5.2f}s")
        return np.asarray(start)

    def _print_if_verbose(self, line: str) -> None:
        if self.verbose:
            print(f"[{type(self).__name__}] {line}".rstrip(), flush=True)

    def _optimize(self, start: Floats, rows: Floats, classes: Positions) -> tuple[Any, int]:
        """Run L-BFGS, and give its result and the count of iterations, the start included."""
        centered = rows - rows.mean(axis=0)  # An offset would cost the distances their digits.
        n_iterations = 1

        def loss(flat: Floats) -> tuple[float, Floats]:
            started = time.perf_counter()
            with single_threaded_blas():
                components = flat.reshape(start.shape)
                hits, gradient = expected_hits(components, centered, classes, self.n_jobs)
            self._print_if_verbose(
                f"{n_iterations:>10} {hits:>20.6e} {time.perf_counter() - started:>10.2f}"
            )
            return -hits, -gradient.ravel()

        def count(flat: Floats) -> None:
            nonlocal n_iterations
            if self.callback is not None:
                self.callback(flat, n_iterations)
            n_iterations += 1

        header = f"{'Iteration':>10} {'Objective Value':>20} {'Time(s)':>10}"
        for line in "", header, "-" * len(header):
            self._print_if_verbose(line)
        result = minimize(
            loss,
            start.ravel(),
            method="L-BFGS-B",
            jac=True,
            tol=self.tol,
            callback=count,
            options={"maxiter": self.max_iter},
        )
        return result, n_iterations

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Learn the map.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            The rows. Standardise them first, unless their columns share a unit.
        y : array-like of shape (n_rows,)
            The labels.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = [[0, 0], [0, 1], [2, 0], [2, 1]], [1, 0, 1, 0]
        >>> nk.NeighborhoodComponentsAnalysis().fit(X, y).components_.shape
        (2, 2)
        """
        started = time.perf_counter()
        name = type(self).__name__
        rows = check_array(
            X, dtype=np.float64, ensure_min_samples=2, estimator=self, input_name="X"
        )
        labels = single_output(as_label_targets(y, len(rows), name))
        classes = np.unique(labels, return_inverse=True)[1]
        self._check_parameters(rows.shape[1])
        n_columns = rows.shape[1]
        start = self._given_start(n_columns)
        _check_map_size(
            (self.n_components or n_columns) if start is None else len(start), n_columns
        )
        start = self._named_start(rows, classes) if start is None else start
        result, n_iterations = self._optimize(start, rows, classes)
        if self.verbose and not result.success:
            message = f"[{name}] NCA did not converge: {result.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._print_if_verbose(f"Training took {time.perf_counter() - started:8.2f}s.")

        validate_data(self, X, skip_check_array=True)
        self.components_: Floats = result.x.reshape(start.shape)
        self.n_iter_ = n_iterations
        return self

    def transform(self, X: Any) -> Floats:
        """Apply the map.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_rows, n_components)

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = [[0, 0], [0, 1], [2, 0], [3, 2]], [1, 0, 1, 0]
        >>> nk.NeighborhoodComponentsAnalysis(1).fit(X, y).transform([[1, 1]]).shape
        (1, 1)
        """
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, reset=False) @ self.components_.T)

    @property
    def random_state_(self) -> np.random.RandomState:
        """The generator that `random_state` stands for."""
        return check_random_state(self.random_state)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
