"""An index that is edited between its searches, as in a service.

Each step adds a row under an id of our own, and asks one query. Every second step, or every step
where the rows are to be replaced, also removes the oldest row.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

import nearkin as nk
from benchmarks.support.data import load
from benchmarks.support.harness import K, race, report, timed

RECALL = 0.95
_FIRST_ID = 10**6
_CHECK_PERIOD, _CHECKED_QUERIES = 5000, 500


class Service(NamedTuple):
    add: Callable[[np.ndarray, int], Any]  # From one row, as a matrix, and its id.
    remove: Callable[[int], Any]
    search: Callable[[np.ndarray], np.ndarray]  # From one query to ids.


def _nearkin(index: nk.Index) -> Service:
    return Service(
        lambda row, key: index.add(row, ids=key), index.remove, lambda one: index.search(one, K)[1]
    )


def _hnswlib(rows: np.ndarray, capacity: int) -> Service:
    import hnswlib

    index = hnswlib.Index("cosine", rows.shape[1])
    index.init_index(capacity, M=16, ef_construction=100)
    if len(rows):
        index.add_items(rows, _ids(len(rows)))
    index.set_ef(30)
    index.set_num_threads(1)
    return Service(index.add_items, index.mark_deleted, lambda one: index.knn_query(one, K)[0])


def _usearch(rows: np.ndarray, capacity: int) -> Service:
    from usearch.index import Index

    settings = {"connectivity": 16, "expansion_add": 100, "expansion_search": 30}
    index = Index(ndim=rows.shape[1], metric="cos", dtype="f32", **settings)
    index.add(_ids(len(rows)), rows)
    return Service(
        lambda row, key: index.add(key, row[0], threads=1),
        index.remove,
        lambda one: index.search(one[0], K, threads=1).keys,
    )


def _faiss(rows: np.ndarray, capacity: int) -> Service:
    """Its HNSW cannot remove a row, so this is its IVF index."""
    import faiss

    index = faiss.index_factory(rows.shape[1], "IVF256,SQ8", faiss.METRIC_INNER_PRODUCT)
    index.train(rows[:20_000])
    index.set_direct_map_type(faiss.DirectMap.Hashtable)
    index.add_with_ids(rows, _ids(len(rows)))
    index.nprobe = 40
    return Service(
        lambda row, key: index.add_with_ids(row, np.array([key])),
        lambda key: index.remove_ids(np.array([key])),
        lambda one: index.search(one, K)[1],
    )


def _ids(count: int, first: int = 0) -> np.ndarray:
    return _FIRST_ID + np.arange(first, first + count)


class Run(NamedTuple):
    edits: np.ndarray  # The seconds of each add and each removal.
    searches: np.ndarray
    recalls: list[float]  # Of the last queries before each check.
    live: slice  # Of the stream, taken round and round.
    resident: list[int]  # The process's bytes at each check.

    def __str__(self) -> str:
        edit, search = (1e6 * part.sum() / len(self.searches) for part in self[:2])
        recall = f", recall {np.mean(self.recalls):.3f}, least {min(self.recalls):.3f}"
        return f"edits {edit:.3g} µs a step, search {search:.3g} µs{recall}"


def _run(
    service: Service,
    stream: np.ndarray,
    queries: np.ndarray,
    n_built: int,
    n_steps: int,
    steps_per_removal: int = 2,
) -> Run:
    """Take the steps on a service that holds the first rows of the stream."""
    add, remove, search = service
    clock, oldest = time.perf_counter, 0
    edits, searches, found, recalls, resident = [], [], [], [], []
    for step in range(n_steps):
        newest = n_built + step
        row, query = stream[newest % len(stream)][None], queries[step % len(queries)][None]
        start = clock()
        add(row, _FIRST_ID + newest)
        edits.append(clock() - start)
        if step % steps_per_removal == steps_per_removal - 1:
            start = clock()
            remove(_FIRST_ID + oldest)
            edits.append(clock() - start)
            oldest += 1
        if newest - oldest >= K:
            start = clock()
            ids = search(query)
            searches.append(clock() - start)
            found.append((query[0], np.ravel(ids), oldest, newest))
        if step % _CHECK_PERIOD == _CHECK_PERIOD - 1:
            resident.append(psutil.Process().memory_info().rss)
            recalls.append(_recall(stream, found[-_CHECKED_QUERIES:]))
            found.clear()
    return Run(
        np.array(edits), np.array(searches), recalls, slice(oldest, n_built + n_steps), resident
    )


def _recall(stream: np.ndarray, found: list[tuple[np.ndarray, np.ndarray, int, int]]) -> float:
    """Hold some answers against exact search of the rows that were live when each was given."""
    first, last = found[0][2], found[-1][3]
    rows = stream.take(np.arange(first, last + 1), axis=0, mode="wrap")
    distances, positions = nk.Index(rows).search(np.array([one[0] for one in found]), 8 * K)
    n_right = 0
    for (query, ids, oldest, newest), near, at in zip(
        found, distances, positions + first, strict=True
    ):
        given = ids.astype(np.int64) - _FIRST_ID
        if not oldest <= given.min() <= given.max() <= newest:
            raise AssertionError("a search found a row that was not in the index")
        kth = near[(at >= oldest) & (at <= newest)][:K][-1]
        lengths = np.linalg.norm(rows[given - first].astype(float) - query, axis=1)
        n_right += np.count_nonzero(lengths <= kth * (1 + 1e-9))
    return n_right / (K * len(found))


def _one_by_one(index: nk.Index, queries: np.ndarray) -> Callable[[], Any]:
    def run() -> None:
        for query in queries:
            index.search(query, K)

    return run


def _compile(rows: np.ndarray, **arguments: Any) -> None:
    index = nk.Index(rows[:40_000], ids=_ids(40_000), **arguments)
    _run(_nearkin(index), rows, rows[-1500:], 40_000, 10_000)
    _one_by_one(copy.copy(index), rows[-1500:])()


def _report_longest(name: str, run: Run) -> None:
    report(f"{name}: longest edit, ms", str(run), 1e3 * run.edits.max(), at_most=50)


def edits() -> None:
    """Embeddings at recall 0.95, edited between searches, beside hnswlib, usearch and faiss."""
    data = load("embeddings")
    arguments = {"metric": data.metric, "recall": RECALL}
    _compile(data.rows, **arguments)
    _run(_nearkin(nk.Index(data.rows[:0], **arguments)), data.rows, data.queries, 0, 10_000)
    shuffled = data.rows[:90_000]
    by_topic = shuffled[np.argsort(data.labels[:90_000], kind="stable")]
    peers = {"hnswlib": _hnswlib, "usearch": _usearch, "faiss": _faiss}
    for name, stream, n_built, n_steps, steps_per_removal, compared in (
        ("shuffled", shuffled, 60_000, 30_000, 2, peers),
        ("by topic", by_topic, 60_000, 30_000, 2, {"hnswlib": _hnswlib}),
        ("from empty", shuffled, 0, 90_000, 2, {"hnswlib": _hnswlib}),
        ("replaced thrice", shuffled, 60_000, 180_000, 1, {"hnswlib": _hnswlib}),
    ):
        steps = stream, data.queries, n_built, n_steps, steps_per_removal
        index = nk.Index(stream[:n_built], ids=_ids(n_built), **arguments)
        ours = _run(_nearkin(index), *steps)
        _report_longest(name, ours)
        report(f"{name}: recall", "", float(np.mean(ours.recalls)), at_least=RECALL)
        live = np.arange(ours.live.start, ours.live.stop)
        fresh = nk.Index(stream.take(live, axis=0, mode="wrap"), ids=_FIRST_ID + live, **arguments)
        times = race(
            {"edited": _one_by_one(index, data.queries), "fresh": _one_by_one(fresh, data.queries)}
        )
        details = ", ".join(
            f"{key} {1e6 * one / len(data.queries):.3g} µs" for key, one in times.items()
        )
        report(
            f"{name}: a search afterwards, over a fresh one",
            details,
            times["edited"] / times["fresh"],
            at_most=1.5,
        )
        if steps_per_removal == 1:
            first, _, last = (max(part) for part in np.array_split(ours.resident, 3))
            details = f"{first / 1e6:.0f} MB, then {last / 1e6:.0f} MB"
            report(f"{name}: memory, last third over first", details, last / first, at_most=1.1)
        for peer, build in compared.items():
            theirs = _run(build(stream[:n_built], n_built + n_steps), *steps)
            details = f"{theirs}, longest edit {1e3 * theirs.edits.max():.2g} ms"
            speedup = theirs.searches.sum() / ours.searches.sum()
            report(f"{name}: searches, over {peer}", details, speedup, at_least=2.5)
            speedup = theirs.edits.sum() / ours.edits.sum()
            report(f"{name}: edits, over {peer}", "", speedup, at_least=3)


def exact_edits() -> None:
    """Exact search of cities, edited between searches; and the same under tags."""
    data = load("cities")
    n_built = len(data.rows) - 30_000
    _compile(data.rows)
    index = nk.Index(data.rows[:n_built], ids=_ids(n_built))
    unedited = race({"": _one_by_one(index, data.queries[:10_000, None])})[""] / 10_000
    run = _run(_nearkin(index), data.rows, data.queries, n_built, 30_000)
    if min(run.recalls) < 1:
        raise AssertionError("an exact search missed a row")
    step = (run.edits.sum() + run.searches.sum()) / 30_000
    details = f"{run}; unedited {1e6 * unedited:.3g} µs"
    report("cities: a step, over one search", details, step / unedited, at_most=10)
    _report_longest("cities", run)

    def by_tag(n_tags: int) -> Run:
        index = nk.Index(data.rows[:n_built], ids=_ids(n_built), tags=np.arange(n_built) % n_tags)
        service = Service(
            lambda row, key: index.add(row, ids=key, tags=key % n_tags),
            index.remove,
            lambda one: index.search(one, K, tags=0)[1],
        )
        return _run(service, data.rows, data.queries, n_built, 30_000)

    by_tag(20)  # This compiles.
    for n_tags in 1, 20:
        tagged = by_tag(n_tags)
        work = f"cities: a search by one of {n_tags} tags, over one by none"
        ratio = tagged.searches.mean() / run.searches.mean()
        report(work, str(tagged).partition(", recall")[0], ratio, at_most=3)


def large_edits() -> None:
    """The longest edit at a million rows, approximate and exact, through a rebuild."""
    data = load("dense sift")
    data = data._replace(rows=data.rows[:1_000_000].copy())
    for name, arguments, n_steps in (
        ("recall 0.95", {"recall": RECALL}, 560_000),
        ("exact", {}, 300_000),
    ):
        _compile(data.rows, **arguments)
        n_built = len(data.rows) - 10_000
        index = nk.Index(data.rows[:n_built], ids=_ids(n_built), **arguments)
        seconds = []
        for step in range(n_steps):
            row, key = data.rows[(n_built + step) % len(data.rows)][None], _FIRST_ID + step
            for edit, given in (
                (index.upsert, (key + n_built, row)),
                (index.remove, (key,)) if step % 8 else (index.update, (key + 1, row)),
            ):
                start = time.perf_counter()
                edit(*given)
                seconds.append(time.perf_counter() - start)
        details = f"{len(seconds):,} edits, {1e6 * np.mean(seconds):.3g} µs each"
        report(f"a million rows, {name}: longest edit, ms", details, 1e3 * max(seconds), at_most=50)


def drift() -> None:
    """The longest query while the recall is checked, as queries turn unlike the 200,000 rows."""
    embeddings, keywords = load("embeddings"), load("keywords")
    noise = np.random.default_rng(0).normal(0, 0.02, embeddings.rows.shape).astype(np.float32)
    rows = np.vstack([embeddings.rows, embeddings.rows + noise])[:200_000]
    unlike = np.random.default_rng(1).normal(size=(1500, rows.shape[1])).astype(np.float32)
    sources = {"like the rows": embeddings.queries, "keywords": keywords.queries, "random": unlike}
    small = nk.Index(rows[:30_000], "cosine", recall=RECALL)
    index, exact = nk.Index(rows, "cosine", recall=RECALL), nk.Index(rows, "cosine")
    for number, (name, queries) in enumerate(sources.items()):
        _one_by_one(small, queries[:500])()  # This compiles.
        one_exact = race({"": _one_by_one(exact, queries[:50])})[""] / 50
        seconds = [timed(partial(index.search, query, K))[1] for query in queries[:1500]]
        if number:
            details = f"longest {1e3 * max(seconds):.3g} ms, exact {1e3 * one_exact:.3g} ms"
            work = f"the longest query after a drift to {name}, in exact ones"
            report(work, details, max(seconds) / one_exact, at_most=2)


SUITES = [edits, exact_edits, large_edits, drift]
