"""Checking every row of a large table for suspect targets."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.support.data import all_flights
from benchmarks.support.harness import report, timed
from nearkin.io.dialect import Dialect
from nearkin.workflow.diagnosing import diagnose_file

_N_ROWS = 300_000
_N_PLANTED = 30


def _flights() -> pd.DataFrame:
    rows, delays = (part[:_N_ROWS] for part in all_flights())
    return pd.DataFrame(rows).add_prefix("column ").assign(y=delays.astype(float))


def _clusters() -> pd.DataFrame:
    """Make 10 classes that differ a little in each of 40 columns, so that no tree can help."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 10, _N_ROWS)
    rows = rng.normal(size=(10, 40))[labels] + rng.normal(size=(_N_ROWS, 40))
    return pd.DataFrame(rows.round(3)).add_prefix("column ").assign(y=labels)


def _time_diagnosis(name: str, table: pd.DataFrame, is_classification: bool) -> None:
    planted = np.random.default_rng(1).choice(len(table), _N_PLANTED, replace=False)
    y = table["y"].to_numpy().copy()
    y[planted] = (y[planted] + 1) % 10 if is_classification else y[planted] + 2000
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "data.csv"), Path(folder, "suspects.csv")
        table.assign(y=y)[:5000].to_csv(data, index=False)
        diagnose = partial(diagnose_file, data, Dialect(), "y", is_classification, {})
        diagnose()  # Compiles the kernels.
        table.assign(y=y).to_csv(data, index=False)
        diagnosis, taken = timed(lambda: diagnose(out=out))
        written = pd.read_csv(out)["row"]
    n_found = np.isin(planted, written).sum()
    n_checked = diagnosis.suspect_labels.n_checked
    if n_checked != _N_ROWS or n_found < 0.9 * _N_PLANTED:
        raise AssertionError(f"{n_checked} rows were checked, and {n_found} wrong targets found")
    found = f"{n_found} of {_N_PLANTED} among {len(written):,} suspects"
    report(f"diagnosing {_N_ROWS:,} {name}, seconds", found, taken, at_most=60)


def suspects() -> None:
    """The suspects of 300,000 rows, of which a few have a wrong target."""
    _time_diagnosis("flights", _flights(), is_classification=False)
    _time_diagnosis("rows of 40 columns", _clusters(), is_classification=True)


SUITES = [suspects]
