"""Filling missing values from the nearest rows (Troyanskaya and others, 2001)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from functools import partial
from numbers import Real
from typing import Any, Self

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._utils.arrays import Floats, TableLike, check_count, check_n_features
from nearkin._utils.messages import for_caller, option
from nearkin.estimators.docstrings import documented
from nearkin.estimators.impute.donors import Donors
from nearkin.estimators.impute.table_donors import TableDonors
from nearkin.predict.weights import Weighting
from nearkin.storage.objects import stored
from nearkin.tables.containers import with_cells
from nearkin.tables.conversion import as_column, as_table
from nearkin.tables.records import as_records, records_as_arrow
from nearkin.tables.table import to_text


def _refuse_lazy(X: TableLike) -> None:
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise TypeError("X is a lazy frame, whose cells cannot be filled; collect it first.")


def _objects(X: TableLike) -> NDArray[np.object_] | None:
    """Give the cells of a list or an array, unless all convert to floats, as "1.5" and None do."""
    if not (isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.kind in "OUS")):
        return None
    try:
        np.asarray(X, float)
    except (TypeError, ValueError):
        cells = np.array(X, object)
        return cells if cells.ndim == 2 else None
    return None


def _is_text_or_time(cell: Any) -> bool:
    if isinstance(cell, str | bytes):
        try:
            float(cell or 0)
        except ValueError:
            return True
    return isinstance(cell, date | time | timedelta | np.datetime64) and bool(to_text(cell))


def _has_other_than_numbers(X: TableLike) -> bool:
    """Tell whether rows have a column of categories, text or times."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        cells = _objects(X)
        return cells is not None and any(map(_is_text_or_time, cells.flat))
    for series in frame.iter_columns():
        if not series.dtype.is_numeric():
            column = as_column(series, "")
            if column.is_categorical or series.dtype.is_temporal():
                return True
            if column.dtype == object and not column.missing_mask().all():
                return True
    return False


def checked_weights(weights: Any) -> Weighting:
    """Refuse an unknown weighting. As in scikit-learn, a function may give None for equal ones."""
    if callable(weights):

        def weigh(distances: Floats) -> ArrayLike:
            result = weights(distances)
            return np.ones_like(distances) if result is None else result

        return weigh
    if weights is None or (isinstance(weights, str) and weights in ("uniform", "distance")):
        return weights
    choices = for_caller(python="a callable or one of", command_line="one of")
    raise ValueError(f"{option('weights')} must be {choices} uniform, distance; got {weights!r}.")


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class KNNImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each missing value from the nearest rows that have one in its column.

    Numbers alone are treated as scikit-learn treats them: they are not scaled, and come back as an
    array. Rows that also have categories, text or dates are a *table*. Its numbers are scaled, its
    categories are filled by vote, and it comes back in its own container, with the same dtypes.

    Parameters
    ----------
    missing_values : number, text or None, default=np.nan
        What marks a gap. In a table it may be a list, and an empty cell is always a gap too.
    n_neighbors : int, default=5
        The number of rows to fill a gap from. Rows that tie with the last share its weight.
    weights : {"uniform", "distance"} or callable, default="uniform"
        How much each of those counts, as in `KNeighborsRegressor`.
    metric : {"nan_euclidean", "gower"} or callable, default="nan_euclidean"
        A table always uses ``"gower"``, and giving that makes a table of any rows. A function
        takes two rows and the keyword ``missing_values``.
    copy : bool, default=True
        With False, `transform` fills an array of floats in place.
    add_indicator : bool, default=False
        Append a column that marks the gaps, for each column that had any in `fit`.
    keep_empty_features : bool, default=False
        Fill a column that had no value in `fit` with 0, rather than drop it. A table keeps it as
        it is.
    kinds : dict, optional
        The kinds of some columns, as in `AutoClassifier`. Giving it makes a table of any rows.
    $n_jobs

    Attributes
    ----------
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Notes
    -----
    A row is compared on the columns that it has. In a table, each number is scaled by two standard
    deviations. A donor's own gaps count as the column's mean or as a mismatch, so a donor is not
    near just because it has few values. A marker such as ``NA`` is a gap among categories only if
    a column of numbers in the fitted table has it too.

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> nk.KNNImputer(n_neighbors=2).fit_transform([[1, 10], [2, np.nan], [3, 30], [9, 90]])
    array([[ 1., 10.],
           [ 2., 20.],
           [ 3., 30.],
           [ 9., 90.]])
    """

    missing_values: Any = np.nan
    n_neighbors: int = 5
    weights: Weighting = "uniform"
    metric: Any = "nan_euclidean"
    copy: bool = True
    add_indicator: bool = False
    keep_empty_features: bool = False
    kinds: Mapping[Any, str] | None = None
    n_jobs: int | None = None

    def _marker(self) -> float:
        """Give the number that marks a gap among numbers."""
        if np.ndim(self.missing_values) == 0 and not to_text(self.missing_values):
            return math.nan
        if not isinstance(self.missing_values, Real):
            raise ValueError(
                "missing_values must be a number, NaN or None, unless X is a table; got "
                f"{self.missing_values!r}."
            )
        return float(self.missing_values)

    def _as_numbers(self, X: TableLike, copy: bool) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Give rows as a writeable array of floats, and a mask of their gaps."""
        marker = self._marker()
        if (cells := _objects(X)) is not None:  # NumPy cannot convert pandas' NA, or empty text.
            X = np.where(np.vectorize(to_text, otypes=[object])(cells) == "", np.nan, cells)
        if np.ma.is_masked(X):
            X = np.where(X.mask, marker, X.data)
        rows = check_array(
            X,
            dtype=(np.float64, np.float32, np.float16),
            ensure_all_finite="allow-nan" if math.isnan(marker) else True,
            force_writeable=True,
            copy=copy,
            estimator=self,
            input_name="X",
        )
        return rows, np.isnan(rows) if math.isnan(marker) else rows == marker

    def fit(self, X: TableLike, y: Any = None) -> Self:
        """Learn the rows to fill gaps from. They may have gaps themselves.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            The rows, which are copied.
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNNImputer().fit([[1, 10], [3, 30]]).transform([[2, None]])
        array([[ 2., 20.]])
        """
        check_count(self.n_neighbors, "n_neighbors")
        checked_weights(self.weights)
        _refuse_lazy(X)
        if (records := as_records(X)) is not None:
            X = records_as_arrow(records)
        metric = self.metric
        if not (callable(metric) or metric in ("nan_euclidean", "gower")):
            raise ValueError(
                f"metric must be a callable or one of nan_euclidean, gower; got {metric!r}."
            )
        donors: Donors | TableDonors
        if metric == "gower" or self.kinds is not None or _has_other_than_numbers(X):
            if callable(metric):
                raise ValueError("A function as the metric needs numbers alone, and no kinds.")
            table = as_table(X)
            markers = np.array(self.missing_values, object).ravel().tolist()
            donors = TableDonors.fit(table, self.kinds, markers, self.n_jobs)
            is_gap = donors.gaps(table)
        else:
            rows, is_gap = self._as_numbers(X, copy=False)
            rows = np.ascontiguousarray(np.where(is_gap, np.nan, rows))
            donors = Donors(rows, metric, self.n_jobs, marker=self._marker())
        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = is_gap.shape[1]
        self._donors = donors
        self._had_gaps = is_gap.any(axis=0)
        return self

    def transform(self, X: TableLike) -> Any:
        """Fill the gaps of some rows.

        Parameters
        ----------
        X : array-like, data frame, record or list of records
            The rows, with the columns of `fit`. A record is a dict or a pandas Series.

        Returns
        -------
        ndarray, data frame or list of dicts
            An array if the columns are numbers alone.

        Examples
        --------
        >>> import pyarrow as pa
        >>> import nearkin as nk
        >>> pets = pa.table({"kg": [4, 5, 30, None, 34], "pet": ["cat", None, "dog", "dog", "dog"]})
        >>> nk.KNNImputer(n_neighbors=1).fit(pets).transform(pets).to_pydict()
        {'kg': [4, 5, 30, 32, 34], 'pet': ['cat', 'cat', 'dog', 'dog', 'dog']}
        """
        check_is_fitted(self)
        _refuse_lazy(X)
        names = list(getattr(self, "feature_names_in_", ()))
        if names and (records := as_records(X, names)) is not None:
            filled = self.transform(records_as_arrow(records, names))
            return filled.to_pylist() if hasattr(filled, "to_pylist") else filled
        validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)
        k, weights = check_count(self.n_neighbors, "n_neighbors"), checked_weights(self.weights)
        donors = self._donors
        if isinstance(donors, TableDonors):
            return self._transform_table(donors, X, k, weights)

        rows, is_gap = self._as_numbers(X, self.copy)
        check_n_features(rows.shape[1], self.n_features_in_, "X", type(self).__name__)
        has_donors = donors.counts > 0
        values = donors.predict_gaps(np.where(is_gap, np.nan, rows), k, weights)
        rows[is_gap & has_donors] = values
        if self.keep_empty_features:
            rows[:, ~has_donors] = 0
        elif not has_donors.all():
            rows = rows[:, has_donors]
        return np.hstack([rows, is_gap[:, self._had_gaps]]) if self.add_indicator else rows

    def _transform_table(
        self, donors: TableDonors, X: TableLike, k: int, weights: Weighting
    ) -> Any:
        table = as_table(X)
        check_n_features(table.shape[1], self.n_features_in_, "X", type(self).__name__)
        indicators = {}
        if self.add_indicator:
            names = self.get_feature_names_out()[self.n_features_in_ :]
            if taken := [name for name in names if name in table.names]:
                raise ValueError(f"X already has a column {taken[0]!r}; rename or drop it.")
            indicators = dict(zip(names, donors.gaps(table).T[self._had_gaps], strict=True))
        return with_cells(X, donors.fills(table, k, weights), indicators)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Name the columns that `transform` gives.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the columns of `fit`, if those had none.

        Returns
        -------
        ndarray of str

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNNImputer(add_indicator=True).fit([[1, 2], [3, None]]).get_feature_names_out()
        array(['x0', 'x1', 'missingindicator_x1'], dtype=object)
        """
        names = super().get_feature_names_out(input_features)
        indicators = [f"missingindicator_{name}" for name in names[self._had_gaps]]
        if isinstance(self._donors, Donors) and not self.keep_empty_features:
            names = names[self._donors.counts > 0]
        return np.array([*names, *(indicators if self.add_indicator else [])], object)

    @property
    def indicator_(self) -> MissingIndicator | None:
        """With `add_indicator`, a ``MissingIndicator`` whose ``features_`` had gaps in `fit`."""
        check_is_fitted(self)
        if not self.add_indicator:
            return None
        marker = self._donors.marker if isinstance(self._donors, Donors) else math.nan
        example = np.where(self._had_gaps, marker, float(marker == 0))
        return MissingIndicator(missing_values=marker, error_on_new=False).fit(example[None])

    @property
    def kinds_(self) -> dict[str, str] | None:
        """How each column of a table was read; None for numbers alone."""
        check_is_fitted(self)
        if not isinstance(self._donors, TableDonors):
            return None
        return dict(zip(super().get_feature_names_out(), self._donors.kinds, strict=True))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        marker = self.missing_values
        tags.input_tags.allow_nan = not isinstance(marker, Real) or math.isnan(marker)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def filling(imputer: KNNImputer) -> tuple[Callable[[Floats], Floats], Floats]:
    """Give the function by which an imputer fills rows of numbers, and its own rows as numbers."""
    check_is_fitted(imputer)
    donors = imputer._donors
    donors = donors.donors if isinstance(donors, TableDonors) else donors
    weights = checked_weights(imputer.weights)
    return partial(donors.predict_gaps, k=imputer.n_neighbors, weights=weights), donors.rows
