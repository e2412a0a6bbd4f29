"""Learning the levels, words and values that `partial_fit` brings and `fit` never saw.

These are the *late keys*. The weights of `fit` say nothing of them, so each gets a target encoding
of its own: the mean residual of its rows, as predicted from the rows that have no late key. If that
is significant, it becomes the key's *offset* on further coordinates of every member. Other rows are
at 0 on those, so their distances stay as they were.

The first gaps in a column of numbers, dates, ranks or vectors get a coordinate too. Without it,
their rows would pass for rows with the median.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from nearkin._utils.arrays import CheckedRows, Floats, Floats32, Ids, SparseRows, strided_sample
from nearkin.auto.ensemble import EnsembleMember
from nearkin.auto.metric.embedding import with_offsets
from nearkin.auto.output import Output
from nearkin.estimators.neighbors.base import training_set_of, with_moved_rows
from nearkin.tables.late_encoding import LateEncoding
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows

# Fitting the offsets searches for every row since the first late key, and rebuilds the indexes. It
# waits until the pending rows are a fixed share of the rows to search for, and of those to index.
# That keeps the amortised cost of adding a row constant.
_MIN_PENDING_ROWS = 8
_SEARCHED_PER_PENDING = 8
_INDEXED_PER_PENDING = 1024
_ROWS_FOR_IMMEDIATE_FIT = 32  # Of one new key, in one call.

_K = 10  # The neighbours that predict a row, to give its residual.
_MAX_SAMPLE_ROWS = 500  # Enough to estimate a mean square to within about 10%.
_MIN_KEY_ROWS = 3  # One or two rows may be outliers.
_MIN_STANDARD_ERRORS = 4.0  # It is strict because a text column tests thousands of words at once.
_MIN_NOISE = 0.01  # A share of the targets' variance. With no noise, every key is significant.
_MAX_COORDINATES = 16  # For each column.
_OFFSET_SCALE = 3.0  # An offset of one standard deviation, in spreads of the embedded rows.
# The offset of a missing cell, in a column that has all the weight. It is about one and a half
# times the distance between two random rows' cells.
_MISSING_OFFSET = 0.7


def _unfitted_keys(output: Output, rows: FeatureRows, first_id: int) -> dict[str, list[list[str]]]:
    """Give the keys that `fit` did not encode, by column and then for each distinct cell.

    If the group column holds numbers, a number counts as such a key if no row before `first_id` has
    it.
    """
    schema = output.schema
    found = {}
    for name, constant in _constants(output).items():
        cells = schema.encoding_of(name).keys(rows.column(name))
        found[name] = [[] if keys == constant else keys for keys in cells]
    for name, encoding in schema.encodings.items():
        if encoding.vocabulary or (encoding.order and name not in schema.missing_offsets):
            found[name] = encoding.unseen_keys(rows.column(name))
        elif name == output.group_column:
            column = rows.column(name)
            ids, held = output.raw_rows.column(name)
            numbers = encoding.read(column)
            is_new = ~np.isnan(numbers) & ~np.isin(numbers, encoding.read(held)[ids < first_id])
            cells = encoding.keys(column)
            new_cells = set(column.cells[1][is_new].tolist())
            found[name] = [keys if at in new_cells else [] for at, keys in enumerate(cells)]
    return {name: cells for name, cells in found.items() if any(cells)}


def _constants(output: Output) -> dict[str, list[str]]:
    """Give the keys of the oldest cell of each column that was constant in `fit`."""
    schema = output.schema
    names = [name for name, (kind, _) in schema.column_types.items() if kind == "constant"]
    if not names:
        return {}
    oldest = output.raw_rows.oldest(schema)
    return {name: schema.encoding_of(name).keys(oldest.column(name))[0] for name in names}


def with_missing_offsets(output: Output, features: Features) -> Output:
    """Give a coordinate to each column that has its first gaps in rows that are to be added."""
    schema = output.schema
    offsets = {
        name: _MISSING_OFFSET * output.column_weights[name] ** 0.5
        for name in features.missing
        if schema.encodings[name].hides_gaps
        # A column has either this offset or those of late keys, which a group column needs more.
        and name not in (*schema.missing_offsets, *schema.late_encodings, output.group_column)
    }
    if not offsets:
        return output
    n_late = _n_offset_coordinates(schema)
    members = [_with_zero_coordinates(member, len(offsets), n_late) for member in output.members]
    schema = replace(schema, missing_offsets={**schema.missing_offsets, **offsets})
    return output.with_members(members, schema=schema)


def with_late_keys(output: Output, rows: FeatureRows, ids: Ids) -> Output:
    """Count the rows just added that have late keys, and fit the offsets if that is due."""
    raw_rows = output.raw_rows
    first_id = int(ids[0]) if raw_rows.first_late_id is None else raw_rows.first_late_id
    is_late = np.zeros(len(ids), bool)
    new_keys: Counter[tuple[str, str]] = Counter()
    for name, cells in _unfitted_keys(output, rows, first_id).items():
        _, inverse = rows.column(name).cells
        is_late |= np.array(list(map(bool, cells)))[inverse]
        late = output.schema.late_encodings.get(name)
        for keys, count in zip(cells, np.bincount(inverse).tolist(), strict=True):
            for key in keys:
                if late is None or late.position(key) is None:
                    new_keys[name, key] += count
    if not is_late.any():
        return output

    n_pending = raw_rows.n_pending + int(is_late.sum())
    n_rows = output.training_set.index.n_rows
    n_searched = min(int(ids[-1]) - first_id, n_rows)
    due = max(
        _MIN_PENDING_ROWS, n_searched // _SEARCHED_PER_PENDING, n_rows // _INDEXED_PER_PENDING
    )
    raw_rows = raw_rows._replace(first_late_id=first_id, n_pending=n_pending)
    if n_pending < due and max(new_keys.values(), default=0) < _ROWS_FOR_IMMEDIATE_FIT:
        return replace(output, raw_rows=raw_rows)
    raw_rows = raw_rows._replace(n_pending=0)
    return _with_fitted_offsets(replace(output, raw_rows=raw_rows), first_id)


def _with_fitted_offsets(output: Output, first_id: int) -> Output:
    """Encode the late keys of the rows from `first_id` on, and move those rows accordingly."""
    all_ids = output.training_set.index.ids()
    ids = all_ids[all_ids >= first_id]
    rows = output.raw_rows.rows(output.schema, ids)
    constants = _constants(output)
    encodings, indicators = {}, {}
    is_late = np.zeros(len(ids), bool)
    for name, cells in _unfitted_keys(output, rows, first_id).items():
        late = LateEncoding.of((key for keys in cells for key in keys), constants.get(name))
        encodings[name] = late
        indicators[name] = late.indicators(cells, rows.column(name).cells[1])
        is_late |= np.diff(indicators[name].indptr) > 0

    offsets = []
    if is_late.any():
        residuals, noise = _residuals(output, ids[is_late])
        _, sample_weight = output.training_set.store.of_ids(ids[is_late])
        for name, late in encodings.items():
            by_key = _key_offsets(indicators[name][is_late], residuals, sample_weight, noise)
            late = replace(late, offsets=by_key)
            offsets.append(late.mean_offsets(indicators[name]))
            if output.schema.encoding_of(name).is_text:
                # Drop the words that got no offset. A level with none is kept, so that a query
                # with it is no longer reported as unseen.
                kept = np.flatnonzero(by_key.any(axis=1))
                late = LateEncoding([late.keys[at] for at in kept], [], by_key[kept])
            encodings[name] = late

    members = output.members
    n_old = _n_offset_coordinates(output.schema)
    if n_old or any(one.shape[1] for one in offsets):
        offsets = [np.pad(one, ((len(all_ids) - len(ids), 0), (0, 0))) for one in offsets]
        members = [_moved(member, n_old, offsets) for member in members]
    schema = output.schema.with_late_encodings(encodings)
    raw_rows = output.raw_rows
    if raw_rows.key_counts is not None:  # Those of the late keys are counted again when needed.
        fitted = {key: counts for key, counts in raw_rows.key_counts.items() if not key[1]}
        raw_rows = raw_rows._replace(key_counts=fitted)
    return output.with_members(members, schema=schema, raw_rows=raw_rows)


def _n_offset_coordinates(schema: Schema) -> int:
    return sum(late.offsets.shape[1] for late in schema.late_encodings.values())


def _target_rows(output: Output, ids: Ids) -> SparseRows:
    """Give a sparse row for each id: its standard score, or its one-hot class."""
    targets = output.training_set.store.of_ids(ids)[0][:, 0]
    if output.target_scaler is not None:
        return sparse.csr_array(output.target_scaler.bounded_scores(targets)[:, None])
    one_hot = (np.ones(len(ids)), targets.astype(np.intp), np.arange(len(ids) + 1))
    return sparse.csr_array(one_hot, (len(ids), len(output.labels)))


def _residuals(output: Output, ids: Ids) -> tuple[SparseRows, float]:
    """Predict the rows `ids` from all the other rows, and give their residuals.

    Also give the noise: the mean squared leave-one-out residual of a sample of the other rows.
    """
    training_set = output.training_set
    others = np.setdiff1d(output.trusted_ids(), ids, assume_unique=True)
    targets = _target_rows(output, ids)
    if len(others) < 2:
        return targets, 1.0
    index = training_set.index.restricted(others)
    k = min(_K, len(others) - 1)

    def means(neighbors: Ids) -> SparseRows:
        return sum(_target_rows(output, column) for column in neighbors.T) / k

    sample = strided_sample(others, _MAX_SAMPLE_ROWS)
    _, of_sample = index.nearest_others(index.rows_of(sample), sample, k)
    noise = ((_target_rows(output, sample) - means(of_sample)) ** 2).sum() / len(sample)

    queries = training_set.index.rows_of(ids)
    n_fitted = queries.shape[1] - _n_offset_coordinates(output.schema)
    zeros = np.zeros((len(ids), queries.shape[1] - n_fitted), np.float32)
    _, neighbors = index.nearest(index.validate(with_offsets(queries[:, :n_fitted], [zeros])), k)
    return targets - means(neighbors), max(float(noise), _MIN_NOISE)


def _key_offsets(
    indicators: SparseRows, residuals: SparseRows, sample_weight: Floats, noise: float
) -> Floats32:
    """Give each key's mean residual if that is significant, and otherwise 0.

    With many classes, the residuals are reduced to a few principal components.
    """
    weights = sample_weight / (sample_weight.max() or 1.0)
    totals = np.maximum(indicators.T @ weights, 1e-150)
    n_effective = totals**2 / np.maximum(indicators.T @ weights**2, 1e-300)
    sums = indicators.T @ (residuals * weights[:, None])
    means = sparse.csr_array(sums * (1 / totals)[:, None])
    squared_means = (means**2).sum(axis=1)
    # The trend fits the rows of `fit` better than later ones, so their noise may be too low.
    within_keys = (indicators.T @ ((residuals**2).sum(axis=1) * weights)) / totals - squared_means
    n_free = np.maximum(n_effective - 1, 0).sum()
    noise = max(noise, float(within_keys @ n_effective) / max(n_free, 1))
    is_significant = squared_means * n_effective > _MIN_STANDARD_ERRORS**2 * noise
    kept = np.flatnonzero(is_significant & (indicators.T @ (weights > 0) >= _MIN_KEY_ROWS))
    if not len(kept):
        return np.zeros((indicators.shape[1], 0), np.float32)
    means = means[kept]
    if means.shape[1] == 1:
        coordinates = means.toarray()
    else:  # Principal axes keep the distances, and do not depend on which classes there are.
        n_axes = min(_MAX_COORDINATES, len(kept), means.shape[1] - 1)
        left, singular_values, _ = randomized_svd(means, n_axes, random_state=0)
        coordinates = left * singular_values
    offsets = np.zeros((indicators.shape[1], coordinates.shape[1]), np.float32)
    offsets[kept] = coordinates.clip(-1e6, 1e6)
    return offsets


def _spread(points: CheckedRows, metric: str) -> float:
    """Give the rows' mean distance from their centre; from 0 if sparse or under cosine."""
    points = strided_sample(points, _MAX_SAMPLE_ROWS).astype(np.float64)
    if metric != "cosine" and not sparse.issparse(points):
        points = points - points.mean(axis=0)
    p = 1 if metric == "manhattan" else 2
    return float(((abs(points) ** p).sum(axis=1) ** (1 / p)).mean()) or 1.0


def _moved(member: EnsembleMember, n_old: int, offsets: list[Floats32]) -> EnsembleMember:
    """Replace the last `n_old` coordinates of a member's rows with new offsets."""
    points = training_set_of(member.model).index.rows()
    points = points[:, : points.shape[1] - n_old]
    member = _with_offset_scale(member, points)
    scaled = [one * member.embedding.offset_scale for one in offsets]
    return member._replace(model=with_moved_rows(member.model, with_offsets(points, scaled)))


def _with_zero_coordinates(member: EnsembleMember, count: int, n_late: int) -> EnsembleMember:
    """Insert coordinates of 0 into a member's rows, before the last `n_late`."""
    points = training_set_of(member.model).index.rows()
    fitted, late = points[:, : points.shape[1] - n_late], points[:, points.shape[1] - n_late :]
    zeros = np.zeros((points.shape[0], count), np.float32)
    moved = with_offsets(fitted, [zeros, sparse.csr_array(late).toarray()])
    return _with_offset_scale(member, fitted)._replace(model=with_moved_rows(member.model, moved))


def _with_offset_scale(member: EnsembleMember, points: CheckedRows) -> EnsembleMember:
    """Set the scale of a member's offsets from its rows, the first time that it needs one."""
    embedding = member.embedding
    scale = embedding.offset_scale or _OFFSET_SCALE * _spread(points, embedding.metric)
    return member._replace(embedding=embedding._replace(offset_scale=scale))
