"""Putting an `Explanation` together, for any estimator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.explain.attribution import contributions, shared_columns
from nearkin.explain.explanation import Explanation
from nearkin.explain.neighbor_weights import NeighborWeights
from nearkin.explain.novelty import FAR_OUT
from nearkin.index.core.frozen import FrozenIndex
from nearkin.metrics.series import padded_to


def nonzero_probabilities(labels: NDArray[Any], probabilities: Floats) -> dict[Any, float]:
    """Give the classes that have any probability, the most probable first."""
    (possible,) = np.nonzero(probabilities > 0)
    order = possible[np.argsort(-probabilities[possible], kind="stable")]
    return dict(zip(labels[order].tolist(), probabilities[order].tolist(), strict=True))


def build_explanation(
    prediction: Any,
    neighbors: NeighborWeights,
    targets: Floats,
    remoteness: float,
    labels: NDArray[Any] | None = None,
    probabilities: Floats | None = None,
    unfamiliar: Sequence[str] = (),
    **details: Any,
) -> Explanation:
    """Explain one prediction. A classifier gives its `labels`, and class numbers as `targets`."""
    by_class = None
    if labels is not None and probabilities is not None:
        by_class = nonzero_probabilities(labels, probabilities)
        targets = labels[targets.astype(np.intp)]
    return Explanation(
        prediction=prediction,
        probabilities=by_class,
        ids=neighbors.ids,
        distances=neighbors.distances,
        shares=neighbors.weights,
        targets=targets,
        tie=neighbors.tie,
        remoteness=float(remoteness),
        unfamiliar=unfamiliar,
        is_far_out=bool(remoteness > FAR_OUT or unfamiliar),
        **details,
    )


def column_details(
    index: FrozenIndex, names: list[str], query: Any, neighbors: NeighborWeights
) -> dict[str, Any]:
    """Give the fields of an explanation that show the columns of an index's own rows."""
    if index.is_precomputed:
        return {}
    ids = neighbors.ids
    rows = index.rows_of(np.sort(ids))[np.argsort(np.argsort(ids))]
    if index.space.is_series:
        rows = padded_to(rows, query.shape[1])
        names = names if len(names) == query.shape[1] else []
    details = {"contributions": contributions(index.space, query, rows, neighbors.distances)}
    if index.is_sparse:
        columns = names or range(index.n_features)
        shared = [[columns[at] for at in own] for own in shared_columns(query, rows)]
        return details | {"columns": columns, "shared": shared}
    names = names or [f"x{position}" for position in range(query.shape[1])]
    if (n_bytes := query.shape[1] // len(names)) > 1 and "packed" in index.space.parameters:
        names = [f"{name}[{byte}]" for name in names for byte in range(n_bytes)]
    query_cells = [values[0] for values in index.space.decode_columns(query)]
    return details | {
        "columns": names,
        "rows": dict(zip(names, index.space.decode_columns(rows), strict=True)),
        "query": dict(zip(names, query_cells, strict=True)),
    }
