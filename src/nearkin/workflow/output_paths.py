"""Checking where a command will write, before its work starts, so that no file is lost."""

from pathlib import Path

from nearkin._utils.files import check_destination
from nearkin._utils.messages import option
from nearkin.io.source import table_stem
from nearkin.io.writing import check_table_suffix
from nearkin.storage.container import MAGIC


def check_output(out: Path | None, *inputs: Path) -> None:
    """Refuse an output that is one of the inputs, or that cannot be written."""
    if out is None:
        return
    for path in inputs:
        if out.exists() and path.exists() and out.samefile(path):
            raise ValueError(
                f"{option('out')} names the input file {path}, which would be lost; choose another "
                "name."
            )
    check_destination(out)


def check_table_output(out: Path | None, *inputs: Path) -> None:
    """Check as `check_output` does, and that the suffix is that of a table format."""
    if out is not None:
        check_table_suffix(out)
    check_output(out, *inputs)


def _unused_model_path(stem: str) -> Path:
    """Give the first of ``stem.nk``, ``stem-2.nk`` and so on that does not exist."""
    path = Path(f"{stem}.nk")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}.nk")
    return path


def model_destination(out: Path | None, data: Path) -> Path:
    """Give the path of a new model file: `out`, or else an unused name like that of `data`.

    An `out` that exists must be a model file.
    """
    if out is None:
        out = _unused_model_path(table_stem(data))
    check_output(out, data)
    if out.exists():
        with out.open("rb") as file:
            if file.read(len(MAGIC)) not in (MAGIC, b""):
                raise ValueError(
                    f"{out} exists and is not a model file, so it would be lost; choose another "
                    "name."
                )
    return out


def check_report(report: Path | None, data: Path, model: Path | None) -> None:
    """Refuse a report that would replace anything but an HTML page."""
    if report is not None and (report.suffix.lower() not in (".html", ".htm") or report == model):
        raise ValueError(f"{option('report')} must name an .html file of its own; got {report}.")
    check_output(report, data)
