"""The classes of one output: their sorted labels, and how many rows each has."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions

_MAX_LOOKED_UP = 4096  # Up to this many new labels are looked up before all are sorted again.


def _label_type(labels: NDArray[Any]) -> str:
    kind = labels.dtype.kind
    if kind in "fiub":
        return "number"
    return "text" if kind in "UT" else kind


def encode_labels(labels: NDArray[Any]) -> tuple[NDArray[Any], Positions]:
    """Give the sorted distinct labels, and each label's class number: its position among them."""
    try:
        if labels.dtype.kind != "O":
            return np.unique(labels, return_inverse=True)
        # Far faster than sorting them all.
        numbers = {label: number for number, label in enumerate(sorted(set(labels)))}
    except TypeError as error:
        types = sorted({type(label).__name__ for label in labels})
        raise ValueError(
            f"The labels in y cannot be sorted, being of the types {types}; give them one type."
        ) from error
    distinct = np.fromiter(numbers, object, len(numbers))
    return distinct, np.fromiter(map(numbers.__getitem__, labels), np.intp, len(labels))


class Classes(NamedTuple):
    """A class is listed while it has a row, or always if `partial_fit` declared it."""

    labels: NDArray[Any]
    counts: NDArray[np.int64]
    is_declared: NDArray[np.bool_]

    @classmethod
    def empty(cls) -> "Classes":
        """Make the classes of no rows."""
        return cls(np.empty(0), np.empty(0, np.int64), np.empty(0, bool))

    @classmethod
    def restored(cls, labels: Any, is_declared: Any, numbers: NDArray[Any]) -> "Classes":
        """Check stored classes against the class number of each stored row."""
        if (
            labels.ndim != 1
            or labels.shape != is_declared.shape
            or not np.isin(numbers, np.arange(len(labels))).all()
        ):
            raise ValueError("The stored labels do not fit the stored classes.")
        return cls(labels, np.bincount(numbers.astype(np.intp), minlength=len(labels)), is_declared)

    def including(
        self, labels: NDArray[Any], declare: bool = False
    ) -> tuple["Classes", Positions, Positions | None]:
        """Count, or declare, more labels.

        Give the labels' class numbers too, and the new numbers of the old classes if any changed.
        """
        classes = self
        renumbering = None
        if not len(labels):
            numbers = np.empty(0, np.intp)
        elif len(labels) <= _MAX_LOOKED_UP and _are_known(labels, self.labels):
            numbers = np.searchsorted(self.labels, labels)
        else:
            merged, all_numbers = encode_labels(joined_labels(self.labels, labels))
            old, numbers = np.split(all_numbers, [len(self.labels)])
            classes = Classes(merged, np.zeros(len(merged), np.int64), np.zeros(len(merged), bool))
            classes.counts[old] = self.counts
            classes.is_declared[old] = self.is_declared
            if len(old) and old[-1] >= len(old):
                renumbering = old
        added = np.bincount(numbers, minlength=len(classes.labels))
        if declare:
            classes = classes._replace(is_declared=classes.is_declared | (added > 0))
        else:
            classes = Classes(classes.labels, classes.counts + added, classes.is_declared)
        return classes, numbers, renumbering

    def without(self, numbers: Positions) -> tuple["Classes", Positions | None]:
        """Stop counting some rows. Give the classes' new numbers too if any class is gone."""
        counts = self.counts - np.bincount(numbers, minlength=len(self.labels))
        is_kept = (counts > 0) | self.is_declared
        if is_kept.all():
            return self._replace(counts=counts), None
        classes = Classes(self.labels[is_kept], counts[is_kept], self.is_declared[is_kept])
        return classes, np.maximum(np.cumsum(is_kept) - 1, 0)


def joined_labels(known: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """Put labels after others, refusing to turn numbers into text."""
    if not len(known):
        return labels
    types = {_label_type(known), _label_type(labels)}
    if len(types) > 1 and "O" not in types:
        raise ValueError(
            f"The new labels, such as {labels[0]!r}, are not of the same type as the classes, "
            f"such as {known[0]!r}."
        )
    return np.concatenate([known, labels])


def _are_known(labels: NDArray[Any], known: NDArray[Any]) -> bool:
    if not len(known) or _label_type(labels) != _label_type(known):
        return False
    try:
        return bool((known.take(np.searchsorted(known, labels), mode="clip") == labels).all())
    except TypeError:
        return False
