"""Adding rows to a fitted `Ensemble` and removing them. Each edit makes a new ensemble."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Floats
from nearkin.auto.bounds import bounds_allowing
from nearkin.auto.ensemble import Ensemble
from nearkin.index.validation import checked_ids


def add_rows(
    ensemble: Ensemble, rows: Any, y: NDArray[Any], sample_weight: Floats, **fit_params: Any
) -> Ensemble:
    """Add rows, under the embeddings that were learned before."""
    if not rows.shape[0]:
        return ensemble
    features = ensemble.schema.encode(rows)
    outputs = y if ensemble.target_scaler is None else ensemble.target_scaler.outputs(y)
    members = [
        member.added(features, outputs, sample_weight, **fit_params) for member in ensemble.members
    ]
    ids = ensemble.training_set.index.next_id + np.arange(features.n_rows)
    raw_rows = ensemble.raw_rows.added(ids, rows, ensemble.schema)
    bounds = ensemble.target_bounds
    if ensemble.target_scaler is not None:
        bounds = bounds_allowing(bounds, y[sample_weight > 0])
    return replace(ensemble, members=members, raw_rows=raw_rows, target_bounds=bounds)


def remove_rows(ensemble: Ensemble, ids: ArrayLike) -> Ensemble:
    """Drop rows by id."""
    checked = checked_ids(ids, "ids")
    members = [member.removed(checked) for member in ensemble.members]
    result = replace(ensemble, members=members, raw_rows=ensemble.raw_rows.removed(checked))
    if result.training_set.n_classes == ensemble.training_set.n_classes:
        return result
    scores = ensemble.conformal_scores.keeping_classes(result.labels)
    return replace(result, conformal_scores=scores)
