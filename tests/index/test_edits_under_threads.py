"""Filtered searches on several threads, during edits, equal the oracle's on one version."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import oracle
import pytest
from scipy import sparse

import nearkin as nk

N_ROWS, N_EDITS, N_THREADS, K, RADIUS = 600, 40, 3, 4, 1.5
N_KEPT = 200  # The first rows are never removed, so their ids can always be asked for.
RNG = np.random.default_rng(0)
QUERIES = RNG.integers(0, 6, (20, 3)).astype(float)
QUERY_TAGS = np.arange(20) % 3
MASK = RNG.random(N_ROWS) < 0.4
MASKS = RNG.random((20, N_ROWS)) < np.linspace(0.2, 0.9, 20)[:, None]


class Version(NamedTuple):
    """What the index holds between two edits, in the order of first addition."""

    rows: np.ndarray
    ids: np.ndarray
    tags: np.ndarray


def history(make_ids, adds_rows):
    """Give every version, and the edit that leads to each but the first."""
    rng = np.random.default_rng(1)

    def near_queries():  # So that an edit changes the answers.
        return QUERIES[rng.choice(20, 6)] + rng.integers(0, 2, (6, 3)) / 4

    rows = rng.integers(0, 24, (N_ROWS, 3)) / 4
    versions, edits = [Version(rows, make_ids(0, N_ROWS), np.arange(N_ROWS) % 3)], []
    for step in range(N_EDITS):
        rows, ids, tags = versions[-1]
        if step % 3 == 0 and adds_rows:
            new = Version(near_queries(), make_ids(N_ROWS + 6 * step, 6), np.arange(6) % 3)
            edits.append(("add", {"rows": new.rows, "ids": new.ids, "tags": new.tags}))
            versions.append(Version(*map(np.concatenate, zip(versions[-1], new, strict=True))))
        elif step % 3 == 1:
            gone = N_KEPT + rng.choice(len(ids) - N_KEPT, 15, replace=False)
            edits.append(("remove", {"ids": ids[gone]}))
            versions.append(Version(*(np.delete(one, gone, 0) for one in versions[-1])))
        else:
            at, rows = rng.choice(len(ids), 6, replace=False), rows.copy()
            rows[at] = near_queries()
            edits.append(("update", {"ids": ids[at], "rows": rows[at]}))
            versions.append(Version(rows, ids, tags))
    return versions, edits


def equals_oracle(found, version, is_allowed, queries, by_radius):
    matrix = np.where(is_allowed(version), oracle.distances(queries, version.rows), np.inf)
    distances, ids = oracle.nearest(matrix, len(version.ids), version.ids)
    counts = (distances <= RADIUS).sum(axis=1) if by_radius else [K] * len(queries)
    return all(
        np.array_equal(found[0][query], distances[query, :count])
        and np.array_equal(found[1][query], ids[query, :count])
        for query, count in enumerate(counts)
    )


def run(index, versions, edits, calls):
    """Edit on this thread while others make the calls, and then check every answer."""
    n_edited, is_done, has_searched = 0, False, threading.Semaphore(0)

    def search(offset):
        answers = []
        while not is_done:
            queries, arguments, is_allowed = calls[(offset + len(answers)) % len(calls)]
            by_radius = len(answers) // len(calls) % 4 == 3
            first = n_edited
            try:
                if by_radius:
                    found = index.within(queries, RADIUS, **arguments)
                else:
                    found = index.search(queries, K, **arguments)
            finally:
                has_searched.release()
            # One more edit than has been counted may be complete.
            answers.append((versions[first : n_edited + 2], found, is_allowed, queries, by_radius))
        return answers

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(N_THREADS) as pool:
        try:
            searches = [pool.submit(search, offset) for offset in range(N_THREADS)]
            for method, arguments in edits:
                for _ in range(3 * len(calls)):  # Enough for filters to get copies of their rows.
                    while not has_searched.acquire(timeout=0.1):
                        assert not any(one.done() and one.result() for one in searches)
                getattr(index, method)(**arguments)
                n_edited += 1
        finally:
            is_done = True
            sys.setswitchinterval(interval)
    answers = [answer for one in searches for answer in one.result()]
    assert len(answers) >= 3 * len(calls) * len(edits)
    for candidates, found, *call in answers:
        assert any(equals_oracle(found, version, *call) for version in candidates)


@pytest.mark.parametrize("dtype", [np.int64, str])
def test_own_ids_and_tags(dtype):
    def make_ids(start, count):
        ids = (10**6 - 7 * np.arange(start, start + count)).astype(dtype)
        return ids.astype(object) if dtype is str else ids

    versions, edits = history(make_ids, adds_rows=True)
    first = versions[0]
    kept = first.ids[:N_KEPT:2].tolist()

    def is_kept(version):
        return (np.arange(len(version.ids)) < N_KEPT) & (np.arange(len(version.ids)) % 2 == 0)

    calls = [
        (QUERIES[:1], {"tags": 1}, lambda version: version.tags == 1),
        (QUERIES, {"tags": QUERY_TAGS}, lambda version: version.tags == QUERY_TAGS[:, None]),
        (QUERIES[:1], {"allow": kept}, is_kept),
        (QUERIES, {"allow": kept, "tags": 2}, lambda one: is_kept(one) & (one.tags == 2)),
        (QUERIES[:1], {}, lambda version: True),
    ]
    index = nk.Index(first.rows, ids=first.ids, tags=first.tags)
    run(index, versions, edits, calls)
    np.testing.assert_array_equal(index.get(versions[-1].ids), versions[-1].rows)


def test_masks_and_matrices():
    # An added row would change the length that a mask must have.
    versions, edits = history(lambda start, count: start + np.arange(count), adds_rows=False)
    calls = [
        (QUERIES[:1], {"allow": MASK}, lambda version: MASK[version.ids]),
        (QUERIES, {"allow": np.flatnonzero(MASK)}, lambda version: MASK[version.ids]),
        (QUERIES, {"allow": MASKS}, lambda version: MASKS[:, version.ids]),
        (QUERIES, {"allow": sparse.csr_array([MASK] * 20)}, lambda version: MASK[version.ids]),
    ]
    run(nk.Index(versions[0].rows), versions, edits, calls)
