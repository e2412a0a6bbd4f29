"""Adding rows to a fitted `Ensemble` and removing them. Each edit makes a new ensemble."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Floats, Ids
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.uncertainty.bounds import bounds_allowing
from nearkin.auto.updates.erasure import with_counted_rows, without_unused_keys
from nearkin.auto.updates.late_offsets import with_late_keys
from nearkin.auto.updates.time_span import with_time_range


def add_rows(
    ensemble: Ensemble, rows: Any, y: NDArray[Any], sample_weight: Floats, **fit_params: Any
) -> Ensemble:
    """Add rows, under the weights that were learned before, and encode what is new in them."""
    if not rows.shape[0]:
        return ensemble
    features = ensemble.schema.encode(rows)
    ensemble = with_time_range(ensemble, rows, is_addition=True)
    outputs = y if ensemble.target_scaler is None else ensemble.target_scaler.outputs(y)
    members = [
        member.added(features, outputs, sample_weight, **fit_params) for member in ensemble.members
    ]
    ids = ensemble.training_set.index.next_id + np.arange(features.n_rows)
    raw_rows = ensemble.raw_rows.added(ids, rows, ensemble.schema)
    raw_rows = with_counted_rows(raw_rows, ensemble.schema, rows)
    bounds = ensemble.target_bounds
    if ensemble.target_scaler is not None:
        bounds = bounds_allowing(bounds, y[sample_weight > 0])
    result = replace(ensemble, members=members, raw_rows=raw_rows, target_bounds=bounds)
    return with_late_keys(result, rows, ids)


def remove_rows(ensemble: Ensemble, ids: ArrayLike, keeps_keys: bool = False) -> Ensemble:
    """Drop rows by id, and with them the classes, levels and terms that no other row has."""
    checked = ensemble.training_set.index.validate_ids(ids, "ids")
    members = [member.removed(checked) for member in ensemble.members]
    result = replace(ensemble, members=members, raw_rows=ensemble.raw_rows.removed(checked))
    if keeps_keys:
        result = replace(result, raw_rows=result.raw_rows._replace(key_counts=None))
    elif len(checked):
        removed = ensemble.raw_rows.rows(ensemble.schema, checked)
        result = with_time_range(without_unused_keys(result, removed), removed, is_addition=False)
    if result.training_set.n_classes == ensemble.training_set.n_classes:
        return result
    scores = ensemble.conformal_scores.keeping_classes(result.labels)
    return replace(result, conformal_scores=scores)


def drop_rejected_rows(ensemble: Ensemble, ids: Ids, is_condensed: bool) -> Ensemble:
    """Drop the rows that editing or condensing rejects, and keep their fingerprints.

    A prototype stands for rows of other levels and terms too, so a condensed model needs those.
    """
    result = remove_rows(ensemble, ids, keeps_keys=is_condensed)
    if not len(ids):
        return result
    features = result.schema.encode(ensemble.raw_rows.rows(ensemble.schema, ids))
    return replace(result, dropped_fingerprints=features.fingerprints())
