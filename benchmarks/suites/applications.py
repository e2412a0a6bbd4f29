"""Embeddings as applications search them: real queries, products, filters and packed bits."""

import copy
from functools import partial
from typing import Any

import numpy as np

import nearkin as nk
from benchmarks.suites.calls import in_calls, least_ef, report_calls, symphony
from benchmarks.support import peers
from benchmarks.support.data import load
from benchmarks.support.harness import K, checked_search, race, report, report_speedup, seconds
from benchmarks.support.peers import CORES
from benchmarks.support.recall_curves import recall_judge

_RECALL = 0.95
_WINDOW = 2000


def _sources() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    like = load("embeddings").queries
    noise = rng.standard_normal((_WINDOW, like.shape[1]), np.float32) / like.shape[1] ** 0.5
    return {
        "definitions": like[:_WINDOW],
        "keywords": load("keywords").queries[:_WINDOW],
        "shifted": like[_WINDOW : 2 * _WINDOW] + noise[0],
        "definitions again": like[2 * _WINDOW : 3 * _WINDOW],
        "random": noise,
        "noisy": like[3 * _WINDOW : 4 * _WINDOW] + 1.5 * noise[::-1],
    }


def real_queries() -> None:
    """The recall of each 2,000 queries of a stream that changes its source."""
    rows, sources = load("embeddings").rows, _sources()
    stream = np.vstack(list(sources.values()))
    truth = nk.Index(rows, "cosine").search(stream, 100)[0]
    for algorithm in "graph", "lsh":
        built = nk.Index(rows, "cosine", algorithm=algorithm, recall=_RECALL)
        for k in 1, K, 100:
            for size in 1, len(stream):
                index = copy.copy(built)
                calls = np.split(stream, len(stream) // size)
                distances = np.vstack([index.search(call, k)[0] for call in calls])
                recalls = (distances <= truth[:, [k - 1]]).reshape(len(sources), -1).mean(axis=1)
                details = ", ".join(map("{} {:.3f}".format, sources, recalls))
                work = f"{algorithm}, k={k}, {size:,} a call: least recall, %"
                report(work, details, 100 * recalls.min(), at_least=100 * _RECALL - 1)


def checking() -> None:
    """What checking the recall costs, and speed on keywords against SymphonyQG."""
    workload = load("embeddings")
    index = nk.Index(workload.rows, "cosine", algorithm="graph", recall=_RECALL)
    ef = index._frozen._snapshot.segments[0].algorithm.ef(K)
    unchecked = nk.Index(
        workload.rows, "cosine", None, "graph", _RECALL, algorithm_params={"ef": ef}
    )
    queries = np.tile(workload.queries, (2, 1))
    for size in 1, 10_000:
        entrants = {"checked": index, "unchecked": unchecked}
        calls = {name: partial(one.search, k=K) for name, one in entrants.items()}
        times = race({name: in_calls(call, queries, size) for name, call in calls.items()})
        cost = 100 * (times["checked"] / times["unchecked"] - 1)
        report(f"cost of checking, {size:,} a call, %", "", cost, at_most=5)

    keywords = load("keywords")
    judged = keywords._replace(queries=keywords.queries[:_WINDOW])
    judge = recall_judge(judged)
    recall = judge(index.search(judged.queries, K)[1])
    theirs = symphony(keywords)["SymphonyQG"]
    ef = least_ef(lambda ef: judge(theirs(judged.queries, K, ef)), recall, K)
    calls = {"nearkin": partial(index.search, k=K), "SymphonyQG": partial(theirs, k=K, ef=ef)}
    for size in 1, 10_000:
        times = race({name: in_calls(call, keywords.queries, size) for name, call in calls.items()})
        report_calls(f"keywords at {recall:.3f}, {size:,} a call", times, len(keywords.queries), 1)


def _scann(rows: np.ndarray, n_leaves: int) -> Any:
    import scann

    builder = scann.scann_ops_pybind.builder(rows, K, "dot_product")
    builder = builder.tree(n_leaves, n_leaves // 10, training_sample_size=50_000)
    searcher = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()
    searcher.set_num_threads(CORES)

    def search(queries: np.ndarray, n_probed: int, n_reordered: int) -> np.ndarray:
        return searcher.search_batched_parallel(queries, K, n_reordered, n_probed)[0]

    return search


def products() -> None:
    """The inner product on log-normal lengths, against faiss Flat and ScaNN."""
    workload = load("products")
    report_speedup("products, exact", checked_search(workload), peers.flat(workload), 2.5)
    index = nk.Index(workload.rows, workload.metric, algorithm="graph", recall=_RECALL)
    judged = workload._replace(queries=workload.queries[:_WINDOW])
    judge = recall_judge(judged)
    recall = judge(index.search(judged.queries, K)[1])
    entrants = {}
    for n_leaves in 300, 1000:
        search = _scann(workload.rows, n_leaves)
        for n_reordered in 200, 500:
            own = partial(search, n_reordered=n_reordered)
            n_probed = least_ef(
                lambda n, own=own: judge(own(judged.queries, n)), recall, 1, n_leaves
            )
            if n_probed is not None:
                entrants[f"ScaNN: {n_leaves} {n_reordered}"] = partial(
                    own, workload.queries, n_probed
                )
    ours = partial(index.search, workload.queries, K)
    report_speedup(f"products, graph at {recall:.3f}", ours, entrants, 1)


def _report_filter(name: str, mask: np.ndarray, queries: np.ndarray, indexes: list[Any]) -> None:
    import faiss

    exact, graph, hnsw = indexes
    truth = exact.search(queries, K, mask)[1]

    def recall_of(ids: np.ndarray) -> float:
        return float((ids[:, :, None] == truth[: len(ids), None]).any(axis=1).mean())

    bits = np.packbits(mask, bitorder="little")
    selector = faiss.IDSelectorBitmap(len(mask), faiss.swig_ptr(bits))

    def theirs(ef: int, count: int = len(queries)) -> np.ndarray:
        parameters = faiss.SearchParametersHNSW(sel=selector, efSearch=ef)
        return hnsw.search(queries[:count], K, params=parameters)[1]

    def ours() -> np.ndarray:  # A copy has built nothing for the filter.
        return copy.copy(graph).search(queries, K, mask)[1]

    recall = recall_of(ours())
    report(f"{name}: recall, %", "", 100 * recall, at_least=100 * _RECALL - 1)
    # Where faiss falls short even so, it is credited with that speed.
    ef = least_ef(lambda ef: recall_of(theirs(ef, 500)), min(recall, _RECALL), K) or 32 * K
    index = copy.copy(graph)
    entrants = {
        "first use": ours,
        "again": partial(index.search, queries, K, mask),
        "faiss HNSW": partial(theirs, ef),
    }
    times = race(entrants)
    details = f"{seconds(times)}; {len(queries):,} queries"
    report(f"{name}: over faiss", details, times["faiss HNSW"] / times["again"], at_least=2)
    calls = {"filtered": partial(index.search, k=K, allow=mask), "not": partial(graph.search, k=K)}
    times = race({one: in_calls(call, queries[:_WINDOW], 1) for one, call in calls.items()})
    report(f"{name}: one query, over no filter", "", times["filtered"] / times["not"], at_most=3)


def filters() -> None:
    """Tags under exact search, and filters under a graph against faiss HNSW with a selector."""
    import faiss

    rows, labels, queries, query_labels, _ = load("embeddings")
    exact = nk.Index(rows, "cosine", tags=labels)
    unfiltered = {"no filter": partial(exact.search, queries, K)}
    by_label = partial(exact.search, queries, K, tags=query_labels)
    report_speedup("exact, each query in its label", by_label, unfiltered, 3)

    hnsw = faiss.IndexHNSWFlat(rows.shape[1], 16, faiss.METRIC_INNER_PRODUCT)
    hnsw.hnsw.efConstruction = 100
    hnsw.add(rows)
    indexes = [exact, nk.Index(rows, "cosine", algorithm="graph", recall=_RECALL), hnsw]
    draws = np.random.default_rng(0).random(len(rows))
    for share in 0.001, 0.1, 0.5, 0.9:
        _report_filter(f"{share:.1%} at random", draws < share, queries, indexes)
    # The commonest label is that of an eighth of the rows. Its own queries are the hard ones.
    label = np.bincount(labels).argmax()
    own = queries[query_labels == label]
    _report_filter("all but the queries' label", labels != label, own, indexes)
    _report_filter("one label, any queries", labels == label, queries, indexes)


def packed_bits() -> None:
    """Packed bits and 64-bit hashes against faiss `IndexBinaryFlat`."""
    import faiss

    workload = load("embeddings")
    for n_bits in 64, 384:
        rows, queries = (
            np.packbits(one[:, :n_bits] > 0, axis=1) for one in (workload.rows, workload.queries)
        )

        def ours(rows: np.ndarray = rows, queries: np.ndarray = queries) -> np.ndarray:
            index = nk.Index(rows.view(np.uint64), "hamming", {"packed": True})
            return index.search(queries.view(np.uint64), K)[0] * 8 * rows.shape[1]

        def theirs(use_heap: bool, rows: np.ndarray = rows, queries: np.ndarray = queries) -> Any:
            index = faiss.IndexBinaryFlat(8 * rows.shape[1])
            index.use_heap = use_heap
            index.add(rows)
            return index.search(queries, K)[0]

        np.testing.assert_allclose(ours(), theirs(True))
        entrants = {f"faiss: {one}": partial(theirs, one) for one in (True, False)}
        report_speedup(f"{n_bits} packed bits", ours, entrants, 3)


SUITES = [real_queries, checking, products, filters, packed_bits]
