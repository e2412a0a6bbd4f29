"""Predicting one class wherever its probability reaches a threshold."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.messages import option
from nearkin.estimators.probabilities import is_unsure
from nearkin.tables.display import format_cell
from nearkin.tables.table import Column, Table, to_text
from nearkin.workflow.labels import labeled_rows

_MAX_CLASSES_SHOWN = 12


class Threshold(NamedTuple):
    """A positive class, and the probability from which it is predicted."""

    class_number: int
    probability: float

    def applied(self, labels: NDArray[Any], probabilities: Floats, classes: NDArray[Any]) -> Any:
        """Give the positive class where it is likely enough, and elsewhere the likeliest other."""
        positive = classes[self.class_number]
        others = probabilities.copy()
        others[:, self.class_number] = -1
        negatives = np.where(labels == positive, classes[others.argmax(axis=1)], labels)
        falls_short = is_unsure(probabilities[:, self.class_number], self.probability)
        return np.where(falls_short, negatives, classes[[self.class_number]])


def _listed(classes: NDArray[Any]) -> str:
    shown = [repr(format_cell(to_text(label))) for label in classes[:_MAX_CLASSES_SHOWN]]
    return ", ".join(shown) + (", ..." if len(classes) > len(shown) else "")


def _class_number(text: str, classes: NDArray[Any]) -> int:
    """Find a class as if `text` were a label in a file."""
    cell = np.array([text], object)
    try:
        table = Table([Column("x", cell), Column("y", cell)])
        (label,) = labeled_rows(table, "y", True, classes).y.tolist()
        return classes.tolist().index(label)
    except ValueError:
        spellings = list(map(to_text, classes))
        if text in spellings:  # Such as "?", which in a file marks a row without a target.
            return spellings.index(text)
        raise ValueError(
            f"{option('positive')} {text!r} is not a class of the model, which has "
            f"{_listed(classes)}."
        ) from None


def checked_threshold(
    positive: str | None, probability: float | None, classes: NDArray[Any] | None
) -> Threshold | None:
    """Check the two options. `classes` is None unless the model is a classifier of one target."""
    if positive is None and probability is None:
        return None
    if classes is None:
        raise ValueError(
            f"{option('positive')} and {option('threshold')} are for a classifier of one target."
        )
    if positive is None:
        raise ValueError(
            f"{option('threshold')} needs {option('positive')}, with one of {_listed(classes)}."
        )
    if probability is None:
        raise ValueError(
            f"{option('positive')} needs {option('threshold')}, the probability from which "
            f"{positive!r} is predicted."
        )
    if not 0 <= probability <= 1:
        raise ValueError(
            f"{option('threshold')} must be a probability from 0 to 1; got {probability:g}."
        )
    if len(classes) < 2:
        raise ValueError(
            f"{option('threshold')} chooses between classes, and the model has only one."
        )
    return Threshold(_class_number(positive, classes), probability)
