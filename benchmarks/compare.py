"""Time this checkout against another: ``python -m benchmarks.compare OTHER_CHECKOUT [WORD ...]``.

Each runs in a process of its own. They take turns at every case, so that a noisy moment falls on
both alike. Words, if given, choose the cases that have one of them in their name.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nearkin as nk
from benchmarks.support.data import load
from benchmarks.support.harness import K, report

Case = Callable[[], Callable[[], Any]]  # Prepares, and gives what is timed.

ROOT = Path(__file__).parent.parent
_MIN_ROUNDS, _MAX_ROUNDS = 4, 40
_SECONDS_FOR_EACH = 3.0
_SMALL = np.random.default_rng(0).normal(size=(5000, 10))
_LABELS = (_SMALL[:, 0] + _SMALL[:, 1] > 0).astype(int)


def _build_and_search(name: str, n_queries: int | None = None, **arguments: Any) -> Any:
    data = load(name)
    arguments = {"metric": data.metric, **arguments}
    return lambda: nk.Index(data.rows, **arguments).search(data.queries[:n_queries], K)


def _search(name: str, **arguments: Any) -> Any:
    data = load(name)
    return partial(nk.Index(data.rows, data.metric, **arguments).search, data.queries, K)


def _one_by_one(call: Callable[[Any], Any], rows: Any) -> Any:
    singles = [rows[row : row + 1] for row in range(rows.shape[0])]
    return lambda: list(map(call, singles))


def _single_searches(name: str, **arguments: Any) -> Any:
    data = load(name)
    index = nk.Index(data.rows, data.metric, **arguments)
    return _one_by_one(partial(index.search, k=K), data.queries[:100])


def _single_predictions(model: Any, method: str = "predict", n_rows: int = 1000) -> Any:
    return _one_by_one(getattr(model.fit(_SMALL[:n_rows], _LABELS[:n_rows]), method), _SMALL[:300])


def _stream(model: Any) -> Any:
    def run() -> None:
        model.fit(_SMALL[:10], _LABELS[:10])
        for row in range(3000):
            model.predict(_SMALL[row : row + 1])
            model.partial_fit(_SMALL[row : row + 1], _LABELS[row : row + 1])

    return run


def _fit_and_predict(model: Any, n_rows: int | None = None, n_queries: int | None = None) -> Any:
    data = load("flights")
    y = data.labels > 0 if "Classifier" in type(model).__name__ else data.labels
    return lambda: model.fit(data.rows[:n_rows], y[:n_rows]).predict(data.queries[:n_queries])


def _within() -> Any:
    data = load("cities")
    return partial(nk.Index(data.rows).within, data.queries, 0.002)


def _edit() -> None:
    index = nk.Index(_SMALL)
    for row in range(300):
        index.remove([row])
        index.add(_SMALL[row : row + 1])


def _search_allowed() -> Any:
    index = nk.Index(_SMALL)
    return _one_by_one(partial(index.search, k=K, allow=np.arange(0, 5000, 2)), _SMALL[:100])


def _save_and_load() -> Any:
    model = nk.KNeighborsClassifier().fit(_SMALL, _LABELS)

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            nk.save(model, Path(folder, "model.nk"))
            nk.load(Path(folder, "model.nk"))

    return run


def _on_dask() -> Any:
    import dask.array as da

    data = load("flights")
    rows, y = da.from_array(data.rows, (70_000, -1)), da.from_array(data.labels, 70_000)
    model = nk.distributed.KNeighborsRegressor().fit(rows, y)
    return lambda: model.predict(data.queries).compute()


def _command(*arguments: str) -> Any:
    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [sys.executable, *arguments], cwd=folder, check=True, capture_output=True
            )

    return run


def _cases() -> Iterator[tuple[str, Case]]:
    for name in "fashion", "embeddings", "tfidf", "cities", "places", "flights":
        yield f"build and search {name}", partial(_build_and_search, name)
    for algorithm in "brute", "kd_tree", "ball_tree", "va_file":
        case = partial(_build_and_search, "15 Gaussian columns", 2000, algorithm=algorithm)
        yield f"build and search 15 columns by {algorithm}", case
    for metric in "manhattan", "hamming":
        yield f"{metric} on fashion", partial(_build_and_search, "fashion", 100, metric=metric)
    for algorithm in "graph", "lsh":
        approximate = {"algorithm": algorithm, "recall": 0.95}
        yield f"build {algorithm}", partial(_build_and_search, "fashion", 10, **approximate)
        yield f"search {algorithm}", partial(_search, "embeddings", **approximate)
    yield "within a radius", _within
    for name in "embeddings", "tfidf", "cities":
        yield f"one query a call, {name}", partial(_single_searches, name)
    yield "one query a call, graph", partial(_single_searches, "embeddings", recall=0.95)
    yield "one query a call, with allow", _search_allowed
    yield "add and remove single rows", lambda: _edit

    classifier, regressor = nk.KNeighborsClassifier, nk.KNeighborsRegressor
    yield "one-row predict, classifier", partial(_single_predictions, classifier())
    yield "one-row predict_proba", partial(_single_predictions, classifier(), "predict_proba")
    yield "one-row predict, regressor", partial(_single_predictions, regressor(weights="distance"))
    yield "one-row predict, radius", partial(_single_predictions, nk.RadiusNeighborsRegressor(2))
    yield "one-row predict, Auto", partial(_single_predictions, nk.AutoClassifier())
    yield "streaming, classifier", partial(_stream, classifier(window=1000))
    yield "streaming, regressor", partial(_stream, regressor(window=1000))
    yield "fit and predict, classifier", partial(_fit_and_predict, classifier())
    yield "fit and predict, linear", partial(_fit_and_predict, regressor(30, aggregate="linear"))
    yield "fit and predict, LSH", partial(_fit_and_predict, nk.LSHClassifier(), 50_000)
    yield "grid, leave-one-out", partial(_fit_and_predict, nk.KNeighborsClassifierCV(), 30_000, 9)
    by_scorer = nk.KNeighborsClassifierCV(cv=3, scoring="neg_log_loss")
    yield "grid, by a scorer", partial(_fit_and_predict, by_scorer, 5000, 9)
    for model in nk.AutoClassifier(), nk.AutoRegressor():
        yield f"fit and predict, {model}", partial(_fit_and_predict, model, 10_000, 5000)
    yield "evaluate", lambda: partial(nk.evaluate, classifier(), _SMALL, _LABELS)
    yield "diagnose", lambda: partial(nk.diagnostics.diagnose, _SMALL, _LABELS)
    yield "explain", lambda: partial(classifier().fit(_SMALL, _LABELS).explain, _SMALL[:200])
    yield "save and load", _save_and_load
    yield "start-up, an iris script", partial(_command, str(ROOT / "examples" / "iris.py"))
    yield "start-up, nearkin --help", partial(_command, "-m", "nearkin", "--help")
    yield "start-up, nearkin demo", partial(_command, "-m", "nearkin", "demo")
    yield "predict on Dask", _on_dask  # Last, as a local cluster limits this process's threads.


def serve() -> None:
    """Time each case that a line of standard input names, after one run that compiles."""
    cases = dict(_cases())
    current = None
    for line in sys.stdin:
        if line != current:
            current = line
            run = cases[line.strip()]()
            run()
        start = time.perf_counter()
        run()
        print(time.perf_counter() - start, flush=True)


def _start(checkout: Path) -> subprocess.Popen[str]:
    source = checkout.resolve() / "src"
    if not (source / "nearkin").is_dir():
        sys.exit(f"{checkout} is not a checkout of nearkin.")
    subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    return subprocess.Popen(
        [sys.executable, "-c", "from benchmarks.compare import serve; serve()"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(source)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _time(server: subprocess.Popen[str], name: str) -> float:
    print(name, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    with _start(ROOT) as this, _start(arguments.other) as other:
        for name, _ in _cases():
            if arguments.words and not any(word in name for word in arguments.words):
                continue
            ours, theirs = [], []
            while len(ours) < _MIN_ROUNDS or (
                len(ours) < _MAX_ROUNDS and sum(ours) < _SECONDS_FOR_EACH
            ):
                ours.append(_time(this, name))
                theirs.append(_time(other, name))
            details = f"this {min(ours):.3g} s, other {min(theirs):.3g} s"
            report(name, details, min(ours) / min(theirs), at_most=1.05)


if __name__ == "__main__":
    main()
