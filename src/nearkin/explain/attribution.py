"""Tracing a prediction back to single rows, and how far out a query lies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin._utils.hashes import content_hashes
from nearkin.algorithms.collector import NO_ROW
from nearkin.estimators.neighbors_mixins import nearest_others
from nearkin.explain.explanation import Tie
from nearkin.index.queries import nearest
from nearkin.index.snapshot import Snapshot
from nearkin.metrics.space import Space
from nearkin.predict.group_totals import NeighborTargets
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import ClassWeights

FAR_OUT = 0.99

_MAX_REFERENCE_ROWS = 2000
_MAX_SHARED = 20


class NeighborWeights(NamedTuple):
    """The rows that count for one query, by ascending id."""

    ids: NDArray[np.int64]
    distances: Floats
    shares: Floats
    tie: Tie | None

    def ranked(self) -> "NeighborWeights":
        """Put the weightiest rows first, and of equals the nearest."""
        order = np.lexsort((self.distances, -np.abs(self.shares).round(14)))
        return NeighborWeights(self.ids[order], self.distances[order], self.shares[order], self.tie)


def _members(memory: TrainingSet, entry: int) -> NDArray[np.int64]:
    groups = memory.voters.groups
    if entry >= 0:
        return np.array([entry])
    if groups is None or ~entry == len(groups.heads):
        return memory.voters.ids()
    return groups.members[groups.starts[~entry] : groups.starts[~entry + 1]]


def _tie(distances: Floats, k: int | None) -> Tie | None:
    if k is None or len(distances) <= k:
        return None
    n_tied = int(np.count_nonzero(distances == distances.max()))
    return Tie(n_tied, k - (len(distances) - n_tied), float(distances.max()))


def traces(
    memory: TrainingSet, ballots: NeighborTargets, factors: ClassWeights, output: int, k: int | None
) -> Iterator[NeighborWeights]:
    """Yield, for each query of a batch, shares that make its mean or its probabilities."""
    for query, count in enumerate(ballots.counts):
        used = np.flatnonzero(ballots.entries[query, :count] != NO_ROW)
        members = [_members(memory, entry) for entry in ballots.entries[query, used]]
        entries = np.repeat(used, list(map(len, members)))
        ids, firsts, places = np.unique(
            np.concatenate([used[:0], *members]), return_index=True, return_inverse=True
        )
        (labels, masses), distances = (
            memory.targets.of_ids(ids),
            ballots.distances[query, entries[firsts]],
        )
        # Rows that are taken back out of a group come both with their share and against it.
        own = ballots.shares[query, entries]
        is_undone = (np.bincount(places, minlength=len(ids)) == 2) & (
            np.bincount(places, own, len(ids)) == 0
        )
        shares = np.bincount(places, own, len(ids)) * masses
        if memory.classes and len(ids):
            classes = labels[:, output].astype(np.intp)
            shares *= np.bincount(classes, shares)[classes] > 0
            shares *= factors.of(classes, query)
        kept = ~is_undone
        yield NeighborWeights(
            ids[kept], distances[kept], shares[kept] / (shares.sum() or 1), _tie(distances[kept], k)
        )


def _reference_distances(voters: Snapshot) -> Floats:
    """Sample how far the distinct rows are from each other: a copy is no sign of closeness."""
    rows, ids = voters.rows(), voters.ids()
    distinct = np.unique(content_hashes(rows), return_index=True)[1]
    if len(distinct) < 2:
        return np.zeros(1)
    if len(distinct) < len(ids):
        voters = voters.restricted(np.sort(ids[distinct]))
    sample = distinct[:: -(-len(distinct) // _MAX_REFERENCE_ROWS)]
    return np.sort(nearest_others(voters, rows[sample], ids[sample], 1)[0][:, 0])


def remoteness(memory: TrainingSet, queries: Any, reference: Floats | None = None) -> Floats:
    """Give the share of fitted rows whose nearest row is nearer than each checked query's.

    The sorted distances of a `reference` may stand in for those of the fitted rows.
    """
    if not memory.voters.n_rows:
        return np.ones(queries.shape[0])
    if reference is None:
        reference = memory.kept("reference", lambda: _reference_distances(memory.voters))
    # The slack keeps rounding from making one step of a grid longer than another.
    distances = nearest(memory.voters, queries, 1)[0][:, 0] * (1 - 1e-6)
    return np.searchsorted(reference, distances) / len(reference)


def scaled_to(parts: Floats, distances: Floats) -> Floats:
    """Scale each row of parts to add up to its distance."""
    totals = parts.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.where(
            parts != 0, parts / np.where(totals != 0, totals, 1) * distances[:, None], 0.0
        )


def contributions(space: Space, query: Any, rows: Any, distances: Floats) -> Any:
    """Give what each column adds to the distance from one query to each row, if that is known."""
    if not sparse.issparse(rows):
        parts = space.parts(np.asarray(query, np.float64), np.asarray(rows, np.float64))
        return None if parts is None else scaled_to(parts, distances)
    lines = []
    for place in range(rows.shape[0]):
        pair = sparse.vstack([query, rows[[place]]], "csr")
        columns = np.union1d(pair.indices, [0])
        parts = space.parts(*pair[:, columns].toarray().astype(np.float64)[:, None])
        if parts is None:
            return None
        lines.append(
            sparse.csr_array(
                (scaled_to(parts, distances[[place]])[0], columns, [0, len(columns)]),
                (1, rows.shape[1]),
            )
        )
    matrix = sparse.vstack(lines or [rows], "csr")
    matrix.eliminate_zeros()
    return matrix


def shared_columns(query: Any, rows: Any) -> list[list[int]]:
    """Give the columns that each sparse row has in common with a query, the weightiest first."""
    products = sparse.csr_array(rows.multiply(query))
    spans = (slice(*products.indptr[row : row + 2]) for row in range(rows.shape[0]))
    return [
        products.indices[span][
            np.argsort(-products.data[span], kind="stable")[:_MAX_SHARED]
        ].tolist()
        for span in spans
    ]
