"""`class_weight`: what each class's votes are multiplied by."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats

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
