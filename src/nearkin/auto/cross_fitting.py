"""Predicting an Auto model's own rows, each from the others.

Leaving a row out of its search is not enough, since its target is also in the target encodings and
the trend. So those are fitted again without the row's fold (cross-fitting), as they are in tuning.
A network embedding has a network for each of its own folds already, and its folds are then used.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nearkin._utils.arrays import Floats32, Ids, Positions
from nearkin._utils.threads import single_threaded_blas
from nearkin.auto.ensemble import Queries
from nearkin.auto.metric.embedding import Embedding, IdentityEmbedding, LearnedEmbedding
from nearkin.auto.metric.learn import target_matrix
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.metric.supervised import (
    Masks,
    SupervisedFeatures,
    choose_penalty,
    fit_supervised_features,
    trend_parts,
)
from nearkin.auto.output import Output
from nearkin.auto.tuning.folds import sample_size
from nearkin.estimators.neighbors.base import with_moved_rows
from nearkin.tables.schema import Features

_N_FOLDS = 5  # Each copy learns its features from four fifths of the rows, and costs an index.


def _refitted(
    embedding: LearnedEmbedding, features: Features, targets: Floats32, masks: Masks
) -> list[SupervisedFeatures]:
    """Fit an embedding's supervised features again, to the rows of each mask.

    A category that the embedding does not use, such as the group column, stays unused.
    """
    by_category = np.split(embedding.supervised.ridge_coefficients[1], np.cumsum(features.n_levels))
    is_used = np.array([one.any() for one in by_category[:-1]], bool)
    features = features._replace(codes=features.codes * is_used)
    parts = trend_parts(features, embedding.basis, embedding.basis.transform(features.numbers))
    with single_threaded_blas():
        penalty = choose_penalty(parts, targets, masks)
        return fit_supervised_features(features, parts, targets, masks, penalty)


def _cross_fit(output: Output) -> tuple[Positions, list[Output]]:
    """Give each row's fold, and for each fold an output that was fitted without its targets."""
    ids = output.training_set.index.ids()
    columns, _ = output.training_set.store.of_ids(ids)
    is_trusted = np.isin(ids, output.trusted_ids())
    embeddings = [member.embedding for member in output.members]
    learned = not all(isinstance(one, IdentityEmbedding) for one in embeddings)
    # After editing or condensing, the rows that remain are too few to fit the features again.
    if not learned or len(output.dropped_fingerprints) or np.count_nonzero(is_trusted) < 2:
        return np.zeros(len(ids), np.intp), [output]

    features = output.schema.encode(output.raw_rows.rows(output.schema))
    scaler = output.target_scaler
    targets = columns[:, 0] if scaler is None else scaler.bounded_scores(columns[:, 0])
    order = np.lexsort((targets, features.hashes()))  # So that row order decides nothing.
    order = np.random.default_rng(0).permutation(order)
    sample = order[is_trusted[order]][: sample_size(features)]
    network = next((one for one in embeddings if isinstance(one, NetworkEmbedding)), None)
    n_folds = _N_FOLDS if network is None else len(network.networks.tables)
    folds = np.zeros(len(ids), np.intp)
    folds[order] = np.arange(len(order)) % n_folds
    folds[sample] = np.arange(len(sample)) % n_folds
    if network is not None:
        own_folds = network.folds_of(ids)
        folds = np.where(own_folds < 0, folds, own_folds)
    masks = folds[sample] != np.arange(n_folds)[:, None]

    sampled = features.take(sample)
    matrix = target_matrix(targets[sample], scaler is not None)
    # Members whose features came from one fit share the refits too.
    fits: dict[bytes, list[SupervisedFeatures]] = {}
    all_members = [list(output.members) for _ in masks]
    for position, member in enumerate(output.members):
        own = member.embedding
        by_fold: list[Embedding]
        if isinstance(own, NetworkEmbedding):
            by_fold = list(map(own.without_fold, range(n_folds)))
        elif isinstance(own, LearnedEmbedding):
            key = b"".join(one.tobytes() for one in own.supervised.ridge_coefficients)
            if key not in fits:
                fits[key] = _refitted(own, sampled, matrix, masks)
            by_fold = [own._replace(supervised=supervised) for supervised in fits[key]]
        else:
            continue
        for members, embedding in zip(all_members, by_fold, strict=True):
            model = with_moved_rows(member.model, embedding.transform(features))
            members[position] = member._replace(embedding=embedding, model=model)
    return folds, list(map(output.with_members, all_members))


class CrossFitted:
    """A copy of each output for each fold of the rows, whose distances have not seen that fold.

    Every copy still holds all the rows, in indexes of its own. The object is immutable.
    """

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._ids = outputs[0].training_set.index.ids()
        folds, self._copies = zip(*map(_cross_fit, outputs), strict=True)
        self._folds = np.column_stack(folds)  # (row, output)

    def by_fold(self, queries: Queries) -> Iterator[tuple[Positions, list[Output], Queries]]:
        """Split queries that have `own_ids`. Yield positions, their outputs, and their queries."""
        assert queries.own_ids is not None
        folds = self._folds[np.searchsorted(self._ids, queries.own_ids)]
        for own_folds in np.unique(folds, axis=0):
            positions = np.flatnonzero((folds == own_folds).all(axis=1))
            outputs = [copies[fold] for copies, fold in zip(self._copies, own_folds, strict=True)]
            yield positions, outputs, queries.take(positions)

    def first_output(self) -> Iterator[tuple[Ids, Output]]:
        """Yield the ids of each fold of the first output, with that fold's copy."""
        for fold, output in enumerate(self._copies[0]):
            yield self._ids[self._folds[:, 0] == fold], output
