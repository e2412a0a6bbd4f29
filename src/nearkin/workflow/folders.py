"""Predicting for a folder of Parquet files, here or on a Dask cluster."""

import importlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

from nearkin._utils.progress import report, tracked
from nearkin.io.reading import Dialect
from nearkin.io.writing import write_file
from nearkin.workflow.predict import UncertaintyOptions, load_predictor, predict_file

_CONNECT_SECONDS = 10


def _predict_one(
    model: Any, source: Path, target: Path, dialect: Dialect, uncertainty: UncertaintyOptions
) -> int:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        return write_file(predict_file(model, source, dialect, uncertainty), target)
    except ValueError as error:
        raise ValueError(f"In {source}: {error}") from None


def _loaded(content: bytes) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "model.nk").write_bytes(content)
        return load_predictor(Path(folder, "model.nk"))


def _on_cluster(address: str, model: Path, jobs: list[tuple[Any, ...]]) -> int:
    importlib.import_module("nearkin.distributed")  # Says how to install Dask, if need be.
    from distributed import Client, as_completed

    with (
        warnings.catch_warnings(),
        Client(address, timeout=_CONNECT_SECONDS, set_as_default=False) as client,
    ):
        warnings.filterwarnings("ignore", "Sending large graph")
        # As a task rather than scattered data, the model survives the loss of a worker.
        loaded = client.submit(_loaded, model.read_bytes(), pure=False)
        total, futures = 0, [client.submit(_predict_one, loaded, *job, pure=False) for job in jobs]
        for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
            total += future.result()
            report("Predicting files", done, len(jobs))
    return total


def predict_folder(
    model: Path,
    data: Path,
    out: Path | None,
    dialect: Dialect,
    uncertainty: UncertaintyOptions,
    scheduler: str | None,
) -> int:
    """Write a file under `out` for each one under `data`, and give the number of rows."""
    data = data.resolve()
    sources = sorted(path for path in data.rglob("*.parquet") if path.is_file())
    if not sources:
        raise ValueError(f"{data} is not a folder with .parquet files in it.")
    if (
        out is None
        or out.is_file()
        or out.resolve().is_relative_to(data)
        or data.is_relative_to(out.resolve())
    ):
        raise ValueError(f"For a folder, --out must name another folder, apart from {data}.")
    predictor = load_predictor(model)
    jobs = [
        (source, out.resolve() / source.relative_to(data), dialect, uncertainty)
        for source in sources
    ]
    if scheduler is not None:
        return _on_cluster(scheduler, model, jobs)
    return sum(_predict_one(predictor, *job) for job in tracked("Predicting files", jobs))
