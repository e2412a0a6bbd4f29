"""Explanations of the plain predictors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin.estimators.reasons import chances, probability_blocks
from nearkin.explain.attribution import (
    FAR_OUT,
    NeighborWeights,
    contributions,
    remoteness,
    shared_columns,
    traces,
)
from nearkin.explain.explanation import Explanation, Explanations
from nearkin.index.snapshot import Snapshot
from nearkin.predict.training_set import TrainingSet


def trace_all(model: Any, memory: TrainingSet, X: Any, output: int) -> list[NeighborWeights]:
    """Trace each of a predictor's queries."""
    n_queries, batches = model._batches(memory, X)
    found = [NeighborWeights(np.empty(0, np.int64), np.empty(0), np.empty(0), None)] * n_queries
    for queries, outputs, factors in batches:
        own = traces(
            memory, outputs[output][0], factors[output], output, getattr(model, "n_neighbors", None)
        )
        for position, trace in zip(np.arange(n_queries)[queries], own, strict=True):
            found[position] = trace
    return found


def rows_in_order(snapshot: Snapshot, ids: NDArray[np.int64]) -> Any:
    """Give the rows of distinct ids, in their order."""
    return (
        snapshot.rows_of(np.sort(ids))[np.argsort(np.argsort(ids))]
        if len(ids)
        else snapshot.config.empty_rows
    )


def _cells(model: Any, memory: TrainingSet, query: Any, trace: NeighborWeights) -> dict[str, Any]:
    """Give the fields of an explanation that show columns."""
    config = memory.snapshot.config
    if config.is_precomputed:
        return {}
    rows = rows_in_order(memory.snapshot, trace.ids)
    fields = {"contributions": contributions(config.space, query, rows, trace.distances)}
    names = list(getattr(model, "feature_names_in_", []))
    if sparse.issparse(rows):
        columns = names or range(rows.shape[1])
        return fields | {
            "columns": columns,
            "shared": [[columns[at] for at in own] for own in shared_columns(query, rows)],
        }
    names = names or [f"x{position}" for position in range(rows.shape[1])]
    own, asked = (
        dict(zip(names, config.space.as_cells(some), strict=True)) for some in (rows, query)
    )
    return fields | {
        "columns": names,
        "rows": own,
        "query": {name: values[0] for name, values in asked.items()},
    }


def explain_plain(model: Any, X: Any, output: int) -> Explanations:
    """Explain a plain predictor."""
    memory = model._fitted()
    if X is None or output not in range(memory.n_outputs):
        raise ValueError(f"explain takes rows, and an output from 0 to {memory.n_outputs - 1}.")
    queries, predictions = model._queries(memory, X)[0], model.predict(X)
    predictions = predictions.reshape(queries.shape[0], memory.n_outputs)[:, output].tolist()
    classes = memory.classes[output].names if memory.classes else None
    probabilities = (
        [
            chances(classes, row)
            for _, outputs in probability_blocks(model, X)
            for row in outputs[output]
        ]
        if classes is not None
        else [None] * len(predictions)
    )
    explanations = Explanations()
    for query, (trace, distance) in enumerate(
        zip(trace_all(model, memory, X, output), remoteness(memory, queries), strict=True)
    ):
        trace = trace.ranked()
        targets = memory.targets.of_ids(trace.ids)[0][:, output]
        explanations.append(
            Explanation(
                predictions[query],
                probabilities[query],
                *trace[:3],
                targets if classes is None else classes[targets.astype(np.intp)],
                **_cells(model, memory, queries[[query]], trace),
                tie=trace.tie,
                remoteness=float(distance),
                is_far_out=bool(distance > FAR_OUT),
            )
        )
    return explanations
