"""Choosing a class from its probabilities, by the Bayes rule of least expected cost (Elkan, 2001).

Each class has a cost, which is paid when a row of that class is called anything else. Predicting a
class saves its probability times its cost, so the class with the largest such product is chosen.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.messages import option
from nearkin.predict.classes import balanced_weights
from nearkin.predict.vote import TIE_TOLERANCE

# The `costs` argument once it is checked: None, "balanced", or a dict by label.
Costs = str | dict[Any, float] | None

BALANCED = "balanced"

_MAX_LABELS_SHOWN = 12


@runtime_checkable
class DecidesByCost(Protocol):
    """A classifier that takes `costs`, as the Auto one does."""

    costs: Any

    def _fitted_costs(self) -> Costs: ...

    def _class_costs(self) -> Floats | None: ...


def fitted_costs_of(model: object) -> Costs:
    """Give the costs that a model was fitted with, if it takes any."""
    return model._fitted_costs() if isinstance(model, DecidesByCost) else None


def class_costs_of(model: object) -> Floats | None:
    """Give the cost of each of a fitted model's `classes_`, or None if it has no costs."""
    return model._class_costs() if isinstance(model, DecidesByCost) else None


def checked_costs(costs: object, labels: NDArray[Any]) -> Costs:
    """Refuse an argument of the wrong form, a negative cost, or a label that is not in `labels`."""
    if costs is None or (isinstance(costs, str) and costs == BALANCED):
        return costs
    if not isinstance(costs, Mapping):
        raise ValueError(
            f"costs must be {BALANCED!r}, or a dict from a class to the cost of missing it, such "
            f"as {{'bad': 10}}; got {costs!r}."
        )
    classes = {label: label for label in labels.tolist()}
    for label, cost in costs.items():
        if not (isinstance(cost, Real) and 0 <= float(cost) < np.inf):
            raise ValueError(
                f"{option('costs')} gives the class {label!r} the cost {cost!r}; it must be a "
                "finite number, 0 or more."
            )
        if label not in classes:
            shown = ", ".join(map(repr, list(classes)[:_MAX_LABELS_SHOWN]))
            more = ", ..." if len(classes) > _MAX_LABELS_SHOWN else ""
            raise ValueError(
                f"costs names {label!r}, which is not among the classes {shown}{more}; check its "
                "spelling and type."
            )
    return {classes[label]: float(cost) for label, cost in costs.items()} or None


def costs_among(costs: Any, y: NDArray[Any]) -> Any:
    """Drop the costs of the classes that are not in `y`, for a fit on only some of the rows."""
    if not isinstance(costs, Mapping):
        return costs
    present = set(y.tolist())
    return {label: cost for label, cost in costs.items() if label in present}


def class_costs(costs: Costs, labels: NDArray[Any], totals: NDArray[Any]) -> Floats | None:
    """Give the cost of missing each class, from its label and the total weight of its rows.

    Balanced costs are inverse to the totals, and average 1 over the rows.
    """
    if costs is None:
        return None
    if isinstance(costs, str):
        mean_total = totals.sum() / max(np.count_nonzero(totals), 1)
        return np.where(totals > 0, mean_total * balanced_weights(totals), 1.0)
    return np.array([costs.get(label, 1.0) for label in labels.tolist()])


def decide(probabilities: Floats, costs: Floats | None) -> Positions:
    """Give each row's class of least expected cost. Of equally costly ones, the likelier wins."""
    if costs is not None:
        savings = probabilities * costs
        is_best = savings >= savings.max(axis=1, keepdims=True) * (1 - TIE_TOLERANCE)
        probabilities = np.where(is_best, probabilities, -1.0)
    return probabilities.argmax(axis=1)
