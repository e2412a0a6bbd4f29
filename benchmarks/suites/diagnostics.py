"""Diagnostics, thinning and the report, on large data."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import nearkin as nk
from benchmarks.support.data import all_flights, load
from benchmarks.support.harness import race, report, timed
from nearkin.io.dialect import Dialect
from nearkin.workflow.fitting import Job, fit_file
from nearkin.workflow.report.page import render_report


def diagnostics() -> None:
    """Every diagnostic at once, on all the flights."""
    rows, delays = all_flights()
    jobs = {
        name: partial(nk.diagnostics.diagnose, rows, y)
        for name, y in [("amounts", delays), ("classes", delays > 15)]
    }
    times = race({name: partial(job, metric="euclidean") for name, job in jobs.items()})
    for name, taken in times.items():
        report(f"diagnosing {len(rows):,} flights, {name}, seconds", "", taken, at_most=10)
    for name, job in jobs.items():
        _, taken = timed(job)
        report(f"the same with an Auto model, {name}, seconds", "", taken, at_most=10)


def thinning() -> None:
    """Condensing fashion, and editing it with 15% of its labels flipped."""
    rows, labels, queries, truth, _ = load("fashion")

    def accuracy(kept, y) -> float:
        return nk.KNeighborsClassifier(1).fit(rows[kept], y[kept]).score(queries, truth)

    everyone, kept = slice(None), nk.condense(rows, labels)
    if nk.KNeighborsClassifier(1).fit(rows[kept], labels[kept]).score(rows, labels) < 1:
        raise AssertionError("the condensed rows misclassify a source row")
    clean, taken = (
        accuracy(everyone, labels),
        race({"condense": partial(nk.condense, rows, labels)})["condense"],
    )
    report(
        "condensing fashion, seconds",
        f"{len(kept):,} rows kept; accuracy {accuracy(kept, labels):.3f} from {clean:.3f}",
        taken,
        at_most=60,
    )

    rng = np.random.default_rng(0)
    noisy = (labels + rng.integers(1, 10, len(labels)) * (rng.random(len(labels)) < 0.15)) % 10
    flipped, edited = accuracy(everyone, noisy), accuracy(nk.edit(rows, noisy), noisy)
    report(
        "share of the loss that editing recovers",
        f"accuracy {flipped:.3f}, then {edited:.3f}",
        (edited - flipped) / (clean - flipped),
        at_least=0.5,
    )


def report_size() -> None:
    """The report of a million rows."""
    flights, rng = load("flights"), np.random.default_rng(0)
    drawn = rng.integers(0, len(flights.rows), 1_000_000)
    table = pd.DataFrame(flights.rows[drawn] + rng.normal(0, 0.05, (len(drawn), 10))).add_prefix(
        "column "
    )
    with tempfile.TemporaryDirectory() as folder:
        table.assign(delay=flights.labels[drawn]).to_parquet(
            path := Path(folder, "flights.parquet")
        )
        page = render_report(fit_file(path, Job("delay"), Dialect()), path.name)
    report("the report of 1,000,000 rows, MB", "", len(page.encode()) / 1e6, at_most=5)


SUITES = [diagnostics, thinning, report_size]
