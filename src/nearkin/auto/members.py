"""The neighbour models of a blend: a plain estimator on each view, read under several rules."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.auto.metric.embedding import Embedding
from nearkin.index.ties import LeaveOneOutIds
from nearkin.model_selection.sweep import PredictParams, Sweep
from nearkin.storage.objects import stored

# How the scatter of the targets around a query is measured, which scales its interval.
SCATTER_RULE = PredictParams(30, "gaussian", "mean", 1.0)


@stored
class TargetScaler(NamedTuple):
    """A regressor learns each amount beside its squared standard score, for local variances."""

    center: float
    spread: float

    @classmethod
    def of(cls, amounts: Floats) -> "TargetScaler":
        """Measure amounts, whatever their order and size."""
        ordered = np.sort(amounts)
        unit = float(np.abs(ordered).max()) or 1.0
        return cls(
            float((ordered / unit).mean() * unit), float((ordered / unit).std() * unit) or 1.0
        )

    def scores(self, amounts: Floats) -> Floats:
        """Standardise amounts."""
        return (amounts - self.center) / self.spread

    def outputs(self, amounts: Floats) -> Floats:
        """Give the two outputs to learn."""
        return np.column_stack([amounts, self.scores(amounts) ** 2])

    def variances(self, means: Floats) -> Floats:
        """Turn local means of the two outputs into variances of the standard scores."""
        return np.maximum(means[:, 1] - self.scores(means[:, 0]) ** 2, 0)


def replays(
    model: Any, rules: Sequence[PredictParams], queries: Any, selves: LeaveOneOutIds | None = None
) -> list[Any]:
    """Give a model for each rule, which takes None for the queries; k is capped at the rows."""
    memory = model._fitted()
    most = memory.voters.n_rows - (selves is not None)
    if most < 1:
        raise ValueError("Every row has been forgotten or has no weight; learn some rows first.")
    rules = [rule._replace(n_neighbors=min(rule.n_neighbors, most)) for rule in rules]
    return list(map(Sweep(model, rules, memory.index._checked(queries, "X"), selves).replay, rules))


def answer_all(
    model: Any, rules: Sequence[PredictParams], queries: Any, selves: LeaveOneOutIds | None = None
) -> Iterator[Any]:
    """Yield each rule's probabilities or outputs, from one search."""
    for replayed in replays(model, rules, queries, selves):
        yield replayed.predict_proba(None) if hasattr(model, "classes_") else replayed.predict(None)


@stored
class EnsembleMember(NamedTuple):
    """One view's rows, and the share of the blend that each of its rules has."""

    view: Embedding
    model: Any
    rules: list[PredictParams]
    shares: list[float]
