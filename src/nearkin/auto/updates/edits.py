"""Adding rows to a fitted `Output` and removing them. Each edit makes a new output."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Floats, Ids
from nearkin.auto.metric.embedding import IdentityEmbedding
from nearkin.auto.output import Output
from nearkin.auto.updates.erasure import with_counted_rows, without_unused_keys
from nearkin.auto.updates.late_offsets import with_late_keys, with_missing_offsets
from nearkin.auto.wild_targets import with_new_targets
from nearkin.model_selection.splits.row_keys import column_times
from nearkin.tables.table import FeatureRows, Table

# Added rows become donors once there is one of them for this many rows. That keeps the amortised
# cost of preparing the donors constant, for a model that learns and predicts by turns.
_DONORS_PER_PENDING = 8


def add_rows(
    output: Output, rows: FeatureRows, y: NDArray[Any], sample_weight: Floats, **fit_params: Any
) -> Output:
    """Add rows without learning the distances again, and encode any late keys in them."""
    if not rows.shape[0]:
        return output
    old = output
    features = output.schema.encode(rows)
    if (widened := with_missing_offsets(output, features)) is not output:
        output, features = widened, widened.schema.encode(rows)
    output = _with_time_range(output, rows, is_addition=True)
    targets = y if output.target_scaler is None else output.target_scaler.with_squares(y)
    members = [
        member.added(features, targets, sample_weight, **fit_params) for member in output.members
    ]
    ids = output.training_set.index.next_id + np.arange(features.n_rows)
    raw_rows = output.raw_rows.added(ids, rows, output.schema)
    raw_rows = with_counted_rows(raw_rows, output, rows, features)
    limit = raw_rows.donor_id_limit or int(ids[0])
    is_due = _DONORS_PER_PENDING * (ids[-1] + 1 - limit) > old.training_set.index.n_rows
    raw_rows = raw_rows._replace(donor_id_limit=None if is_due else limit)
    result = output.with_members(members, raw_rows=raw_rows)
    if output.target_scaler is not None:
        result = with_new_targets(result, y[sample_weight > 0])
    result = with_late_keys(result, rows, ids)
    if is_due or result.schema is not old.schema or result.wild_weights != old.wild_weights:
        return result
    return result.reusing_donors(old)


def remove_rows(output: Output, ids: ArrayLike, keeps_keys: bool = False) -> Output:
    """Drop rows by id, and with them the classes, levels and terms that no other row has."""
    checked = output.training_set.index.validate_ids(ids, "ids")
    members = [member.removed(checked) for member in output.members]
    wild = {row: weight for row, weight in output.wild_weights.items() if row not in checked}
    raw_rows = output.raw_rows.removed(checked)
    result = output.with_members(members, raw_rows=raw_rows, wild_weights=wild)
    if keeps_keys:
        result = replace(result, raw_rows=result.raw_rows._replace(key_counts=None))
    elif len(checked):
        removed = output.raw_rows.rows(output.schema, checked)
        result = _with_time_range(without_unused_keys(result, removed), removed, is_addition=False)
    if result.training_set.n_classes == output.training_set.n_classes:
        return result
    return result.without_lost_classes()


def drop_rejected_rows(output: Output, ids: Ids, is_condensed: bool) -> Output:
    """Drop the rows that editing or condensing rejects, and keep their fingerprints.

    A condensed model keeps the levels and terms of the dropped rows, because its prototypes must
    still answer queries that have them.
    """
    result = remove_rows(output, ids, keeps_keys=is_condensed)
    if not len(ids):
        return result
    features = result.schema.encode(output.raw_rows.rows(output.schema, ids))
    return replace(result, dropped_fingerprints=features.fingerprints())


def _with_time_range(output: Output, edited: FeatureRows, is_addition: bool) -> Output:
    """Move the limits at which the time column is clipped, to cover the model's rows.

    A learned distance clips each number a little beyond the range that `fit` saw. Later rows always
    leave that range, and would all seem to be of one day. So an addition widens the limits to cover
    the `edited` rows, and a removal fits them to the rows that are left.
    """
    name, schema = output.time_column, output.schema
    if name is None or not edited.shape[0]:
        return output
    names = [name, *schema.year_parts.get(name, {}).values()]
    rows = edited if is_addition else Table([output.raw_rows.column(one)[1] for one in names])
    times = column_times(schema, rows, name)
    least, most = np.fmin.reduce(times, initial=np.inf), np.fmax.reduce(times, initial=-np.inf)
    number = schema.layout(edited).sources[0].index(name)  # A date's first number is its day.
    members = []
    for member in output.members:
        embedding = member.embedding
        if not isinstance(embedding, IdentityEmbedding):
            old = embedding.basis
            basis = old.spanning(number, least, most)
            if is_addition:
                lows, highs = np.minimum(old.lows, basis.lows), np.maximum(old.highs, basis.highs)
                basis = basis._replace(lows=lows, highs=highs)
            embedding = embedding._replace(basis=basis)
        members.append(member._replace(embedding=embedding))
    return output.with_members(members)
