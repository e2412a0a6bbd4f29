"""Explanations of a blend, in the user's own cells. Distances are those of its first member."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.metric.embedding import DISTINCT_LEVELS, Embedding, LearnedEmbedding
from nearkin.auto.raw_rows import RawRows
from nearkin.explain.attribution import contributions, scaled_to, shared_columns
from nearkin.explain.build import build_explanation
from nearkin.explain.explanation import Explanations
from nearkin.explain.neighbor_weights import NeighborWeights, neighbor_weights
from nearkin.explain.novelty import FAR_OUT, remoteness
from nearkin.index.index import Index
from nearkin.metrics import make_space
from nearkin.tables.schema import Features
from nearkin.tables.table import Table

_IMPORTANT = 0.05  # A column's weight.


def unfamiliar_cells(blend: Ensemble, features: Features) -> dict[str, NDArray[np.bool_]]:
    """Mark the values of important columns that a learned distance cannot tell are far off."""
    marks: dict[str, Any] = defaultdict(bool)
    numbers, categories, blocks = features.sources
    for embedding in [
        member.embedding
        for member in blend.members
        if isinstance(member.embedding, LearnedEmbedding)
    ][:1]:
        for name, beyond in zip(numbers, embedding.ramps.beyond(features.numbers), strict=True):
            marks[name] |= beyond
    for name, codes, n_levels in zip(categories, features.codes.T, features.n_levels, strict=True):
        marks[name] |= (codes < 0) & (n_levels <= DISTINCT_LEVELS)
    for name, block in zip(blocks, features.vectors, strict=True):
        marks[name] |= (
            np.diff(block.indptr) == 0 if sparse.issparse(block) else np.zeros(len(block), bool)
        )
    return {name: own for name, own in marks.items() if blend.column_weights[name] >= _IMPORTANT}


def remoteness_of(blend: Ensemble, features: Features) -> Floats:
    """Give the share of fitted rows that are nearer to their nearest row than each query is."""
    queries = blend.training_set.index.validate(blend.members[0].embedding.coordinates(features))
    return remoteness(blend.training_set.weighted_rows, queries, blend.conformal_scores.isolations)


def far_out(blend: Ensemble, rows: Any) -> NDArray[np.bool_]:
    """Tell which conformed rows are remote or unfamiliar."""
    marks = np.zeros(rows.shape[0], bool)
    for block, features in blend.blocks(rows):
        marks[block] = np.any(
            [remoteness_of(blend, features) > FAR_OUT, *unfamiliar_cells(blend, features).values()],
            axis=0,
        )
    return marks


def _blended_traces(blend: Ensemble, features: Features) -> list[NeighborWeights]:
    weighed = []
    for member in blend.members:
        search = member.search(features)
        for share, params in zip(member.shares, search.all_params, strict=True):
            found = neighbor_weights(search.training_set, search.batches, params, features.n_rows)
            weighed.append((share, found))
    blended = []
    for query in range(features.n_rows):
        ids, places = np.unique(
            np.concatenate([found[query].ids for _, found in weighed]), return_inverse=True
        )
        shares: Any = np.bincount(
            places, np.concatenate([share * found[query].weights for share, found in weighed])
        )
        tie = weighed[0][1][query].tie
        blended.append(
            NeighborWeights(
                ids, np.zeros(len(ids)), shares * (1 - blend.conformal_scores.smoothing), tie
            )
        )
    return blended


def _learned_parts(
    embedding: LearnedEmbedding, query: Features, rows: Features, columns: list[str]
) -> Floats:
    parts, places = (
        np.zeros((rows.n_rows, len(columns))),
        {name: at for at, name in enumerate(columns)},
    )
    for (name, own), (_, others) in zip(
        embedding.pieces(query), embedding.pieces(rows), strict=True
    ):
        gaps = (np.abs(others - own).astype(np.float64) ** embedding.p).sum(axis=1)
        if name is not None:
            parts[:, places[name]] += gaps
            continue
        # The trend's part goes to the columns, by how much each moves the trend.
        asked, terms = embedding.trend_terms(query), embedding.trend_terms(rows)
        moves = np.column_stack(
            [np.abs(terms[column] - asked[column]).sum(axis=1) for column in columns]
        )
        parts += scaled_to(moves.astype(np.float64), gaps)
    return parts


def _distances(
    embedding: Embedding, query: Features, rows: Features
) -> tuple[Floats, list[str], Floats]:
    """Give each row's distance, the columns, and what each of those adds."""
    points, target = embedding.coordinates(rows), embedding.coordinates(query)
    index = Index(
        points, embedding.metric, algorithm="auto" if sparse.issparse(points) else "brute"
    )
    ordered, order = index.search(target, rows.n_rows)
    distances, columns = (
        ordered[0][np.argsort(order[0])],
        list(dict.fromkeys(name for names in rows.sources for name in names)),
    )
    if isinstance(embedding, LearnedEmbedding):
        return (
            distances,
            columns,
            scaled_to(_learned_parts(embedding, query, rows, columns), distances),
        )
    if embedding.block is not None:
        return distances, [rows.sources[2][embedding.block]], distances[:, None]
    return (
        distances,
        rows.sources[0],
        contributions(make_space(embedding.metric, None), target, points, distances),
    )


def _shared_words(blend: Ensemble, query: Features, rows: Features) -> list[list[Any]] | None:
    found = []
    for name, own, others in zip(rows.sources[2], query.vectors, rows.vectors, strict=True):
        if sparse.issparse(own):
            terms = getattr(blend.schema.encodings.get(name), "terms", range(own.shape[1]))
            found.append([[terms[at] for at in columns] for columns in shared_columns(own, others)])
    return [
        [word for words in by_column for word in words] for by_column in zip(*found, strict=True)
    ] or None


def _cells(blend: Ensemble, rows: Any) -> dict[str, NDArray[Any]]:
    return (
        {name: rows.column(name).values for name in blend.raw_rows.names}
        if isinstance(rows, Table)
        else {}
    )


def explain_ensemble(blend: Ensemble, rows: Any) -> Explanations:
    """Explain the predictions for conformed rows."""
    explanations, schema, training_set = Explanations(), blend.schema, blend.training_set
    if not rows.shape[0]:
        return explanations
    features, classes = (
        schema.encode(rows),
        None if blend.amounts else training_set.classes[0].labels,
    )
    answers = (
        blend.means(rows)[0]
        if blend.amounts
        else np.vstack([part for _, part in blend.probabilities(rows)])
    )
    asked = _cells(
        blend, RawRows.of(schema).added(np.arange(rows.shape[0]), rows, schema).rows(schema)
    )
    remote, unfamiliar = remoteness_of(blend, features), unfamiliar_cells(blend, features)
    for query, trace in enumerate(_blended_traces(blend, features)):
        own, ids = features.take([query]), trace.ids
        near = schema.encode(blend.raw_rows.rows(schema, ids))
        distances, columns, parts = _distances(blend.members[0].embedding, own, near)
        trace = trace._replace(distances=distances).heaviest_first()
        learned, targets = (
            blend.raw_rows.rows(schema, trace.ids),
            training_set.store.of_ids(trace.ids)[0][:, 0],
        )
        order = np.searchsorted(ids, trace.ids)
        strange = [name for name, marks in unfamiliar.items() if marks[query]]
        explanations.append(
            build_explanation(
                float(answers[query])
                if classes is None
                else classes.tolist()[answers[query].argmax()],
                trace,
                targets,
                remote[query],
                classes,
                None if classes is None else answers[query],
                strange,
                query={name: values[query] for name, values in asked.items()},
                rows=_cells(blend, learned),
                columns=columns,
                contributions=parts[order],
                shared=_shared_words(blend, own, near.take(order)) if features.vectors else None,
                prior_share=blend.conformal_scores.smoothing,
            )
        )
    return explanations
