"""Where results may be written, checked before the work starts."""

from pathlib import Path

from nearkin._utils.files import atomic_write, check_destination
from nearkin._utils.messages import option
from nearkin.io.source import table_stem
from nearkin.storage.container import MAGIC

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")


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
    """Refuse what `check_output` does, and a name that is of no format for tables."""
    if out is not None and out.suffix.lower() not in _TABLE_SUFFIXES:
        raise ValueError(f"Cannot write {out}: its name must end in {', '.join(_TABLE_SUFFIXES)}.")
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
    """Give `out`, which may replace only a model file, or by default a name like the data's."""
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


def write_page(page: str, path: Path) -> None:
    """Write an HTML page atomically."""
    with atomic_write(path) as file:
        file.write(page.encode())
