"""Checking targets and sample weights."""

import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.exceptions import DataConversionWarning

from nearkin._utils.arrays import MAX_VALUE, Floats, TargetsLike
from nearkin.algorithms.devices import on_host


def as_targets(y: TargetsLike, n_rows: int, owner: str) -> NDArray[Any]:
    """View targets as an array with one or two dimensions and no missing value."""
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    targets = np.asarray(y.toarray() if sparse.issparse(y) else on_host(y))
    if targets.dtype.kind == "U" and isinstance(y, list | tuple):
        # NumPy turns 1 and NaN into text here.
        cells = np.asarray(y, object)
        targets = targets if all(isinstance(cell, str) for cell in cells.flat) else cells
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise ValueError(
            "y must have a value, or a row of values, for each row of X; got shape "
            f"{targets.shape}."
        )
    if len(targets) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows and "
            f"y has {len(targets)}."
        )
    if targets.dtype.kind == "c":
        raise ValueError("Complex data not supported; y must hold real numbers or labels.")
    if targets.dtype.kind == "O":
        missing = np.frompyfunc(_is_missing, 1, 1)(targets).astype(bool)
    else:
        missing = ~np.isfinite(targets) if targets.dtype.kind in "fmM" else np.zeros(0, bool)
    if np.ma.is_masked(y):
        missing = np.ma.getmaskarray(y)
    if missing.any():
        raise ValueError(
            f"y is missing (NaN or None) or infinity in row {np.argwhere(missing)[0, 0]}; drop "
            "that row or label it."
        )
    return targets


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _without_spelled_integers(labels: NDArray[Any]) -> NDArray[Any]:
    """Make integers of labels that mix 0 and "0", as pandas does when it reads a file in parts."""
    is_text = [isinstance(label, str) for label in labels.flat]
    if all(is_text) or not any(is_text):
        return labels
    if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", text) for text in set(map(str, labels.flat))):
        return labels.astype(np.int64)
    return labels


def as_label_targets(y: TargetsLike, n_rows: int, owner: str) -> NDArray[Any]:
    """View targets as class labels, of which a single column counts as one output."""
    targets = as_targets(y, n_rows, owner)
    if targets.dtype.kind == "O":
        targets = _without_spelled_integers(targets)
    if targets.dtype.kind == "f" and (targets != np.floor(targets)).any():
        row = np.argwhere(targets != np.floor(targets))[0, 0]
        raise ValueError(
            f"Unknown label type: continuous. y has {targets[row]} in row {row}; use a regressor "
            "for amounts, or turn the labels into integers or text."
        )
    return single_output(targets) if targets.shape[1:] == (1,) else targets


def single_output(targets: NDArray[Any]) -> NDArray[Any]:
    """Refuse several outputs, and flatten a single column."""
    if targets.ndim == 1:
        return targets
    if targets.shape[1] > 1:
        raise ValueError(
            f"y should be a 1d array, one target for each row; got shape {targets.shape}."
        )
    message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel() instead."
    warnings.warn(message, DataConversionWarning, stacklevel=5)
    return targets[:, 0]


def as_number_targets(y: TargetsLike, n_rows: int, owner: str) -> Floats:
    """Give targets as float64."""
    targets = as_targets(y, n_rows, owner)
    try:
        if targets.dtype.kind in "mM":
            raise TypeError("it holds dates or durations")
        numbers = targets.astype(np.float64) + 0.0  # Minus zero becomes zero.
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A regressor's y must hold numbers ({error}); use a classifier for labels."
        ) from error
    if not np.abs(numbers).max(initial=0) <= MAX_VALUE:
        row = np.argwhere(~(np.abs(numbers) <= MAX_VALUE))[0, 0]
        raise ValueError(
            f"y has {numbers[row]} in row {row}; it must be finite and within {MAX_VALUE:g}."
        )
    return numbers


def as_sample_weight(sample_weight: ArrayLike | None, n_rows: int) -> Floats:
    """Give a checked weight for each row."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = np.array(sample_weight, np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(
            f"sample_weight must have one weight for each of the {n_rows} rows; got shape "
            f"{weights.shape}."
        )
    weights = weights + np.zeros(n_rows)
    is_valid = (weights >= 0) & (weights <= MAX_VALUE)
    if not is_valid.all():
        row = is_valid.argmin()
        raise ValueError(
            f"sample_weight is {weights[row]} in row {row}; it must be finite and 0 or more."
        )
    return weights


def one_target(y: TargetsLike, class_numbers: dict[Any, int] | None) -> float | None:
    """Give the value or the known class of one row's `y`, or None if it needs the full checks."""
    if type(y) not in (list, np.ndarray) or getattr(y, "ndim", 1) != 1 or len(y) != 1:
        return None
    value = y[0]
    if class_numbers is not None:
        return class_numbers.get(value) if isinstance(value, (str, int, np.generic)) else None
    if isinstance(value, (float, np.floating, np.integer)) or (
        type(value) is int and abs(value) <= MAX_VALUE
    ):
        number = float(value) + 0.0
        return number if abs(number) <= MAX_VALUE else None
    return None
