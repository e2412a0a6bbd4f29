"""Splitting rows into training and test rows: by folds, groups or time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import model_selection as splitters

from nearkin._utils.arrays import Positions, TableLike
from nearkin.model_selection.splits.row_keys import time_steps
from nearkin.predict.classes import encode_labels
from nearkin.storage.objects import stored
from nearkin.tables.containers import count_rows, take_rows
from nearkin.tables.conversion import as_column, as_table
from nearkin.tables.dates import as_times
from nearkin.tables.months import YearParts, decimal_years, find_year_parts
from nearkin.tables.table import Column, Table, normalize_text

Split = tuple[Positions, Positions]

DEFAULT_FOLDS = 5


def _column_for_rows(given: Any, X: TableLike, name: str) -> Column:
    """Give a value for each row of `X`. `given` holds the values, or names a column of `X`."""
    column = as_table(X).column(given) if isinstance(given, str) else as_column(given, name)
    if len(column.values) != count_rows(X):
        raise ValueError(f"{name} has {len(column.values)} values for {count_rows(X)} rows.")
    return column


def group_numbers(groups: Any, X: TableLike) -> Positions:
    """Number each row's group by the sorted labels, so that row order does not matter."""
    column = _column_for_rows(groups, X, "groups")
    column.require_no_missing("every row needs a group")
    texts, inverse = column.cells
    names, numbers = encode_labels(np.array(list(map(normalize_text, texts)), object))
    if len(names) < 2:
        raise ValueError("All rows are in one group; holding a group out takes two or more.")
    return numbers[inverse]


def time_columns(name: str, table: Table) -> tuple[str, YearParts]:
    """Find a time column. If it is a year or a month, say, give the year and its parts."""
    name = table.column(name).name
    found = find_year_parts(table.columns).items()
    return next((one for one in found if name in (one[0], *one[1].values())), (name, {}))


def _time_values(time: Any, X: TableLike) -> NDArray[Any]:
    """Give each row's date or number. `time` holds them, or names a column of `X`."""
    if not isinstance(time, str):
        return as_times(_column_for_rows(time, X, "time"))
    table = as_table(X)
    name, parts = time_columns(time, table)
    table.column(time).require_no_missing("every row needs a time")
    times = as_times(table.column(name))
    return decimal_years(times, table, parts) if parts else times


def time_numbers(time: Any, X: TableLike) -> Positions:
    """Number each row's time, as `time_steps` does."""
    return time_steps(_time_values(time, X))


@stored
class TimeSplit:
    """Split by time: the oldest rows train, the next validate, and the newest test.

    Rows with equal times always fall on the same side of a cut. As the `cv` of a search, it gives
    one split, into the training and the validation rows.

    Parameters
    ----------
    time : array-like of shape (n_rows,) or str, optional
        Each row's date or number, or the name of the column that holds it. By default it is the
        `groups` passed with the rows, or else their order.
    validation, test : float, default=0.2
        The shares of the rows in the two later parts. Either may be 0.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.TimeSplit([2024, 2021, 2023, 2021, 2022]).parts()
    (array([1, 3, 4]), array([2]), array([0]))
    """

    def __init__(
        self, time: ArrayLike | str | None = None, validation: float = 0.2, test: float = 0.2
    ) -> None:
        if not (validation >= 0 and test >= 0 and 0 < validation + test < 1):
            raise ValueError(
                "validation and test must be shares that leave some rows to train on; got "
                f"{validation!r} and {test!r}."
            )
        self.time = time
        self.validation = validation
        self.test = test

    def __repr__(self) -> str:
        time = f"{self.time!r}, " if isinstance(self.time, str) else ""
        return f"TimeSplit({time}validation={self.validation}, test={self.test})"

    def numbers(self, X: TableLike, groups: Any) -> Positions:
        """Number each row's time, as `time_steps` does."""
        time = groups if self.time is None else self.time
        if X is None and (time is None or isinstance(time, str)):
            raise ValueError("TimeSplit needs the rows, or their times.")
        if time is None:
            return np.arange(count_rows(X))
        return time_numbers(time, time if X is None else X)

    def parts(
        self, X: TableLike = None, groups: Any = None
    ) -> tuple[Positions, Positions, Positions]:
        """Give the positions of the training, validation and test rows.

        Parameters
        ----------
        X : array-like or data frame, optional
            The rows; not needed if `time` is an array.
        groups : array-like of shape (n_rows,), optional
            The times, if `time` was not given.

        Returns
        -------
        train, validation, test : ndarray of int

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.TimeSplit(test=0).parts([[0]] * 5)
        (array([0, 1, 2, 3]), array([4]), array([], dtype=int64))
        """
        _, times = np.unique(self.numbers(X, groups), return_inverse=True)
        n_older_rows = np.append(0, np.cumsum(np.bincount(times)))  # The rows before each time.
        n_times = len(n_older_rows) - 1
        min_validation_times = 1 if self.validation > 0 else 0
        min_test_times = 1 if self.test > 0 else 0
        min_times = 1 + min_validation_times + min_test_times
        if n_times < min_times:
            raise ValueError(
                f"The rows have {n_times} different times, and this split needs {min_times}; use "
                "a finer time column."
            )

        def cut(newer_share: float, earliest: int, latest: int) -> int:
            """Find the first time of the newest `newer_share` of the rows, within limits."""
            closest = np.abs(n_older_rows - (1 - newer_share) * len(times)).argmin()
            return int(np.clip(closest, earliest, latest))

        test_start = cut(self.test, 1 + min_validation_times, n_times - min_test_times)
        validation_start = cut(self.test + self.validation, 1, test_start - min_validation_times)
        is_train = times < validation_start
        is_test = times >= test_start
        is_validation = ~(is_train | is_test)
        return np.flatnonzero(is_train), np.flatnonzero(is_validation), np.flatnonzero(is_test)

    def split(self, X: TableLike, y: Any = None, groups: Any = None) -> Iterator[Split]:
        """Yield the training and the validation rows, as scikit-learn's splitters do."""
        if not self.validation:
            raise ValueError("A TimeSplit with validation=0 has no rows to choose parameters on.")
        train, validation, _ = self.parts(X, groups)
        yield train, validation

    def get_n_splits(self, X: TableLike = None, y: Any = None, groups: Any = None) -> int:
        """Give 1, as scikit-learn's splitters give their number of splits."""
        return 1


def fit_and_test_rows(cv: TimeSplit, X: TableLike, groups: Any) -> Split:
    """Give the split for a final score: the training and validation rows, against the test rows."""
    train, validation, test = cv.parts(X, groups)
    return np.union1d(train, validation), test


def take_split(X: TableLike, split: Split, is_pairwise: bool) -> tuple[TableLike, TableLike]:
    """Give the training and the test rows. Of pairwise distances, keep the training columns."""
    train, test = split
    X_train, X_test = take_rows(X, train), take_rows(X, test)
    if is_pairwise:
        return take_rows(X_train.T, train).T, take_rows(X_test.T, train).T
    return X_train, X_test


def split_column_names(cv: Any, groups: Any) -> list[str]:
    """Give the names of the columns that hold groups or times, and so are no features."""
    time = cv.time if isinstance(cv, TimeSplit) else None
    return [name for name in (groups, time) if isinstance(name, str)]


def is_fold_count_or_share(cv: Any) -> bool:
    """Tell whether `cv` is a number, or None for the default one, and not a splitter or a list."""
    return isinstance(cv, int | float | np.number | None)


def make_splits(
    cv: Any, X: TableLike, y: NDArray[Any], groups: Any, stratify: bool, seed: int | None = None
) -> list[Split]:
    """List the splits of `cv`: a number of folds, a share to hold out, a splitter, or a list.

    A group is never divided, unless the user's splitter does so. A `seed` shuffles the folds.
    """
    stratify = stratify and y.ndim == 1
    if stratify:
        _, y = encode_labels(y)
    if not is_fold_count_or_share(cv):
        if isinstance(groups, str):
            groups = _column_for_rows(groups, X, "groups").values
        splitter = splitters.check_cv(cv)
    elif groups is not None:
        groups = group_numbers(groups, X)
        splitter = _group_splitter(cv, groups.max() + 1, seed)
    elif isinstance(cv, float):
        splitter = _hold_out_splitter(cv, y, stratify, seed)
    else:
        splitter = _k_fold_splitter(cv, y, stratify, seed)
    positions = np.arange(len(y))  # A list of splits may hold masks.
    splits = [(positions[train], positions[test]) for train, test in splitter.split(X, y, groups)]
    if not splits or not all(len(train) and len(test) for train, test in splits):
        raise ValueError("cv must give at least one split, with rows on both of its sides.")
    return splits


def _shuffle_arguments(seed: int | None) -> dict[str, Any]:
    return {} if seed is None else {"shuffle": True, "random_state": seed}


def _group_splitter(cv: float | None, n_groups: int, seed: int | None) -> Any:
    if isinstance(cv, float):
        return splitters.GroupShuffleSplit(1, test_size=cv, random_state=seed or 0)
    n_folds = min(cv or DEFAULT_FOLDS, n_groups)
    return splitters.GroupKFold(n_folds, **_shuffle_arguments(seed))


def _hold_out_splitter(test_share: float, y: NDArray[Any], stratify: bool, seed: int | None) -> Any:
    """Stratify only if every class can have a row on both sides."""
    smaller_side = min(test_share, 1 - test_share) * len(y)
    if stratify and np.bincount(y).min() > 1 and y.max() + 1 < smaller_side:
        return splitters.StratifiedShuffleSplit(1, test_size=test_share, random_state=seed or 0)
    return splitters.ShuffleSplit(1, test_size=test_share, random_state=seed or 0)


def _k_fold_splitter(n_folds: int, y: NDArray[Any], stratify: bool, seed: int | None) -> Any:
    """Stratify only if some class has a row for every fold, as scikit-learn requires."""
    if stratify and np.bincount(y).max() >= n_folds:
        return splitters.StratifiedKFold(n_folds, **_shuffle_arguments(seed))
    return splitters.KFold(n_folds, **_shuffle_arguments(seed))
