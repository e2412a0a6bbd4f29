"""Millions of rows on one machine: memory, opening a file, and speed against faiss and others.

Memory is read from Linux, in a fresh process for each figure. It leaves out mapped files.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nearkin as nk
from benchmarks.support.data import CACHE, Workload, gaussian_mixture, load
from benchmarks.support.harness import K, in_new_process, private_bytes, race, report, timed
from benchmarks.support.peers import CORES
from benchmarks.support.recall_curves import measure_curve, recall_judge, speed_at

RECALL = 0.95
_N_SINGLE = 1000
_WARM_UP_ROWS = 30_000

Search = Callable[[np.ndarray], np.ndarray]  # From queries to ids.
Ladders = list[list[Search]]  # Each ladder is a list of settings, from the fastest up.


class Cost(NamedTuple):
    """What a step took, and the memory that it added: at its end, and at most."""

    seconds: float
    held: int
    peak: int


def _measured(run: Callable[[], Any]) -> tuple[Any, Cost]:
    before = peak = private_bytes()
    is_done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not is_done.wait(0.01):
            peak = max(peak, private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result, seconds = timed(run)
    finally:
        is_done.set()
        watcher.join()
    after = private_bytes()
    return result, Cost(seconds, after - before, max(peak, after) - before)


@contextmanager
def _model_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder, "index.nk")


def _first_rows(name: str, n_rows: int | None = None) -> Workload:
    data = load(name, mmap=True)
    return data._replace(rows=data.rows[:n_rows], queries=np.array(data.queries))


def _builder(data: Workload, row_bytes: int | None, **more: Any) -> Callable[[], nk.Index]:
    """Give a function that builds with a budget for each row, once the kernels are loaded."""

    def build(n_rows: int) -> nk.Index:
        memory = row_bytes and row_bytes * n_rows
        options = {"algorithm": "graph", "recall": RECALL, "memory": memory, "copy": False} | more
        return nk.Index(data.rows[:n_rows], data.metric, **options)

    build(_WARM_UP_ROWS).search(data.queries[:1], K)
    return partial(build, len(data.rows))


def _build_and_save(name: str, row_bytes: int | None, path: Path) -> tuple[Cost, float, float]:
    """Give the cost of the build, and the seconds of a save before and after a removal."""
    index, cost = _measured(_builder(_first_rows(name), row_bytes))
    _, before = timed(partial(nk.save, index, path))
    index.remove([len(index) // 2])
    _, after = timed(partial(nk.save, index, path.with_name("edited.nk")))
    return cost, before, after


def _open_and_ask(
    name: str, row_bytes: int | None, path: Path, is_cached: bool
) -> tuple[Cost, int]:
    """Give the cost of opening and a first answer, and the bytes held after many more answers."""
    data = _first_rows(name)
    _builder(data, row_bytes)
    if not is_cached:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = private_bytes()

    def open_and_ask() -> nk.Index:
        index = nk.load(path, mmap=True)
        index.search(data.queries[:1], K)
        return index

    index, cost = _measured(open_and_ask)
    for query in data.queries[:300]:
        index.search(query[None], K)
    return cost, private_bytes() - before


def _one_by_one(search: Search, queries: np.ndarray) -> np.ndarray:
    return np.vstack([search(query[None]) for query in queries])


class Speeds:
    """Times searches of one data set, in a batch and one query at a time."""

    def __init__(self, data: Workload) -> None:
        few = data._replace(queries=data.queries[:_N_SINGLE])
        self._ways = {
            "a batch": (lambda search: search(data.queries), recall_judge(data)),
            "one query": (lambda search: _one_by_one(search, few.queries), recall_judge(few)),
        }

    def of_ours(self, index: nk.Index) -> dict[str, tuple[float, float]]:
        """Give the recall reached, and the queries a second."""
        points = {}
        for way, (ask, judge) in self._ways.items():
            run = partial(ask, lambda queries: index.search(queries, K)[1])
            ids = run()  # The first call also checks the recall.
            points[way] = judge(ids), len(ids) / race({way: run})[way]
        return points

    def of_peer(self, ladders: Ladders) -> Callable[[str, float], float]:
        """Give a function from a way of asking and a recall to the peer's best speed."""
        curves = {
            way: [measure_curve([partial(ask, one) for one in own], judge, 2) for own in ladders]
            for way, (ask, judge) in self._ways.items()
        }

        def best(way: str, recall: float) -> float:
            reaching = [curve for curve in curves[way] if max(curve)[0] >= recall]
            return max(speed_at(curve, recall) for curve in reaching or [max(curves[way], key=max)])

        return best


def _faiss(data: Workload, factory: str, n_probes: tuple[int, ...]) -> Ladders:
    import faiss

    kind = faiss.METRIC_INNER_PRODUCT if data.metric == "cosine" else faiss.METRIC_L2
    index = faiss.index_factory(data.rows.shape[1], factory, kind)
    lists = faiss.extract_index_ivf(index)
    index.train(np.float32(data.rows[: 50 * lists.nlist]))
    for start in range(0, len(data.rows), 1 << 20):
        index.add(np.float32(data.rows[start : start + (1 << 20)]))

    def search(n_probed: int, k_factor: int, queries: np.ndarray) -> np.ndarray:
        faiss.omp_set_num_threads(min(CORES, len(queries)))
        lists.nprobe, index.k_factor = n_probed, k_factor
        return index.search(np.float32(queries), K)[1]

    return [[partial(search, one, k_factor) for one in n_probes] for k_factor in (8, 20)]


def _scann(data: Workload) -> Ladders:
    from scann import scann_ops_pybind

    builder = scann_ops_pybind.builder(np.float32(data.rows), K, "squared_l2")
    builder = builder.tree(2000, 50, training_sample_size=100_000).score_ah(2).reorder(100)
    index = builder.set_n_training_threads(CORES).build()

    def search(n_leaves: int, n_finalists: int, queries: np.ndarray) -> np.ndarray:
        ask = index.search_batched if len(queries) == 1 else index.search_batched_parallel
        return ask(np.float32(queries), K, n_finalists, n_leaves)[0].astype(np.int64)

    return [[partial(search, one, count) for one in (25, 40, 70)] for count in (100, 250)]


def _symphony(data: Workload) -> Ladders:
    from rabitqlib import SymqgIndex

    index = SymqgIndex(data.rows.shape[1], seed=0)
    index.add(np.float32(data.rows), num_threads=CORES)

    def search(ef: int, queries: np.ndarray) -> np.ndarray:
        return index.search(np.float32(queries), K, ef, num_threads=min(CORES, len(queries)))[0]

    return [[partial(search, ef) for ef in (20, 30, 45, 70, 110)]]


def _report_speedups(
    work: str,
    ours: dict[str, tuple[float, float]],
    theirs: Callable[[str, float], float],
    targets: tuple[float, float],
) -> None:
    for (way, (recall, speed)), target in zip(ours.items(), targets, strict=True):
        their_speed = theirs(way, recall)
        details = (
            f"{speed:,.0f} and {their_speed:,.0f} a second at {recall:.3f}; "
            f"theirs {theirs(way, RECALL):,.0f} at {RECALL}"
        )
        report(f"{work}, {way}", details, speed / their_speed, at_least=target)


def _report_file(name: str, row_bytes: int | None, path: Path) -> None:
    """Build and save an index, and report on its memory and its file."""
    n_rows = len(_first_rows(name).rows)
    work = f"{name}, budget of {row_bytes}" if row_bytes else name
    build, saving, saving_again = in_new_process(partial(_build_and_save, name, row_bytes, path))
    held, peak = (row_bytes, 2 * row_bytes) if row_bytes else (300, 450)
    report(f"{work}: bytes held for a row", "", build.held / n_rows, at_most=held)
    details = f"build {build.seconds:.3g} s"
    report(f"{work}: the same, at the peak", details, build.peak / n_rows, at_most=peak)
    details = f"{saving_again:.3g} s and {saving:.3g} s, {path.stat().st_size / 1e6:,.0f} MB"
    report(
        f"{work}: save after a removal, over before", details, saving_again / saving, at_most=1.5
    )
    (cold, _), (warm, private) = (
        in_new_process(partial(_open_and_ask, name, row_bytes, path, is_cached))
        for is_cached in (False, True)
    )
    details = f"{warm.seconds:.3g} s; out of the page cache {cold.seconds:.3g} s"
    share = 100 * warm.seconds / build.seconds
    report(f"{work}: open and ask, % of the build", details, share, at_most=1)
    report(f"{work}: private bytes for a row", "", private / n_rows, at_most=20)


def millions() -> None:
    """Five million SIFT rows, with and without a budget of 320 MB, against faiss."""
    data = _first_rows("dense sift")
    speeds = Speeds(data)
    ladders, cost = _measured(partial(_faiss, data, "IVF4096,PQ64x4fs,RFlat", (32, 48, 80)))
    print(f"  faiss: build {cost.seconds:.3g} s, {cost.held / len(data.rows):.0f} bytes for a row")
    for row_bytes, targets in (None, (4, 2)), (64, (2, 1.5)):
        with _model_path() as path:
            _report_file("dense sift", row_bytes, path)
            ours = speeds.of_ours(nk.load(path, mmap=True))
        work = f"over faiss, budget of {row_bytes}" if row_bytes else "over faiss"
        _report_speedups(work, ours, speeds.of_peer(ladders), targets)


def _peer_on_a_million(build: Callable[[Workload], Ladders], ours: Any, name: str) -> None:
    data = _first_rows("dense sift", 1_000_000)
    ladders, cost = _measured(partial(build, data))
    print(f"  {name}: build {cost.seconds:.3g} s, {cost.held / 1e6:.0f} bytes for a row")
    _report_speedups(f"a million, over {name}", ours, Speeds(data).of_peer(ladders), (2, 1))


def _ours_on_a_million() -> Any:
    data = _first_rows("dense sift", 1_000_000)
    index, cost = _measured(_builder(data, None, copy=True))
    print(f"  nearkin: build {cost.seconds:.3g} s, {cost.held / 1e6:.0f} bytes for a row")
    return Speeds(data).of_ours(index)


def million() -> None:
    """A million SIFT rows against faiss, ScaNN and SymphonyQG. The bytes include the rows."""
    ours = in_new_process(_ours_on_a_million)
    faiss = partial(_faiss, factory="IVF2048,PQ64x4fs,RFlat", n_probes=(20, 32, 56))
    for name, build in {"faiss": faiss, "ScaNN": _scann, "SymphonyQG": _symphony}.items():
        in_new_process(partial(_peer_on_a_million, build, ours, name))


def _wide_build() -> Cost:
    rows = gaussian_mixture(1_000_000)
    _, cost = _measured(_builder(Workload(rows, None, rows, None, "cosine"), None))
    return cost._replace(peak=cost.peak + rows.nbytes)


def wide_rows() -> None:
    """The embeddings under budgets against faiss, and the peak of a million such rows."""
    cost = in_new_process(_wide_build)
    details = f"build {cost.seconds:.3g} s"
    report("a million rows of 384: peak with rows, GB", details, cost.peak / 1e9, at_most=2.3)
    data = _first_rows("embeddings")
    speeds = Speeds(data)
    faiss = speeds.of_peer(_faiss(data, "IVF512,PQ192x4fs,RFlat", (16, 32, 64, 110)))
    for row_bytes in None, 400, 96:
        index, building = timed(_builder(data, row_bytes))
        with _model_path() as path:
            nk.save(index, path)
            ours = speeds.of_ours(nk.load(path, mmap=True))
            opening, private = in_new_process(
                partial(_open_and_ask, "embeddings", row_bytes, path, True)
            )
        print(f"  build {building:.3g} s, open and ask {opening.seconds:.3g} s, {private:,} bytes")
        _report_speedups(f"embeddings, budget of {row_bytes}, over faiss", ours, faiss, (2, 1))


SUITES = [millions, million, wide_rows]
