"""Telling which queries are far out: remote from the training rows, or with an unfamiliar cell."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin.auto.allowed import Allowed, nearest_rows
from nearkin.auto.metric.embedding import DISTINCT_LEVELS, IdentityEmbedding
from nearkin.auto.output import Ensemble, Queries
from nearkin.explain.novelty import FAR_OUT, remoteness_at
from nearkin.tables.schema import Features

_MIN_IMPORTANT_WEIGHT = 0.05


def unfamiliar_cells(ensemble: Ensemble, features: Features) -> dict[str, NDArray[np.bool_]]:
    """Mark, in each important column, the values whose novelty the distance does not show.

    Those are a number that the embedding clips, an unseen level of a category with few levels,
    and a text with no known term.
    """
    masks: dict[str, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(features.n_rows, bool))
    number_names, category_names, vector_names = features.sources
    embeddings = [member.embedding for member in ensemble.members]
    learned = [one for one in embeddings if not isinstance(one, IdentityEmbedding)]
    if learned:
        # New rows are expected to be later, so a date may be off by as long as was learned.
        types = ensemble.schema.column_types
        margins = np.array(
            [name in types and types[name].kind == "date" for name in number_names], float
        )
        is_clipped = learned[0].basis.is_clipped(features.numbers, margins)  # They share one basis.
        for name, mask in zip(number_names, is_clipped, strict=True):
            masks[name] |= mask
    categories = zip(category_names, features.codes.T, features.n_levels, strict=True)
    for name, codes, n_levels in categories:
        masks[name] |= (codes < 0) & (n_levels <= DISTINCT_LEVELS)
    for name, matrix in zip(vector_names, features.vectors, strict=True):
        if sparse.issparse(matrix):
            masks[name] |= np.diff(matrix.indptr) == 0
    for name in masks.keys() & features.has_late_key.keys():
        masks[name] &= ~features.has_late_key[name]
    weights = ensemble.column_weights
    return {name: mask for name, mask in masks.items() if weights[name] >= _MIN_IMPORTANT_WEIGHT}


def ensemble_remoteness(ensemble: Ensemble, features: Features, allowed: Allowed) -> Floats:
    """Give each query's remoteness from the rows that it may find, by the first member."""
    index = ensemble.training_set.weighted_rows
    queries = index.validate(ensemble.members[0].embedding.transform(features))
    distances, _ = nearest_rows(index, queries, 1, allowed, features.own_ids)
    return remoteness_at(index, distances[:, 0], ensemble.conformal_scores.held_out_nn_distances)


def far_out(ensemble: Ensemble, queries: Queries) -> NDArray[np.bool_]:
    """Tell which queries are remote or have an unfamiliar cell."""
    is_far_out = np.zeros(queries.n_rows, bool)
    for positions, own, own_queries in ensemble.by_case(queries):
        for block, features, allowed in own.encoded_blocks(own_queries):
            is_remote = ensemble_remoteness(own, features, allowed) > FAR_OUT
            unfamiliar = unfamiliar_cells(own, features)
            is_far_out[positions[block]] = np.any([is_remote, *unfamiliar.values()], axis=0)
    return is_far_out
