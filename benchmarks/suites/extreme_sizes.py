"""Extreme sizes and shapes, each in a process of its own under a cap on memory."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

import nearkin as nk
from benchmarks.support import linkage_sets
from benchmarks.support.data import gaussian_mixture, load, shop_sales
from benchmarks.support.harness import K, check_answers, timed

_CAP_BYTES = 6 << 30
Job = Callable[[], object]


def _tenfold(name: str) -> Job:
    """Take ten jittered copies of the rows, and the usual queries."""
    workload, rng = load(name), np.random.default_rng(0)
    rows = workload.rows
    if sparse.issparse(rows):
        rows = sparse.vstack([rows] * 10, "csr")
        rows.data *= rng.uniform(0.8, 1.2, rows.nnz).astype(np.float32)
    else:
        spreads, rows = 0.05 * rows.std(axis=0), np.tile(rows, (10, 1))
        for part in np.array_split(rows, 100):
            part += spreads * rng.standard_normal(part.shape, np.float32)

    def job() -> object:
        found = nk.Index(rows, workload.metric).search(workload.queries, K)
        return partial(check_answers, workload._replace(rows=rows), found, n_checked=5)

    return job


def _identical_rows() -> Job:
    rows, labels = np.ones((10**6, 8)), np.arange(10**6) % 4 == 0

    def job() -> None:
        model = nk.KNeighborsClassifier().fit(rows, labels)
        np.testing.assert_allclose(model.predict_proba(rows)[:, 1], 0.25)
        np.testing.assert_equal(model.score(None, labels), 0.75)
        np.testing.assert_array_equal(model.kneighbors()[1][-1], range(5))

    return job


def _many_classes() -> Job:
    rng, labels = np.random.default_rng(0), np.arange(300_000) % 100_000
    rows = 1000 * rng.normal(size=(100_000, 6))[labels] + rng.normal(size=(300_000, 6))
    model = nk.KNeighborsClassifierCV(class_weight="balanced")
    return lambda: np.testing.assert_array_equal(model.fit(rows, labels).predict(rows), labels)


def _one_column() -> Job:
    values = np.random.default_rng(0).normal(size=10**6)
    ordered = np.sort(values)
    gaps = np.diff(ordered, prepend=-np.inf, append=np.inf)

    def job() -> None:
        distances, _ = nk.NearestNeighbors(n_neighbors=1).fit(values[:, None]).kneighbors()
        np.testing.assert_allclose(
            distances[np.argsort(values), 0], np.minimum(gaps[1:], gaps[:-1])
        )

    return job


def _wide_rows() -> Job:
    rows = np.random.default_rng(0).standard_normal((3000, 100_000), np.float32)
    return lambda: np.testing.assert_array_equal(
        nk.Index(rows).search(rows[:100] + 0.1, K)[1][:, 0], range(100)
    )


def _wide_table() -> Job:
    labels = np.arange(300) % 2
    rows = np.random.default_rng(0).standard_normal((300, 100_000), np.float32)
    rows[:, :5000] += labels[:, None]
    return lambda: np.testing.assert_array_equal(
        nk.AutoClassifier().fit(rows[:200], labels[:200]).predict(rows[200:]), labels[200:]
    )


def _every_row() -> Job:
    rows = np.random.default_rng(0).normal(size=(200_000, 20))
    model = nk.KNeighborsRegressor(len(rows)).fit(rows, rows[:, 0])
    return lambda: np.testing.assert_allclose(model.predict(rows[:100]), rows[:, 0].mean())


def _searching_during_edits() -> Job:
    """The edits add and remove far rows, so every answer is known."""
    rng, is_over = np.random.default_rng(0), threading.Event()
    rows, queries = np.split(rng.normal(size=(50_200, 64)), [50_000])
    index = nk.Index(rows)
    expected = index.search(queries, K)

    def search() -> None:
        while not is_over.is_set():
            np.testing.assert_array_equal(index.search(queries, K), expected)

    def job() -> None:
        with ThreadPoolExecutor(16) as pool:
            searches = [pool.submit(search) for _ in range(16)]
            try:
                for size in [1, 10, 300, 5000] * 10:
                    index.remove(index.add(9 + rng.normal(size=(size, 64)))[::2])
            finally:
                is_over.set()
        for one in searches:
            one.result()

    return job


def _catalogue() -> Job:
    """Each query is a row's new value, so that row is the nearest with its tag."""
    rng = np.random.default_rng(0)
    rows, moved = np.split(rng.standard_normal((1_001_000, 128), np.float32), [10**6])
    ids, tags = np.char.add("sku-", np.arange(10**6).astype(str)), np.arange(10**6) % 1000

    def job() -> None:
        index = nk.Index(rows, "cosine", ids=ids, tags=tags)
        for part in np.split(np.arange(1000), 100):
            index.update(ids[part], moved[part])
        np.testing.assert_array_equal(index.search(moved, K, tags=tags[:1000])[1][:, 0], ids[:1000])

    return job


def _products() -> Job:
    rng = np.random.default_rng(0)
    rows, queries = np.split(rng.standard_normal((1_001_000, 128), np.float32), [10**6])
    rows *= rng.lognormal(0, 0.5, (len(rows), 1)).astype(np.float32)
    expected = (queries[:5] @ rows.T).argmax(axis=1)
    return lambda: np.testing.assert_array_equal(
        nk.Index(rows, "inner_product").search(queries, K)[1][:5, 0], expected
    )


def _hashes() -> Job:
    hashes = np.random.default_rng(0).integers(0, 2**64, 10**7, np.uint64)
    return lambda: np.testing.assert_array_equal(
        nk.Index(hashes, "hamming", {"packed": True}).search(hashes[:1000] ^ 5, K)[1][:, 0],
        range(1000),
    )


def _gaps() -> Job:
    rows = load("flights").rows[:200_000]
    is_gap = np.random.default_rng(0).random(rows.shape) < 0.1

    def job() -> None:
        errors = (nk.KNNImputer().fit_transform(np.where(is_gap, np.nan, rows)) - rows)[is_gap]
        np.testing.assert_array_less(errors.std(), rows.std())  # Better than the columns' means.

    return job


def _density() -> Job:
    rows = np.random.default_rng(0).normal(size=(500_000, 4))
    expected = np.exp(-0.5 * ((rows - rows[0]) ** 2).sum(axis=1)).mean() / (2 * np.pi) ** 2
    return lambda: np.testing.assert_allclose(
        nk.KernelDensity().fit(rows).score_samples(rows[:2000])[0], np.log(expected), atol=1e-6
    )


def _series() -> Job:
    """Each query is a series with its first step repeated, which warping undoes."""
    series = np.random.default_rng(0).normal(size=(100_000, 256)).cumsum(axis=1)
    queries = np.c_[series[:200, :1], series[:200]]
    return lambda: np.testing.assert_array_equal(
        nk.Index(series, "dtw", {"window": 0.1}).search(queries, K)[1][:, 0], range(200)
    )


def _names() -> Job:
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (2_350_000, 14), np.uint8)
    typed = letters[:20_000].copy()
    typed[:, -1] = ord("a")
    table, queries = (
        pa.table({"name": one.view("S14")[:, 0].astype(str)}) for one in (letters, typed)
    )
    return lambda: np.testing.assert_array_equal(nk.join(queries, table)["row"], range(len(typed)))


def _upserts_under_a_budget() -> Job:
    """Each query is a row's new value, so that row is the nearest."""
    rows, moved = np.split(gaussian_mixture(1_020_000), [10**6])
    ids = np.arange(len(moved)) * 50

    def job() -> None:
        index = nk.Index(rows, "cosine", recall=0.95, memory="200MB", copy=False)
        n_found = 0
        for one, row in zip(ids, moved[:, None], strict=True):
            index.upsert([one], row)
            n_found += index.search(row, K)[1][0, 0] == one
        with tempfile.TemporaryDirectory() as folder:
            nk.save(index, path := Path(folder, "index.nk"))
            n_saved = (nk.load(path, mmap=True).search(moved, K)[1][:, 0] == ids).sum()
        np.testing.assert_array_less(0.95 * len(ids), [n_found, n_saved])

    return job


def _one_off() -> Job:
    rows = np.random.default_rng(0).standard_normal((3_000_000, 128), np.float32)
    return lambda: np.testing.assert_array_equal(
        nk.Index(rows, copy=False).search(rows[:30] + 0.1, 10_000)[1][:, 0], range(30)
    )


def _within_radius() -> Job:
    """The mean of a coordinate over the rows within a radius is within that radius of the query."""
    points = np.random.default_rng(0).random((1_400_000, 2))
    rows, queries = np.split(points, 2)
    model = nk.RadiusNeighborsRegressor(0.01)
    return lambda: np.testing.assert_allclose(
        model.fit(rows, rows[:, 0]).predict(queries), queries[:, 0], atol=0.01
    )


def _sales(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Make a table with 30 rows for each shop, and a target whose noise is 0.5 of its 1.7."""
    X, y = shop_sales(n_rows, n_rows // 30)
    return X.astype({"shop": "category"}), y


def _many_rows_and_levels() -> Job:
    X, y = _sales(3_100_000)
    queries = X[-100_000:].assign(c=X["c"].where(X["c"] < 1))

    def job() -> None:
        model = nk.AutoRegressor().fit(X[:-100_000], y[:-100_000])
        np.testing.assert_array_less((model.predict(queries) - y[-100_000:]).std(), 0.7)

    return job


def _rare_class() -> Job:
    X, values = _sales(1_100_000)
    y = np.where(values > 3.5, "bad", "good")

    def job() -> None:
        model = nk.AutoClassifier(costs={"bad": 20}).fit(X[:-100_000], y[:-100_000])
        is_caught = model.predict(X[-100_000:])[y[-100_000:] == "bad"] == "bad"
        # So rare a class shows little of each shop's effect. Without that, about 0.77 is the best.
        np.testing.assert_array_less(0.7, is_caught.mean())

    return job


def _comparables_file() -> Job:
    X, y = _sales(130_000)

    def job() -> None:
        with tempfile.TemporaryDirectory() as folder:
            nk.save(nk.AutoRegressor().fit(X[:30_000], y[:30_000]), Path(folder, "sales.nk"))
            X[30_000:].to_csv(Path(folder, "new.csv"), index=False)
            command = ["explain", "sales.nk", "new.csv", "--out", "comparables.csv"]
            subprocess.run([sys.executable, "-m", "nearkin", *command], cwd=folder, check=True)
            written = pd.read_csv(Path(folder, "comparables.csv"), usecols=[0])
        np.testing.assert_equal(written.iloc[:, 0].nunique(), 100_000)

    return job


def _one_wild_cell() -> Job:
    X, _ = _sales(3_000_000)
    X.loc[123, "b"] = 40
    return lambda: np.testing.assert_equal(nk.AutoOutlierDetector().fit(X).scores_.argmax(), 123)


def _wrong_labels() -> Job:
    rng, labels = np.random.default_rng(0), np.arange(500_000) % 5
    rows = 4 * rng.normal(size=(5, 8))[labels] + rng.normal(size=(len(labels), 8))
    labels[:1000] = (labels[:1000] + 1) % 5

    def job() -> None:
        is_wrong = nk.diagnostics.suspect_labels(rows, labels).rows < 1000
        # Two classes overlap, so even the true probabilities put only 971 among the first 1,000.
        np.testing.assert_array_less([980, 900], [is_wrong.sum(), is_wrong[:1000].sum()])

    return job


def _people() -> Job:
    task = linkage_sets.generated("people", 300_000, 0.7)

    def job() -> None:
        joined = nk.join(task.left, task.right, one_to_one=True, max_distance="auto").dropna(
            subset="row"
        )
        pairs = set(zip(joined["query"], joined["row"], strict=True))
        np.testing.assert_array_less(len(pairs ^ task.matches), 0.02 * len(task.matches))

    return job


_CASES: dict[str, Callable[[], Job]] = {
    **{
        f"{name}, ten times the rows": partial(_tenfold, name)
        for name in ("fashion", "embeddings", "flights", "cities", "tfidf")
    },
    "a million identical rows: predict, leave one out, list": _identical_rows,
    "100,000 classes: choose k, predict 300,000 rows": _many_classes,
    "one column: the nearest of a million rows": _one_column,
    "100,000 columns: 3,000 rows, 100 queries": _wide_rows,
    "100,000 columns: an Auto model on 200 rows": _wide_table,
    "k = n = 200,000: 100 predictions": _every_row,
    "16 threads search while one makes 80 edits": _searching_during_edits,
    "a million rows with ids and tags: 100 updates, 1,000 queries": _catalogue,
    "inner product: a million rows, 1,000 queries": _products,
    "ten million hashes: 1,000 queries": _hashes,
    "imputing 200,000 flights": _gaps,
    "density of 500,000 rows: 2,000 queries": _density,
    "DTW: 100,000 series of 256 steps, 200 queries": _series,
    "joining 20,000 names to 2,350,000": _names,
    "a million embeddings in 200 MB: 20,000 upserts, save, open": _upserts_under_a_budget,
    "three million rows, asked once: 30 queries, k = 10,000": _one_off,
    "within a radius: 700,000 rows, as many predictions": _within_radius,
    "an Auto model on three million rows and 100,000 levels": _many_rows_and_levels,
    "a rare class by its costs: a million rows": _rare_class,
    "a file of the comparables of 100,000 rows": _comparables_file,
    "one wild cell among three million rows": _one_wild_cell,
    "1,000 wrong labels among 500,000": _wrong_labels,
    "linking 300,000 people to 300,000, one to one": _people,
}


def _run_capped(name: str) -> tuple[float, float]:
    """Give a job's seconds and the process's peak bytes; a job may return a check to run."""
    resource.setrlimit(resource.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES))
    job = _CASES[name]()
    check, taken = timed(job)
    cost = taken, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if callable(check):
        check()
    return cost


def extreme_sizes() -> None:
    """Extreme sizes and shapes under a cap of 6 GB; a wrong answer stops the run."""
    for name in _CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            taken, peak = pool.submit(_run_capped, name).result()
        print(f"{name:<62}{taken:>7.1f} s {peak / 1e9:>6.1f} GB, with the data", flush=True)


SUITES = [extreme_sizes]
