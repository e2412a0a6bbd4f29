"""Explaining an Auto model's predictions in the user's own cells, and finding far-out queries.

A neighbour's share is summed over the whole ensemble. Its distance is that of the main member.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats
from nearkin.auto.ensemble import LOCAL_VARIANCE_PARAMS, EncodedQueries, Ensemble, Queries
from nearkin.auto.metric.embedding import (
    DISTINCT_LEVELS,
    Embedding,
    IdentityEmbedding,
    LearnedEmbedding,
)
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.missing.donors import missing_weights
from nearkin.auto.missing.draws import Draws
from nearkin.auto.output import Output
from nearkin.auto.updates.raw_rows import parsed_rows
from nearkin.estimators.decisions import decide
from nearkin.explain.attribution import contributions, scaled_to, shared_columns
from nearkin.explain.explanation import Explanation, build_explanation, leading_rows
from nearkin.explain.neighbor_weights import NeighborWeights, neighbor_weights
from nearkin.explain.novelty import FAR_OUT, remoteness_at
from nearkin.index import Index
from nearkin.metrics import make_space
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows, Table
from nearkin.tables.text_encodings import is_fragment

_MIN_IMPORTANT_WEIGHT = 0.05  # The docstring of `far_out` promises these two shares.
_MAX_MISSING_WEIGHT = 0.9


def _weighted_sum(parts: Sequence[NeighborWeights], shares: Sequence[float]) -> NeighborWeights:
    """Give the weighted sum of several models' neighbour weights for one query, by ascending id.

    The tie that is reported is the first model's. The distances are left at 0, because each member
    has its own.
    """
    ids, id_numbers = np.unique(np.concatenate([one.ids for one in parts]), return_inverse=True)
    scaled = [share * one.weights for share, one in zip(shares, parts, strict=True)]
    weights: Any = np.bincount(id_numbers, np.concatenate(scaled))
    return NeighborWeights(ids, np.zeros(len(ids)), weights, parts[0].tie)


def _mean_over_draws(parts: Sequence[NeighborWeights]) -> NeighborWeights:
    """Average the neighbour weights of one query's draws. The tie of one draw is not reported."""
    if len(parts) == 1:
        return parts[0]
    return _weighted_sum(parts, [1 / len(parts)] * len(parts))._replace(tie=None)


def _averaged_neighbor_weights(
    ensemble: Ensemble, queries: EncodedQueries
) -> list[NeighborWeights]:
    """Give each query's rows by ascending id, with their weights in the whole ensemble."""
    model_weights = []
    by_model = []
    for member in ensemble.members:
        search = member.search(queries)
        model_weights += member.weights
        for params in search.all_params:
            found = neighbor_weights(search.training_set, search.batches, params, queries.n_rows)
            by_model.append(found)
    averaged = [_weighted_sum(of_query, model_weights) for of_query in zip(*by_model, strict=True)]
    vote_share = 1 - ensemble.conformal_scores.smoothing
    return [one._replace(weights=one.weights * vote_share) for one in averaged]


def _mixed_with_local_mean(
    ensemble: Ensemble, draws: EncodedQueries, neighbors: NeighborWeights, share: float
) -> NeighborWeights:
    """Give a `share` of one query's weight to its local mean; see `local_mean_shares`."""
    search = ensemble.members[0].search(draws, LOCAL_VARIANCE_PARAMS)
    params = search.all_params[-1]
    local = neighbor_weights(search.training_set, search.batches, params, draws.n_rows)
    return _weighted_sum([neighbors, _mean_over_draws(local)], [1 - share, share])


def _learned_contributions(
    embedding: LearnedEmbedding, query: Features, rows: Features, columns: list[str]
) -> Floats:
    """Give what each column adds to the p-th power of each row's distance, as (row, column)."""
    result = np.zeros((rows.n_rows, len(columns)))
    positions = {name: position for position, name in enumerate(columns)}
    pairs = zip(embedding.by_column(query), embedding.by_column(rows), strict=True)
    for (name, of_query), (_, of_rows) in pairs:
        powers = (np.abs(of_rows - of_query).astype(np.float64) ** embedding.p).sum(axis=1)
        if name is not None:
            result[:, positions[name]] += powers
            continue
        # The trend's part is shared among the columns, by how much each moves the trend.
        query_terms, row_terms = embedding.trend_terms(query), embedding.trend_terms(rows)
        shifts = np.zeros_like(result)
        for column, terms in row_terms.items():
            shifts[:, positions[column]] = np.abs(terms - query_terms[column]).sum(axis=1)
        result += scaled_to(shifts, powers)
    return result


def _attribute_distances(
    embedding: Embedding, query: Features, rows: Features
) -> tuple[Floats, list[str], Floats]:
    """Give each row's distance from one query, the columns, and what each column adds to it."""
    points, query_point = embedding.transform(rows), embedding.transform(query)
    algorithm = "auto" if sparse.issparse(points) else "brute"
    index = Index(points, embedding.metric, algorithm=algorithm)
    sorted_distances, order = index.search(query_point, rows.n_rows)
    distances = sorted_distances[0][np.argsort(order[0])]

    if isinstance(embedding, LearnedEmbedding):
        names = [name for names in (*rows.sources, rows.offsets) for name in names]
        columns = list(dict.fromkeys(names))
        powers = _learned_contributions(embedding, query, rows, columns)
        return distances, columns, scaled_to(powers, distances)
    if isinstance(embedding, NetworkEmbedding):
        squares = embedding.squared_differences(query, rows)
        return distances, list(squares), scaled_to(np.column_stack([*squares.values()]), distances)
    return distances, *_unweighted_contributions(embedding, rows, query_point, points, distances)


def _unweighted_contributions(
    embedding: IdentityEmbedding,
    rows: Features,
    query_point: CheckedRows,
    points: CheckedRows,
    distances: Floats,
) -> tuple[list[str], Floats]:
    """Give the columns of an unweighted distance, and what each adds to it."""
    number_names, _, vector_names = rows.sources
    offset_names = [name for name, one in rows.offsets.items() for _ in range(one.shape[1])]
    n_fitted = points.shape[1] - len(offset_names)
    if embedding.vector_column is None:
        names = number_names
        parts = contributions(make_space(embedding.metric, None), query_point, points, distances)
    else:
        names = [vector_names[embedding.vector_column]]
        differences = sparse.csr_array(points) - sparse.csr_array(query_point)[[0] * rows.n_rows]
        squares = differences.astype(np.float64) ** 2
        parts = np.column_stack(
            [squares[:, :n_fitted].sum(axis=1), squares[:, n_fitted:].toarray()]
        )
        parts = scaled_to(parts, distances) if offset_names else distances[:, None]
    names = names + offset_names
    columns = list(dict.fromkeys(names))
    return columns, parts @ (np.array(names, object)[:, None] == np.array(columns, object))


def _shared_terms(schema: Schema, query: Features, rows: Features) -> list[list[Any]] | None:
    """Give the terms or sparse columns that each row has in common with one query, if any can."""
    if not any(map(sparse.issparse, query.vectors)):
        return None
    shared: list[list[Any]] = [[] for _ in range(rows.n_rows)]
    _, _, vector_names = rows.sources
    for name, of_query, of_rows in zip(vector_names, query.vectors, rows.vectors, strict=True):
        if not sparse.issparse(of_query) or np.any(query.missing.get(name)):
            continue
        terms = schema.encoding_of(name).vocabulary or range(of_query.shape[1])
        whole = of_query.copy()
        whole.data[[is_fragment(str(terms[column])) for column in whole.indices]] = 0
        whole.eliminate_zeros()
        for row, columns in enumerate(shared_columns(whole, of_rows)):
            shared[row] += [terms[column] for column in columns]
    return shared or None


def _cells(output: Output, rows: FeatureRows) -> dict[str, NDArray[Any]]:
    """Give the values of each kept column. A sparse matrix shows none."""
    if not isinstance(rows, Table):
        return {}
    return {name: rows.column(name).values for name in output.raw_rows.column_names}


def _leading_candidates(neighbors: NeighborWeights) -> tuple[NeighborWeights, int]:
    """Keep the leading rows and any of equal weight, and give the number that lead.

    Among equal weights the nearer row leads, and the distances are not known yet.
    """
    weights = neighbors.weights.round(14)
    ranked = weights[np.argsort(-np.abs(weights))]
    leading = ranked[leading_rows(ranked)]
    return neighbors.take(weights >= leading.min()), len(leading)


def _describe_neighbors(
    output: Output,
    embedding: Embedding,
    draws: Features,
    neighbors: NeighborWeights,
    only_leading: bool,
) -> tuple[NeighborWeights, dict[str, Any]]:
    """Measure one query's neighbours, and sort them by descending weight.

    Also give the fields of its `Explanation` that show the neighbours' cells and columns. The
    cells that were drawn for the query add nothing to a distance.
    """
    schema, raw_rows = output.schema, output.raw_rows
    n_kept = None
    if only_leading:
        neighbors, n_kept = _leading_candidates(neighbors)
    rows = raw_rows.rows(schema, neighbors.ids)
    features = schema.encode(rows)
    query = draws.take([draws.n_rows // 2])
    if draws.n_rows > 1:
        drawn = [name for name, (is_drawn,) in query.missing.items() if is_drawn]
        masks = dict.fromkeys(drawn, np.ones(features.n_rows, bool))
        features = features.with_cells(query.take(np.zeros(features.n_rows, np.intp)), masks)
    distances, columns, by_column = _attribute_distances(embedding, query, features)
    if schema.column_types:  # The user's order of columns, and not that of the features.
        places = {name: place for place, name in enumerate(schema.column_types)}
        by_place = np.argsort([places[name] for name in columns])
        columns, by_column = [columns[at] for at in by_place], by_column[:, by_place]
    ranked = neighbors._replace(distances=distances).heaviest_first().take(slice(n_kept))
    order = np.searchsorted(neighbors.ids, ranked.ids)
    details: dict[str, Any] = {
        "rows": {name: values[order] for name, values in _cells(output, rows).items()},
        "columns": columns,
        "contributions": by_column[order],
    }
    if features.vectors:
        details["shared"] = _shared_terms(schema, query, features.take(order))
    return ranked, details


def _key_columns(output: Output) -> dict[str, str | None]:
    """Name the columns that tell which row is which: an identifier, and a date."""

    def first(wanted: str) -> str | None:
        types = output.schema.column_types
        return next((name for name, (kind, _) in types.items() if kind == wanted), None)

    return {"id_column": first("identifier"), "date_column": output.time_column or first("date")}


def explanations(
    output: Output, queries: Queries, only_leading: bool
) -> Iterator[tuple[int, Explanation]]:
    """Yield each query's position and the explanation of its prediction, in any order.

    With `only_leading`, the other rows are left out, which saves measuring them.
    """
    for positions, ensemble, draws in output.blocks(queries):
        explained = _explain_block(
            output, ensemble, queries.take(positions).rows, draws, only_leading
        )
        yield from zip(positions.tolist(), explained, strict=True)


def _explain_block(
    output: Output, ensemble: Ensemble, rows: FeatureRows, draws: Draws, only_leading: bool
) -> Iterator[Explanation]:
    """Explain queries that are all of one ensemble's case, from their rows and their draws."""
    labels = None
    probabilities = None
    local_mean_shares = np.zeros(rows.shape[0])
    if output.target_scaler is None:
        labels = output.labels
        probabilities = draws.mean(ensemble.probabilities(draws.queries))
        predictions = labels[decide(probabilities, output.class_costs)]
    else:
        estimates = output.estimates(ensemble, draws)
        predictions = estimates.values
        local_mean_shares = estimates.local_mean_shares()
    query_cells = _cells(output, parsed_rows(rows, output.schema))
    all_remoteness = _remoteness(ensemble, draws)
    unfamiliar = _unfamiliar_cells(output, ensemble, draws.given)
    lacks_too_much = _lacks_too_much(output, draws.given)
    by_draw = _averaged_neighbor_weights(ensemble, draws.queries)
    keys = _key_columns(output)
    starts = draws.starts
    masks = draws.given.missing
    missing = {name: masks[name] for name in output.schema.column_types if name in masks}

    for query, prediction in enumerate(predictions.tolist()):
        own = slice(starts[query], starts[query + 1])
        own_draws = draws.queries.take(own)
        neighbors = _mean_over_draws(by_draw[own])
        if share := local_mean_shares[query]:
            neighbors = _mixed_with_local_mean(ensemble, own_draws, neighbors, share)
        neighbors, details = _describe_neighbors(
            output, ensemble.embedding, own_draws.features, neighbors, only_leading
        )
        targets, _ = ensemble.training_set.store.of_ids(neighbors.ids)
        yield build_explanation(
            prediction,
            neighbors,
            targets[:, 0],
            all_remoteness[query],
            labels,
            None if probabilities is None else probabilities[query],
            class_costs=None if labels is None else output.class_costs,
            unfamiliar=[name for name, mask in unfamiliar.items() if mask[query]],
            missing=[name for name, mask in missing.items() if mask[query]],
            lacks_too_much=lacks_too_much[query],
            query={name: values[query] for name, values in query_cells.items()},
            prior_share=ensemble.conformal_scores.smoothing,
            **details,
            **keys,
        )


def _unfamiliar_cells(
    output: Output, ensemble: Ensemble, features: Features
) -> dict[str, NDArray[np.bool_]]:
    """Mark the unfamiliar cells in each important column: those that the distance understates.

    They are a number so extreme that the embedding clips it, an unseen level of a category with few
    levels, and a text with no known word. A missing cell is not unfamiliar.
    """
    masks: dict[str, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(features.n_rows, bool))
    number_names, category_names, vector_names = features.sources
    embeddings = [member.embedding for member in ensemble.members]
    learned = [one for one in embeddings if not isinstance(one, IdentityEmbedding)]
    if learned:
        # New rows are usually later, so a date may lie beyond the learned period by its length.
        is_date = [output.schema.encoding_of(name).is_time for name in number_names]
        margins = (
            np.logical_or(is_date, [name == output.time_column for name in number_names]) * 1.0
        )
        is_clipped = learned[0].basis.is_clipped(features.numbers, margins)  # All have the same.
        for name, mask in zip(number_names, is_clipped, strict=True):
            masks[name] |= mask
    categories = zip(category_names, features.codes.T, features.n_levels, strict=True)
    for name, codes, n_levels in categories:
        masks[name] |= (codes < 0) & (n_levels <= DISTINCT_LEVELS)
    for name, matrix in zip(vector_names, features.vectors, strict=True):
        if sparse.issparse(matrix):
            masks[name] |= np.diff(matrix.indptr) == 0
    for name, is_excused in [*features.has_late_key.items(), *features.missing.items()]:
        masks[name] &= ~is_excused
    weights = output.column_weights
    return {
        name: mask for name, mask in masks.items() if weights.get(name, 0) >= _MIN_IMPORTANT_WEIGHT
    }


def _lacks_too_much(output: Output, features: Features) -> NDArray[np.bool_]:
    """Tell which queries lack nearly all the weight, and more of it than almost any learned row."""
    if not features.missing:
        return np.zeros(features.n_rows, bool)
    lost = missing_weights(features, output.column_weights)
    usual = 0.0 if output.donors is None else np.quantile(output.donors.missing_weights, FAR_OUT)
    return np.asarray((lost >= _MAX_MISSING_WEIGHT) & (lost > usual))


def _remoteness(ensemble: Ensemble, draws: Draws) -> Floats:
    """Give each query's remoteness from the rows that it may find, by the main member."""
    queries = draws.queries
    index = ensemble.training_set.weighted_rows
    points = index.validate(ensemble.embedding.transform(queries.features))
    distances, _ = queries.allowed.filter(index).nearest(points, 1, queries.own_ids)
    nearest = draws.mean(distances[:, 0])
    return remoteness_at(index, nearest, ensemble.conformal_scores.held_out_nn_distances)


def far_out(output: Output, queries: Queries) -> NDArray[np.bool_]:
    """Tell which queries are remote, have an unfamiliar cell, or lack too much."""
    is_far_out = np.zeros(queries.n_rows, bool)
    for positions, ensemble, draws in output.blocks(queries):
        is_remote = _remoteness(ensemble, draws) > FAR_OUT
        unfamiliar = _unfamiliar_cells(output, ensemble, draws.given).values()
        reasons = [is_remote, _lacks_too_much(output, draws.given), *unfamiliar]
        is_far_out[positions] = np.any(reasons, axis=0)
    return is_far_out
