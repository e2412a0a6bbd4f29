"""Predicting an Auto model's own rows, each from the others.

Leaving a row out of its search is not enough, since its target is also in the target encodings and
the trend. So those are fitted again without the row's fold (cross-fitting), as they are in tuning.
A network embedding has a network for each of its own folds already, and its folds are then used.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats32, Ids, Positions
from nearkin._utils.threads import single_threaded_blas
from nearkin.auto.allowed import EVERY_ROW
from nearkin.auto.attributes import Model, with_ensemble
from nearkin.auto.ensemble import EnsembleMember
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
from nearkin.auto.output import Ensemble, Queries
from nearkin.auto.tuning.folds import MAX_SAMPLE_ROWS
from nearkin.estimators.neighbors.base import with_moved_rows
from nearkin.tables.schema import Features, Schema, as_rows
from nearkin.tables.table import Table

_N_FOLDS = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class _OwnRowsSchema(Schema):
    """A schema for queries that are training rows. A table has their ids as its row numbers."""

    own_ids: Ids  # For a sparse matrix, which is encoded whole.

    def encode(self, rows: Any) -> Features:
        own_ids = rows.columns[0].row_numbers if isinstance(rows, Table) else self.own_ids
        return super().encode(rows)._replace(own_ids=own_ids)


def _refitted(
    embedding: LearnedEmbedding, features: Features, targets: Floats32, masks: Masks
) -> list[SupervisedFeatures]:
    """Fit an embedding's supervised features to each mask's rows, on the categories it used."""
    by_category = np.split(embedding.supervised.ridge_coefficients[1], np.cumsum(features.n_levels))
    is_used = np.array([one.any() for one in by_category[:-1]], bool)
    features = features._replace(codes=features.codes * is_used)
    parts = trend_parts(features, embedding.basis, embedding.basis.transform(features.numbers))
    with single_threaded_blas():
        penalty = choose_penalty(parts, targets, masks)
        return fit_supervised_features(features, parts, targets, masks, penalty)


def _cross_fitted_members(ensemble: Ensemble) -> tuple[Positions, list[list[EnsembleMember]]]:
    """Give each row's fold, and for each fold the members that do not know its targets."""
    ids = ensemble.training_set.index.ids()
    outputs, sample_weight = ensemble.training_set.store.of_ids(ids)
    embeddings = [member.embedding for member in ensemble.members]
    learned = not all(isinstance(one, IdentityEmbedding) for one in embeddings)
    # After editing or condensing, the rows that remain are too few to fit the features again.
    if not learned or len(ensemble.dropped_fingerprints) or np.count_nonzero(sample_weight) < 2:
        return np.zeros(len(ids), np.intp), [ensemble.members]

    features = ensemble.schema.encode(ensemble.raw_rows.rows(ensemble.schema))
    scaler = ensemble.target_scaler
    targets = outputs[:, 0] if scaler is None else scaler.standardize(outputs[:, 0])
    order = np.lexsort((targets, features.hashes()))  # So that row order decides nothing.
    order = np.random.default_rng(0).permutation(order)
    sample = order[sample_weight[order] > 0][:MAX_SAMPLE_ROWS]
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
    fits: dict[bytes, list[SupervisedFeatures]] = {}  # Members that shared a fit share these too.
    all_members = [list(ensemble.members) for _ in masks]
    for position, member in enumerate(ensemble.members):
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
    return folds, all_members


class CrossFitted:
    """An Auto model's members for each fold. It holds an index of all the rows for each."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._ids = ensemble.training_set.index.ids()
        self._outputs = ensemble.outputs
        folds, self._members = zip(*map(_cross_fitted_members, self._outputs), strict=True)
        self._folds = np.column_stack(folds)  # (row, output)

    def ensembles(
        self, queries: Queries, ids: Ids
    ) -> Iterator[tuple[Positions, Ensemble, Queries]]:
        """For queries that are the rows of `ids`, yield positions, an ensemble and its queries.

        Each of its answers leaves the row itself out.
        """
        rows = queries.rows
        if isinstance(rows, Table):
            rows = replace(rows, columns=[replace(one, row_numbers=ids) for one in rows.columns])
        folds = self._folds[np.searchsorted(self._ids, ids)]
        for own_folds in np.unique(folds, axis=0):
            positions = np.flatnonzero((folds == own_folds).all(axis=1))
            ensemble = Ensemble.joined(
                _leaving_out(output, members[fold], ids[positions])
                for output, members, fold in zip(
                    self._outputs, self._members, own_folds, strict=True
                )
            )
            yield positions, ensemble, Queries(rows, queries.allowed).take(positions)

    def fold_models(self, model: Model) -> Iterator[tuple[Ids, Model]]:
        """Yield the ids of each fold, and a copy of the model whose distances have not seen them.

        The copy still holds those rows. It has the first output only.
        """
        for fold, members in enumerate(self._members[0]):
            ensemble = replace(self._outputs[0], members=members, further_outputs=())
            yield self._ids[self._folds[:, 0] == fold], with_ensemble(model, ensemble)

    def models(self, model: Model, X: Any, ids: Ids) -> Iterator[tuple[Positions, Model, Any]]:
        """Do what `ensembles` does, with a copy of the model for each ensemble."""
        rows = self._outputs[0].schema.align_columns(as_rows(X), type(model).__name__)
        for positions, ensemble, queries in self.ensembles(Queries(rows, EVERY_ROW), ids):
            yield positions, with_ensemble(model, ensemble), queries.rows


def _leaving_out(ensemble: Ensemble, members: list[EnsembleMember], ids: Ids) -> Ensemble:
    schema = {field.name: getattr(ensemble.schema, field.name) for field in fields(Schema)}
    return replace(
        ensemble, schema=_OwnRowsSchema(**schema, own_ids=ids), members=members, further_outputs=()
    )
