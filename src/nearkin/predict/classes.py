"""A classifier's classes: their sorted labels, their numbers of rows, and their weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import cached_property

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


@dataclass(eq=False)
class Classes:
    """The classes of one output, sorted. A class's *number* is its position here.

    A class is listed while it has a row, or always if `partial_fit` declared it. It never changes.
    """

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
        """Count more rows, or with `declare` list their labels without counting them.

        Give the new classes, each label's class number, and the new numbers of the old classes if a
        new class has moved any.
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
            classes = replace(classes, is_declared=classes.is_declared | (added > 0))
        else:
            classes = Classes(classes.labels, classes.counts + added, classes.is_declared)
        return classes, numbers, renumbering

    @cached_property
    def numbers(self) -> dict[Any, int]:
        """The number of each label."""
        return {label: number for number, label in enumerate(self.labels)}

    def with_one(self, added: int, removed: int | None) -> "Classes | None":
        """Count one more row of a class and one fewer of another, unless that one would be gone."""
        if added == removed:
            return self
        counts = self.counts.copy()
        counts[added] += 1
        if removed is not None:
            if counts.item(removed) == 1 and not self.is_declared[removed]:
                return None
            counts[removed] -= 1
        classes = Classes(self.labels, counts, self.is_declared)
        classes.numbers = self.numbers
        return classes

    def has_declared(self, labels: Any) -> bool:
        """Tell whether declaring some labels would change nothing."""
        numbers = (
            [self.numbers.get(label, -1) for label in labels] if np.ndim(labels) == 1 else [-1]
        )
        return -1 not in numbers and all(map(self.is_declared.item, numbers))

    def without(self, numbers: Positions) -> tuple["Classes", Positions | None]:
        """Stop counting some rows. Give the classes' new numbers too if any class is gone."""
        counts = self.counts - np.bincount(numbers, minlength=len(self.labels))
        is_kept = (counts > 0) | self.is_declared
        if is_kept.all():
            return replace(self, counts=counts), None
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


# The argument once it is checked: None, "balanced", or a dict for each output.
ClassWeightSetting = str | list[dict[Any, float]] | None


class ClassWeights(NamedTuple):
    """The weights of one output's classes, or empty arrays if all are 1."""

    by_class: Floats
    # For leave-one-out: each query's own class, and the weight that this has without the query.
    own_classes: Floats = np.empty(0)
    own_weights: Floats = np.empty(0)

    def of(self, classes: NDArray[Any], query: int | None = None) -> Floats:
        """Look up the weights of some class numbers."""
        if not len(self.by_class):
            return np.ones(len(classes))
        weights = self.by_class[classes.astype(np.intp)]
        if query is not None and len(self.own_classes):
            weights[classes == self.own_classes[query]] = self.own_weights[query]
        return weights


NO_CLASS_WEIGHTS = ClassWeights(np.empty(0))


def balanced_weights(totals: NDArray[Any]) -> Floats:
    """Give the weights that make the classes' total sample weights equal."""
    return np.asarray(1 / np.where(totals > 0, totals, 1), np.float64)


def make_class_weights(
    setting: ClassWeightSetting, output: int, labels: NDArray[Any], totals: NDArray[Any]
) -> ClassWeights:
    """Give one output's weights, from its sorted labels and their total sample weights."""
    if setting is None:
        return NO_CLASS_WEIGHTS
    if isinstance(setting, str):
        return ClassWeights(balanced_weights(totals))
    given = setting[output]
    return ClassWeights(np.array([given.get(label, 1.0) for label in labels], np.float64))


def checked_class_weight(class_weight: Any, n_outputs: int) -> ClassWeightSetting:
    """Refuse an argument of the wrong form, or with a negative weight."""
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return class_weight
    mappings = [class_weight] if isinstance(class_weight, Mapping) else class_weight
    if not (
        isinstance(mappings, list | tuple)
        and len(mappings) == n_outputs
        and all(isinstance(one, Mapping) for one in mappings)
    ):
        raise ValueError(
            f"class_weight must be None, 'balanced', or a dict for each of the {n_outputs} "
            f"outputs; got {class_weight!r}."
        )
    for mapping in mappings:
        for label, weight in mapping.items():
            if not (isinstance(weight, int | float | np.number) and 0 <= weight < np.inf):
                raise ValueError(
                    f"class_weight is {weight!r} for the class {label!r}; it must be finite and 0 "
                    "or more."
                )
    return [dict(mapping) for mapping in mappings]


def check_weighted_labels(setting: ClassWeightSetting, labels: list[NDArray[Any]]) -> None:
    """Refuse a weight for a label that is in no row, as it is probably misspelled.

    A fold may lack a class, so this passes where all the labels that it does have are weighted.
    """
    if not isinstance(setting, list):
        return
    for given, present in zip(setting, labels, strict=True):
        absent = set(given) - set(present)
        if absent and not set(present) <= set(given):
            raise ValueError(
                f"class_weight names {absent.pop()!r}, which is not a class in y; check its "
                "spelling and type."
            )
