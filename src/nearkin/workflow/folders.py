"""Predicting for a folder of Parquet files, here or on a Dask cluster."""

import importlib
import tempfile
import warnings
from pathlib import Path

from pyarrow import parquet

from nearkin._utils.messages import Spelling, current_spelling, option, using_spelling
from nearkin._utils.progress import report, tracked
from nearkin.estimators.protocols import FittedPredictor
from nearkin.io.dialect import Dialect
from nearkin.io.formats.parquet import parquet_files, partition_keys
from nearkin.io.writing import write_file
from nearkin.workflow.predict import UncertaintyOptions, load_predictor, predict_file

_CONNECT_SECONDS = 10

# The arguments of `_predict_one_file` that follow the model.
_Job = tuple[Path, Path, Dialect, UncertaintyOptions]


def _predict_one_file(
    model: FittedPredictor,
    source: Path,
    out: Path,
    dialect: Dialect,
    uncertainty: UncertaintyOptions,
) -> int:
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        tables = predict_file(model, source, dialect, uncertainty)
        # The output's path holds the partition keys, as the input's does.
        in_path = set(dialect.partition_keys) - set(parquet.read_schema(source).names)
        return write_file((table.drop_columns(list(in_path)) for table in tables), out)
    except ValueError as error:
        raise ValueError(f"In {source}: {error}") from None


def _predict_on_worker(spelling: Spelling | None, model: FittedPredictor, job: _Job) -> int:
    with using_spelling(spelling):
        return _predict_one_file(model, *job)


def _load_from_bytes(content: bytes) -> FittedPredictor:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.nk")
        path.write_bytes(content)
        return load_predictor(path)


def _predict_on_cluster(address: str, model: Path, jobs: list[_Job]) -> int:
    importlib.import_module("nearkin.distributed")  # Says how to install Dask, if need be.
    from distributed import Client, as_completed

    with (
        warnings.catch_warnings(),
        Client(address, timeout=_CONNECT_SECONDS, set_as_default=False) as client,
    ):
        warnings.filterwarnings("ignore", "Sending large graph")
        # As a task rather than scattered data, the model survives the loss of a worker.
        loaded = client.submit(_load_from_bytes, model.read_bytes(), pure=False)
        spelling = current_spelling()
        futures = [
            client.submit(_predict_on_worker, spelling, loaded, job, pure=False) for job in jobs
        ]
        n_rows = 0
        for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
            n_rows += future.result()
            report("Predicting files", done, len(jobs))
    return n_rows


def _are_nested(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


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
    sources = parquet_files(data)
    if out is None or out.is_file() or _are_nested(out.resolve(), data):
        raise ValueError(
            f"For a folder, {option('out')} must name another folder, apart from {data}."
        )
    predictor = load_predictor(model)
    jobs = []
    for source in sources:
        file_dialect = dialect._replace(partition_keys=partition_keys(source, data))
        destination = (out.resolve() / source.relative_to(data)).with_suffix(".parquet")
        jobs.append((source, destination, file_dialect, uncertainty))
    if scheduler is not None:
        return _predict_on_cluster(scheduler, model, jobs)
    return sum(_predict_one_file(predictor, *job) for job in tracked("Predicting files", jobs))
