"""Choosing k, and the Auto models against forests and boosting."""

from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble, neighbors
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_digits
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nearkin as nk
from benchmarks.suites.boosting import CatBoost, LightGBM
from benchmarks.support.data import Table, all_flights, load
from benchmarks.support.harness import report, report_ratio, report_speedup, seconds, timed, traced


def grid() -> None:
    """Scoring many k with one search."""
    X, y = load_digits(return_X_y=True)
    choices = {"n_neighbors": range(1, 51), "weights": ["uniform", "distance"]}
    ours = nk.KNeighborsClassifierCV(**choices, cv=10).fit(X, y)
    refitted = GridSearchCV(nk.KNeighborsClassifier(), choices, cv=10).fit(X, y)
    np.testing.assert_allclose(
        *(one.cv_results_["mean_test_score"] for one in (ours, refitted)), rtol=1e-12
    )
    theirs = {
        f"GridSearchCV: {n_jobs}": lambda n_jobs=n_jobs: GridSearchCV(
            neighbors.KNeighborsClassifier(), choices, cv=10, n_jobs=n_jobs
        ).fit(X, y)
        for n_jobs in (1, -1)
    }
    report_speedup("digits, 100 combinations, 10 folds", lambda: ours.fit(X, y), theirs, 50)

    rows, delays = load("flights")[:2]
    model = nk.KNeighborsRegressorCV(range(1, 51), weights="uniform").fit(rows, delays)
    np.testing.assert_allclose(
        model.best_score_, model.best_estimator_.score(None, delays), rtol=1e-9
    )
    entrants = {
        "leave-one-out": lambda: model.fit(rows, delays),
        "self-query": lambda: nk.Index(rows).search(rows, 50),
    }
    report_ratio("flights, k=1..50, over one search", entrants, 1.5)


TABLES = [
    Table("palmerpenguins", "penguins", "sex", True),
    Table("modeldata", "credit_data", "Status", True),
    Table("modeldata", "mlc_churn", "churn", True),
    Table("modeldata", "cells", "class", True, ("case",)),
    Table("MASS", "fgl", "type", True),
    Table("ISLR", "Auto", "mpg", False, ("name",)),
    Table("ISLR", "Carseats", "Sales", False),
    Table("modeldata", "concrete", "compressive_strength", False),
    Table("modeldata", "ames", "Sale_Price", False),
    Table("AER", "HousePrices", "price", False),
]
# The method was not shaped on these.
FURTHER_TABLES = [
    Table("modeldata", "wa_churn", "churn", True),
    Table("MASS", "biopsy", "class", True, ("ID",)),
    Table("carData", "Chile", "vote", True),
    Table("AER", "HMDA", "deny", True),
    Table("dslabs", "brca", "y", True),
    Table("ISLR", "Credit", "Balance", False, ("ID",)),
    Table("ISLR", "Wage", "wage", False, ("logwage",)),
    Table("modeldata", "biomass", "HHV", False, ("sample", "dataset")),
    Table("mosaicData", "SaratogaHouses", "price", False),
    Table("datasets", "airquality", "Ozone", False),
]


def _encoded(model: Any) -> Any:
    numbers = (
        make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
        make_column_selector(dtype_include="number"),
    )
    levels = (
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        make_column_selector(dtype_exclude="number"),
    )
    return make_pipeline(make_column_transformer(numbers, levels), model)


def _models(is_classes: bool) -> dict[str, Any]:
    job = "Classifier" if is_classes else "Regressor"
    return {
        "nearkin": getattr(nk, f"Auto{job}")(),
        "forest": _encoded(getattr(ensemble, f"RandomForest{job}")(random_state=0, n_jobs=-1)),
        "boosting": _encoded(getattr(ensemble, f"HistGradientBoosting{job}")(random_state=0)),
        "CatBoost": CatBoost(is_classes),
        "LightGBM": LightGBM(is_classes),
        "scaled 5-NN": _encoded(getattr(neighbors, f"KNeighbors{job}")()),
    }


def _interval_scores(truth: Any, intervals: Any, coverage: float = 0.9) -> dict[str, float]:
    """Give the misses on each side, and Winkler's interval score in standard deviations."""
    lower, upper = intervals.T
    missed_by = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    interval_score = np.mean(upper - lower + 2 / (1 - coverage) * missed_by)
    return {
        "coverage": np.mean(missed_by == 0),
        "below": np.mean(truth < lower),
        "above": np.mean(truth > upper),
        "interval score": interval_score / truth.std(),
    }


def _cross_validate(table: Table) -> dict[str, float]:
    (X, y), models, folds = table.load(), _models(table.is_classes), []
    for train, test in (StratifiedKFold if table.is_classes else KFold)(
        5, shuffle=True, random_state=0
    ).split(X, y):
        fold, rows, truth, ours = {}, X.iloc[test], y.iloc[test], models["nearkin"]
        for name, model in models.items():
            fold[f"{name} s"] = timed(partial(model.fit, X.iloc[train], y.iloc[train]))[1]
            fold[name] = model.score(rows, truth)
        if table.is_classes:
            fold["coverage"] = np.mean(list(map(list.__contains__, ours.predict_set(rows), truth)))
            prior = np.tile(
                y.iloc[train].value_counts(normalize=True)[ours.classes_], (len(test), 1)
            )
            fold["log loss over the prior's"] = log_loss(
                truth, ours.predict_proba(rows)
            ) / log_loss(truth, prior)
        else:
            fold |= _interval_scores(truth.to_numpy(), ours.predict_interval(rows))
        folds.append(fold)
    return {key: float(np.mean([fold[key] for fold in folds])) for key in folds[0]}


def _compare(tables: list[Table], max_interval_score: float) -> None:
    for table in tables[0], tables[-1]:  # Compiles the kernels.
        _models(table.is_classes)["nearkin"].fit(*table.load())
    results = {}
    for table in tables:
        results[table] = result = _cross_validate(table)
        shown = (
            f"{key} {value:.3f}"
            for key, value in result.items()
            if key not in ("boosting s", "LightGBM s", "scaled 5-NN s")
        )
        print(f"  {table.name:<15}{', '.join(shown)}", flush=True)
    for is_classes, score in (True, "accuracy"), (False, "R²"):
        chosen = [result for table, result in results.items() if table.is_classes == is_classes]
        means = {name: np.mean([result[name] for result in chosen]) for name in _models(is_classes)}
        details = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
        report(
            f"mean {score}, over the forest's or boosting's",
            details,
            means["nearkin"] / max(means["forest"], means["boosting"]),
            at_least=1,
        )
        ratio = means["nearkin"] / means["CatBoost"]
        report(f"mean {score}, over CatBoost's", "", ratio, at_least=0.99)
    times = {
        name: sum(result[f"{name} s"] for result in results.values())
        for name in ("nearkin", "forest")
    }
    report(
        "fitting, over the forest", seconds(times), times["nearkin"] / times["forest"], at_most=10
    )
    report(
        "mean coverage, asking 0.9",
        "",
        np.mean([result["coverage"] for result in results.values()]),
        at_least=0.89,
    )
    regressions = [result for table, result in results.items() if not table.is_classes]
    report(
        "mean interval score, in standard deviations",
        "",
        np.mean([result["interval score"] for result in regressions]),
        at_most=max_interval_score,
    )


def tables() -> None:
    """The Auto models on ten real tables, by five folds."""
    _compare(TABLES, max_interval_score=1.575)  # That of symmetric intervals.


def further_tables() -> None:
    """The same, on ten more."""
    _compare(FURTHER_TABLES, max_interval_score=2.006)


def large_table() -> None:
    """The Auto regressor on flights, against the forest, and its memory."""
    rows, delays = all_flights()
    queries, truth = rows[-20_000:], delays[-20_000:]
    rows, delays = rows[:300_000], delays[:300_000]
    models = {
        "nearkin": nk.AutoRegressor(),
        "forest": ensemble.RandomForestRegressor(random_state=0, n_jobs=-1),
    }
    peaks = []
    for size in len(rows) // 3, len(rows):
        peaks.append(traced(partial(models["nearkin"].fit, rows[:size], delays[:size]))[1] / 1e6)
    report(
        "peak memory, for 3 times the rows",
        f"{peaks[0]:.0f} MB, {peaks[1]:.0f} MB",
        peaks[1] / peaks[0],
        at_most=3,
    )
    times = {name: timed(partial(model.fit, rows, delays))[1] for name, model in models.items()}
    scores = ", ".join(
        f"{name} {model.score(queries, truth):.3f}" for name, model in models.items()
    )
    report(
        "300,000 flights, fitting over the forest",
        f"{seconds(times)}; R² {scores}",
        times["nearkin"] / times["forest"],
        at_most=1,
    )


SUITES = [grid, tables, further_tables, large_table]
