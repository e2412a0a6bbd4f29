"""Exact search and the plain estimators."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn import neighbors

import nearkin as nk
from benchmarks.support import peers
from benchmarks.support.data import Workload, load
from benchmarks.support.harness import (
    K,
    checked_search,
    race,
    report,
    report_ratio,
    report_speedup,
    seconds,
    traced,
)
from benchmarks.support.peak_throughput import print_share
from nearkin.simd.cpu import INSTRUCTION_SET

ROOT = Path(__file__).parents[2]
DENSE_SETS = ("fashion", "embeddings")


def _fashion_manhattan() -> Workload:
    fashion = load("fashion")
    return fashion._replace(queries=fashion.queries[:1000], metric="manhattan")


def dense() -> None:
    """Exact search on wide rows, against the brute-force libraries."""
    for name, workload, target in [
        ("fashion", load("fashion"), 18),
        ("embeddings", load("embeddings"), 7),
        ("fashion, Manhattan, 1,000 queries", _fashion_manhattan(), 15),
    ]:
        taken = report_speedup(name, checked_search(workload), peers.flat(workload), target)
        print_share(workload, taken)


def trees() -> None:
    """Exact search on narrow rows, against the k-d trees."""
    for name, target in ("flights", 3), ("cities", 2):
        workload = load(name)
        report_speedup(name, checked_search(workload), peers.trees(workload), target)


def classify() -> None:
    """The whole job on Fashion-MNIST, and one prediction at a time."""
    fashion, scores = load("fashion"), {}

    def score(library) -> None:
        model = library.KNeighborsClassifier().fit(fashion.rows, fashion.labels)
        scores[library.__name__] = model.score(fashion.queries, fashion.query_labels)

    report_speedup(
        "fit and score on fashion",
        partial(score, nk),
        {"scikit-learn": partial(score, neighbors)},
        5,
    )
    print(f"  accuracy: {scores}")
    if round(scores["nearkin"], 3) != 0.855:
        raise AssertionError("the accuracy on fashion is not 0.855")

    cities = load("cities")
    models = {
        library.__name__: library.KNeighborsClassifier().fit(cities.rows, cities.labels)
        for library in (nk, neighbors)
    }
    queries = cities.queries[:1000, None]
    times = race(
        {
            name: lambda model=model: [model.predict(query) for query in queries]
            for name, model in models.items()
        }
    )
    details = ", ".join(f"{name} {1000 * total:.0f} µs" for name, total in times.items())
    report(
        "predict one row of cities, over scikit-learn",
        details,
        times["nearkin"] / times["sklearn.neighbors"],
        at_most=0.2,
    )


def avx2() -> None:
    """Compiled for plain AVX2, against a float32 product with AVX2 BLAS."""
    if INSTRUCTION_SET == "avx2":
        for name in DENSE_SETS:
            workload = load(name)
            taken = report_speedup(
                f"{name}, AVX2 only", checked_search(workload), peers.matrix_product(workload), 1
            )
            print_share(workload, taken)
    elif INSTRUCTION_SET != "portable":
        features = "+sse2,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+bmi,+bmi2"
        environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
        subprocess.run(
            [sys.executable, "-m", "benchmarks", "avx2"], cwd=ROOT, env=environment, check=True
        )


def scaling() -> None:
    """What float64 and a larger k cost."""
    for name in DENSE_SETS:
        single = load(name)
        double = single._replace(
            rows=single.rows.astype(float), queries=single.queries.astype(float)
        )
        search = checked_search(single)
        report_ratio(
            f"{name}, float64 over float32",
            {"float64": checked_search(double), "float32": search},
            1.3,
        )
        report_ratio(
            f"{name}, k=100 over k=10", {"k=100": checked_search(single, 100), "k=10": search}, 2.5
        )


def auto() -> None:
    """The automatic choice, against each algorithm."""
    names = [*DENSE_SETS, "flights", "cities", "15 Gaussian columns", "a plane in 30 columns"]
    for name, workload in [
        *((name, load(name)) for name in names),
        ("fashion, Manhattan", _fashion_manhattan()),
    ]:
        few, entrants = (
            workload._replace(queries=workload.queries[:200]),
            {"auto": checked_search(workload)},
        )
        whole = race(entrants)["auto"]
        for algorithm in "brute", "kd_tree", "va_file":
            # Leave out an algorithm that is beaten on the first 200 queries alone.
            if race({algorithm: checked_search(few, algorithm=algorithm)})[algorithm] < 2 * whole:
                entrants[algorithm] = checked_search(workload, algorithm=algorithm)
        report_ratio(f"{name}, auto over the best", entrants, 1.3)


def weak_bounds() -> None:
    """`va_file` where its codes rule little out, against `brute`."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(60_000, 128))
    cases = {
        "one column 100 times wider": noise * np.where(np.arange(128) == 0, 100, 1),
        "one column a million times wider": noise * np.where(np.arange(128) == 0, 1e6, 1),
        "1% far outliers": noise * np.where(rng.random((60_000, 1)) < 0.01, 1e6, 1),
        "two far clusters": noise + 1e3 * rng.choice([-1, 1], (60_000, 1)) * rng.normal(size=128),
    }
    for name, rows in cases.items():
        workload = Workload(rows[10_000:], rows[10_000:, 0], rows[:10_000], rows[:10_000, 0])
        entrants = {
            algorithm: checked_search(workload, algorithm=algorithm)
            for algorithm in ("va_file", "brute")
        }
        report_ratio(f"{name}, va_file over brute", entrants, 1)


def _peak_bytes(workload: Workload) -> int:
    """Measure what building and searching allocate, beyond the results."""
    checked_search(workload)
    results, peak = traced(
        lambda: nk.Index(workload.rows, workload.metric).search(workload.queries, K)
    )
    return peak - sum(part.nbytes for part in results)


def memory() -> None:
    """Peak allocation beyond the caller's arrays and the results."""
    for name in DENSE_SETS:
        workload = load(name)
        for repeats in 1, 4:
            peak = _peak_bytes(workload._replace(queries=np.tile(workload.queries, (repeats, 1))))
            work = f"{name}, {10 * repeats},000 queries, over the data"
            report(work, f"{peak / 1e6:.0f} MB", peak / workload.rows.nbytes, at_most=1.6)
    report("tfidf, MB", "", _peak_bytes(load("tfidf")) / 1e6, at_most=200)


def manhattan(left, right):
    total = 0.0
    for column in range(len(left)):
        total += abs(left[column] - right[column])
    return total


def metrics() -> None:
    """Sparse text, bits, the sphere, a Python function, and the ball tree."""
    tfidf, fashion, places, flights, small = map(
        load, ["tfidf", "fashion", "places", "flights", "20 Gaussian columns"]
    )
    report_speedup("tfidf, cosine", checked_search(tfidf), peers.sparse_products(tfidf), 8)
    for metric in "inner_product", "correlation":
        searches = {
            name: partial(nk.Index(tfidf.rows, name).search, tfidf.queries, 10)
            for name in (metric, "cosine")
        }
        report_ratio(f"tfidf, {metric} over cosine", searches, 4)
    bits = fashion._replace(
        rows=fashion.rows > 0.5, queries=fashion.queries > 0.5, metric="hamming"
    )
    report_speedup("fashion above 0.5, Hamming", checked_search(bits), peers.binary_flat(bits), 3)
    report_speedup(
        "cities, haversine",
        checked_search(places),
        {"scikit-learn": peers.scikit_learn(places)},
        10,
    )
    theirs = {
        "scikit-learn": peers.scikit_learn(small, metric=manhattan, algorithm="brute", n_jobs=1)
    }
    report_speedup(
        "a Python function, 20,000 × 20",
        checked_search(small._replace(metric="manhattan"), metric=manhattan),
        theirs,
        50,
    )
    theirs = {"scikit-learn": peers.scikit_learn(flights, algorithm="ball_tree")}
    report_speedup("flights, ball_tree", checked_search(flights, algorithm="ball_tree"), theirs, 3)


def ties() -> None:
    """Large ties, and many classes, against the same work without them."""
    rng = np.random.default_rng(0)
    distinct, labels = rng.normal(size=(300_000, 3)), rng.integers(0, 1500, 300_000)
    copies = np.where(rng.permutation(300_000)[:, None] < 200_000, 0.0, distinct)

    def predict(rows, y) -> None:
        nk.KNeighborsClassifier().fit(rows, y).predict(rows[:100_000])

    plain = {"distinct": partial(predict, distinct, labels % 3)}
    report_ratio(
        "200,000 identical rows, over distinct ones",
        {"identical": partial(predict, copies, labels % 3), **plain},
        1,
    )
    report_ratio(
        "1,500 classes, over 3", {"1,500": partial(predict, distinct, labels), **plain}, 1.3
    )
    tfidf = load("tfidf")
    model = nk.KNeighborsClassifier(metric="cosine").fit(tfidf.rows, tfidf.labels)
    entrants = {
        "unknown": partial(model.predict, sparse.csr_array(tfidf.queries.shape)),
        "known": partial(model.predict, tfidf.queries),
    }
    report_ratio("texts of unknown words, over real ones", entrants, 1)


def online() -> None:
    """Predict one row of flights and then learn it, 20,000 times; and add rows with no window."""
    flights, window = load("flights"), 1000
    rows, late = flights.rows[:20_000], flights.labels[:20_000] > 15

    def stream() -> list:
        model, predictions = nk.KNeighborsClassifier(window=window).fit(rows[:5], late[:5]), []
        for step in range(5, len(rows)):
            predictions.append(model.predict(rows[step : step + 1])[0])
            model.partial_fit(rows[step : step + 1], late[step : step + 1])
        return predictions

    predictions = stream()
    for step in range(window, len(rows), 97):
        seen = slice(step - window, step)
        if predictions[step - 5] != neighbors.KNeighborsClassifier().fit(
            rows[seen], late[seen]
        ).predict(rows[[step]]):
            raise AssertionError(f"the prediction of round {step} is wrong")
    report_speedup(
        "predict then learn, 1,000-row window",
        stream,
        {"river": peers.river_stream(rows, late, window)},
        10,
    )

    index = nk.Index(flights.rows)
    times = race(
        {
            "20,000 adds": lambda: [index.add(row) for row in flights.queries[:20_000, None]],
            "one rebuild": lambda: nk.Index(flights.rows),
        }
    )
    report(
        "a rebuild of flights, over adding a row",
        seconds(times),
        times["one rebuild"] / times["20,000 adds"] * 20_000,
        at_least=100,
    )


SUITES = [
    dense,
    trees,
    classify,
    avx2,
    scaling,
    auto,
    weak_bounds,
    memory,
    metrics,
    ties,
    online,
]
