"""Time series under DTW: the published 1-NN errors, and the speed beside dtaidistance.

The data are sets of the UCR Time Series Classification Archive (Dau et al.), as files such as
``GunPoint_TRAIN.tsv`` and ``GunPoint_TEST.tsv``, with the label first. They may be gzipped, and in
a folder for each set. Run ``python -m benchmarks.suites.series FOLDER``, or name the folder in
``NEARKIN_BENCH_SERIES`` for ``python -m benchmarks``.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nearkin as nk
from benchmarks.support.harness import report, report_speedup

_FOLDER_VARIABLE = "NEARKIN_BENCH_SERIES"
# The archive's 1-NN error rates under Euclidean distance, and under DTW with the full window.
_PUBLISHED = {
    "ArrowHead": (0.2000, 0.2971),
    "Coffee": (0.0, 0.0),
    "GunPoint": (0.0867, 0.0933),
    "ItalyPowerDemand": (0.0447, 0.0496),
    "OSULeaf": (0.4793, 0.4091),
    "Trace": (0.2400, 0.0),
}
_MAX_RACED_CELLS = 2e9  # Only the first queries of a larger set are raced, to spare the peer.


class SeriesSet(NamedTuple):
    name: str
    labels: np.ndarray
    rows: np.ndarray
    query_labels: np.ndarray
    queries: np.ndarray


def _read(folder: Path, stem: str) -> tuple[np.ndarray, np.ndarray]:
    paths = sorted(folder.rglob(f"{stem}.tsv*"))
    if not paths:
        raise SystemExit(f"{folder} has no {stem}.tsv.")
    table = np.loadtxt(paths[0])
    return table[:, 0], np.ascontiguousarray(table[:, 1:])


def _sets() -> Iterator[SeriesSet]:
    if _FOLDER_VARIABLE not in os.environ:
        print(f"Not run: set {_FOLDER_VARIABLE} to a folder of the UCR archive.", flush=True)
        return
    folder = Path(os.environ[_FOLDER_VARIABLE])
    for name in _PUBLISHED:
        yield SeriesSet(name, *_read(folder, f"{name}_TRAIN"), *_read(folder, f"{name}_TEST"))


def series_errors() -> None:
    """1-NN error rates on six sets of time series, against the published ones."""
    for data in _sets():
        for window, published in zip((0, None), _PUBLISHED[data.name], strict=True):
            model = nk.KNeighborsClassifier(1, metric="dtw", metric_params={"window": window})
            error = 1 - model.fit(data.rows, data.labels).score(data.queries, data.query_labels)
            report(
                f"{data.name}, window {window}: off the published by",
                f"error {error:.4f}, published {published:.4f}",
                abs(round(error, 4) - published),
                at_most=0,
            )


def _race(data: SeriesSet, share: float) -> None:
    from dtaidistance import dtw
    from dtaidistance.subsequence.dtw import subsequence_search

    rows, length = data.rows, data.rows.shape[1]
    queries = data.queries[: int(_MAX_RACED_CELLS / rows.size / length)]
    both = np.vstack([queries, rows])
    window = int(share * length) + 1  # dtaidistance counts the diagonal too.
    found: dict[str, np.ndarray] = {}

    def ours() -> None:
        found["nearkin"] = nk.Index(rows, "dtw", {"window": share}).search(queries, 1)[0][:, 0]

    def matrix() -> None:
        block = (0, len(queries)), (len(queries), len(both))
        distances = dtw.distance_matrix_fast(
            both, block, compact=True, parallel=True, window=window, use_pruning=True
        )
        found["matrix"] = np.reshape(distances, (len(queries), -1)).min(axis=1)

    def search() -> None:
        searches = (
            subsequence_search(query, rows, {"window": window}, use_lb=True, use_c=True)
            for query in queries
        )
        found["search"] = np.array([one.best_match().distance for one in searches])

    ours()  # Compiles the kernels.
    report_speedup(
        f"{data.name}, {len(queries)} in {len(rows)} × {length}, window {share:.0%}",
        ours,
        {"dtaidistance: parallel, pruned": matrix, "dtaidistance: LB_Keogh": search},
        at_least=10,
    )
    # Its pruning now and then rounds a distance to infinity, so take the lesser of its two answers.
    expected = np.minimum(found["matrix"], found["search"])
    np.testing.assert_allclose(found["nearkin"], expected, rtol=1e-12)


def series_speed() -> None:
    """1-NN under DTW, with the full window and with a tenth, beside dtaidistance."""
    for data in _sets():
        for share in 1.0, 0.1:
            _race(data, share)


SUITES = [series_errors, series_speed]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.suites.series", description=__doc__)
    parser.add_argument("folder")
    os.environ[_FOLDER_VARIABLE] = parser.parse_args().folder
    for suite in SUITES:
        suite()
