"""The Auto models on queries with missing cells, and on a training set with one wild target.

The tables are those of `boosting`, in the folder that ``NEARKIN_TABLES`` names.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nearkin as nk
from benchmarks.suites.boosting import CLASSES
from benchmarks.support.harness import report

TABLES = ["california", "abalone", "cpu_act", "protein", "bike_sharing", "magic", "electricity"]
# The method was not shaped on these.
FURTHER_TABLES = ["kin8nm", "elevators", "wine_quality", "adult", "churn", "phoneme", "satimage"]
_N_LEARNED, _N_QUERIES = 3000, 1000


def _error(model: Any, queries: Any, truth: Any) -> float:
    """Give the RMSE or the log loss."""
    if isinstance(model, nk.AutoRegressor):
        return np.sqrt(np.mean((model.predict(queries) - truth) ** 2))
    return -np.log(model.predict_proba(queries)[np.arange(len(truth)), truth]).mean()


def _coverage(model: Any, queries: Any, truth: Any) -> float:
    if isinstance(model, nk.AutoRegressor):
        lower, upper = model.predict_interval(queries).T
        return np.mean((lower <= truth) & (truth <= upper))
    return np.mean([one in own for one, own in zip(truth, model.predict_set(queries), strict=True)])


def _calibration_error(model: Any, queries: Any, truth: Any) -> float:
    """Give the mean gap between confidence and accuracy, over five equal bins of confidence."""
    probabilities = model.predict_proba(queries)
    confidences = probabilities.max(axis=1)
    gaps = (confidences - (probabilities.argmax(axis=1) == truth))[confidences.argsort()]
    return np.mean([abs(part.mean()) for part in np.array_split(gaps, 5)])


def _run(folder: Path, name: str) -> None:
    X = pd.read_csv(folder / f"{name}.csv.gz")
    y = X.pop("target")
    y = pd.factorize(y, sort=True)[0] if name in CLASSES else y.to_numpy(float)
    rows, queries, truth = X[:_N_LEARNED], X[-_N_QUERIES:], y[-_N_QUERIES:]
    kind = nk.AutoClassifier if name in CLASSES else nk.AutoRegressor
    model = kind().fit(rows, y[:_N_LEARNED])
    column = next(iter(model.column_weights_))
    reduced = kind().fit(rows.drop(columns=column), y[:_N_LEARNED])
    lacking = queries.assign(**{column: None})
    ratio = _error(model, lacking, truth) / _error(reduced, queries, truth)
    report(f"{name}: error over a fit without the column", column, ratio, at_most=1.15)
    scattered = queries.mask(np.random.default_rng(0).random(queries.shape) < 0.2)
    for what, own in ("the column", lacking), ("a fifth of the cells", scattered):
        report(f"  coverage without {what}", "", _coverage(model, own, truth), at_least=0.87)
        if name in CLASSES:
            details = f"complete rows {_calibration_error(model, queries, truth):.2f}"
            report(
                "    calibration error",
                details,
                _calibration_error(model, own, truth),
                at_most=0.05,
            )


def missing_cells() -> None:
    """Queries without their weightiest column, or a fifth of all cells."""
    if "NEARKIN_TABLES" not in os.environ:
        print("missing_cells is skipped: set NEARKIN_TABLES to the folder of the tables.")
        return
    for name in TABLES + FURTHER_TABLES:
        _run(Path(os.environ["NEARKIN_TABLES"]), name)


def wild_target() -> None:
    """The error of new rows, when one of 1,000 learned targets is replaced."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    y = 1.5 * X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] / 2 + rng.normal(0, 0.3, 3000)
    queries, truth = X[1000:], y[1000:]
    clean = _error(nk.AutoRegressor().fit(X[:1000], y[:1000]), queries, truth)
    for value in 99999, 1e9, 3.4e38:
        model = nk.AutoRegressor().fit(X[:1000], np.append(value, y[1:1000]))
        ratio = _error(model, queries, truth) / clean
        report(f"one target of {value:g}: error over the clean fit's", "", ratio, at_most=1.1)
        report("  coverage", "", _coverage(model, queries, truth), at_least=0.87)


SUITES = [missing_cells, wild_target]
