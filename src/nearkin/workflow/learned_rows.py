"""Recognising the rows of a file that a model has learned, by their fingerprints (hashes)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Ids, Positions, TableLike
from nearkin._utils.hashes import mix_bits
from nearkin._utils.threads import blocks, cached_property
from nearkin.auto import (
    AutoModel,
    LeaveOneOut,
    fitted_state,
    schema_of,
)
from nearkin.estimators.neighbors.base import OwnRows, training_set_of
from nearkin.estimators.protocols import training_data_of
from nearkin.metrics.space import Space
from nearkin.model_selection.evaluation.prefit import Fingerprints, is_chance_overlap
from nearkin.tables.schema import Features, Schema, canonical_csr
from nearkin.tables.table import normalize_text
from nearkin.workflow.saved_models import best_estimator_of

NOT_LEARNED = -1

_BLOCK_VALUES = 1 << 22  # Of the model's rows, that are copied at once to be hashed.


def _table_fingerprints(schema: Schema, rows: Any) -> Fingerprints:
    """Give `Features.fingerprints`, but hash texts and unseen levels rather than encode them.

    An encoding could make different texts equal, and a sentence encoder would be slow on all the
    training rows.
    """
    others = {name: one for name, one in schema.encodings.items() if not one.is_text}
    hashes = replace(schema, encodings=others, late_columns=()).encode(rows).fingerprints()
    for name in schema.column_types:
        column, encoding = rows.column(name), schema.encoding_of(name)
        if encoding.is_text:
            keys = list(map(normalize_text, column.cells[0]))
        elif encoding.vocabulary or encoding.order or name in schema.late_encodings:
            keys = list(map("".join, encoding.unseen_keys(column)))
        else:
            continue
        of_cells = np.array(list(map(hash, keys)), np.int64).view(np.uint64)
        hashes = mix_bits(hashes + of_cells[column.cells[1]])
    return hashes


def _matrix_fingerprints(space: Space, rows: CheckedRows) -> Fingerprints:
    """Give `Features.fingerprints` of a `KNeighbors*` estimator's checked rows."""
    no_columns: NDArray[Any] = np.empty((rows.shape[0], 0))
    if sparse.issparse(rows):
        vectors = [canonical_csr(rows).astype(np.float32)]
        return Features(no_columns, no_columns, vectors, [], ()).fingerprints()
    numbers = np.where(np.isnan(rows), np.nan, rows.astype(np.float64) + 0.0)  # One NaN, one 0.
    return Features(space.for_fingerprints(numbers), no_columns, [], [], ()).fingerprints()


class LearnedRows:
    """The ids of a model's rows, sorted by fingerprint.

    Threads may share it. Only `_leave_one_out` is set later, to the same value by any thread.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        if isinstance(model, AutoModel):
            schema, ids = schema_of(model), model.ids_
            rows = training_data_of(model).rows
            parts = [_table_fingerprints(schema, rows)] if len(ids) else []
        else:
            index = training_set_of(model).index
            ids = index.ids()
            size = max(1, _BLOCK_VALUES // index.n_features) if not index.is_sparse else len(ids)
            parts = [
                _matrix_fingerprints(index.space, index.rows_of(ids[block]))
                for block in blocks(len(ids), max(size, 1))
            ]
        fingerprints = np.concatenate([np.empty(0, np.uint64), *parts])
        order = np.argsort(fingerprints, kind="stable")
        self.fingerprints = fingerprints[order]
        self.ids = ids[order]

    def fingerprints_of(self, X: TableLike) -> Fingerprints:
        """Hash queries as the model's rows were hashed."""
        model = self._model
        if isinstance(model, AutoModel):
            schema = schema_of(model)
            return _table_fingerprints(schema, schema.align_columns(X, type(model).__name__))
        index = training_set_of(model).index
        return _matrix_fingerprints(index.space, index.validate(X, "X", type(model).__name__))

    @cached_property
    def _leave_one_out(self) -> LeaveOneOut:
        return LeaveOneOut(self._model)

    def leaving_out(self, X: TableLike, ids: Ids) -> Iterator[tuple[Positions, Any, Any]]:
        """Split the learned rows `X` into parts that can each be predicted without their `ids`.

        Yield each part's positions in `X`, the model that predicts it, and the queries for that
        model.
        """
        if isinstance(self._model, AutoModel):
            yield from self._leave_one_out.models(X, ids)
        else:
            yield np.arange(len(ids)), self._model, OwnRows(ids)


@lru_cache(maxsize=1)  # The files of a folder are predicted one by one, with the same model.
def _cached_rows(model: Any, fitted: object) -> LearnedRows:
    return LearnedRows(model)


def learned_rows(model: Any) -> LearnedRows:
    """Give the rows of an Auto model, a `KNeighbors*` estimator, or a CV estimator's best one."""
    model = best_estimator_of(model)
    fitted = fitted_state(model) if isinstance(model, AutoModel) else training_set_of(model)
    return _cached_rows(model, fitted)  # An edit replaces `fitted`, and so misses the cache.


class LearnedRowFinder:
    """Matches the rows of one file with a model's, a chunk at a time. It belongs to one call.

    Each of the model's rows is matched once. So if the file repeats a row more often than the model
    has it, the extra copies count as new rows.
    """

    def __init__(self, learned: LearnedRows) -> None:
        self._learned = learned
        # How many of each run of equal fingerprints are matched, stored at the run's start.
        self._n_taken = np.zeros(len(learned.ids) + 1, np.int64)
        self._sample: list[Fingerprints] = []  # The file's first rows, for `matches_by_chance`.
        self.n_rows = 0
        self.n_matched = 0

    def ids_of(self, X: TableLike) -> Ids:
        """Give the id of each of the file's next rows, or `NOT_LEARNED`."""
        known = self._learned.fingerprints
        given = self._learned.fingerprints_of(X)
        if self.n_rows <= len(known):
            self._sample.append(given[: len(known) + 1 - self.n_rows])
        order = np.argsort(given, kind="stable")
        ordered = given[order]
        firsts, stops = np.searchsorted(known, ordered), np.searchsorted(known, ordered, "right")
        n_earlier = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
        slots = firsts + self._n_taken[firsts] + n_earlier
        is_matched = slots < stops
        np.add.at(self._n_taken, firsts[is_matched], 1)
        ids = np.full(len(given), NOT_LEARNED, np.int64)
        ids[order[is_matched]] = self._learned.ids[slots[is_matched]]
        self.n_rows += len(given)
        self.n_matched += int(is_matched.sum())
        return ids

    def matches_by_chance(self) -> bool:
        """Tell whether the matches could be chance, as in a table with few distinct rows."""
        known, given = self._learned.fingerprints, np.concatenate(self._sample)
        if self.n_matched == len(known):
            return False
        return is_chance_overlap(known, given, float(np.isin(given, known).mean()))
