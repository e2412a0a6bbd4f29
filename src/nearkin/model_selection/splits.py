"""Which rows train and which are held out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import model_selection as splitters

from nearkin._utils.arrays import Positions
from nearkin.predict.classes import encode_labels
from nearkin.storage.objects import stored
from nearkin.tables.containers import count_rows
from nearkin.tables.dates import as_times
from nearkin.tables.table import Column, as_column, as_table, normalize_text

Split = tuple[Positions, Positions]

_GROUP_FOLDS = 5


def values_for_rows(given: Any, X: Any, name: str) -> Column:
    """Give the column that `given` is, or that it names in the table `X`."""
    column = as_table(X).column(given) if isinstance(given, str) else as_column(given, name)
    if len(column.values) != count_rows(X):
        raise ValueError(f"{name} has {len(column.values)} values for {count_rows(X)} rows.")
    return column


def group_numbers(groups: Any, X: Any) -> Positions:
    """Number each row's group, in an order that the order of the rows does not change."""
    column = values_for_rows(groups, X, "groups")
    column.require_no_missing("every row needs a group")
    texts, places = column.cells
    names, numbers = encode_labels(np.array(list(map(normalize_text, texts)), object))
    if len(names) < 2:
        raise ValueError("All rows are in one group; holding a group out takes two or more.")
    return numbers[places]


def time_numbers(time: Any, X: Any) -> Positions:
    """Number each row's time, from 0 for the oldest."""
    return np.unique(as_times(values_for_rows(time, X, "time")), return_inverse=True)[1]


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
        self.time, self.validation, self.test = time, validation, test

    def __repr__(self) -> str:
        time = f"{self.time!r}, " if isinstance(self.time, str) else ""
        return f"TimeSplit({time}validation={self.validation}, test={self.test})"

    def numbers(self, X: Any, groups: Any) -> Positions:
        """Number each row's time, from 0 for the oldest."""
        time = groups if self.time is None else self.time
        if X is None and (time is None or isinstance(time, str)):
            raise ValueError("TimeSplit needs the rows, or their times.")
        return (
            np.arange(count_rows(X))
            if time is None
            else time_numbers(time, time if X is None else X)
        )

    def parts(self, X: Any = None, groups: Any = None) -> tuple[Positions, Positions, Positions]:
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
        numbers = self.numbers(X, groups)
        older = np.concatenate([[0], np.cumsum(np.bincount(numbers))])
        n_times, has_validation, has_test = len(older) - 1, self.validation > 0, self.test > 0
        if n_times < 1 + has_validation + has_test:
            raise ValueError(
                f"The rows have {n_times} different times, and this split needs "
                f"{1 + has_validation + has_test}; use a finer time column."
            )

        def cut(later_share: float, earliest: int, latest: int) -> int:
            closest = np.abs(older - (1 - later_share) * len(numbers)).argmin()
            return int(np.clip(closest, earliest, latest))

        second = cut(self.test, 1 + has_validation, n_times - has_test)
        first = cut(self.test + self.validation, 1, second - has_validation)
        part = np.searchsorted([first, second], numbers, "right")
        return np.flatnonzero(part == 0), np.flatnonzero(part == 1), np.flatnonzero(part == 2)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        """Yield the training and the validation rows, as scikit-learn's splitters do."""
        if not self.validation:
            raise ValueError("A TimeSplit with validation=0 has no rows to choose parameters on.")
        yield self.parts(X, groups)[:2]

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Give 1, as scikit-learn's splitters give their number of splits."""
        return 1


def make_splits(
    cv: Any, X: Any, y: NDArray[Any], groups: Any, stratify: bool, seed: int | None = None
) -> list[Split]:
    """Follow `cv`: a number of folds, a share to hold out, a splitter, or a list of splits.

    `groups` are never divided, unless a splitter says so. With a `seed`, folds are shuffled.
    """
    shuffled: dict[str, Any] = {} if seed is None else {"shuffle": True, "random_state": seed}
    if stratify and y.ndim == 1:
        y = encode_labels(y)[1]
    stratify = stratify and y.ndim == 1
    if not isinstance(cv, int | float | np.number | None):
        if isinstance(groups, str):
            groups = values_for_rows(groups, X, "groups").values
        splitter = splitters.check_cv(cv)
    elif groups is not None:
        groups = group_numbers(groups, X)
        if isinstance(cv, float):
            splitter = splitters.GroupShuffleSplit(1, test_size=cv, random_state=seed or 0)
        else:
            splitter = splitters.GroupKFold(min(cv or _GROUP_FOLDS, groups.max() + 1), **shuffled)
    elif isinstance(cv, float):
        room = min(cv, 1 - cv) * len(y)
        stratify = stratify and np.bincount(y).min() > 1 and y.max() + 1 < room
        kind = splitters.StratifiedShuffleSplit if stratify else splitters.ShuffleSplit
        splitter = kind(1, test_size=cv, random_state=seed or 0)
    else:
        stratify = stratify and np.bincount(y).max() >= cv
        splitter = (splitters.StratifiedKFold if stratify else splitters.KFold)(cv, **shuffled)
    everyone = np.arange(len(y))
    splits = [(everyone[train], everyone[test]) for train, test in splitter.split(X, y, groups)]
    if not splits or not all(len(train) and len(test) for train, test in splits):
        raise ValueError("cv must give at least one split, with rows on both of its sides.")
    return splits
