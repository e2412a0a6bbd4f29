"""The classes of one output: their sorted names, and how many rows each has."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEW_LABELS = 4096  # Up to this many are looked up before the classes are sorted again.


def _family(names: NDArray[Any]) -> str:
    kind = names.dtype.kind
    return "number" if kind in "fiub" else "text" if kind in "UT" else kind


def distinct(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Give the sorted distinct labels, and each label's place among them."""
    try:
        if labels.dtype.kind != "O":
            return np.unique(labels, return_inverse=True)
        # Far faster than sorting them all.
        places = {name: place for place, name in enumerate(sorted(set(labels)))}
    except TypeError as error:
        kinds = sorted({type(label).__name__ for label in labels})
        raise ValueError(
            f"The labels in y cannot be sorted, being of the types {kinds}; give them one type."
        ) from error
    return np.fromiter(places, object, len(places)), np.fromiter(
        map(places.__getitem__, labels), np.intp, len(labels)
    )


class Classes(NamedTuple):
    """A class is listed while it has a row, or for good if it was declared."""

    names: NDArray[Any]
    counts: NDArray[np.int64]
    declared: NDArray[np.bool_]

    @classmethod
    def none(cls) -> "Classes":
        """Make the classes of no rows."""
        return cls(np.empty(0), np.empty(0, np.int64), np.empty(0, bool))

    def including(
        self, labels: NDArray[Any], declare: bool = False
    ) -> tuple["Classes", NDArray[np.intp], NDArray[np.intp] | None]:
        """Count, or declare, more labels.

        Give the labels' class numbers too, and the new numbers of the old classes if any moved.
        """
        classes, moved = self, None
        if len(labels) <= _FEW_LABELS and _all_in(labels, self.names):
            numbers = np.searchsorted(self.names, labels) if len(labels) else np.empty(0, np.intp)
        else:
            names, places = distinct(joined_labels(self.names, labels))
            old, numbers = places[: len(self.names)], places[len(self.names) :]
            classes = Classes(names, np.zeros(len(names), np.int64), np.zeros(len(names), bool))
            classes.counts[old], classes.declared[old] = self.counts, self.declared
            moved = old if len(old) and old[-1] >= len(old) else None
        added = np.bincount(numbers, minlength=len(classes.names))
        if declare:
            return classes._replace(declared=classes.declared | (added > 0)), numbers, moved
        return Classes(classes.names, classes.counts + added, classes.declared), numbers, moved

    def without(self, numbers: NDArray[np.intp]) -> tuple["Classes", NDArray[np.intp] | None]:
        """Count rows out. Give the classes' new numbers too if any class is gone."""
        counts = self.counts - np.bincount(numbers, minlength=len(self.names))
        kept = (counts > 0) | self.declared
        if kept.all():
            return self._replace(counts=counts), None
        return Classes(self.names[kept], counts[kept], self.declared[kept]), np.maximum(
            np.cumsum(kept) - 1, 0
        )


def check_named_classes(names: NDArray[Any], weights: Mapping[Any, float]) -> None:
    """Refuse a weight for no class. A fold may lack a class, but then all that it has are named."""
    strays = set(weights) - set(names)
    if strays and not set(names) <= set(weights):
        raise ValueError(
            f"class_weight names {strays.pop()!r}, which is not a class in y; check its spelling "
            "and type."
        )


def given_factors(names: NDArray[Any], weights: Mapping[Any, float]) -> NDArray[np.float64]:
    """Look each class's weight up, which is 1 if it is not given."""
    return np.array([weights.get(name, 1.0) for name in names], np.float64)


def balancing_factors(totals: NDArray[Any]) -> NDArray[np.float64]:
    """Give the weights that level the classes' totals."""
    return np.asarray(1 / np.where(totals > 0, totals, 1), np.float64)


def joined_labels(names: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """Put labels after others, refusing to turn numbers into text."""
    if not len(names):
        return labels
    families = {_family(names), _family(labels)}
    if len(families) > 1 and "O" not in families:
        raise ValueError(
            f"The new labels, such as {labels[0]!r}, are not of the same type as the classes, "
            f"such as {names[0]!r}."
        )
    return np.concatenate([names, labels])


def _all_in(labels: NDArray[Any], names: NDArray[Any]) -> bool:
    if not len(labels) or not len(names) or _family(labels) != _family(names):
        return not len(labels)
    try:
        return bool((names.take(np.searchsorted(names, labels), mode="clip") == labels).all())
    except TypeError:
        return False


def checked_class_weight(class_weight: Any, n_outputs: int) -> str | list[dict[Any, float]] | None:
    """Give None, ``"balanced"``, or a dict for each output."""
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
        for name, weight in mapping.items():
            if not (isinstance(weight, int | float | np.number) and 0 <= weight < np.inf):
                raise ValueError(
                    f"class_weight is {weight!r} for the class {name!r}; it must be finite and 0 "
                    "or more."
                )
    return [dict(mapping) for mapping in mappings]
