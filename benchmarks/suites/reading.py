"""Reading a large CSV file, and the memory that predicting for one takes."""

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import nearkin as nk
from benchmarks.support.harness import report, report_ratio
from nearkin.cli import main
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.tables.kinds import infer_column_types

_N_ROWS = 1_000_000
_KINDS = {
    "id": "identifier",
    **dict.fromkeys(["price", "ratio", "score", "weight", "count", "age", "income"], "number"),
    **dict.fromkeys(["region", "product", "city"], "category"),
    "member": "boolean",
    "day": "date",
    "note": "text",
}


def mixed_table(n_rows: int) -> pd.DataFrame:
    """Make 14 columns of every kind, some with gaps and some that need quotes."""
    random = np.random.default_rng(0)
    days = pd.date_range("2015-01-01", periods=3000).strftime("%Y-%m-%d")
    notes = [f"parcel {number}, left at the door" for number in range(5000)]
    columns = {
        "id": np.arange(n_rows),
        "price": random.lognormal(4, 1, n_rows).round(2),
        "ratio": random.random(n_rows).round(4),
        "score": random.normal(size=n_rows).round(6),
        "weight": np.where(random.random(n_rows) < 0.1, np.nan, random.random(n_rows).round(3)),
        "count": random.poisson(5, n_rows),
        "age": random.integers(18, 90, n_rows),
        "income": random.integers(10_000, 200_000, n_rows),
        "region": random.choice(["north", "south", "east", "west"], n_rows),
        "product": random.choice([f"P-{number}" for number in range(500)], n_rows),
        "city": random.choice(["Zürich", "Oslo", "São Paulo", "Lyon"], n_rows),
        "member": random.choice(["yes", "no"], n_rows),
        "day": random.choice(days, n_rows),
        "note": random.choice(notes, n_rows),
    }
    return pd.DataFrame(columns)


def _read_with_kinds(path: Path) -> None:
    table = read_whole(path, Dialect()).table
    kinds = {name: one.kind for name, one in infer_column_types(table, None).items()}
    if kinds != _KINDS or table.shape[0] != _N_ROWS:
        raise AssertionError(f"{table.shape[0]} rows were read as {kinds}")


def _predict_peak_bytes(model: Path, data: Path) -> int:
    if main(["predict", str(model), str(data), "--out", str(data.with_suffix(".parquet"))]):
        raise AssertionError("predict failed")
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _peak_bytes(model: Path, data: Path) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_predict_peak_bytes, model, data).result()


def reading() -> None:
    """A CSV of a million rows against pandas, and predict's memory on four times as many."""
    frame = mixed_table(_N_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        small = Path(folder, "small.csv")
        frame.to_csv(small, index=False)
        entrants = {
            "nearkin": lambda: _read_with_kinds(small),
            "pandas": lambda: pd.read_csv(small),
        }
        report_ratio("read 1,000,000 × 14 with kinds, over pandas", entrants, at_most=2)

        header, _, rows = small.read_bytes().partition(b"\n")
        large = Path(folder, "large.csv")
        large.write_bytes(header + b"\n" + 4 * rows)
        model = Path(folder, "model.nk")
        learned = frame[:200]
        nk.save(nk.KNeighborsRegressor().fit(learned[["age", "count"]], learned["price"]), model)
        _peak_bytes(model, small)  # Compiling takes memory too.
        peaks = [_peak_bytes(model, data) for data in (small, large)]
    details = " and ".join(f"{peak / 1e6:.0f} MB" for peak in peaks)
    report(
        "predict's peak memory, 4,000,000 rows over 1,000,000",
        details,
        peaks[1] / peaks[0],
        at_most=1.2,
    )


SUITES = [reading]
