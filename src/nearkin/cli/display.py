"""Results as tables for people or JSON for programs."""

import contextlib
import io
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nearkin._utils.progress import paused
from nearkin.diagnostics.comparison import verdict_paragraphs
from nearkin.diagnostics.verdict import Diagnosis, paragraphs_of
from nearkin.explain.explanation import Explanation
from nearkin.io import writing
from nearkin.model_selection.evaluation.result import UNSEEN_ROWS, Evaluation
from nearkin.tables.display import format_label, printable

if TYPE_CHECKING:
    from nearkin.workflow.demo import Valuation
    from nearkin.workflow.fitting import Fitted

_MAX_COLUMNS = 40
_MAX_CLASSES = 20
_MAX_CONFUSION_CLASSES = 8
_MAX_ROWS = 10
_N_LEADING_COLUMNS = 4  # In an explanation's table, these come before the neighbours' own cells.


def _text(value: Any) -> Text:
    """Wrap text so that neither Rich markup nor terminal escape codes in it take effect."""
    return Text(printable(str(value)))


def print_line(line: str = "", style: str = "", to_stderr: bool = False) -> None:
    """Print a line."""
    console = Console(stderr=to_stderr)
    with paused():
        console.print(_encodable(_text(line), console), style=style, soft_wrap=True)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage(), "dim", to_stderr=True)


@contextlib.contextmanager
def notes() -> Iterator[None]:
    """Print what the package logs, such as a file's encoding, on standard error."""
    logger = logging.getLogger("nearkin")
    handler = _NoteHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _encodable(text: Text, console: Console) -> Text:
    """Replace the characters that the terminal's encoding lacks."""
    return Text(text.plain.encode(console.encoding, "replace").decode(console.encoding))


def _print_table(title: str, lines: list[list[Any]]) -> None:
    console = Console()
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    header, *rows = ([_encodable(_text(cell), console) for cell in line] for line in lines)
    for cell in header:
        table.add_column(cell, overflow="fold")
    for row in rows:
        table.add_row(*row)
    print_line()
    print_line(title, "bold")
    if not console.is_terminal:
        console.width = 200
    with paused():
        console.print(table)


def print_json(value: Any) -> None:
    """Print one strict JSON document."""
    text = json.dumps(writing.to_json_value(value), indent=2)
    with paused():
        print(text, flush=True)


class _TerminalOutput(io.BytesIO):
    """Standard output on a terminal. It hides the status line during each write."""

    def write(self, data: Any) -> int:
        with paused():
            n_bytes = sys.stdout.buffer.write(data)
            sys.stdout.flush()
        return n_bytes


def write_rows(tables: Iterable[pa.Table], out: Path | None, as_json: bool) -> None:
    """Write rows to a file, or else to standard output."""
    if out is not None:
        print_written(writing.write_file(tables, out), out, as_json)
        return
    write = writing.write_json_lines if as_json else writing.write_delimited
    write(tables, _TerminalOutput() if sys.stdout.isatty() else sys.stdout.buffer)
    sys.stdout.flush()


def print_written(n_rows: int, out: Path | None, as_json: bool) -> None:
    """Print how many rows were written, and where."""
    if as_json:
        print_json({"rows": n_rows, "file": out})
    else:
        print_line(f"Wrote {n_rows:,} {'row' if n_rows == 1 else 'rows'} to {out}.")


def _print_paragraphs(paragraphs: list[list[str]]) -> None:
    for number, sentences in enumerate(paragraphs):
        if number:
            print_line()
        print_line(" ".join(sentences))


def print_evaluation(evaluation: Evaluation) -> None:
    """Print each score that applies, the worst first."""
    for heading, one in evaluation.by_case():
        title = f"Score on {len(one.rows):,} unseen rows ({one.method})"
        _print_table(title if heading == UNSEEN_ROWS else f"{heading}. {title}", one.table())
        _print_classes(one)


def _print_classes(evaluation: Evaluation) -> None:
    if evaluation.classes is None:
        return
    n_classes = len(evaluation.classes)
    title = (
        f"The {_MAX_CLASSES} largest of {n_classes:,} classes"
        if n_classes > _MAX_CLASSES
        else "By class"
    )
    _print_table(title, evaluation.class_table(_MAX_CLASSES, n_classes <= _MAX_CONFUSION_CLASSES))


def print_unlabeled(count: int) -> None:
    """Print how many rows had no target."""
    if count:
        print_line(f"Left out {count:,} {'row' if count == 1 else 'rows'} with no target.")


def _print_columns(columns: list[dict[str, Any]], n_columns: int) -> None:
    lines = [["name", "read as", "weight", ""]]
    for column in columns:
        weight = "" if column["weight"] is None else f"{column['weight']:.0%}"
        lines.append([column["name"], column["kind"], weight, column["note"] or ""])
    title = "Columns"
    if len(columns) < n_columns:
        title += f" ({len(columns)} of {n_columns:,}; --json lists all)"
    _print_table(title, lines)


def print_fit(fitted: "Fitted") -> None:
    """Print how the columns were read, what was chosen, and any held-out score."""
    summary = fitted.to_dict()
    task = "an amount"
    if summary["task"] == "classification":
        task = f"one of {len(set(fitted.y)):,} classes"
    sentence = f"Learned {summary['target']}, as {task}, from {summary['rows']:,} rows"
    if summary["rows_kept"] < summary["rows"]:
        sentence += f", and kept {summary['rows_kept']:,} of them"
    print_line(f"Read the file as {fitted.file_format.describe()}.")
    print_line(f"{sentence}.")
    if costs := fitted.cost_sentence():
        print_line(costs)
    print_unlabeled(summary["rows_without_target"])
    if warning := fitted.target_sentence():
        print_line(warning)
    _print_columns(fitted.leading_columns(_MAX_COLUMNS), len(summary["columns"]))
    for case, lines in fitted.model_tables().items():
        _print_table(f"Neighbour models for {case}" if case else "Neighbour models", lines)
    if fitted.evaluation is None:
        print_line()
        return
    print_evaluation(fitted.evaluation)
    print_line()
    _print_paragraphs(verdict_paragraphs(fitted.evaluation))


def print_explanation(explanation: Explanation) -> None:
    """Print the neighbours behind a prediction, in two tables so that they fit a terminal."""
    print_line(" ".join(explanation.sentences()))
    lines = explanation.table()
    header = lines[0]
    start = _N_LEADING_COLUMNS
    stop = (
        header.index("differs most in", start)
        if explanation.neighbor_kind == "row"
        else len(header)
    )
    neighbors = [line[:start] + line[stop:] for line in lines if line[0] != "query"]
    _print_table("Neighbours", neighbors)
    if stop > start:
        cells = [line[:1] + line[start:stop] for line in lines]
        _print_table("Their cells", cells)


def print_valuation(valuation: "Valuation") -> None:
    """Print the demo's house with its comparables."""
    for sentence in valuation.opening():
        print_line(sentence)
    _print_table("Comparables", valuation.table())
    for sentence in "", *valuation.closing():
        print_line(sentence)


def print_diagnosis(diagnosis: Diagnosis, title: str) -> None:
    """Print the verdict, its statistics under a `title`, the suspect labels and the outliers."""
    _print_paragraphs(paragraphs_of(diagnosis))
    _print_table(title, [["", "here", ""], *diagnosis.table()])
    suspects = diagnosis.suspect_labels
    if suspects is not None and len(suspects.rows):
        lines = [["row", "is", "neighbours say"]]
        triples = zip(suspects.rows, suspects.targets, suspects.suggested, strict=True)
        for row, target, suggested in islice(triples, _MAX_ROWS):
            lines.append([str(row), format_label(target), format_label(suggested)])
        count = f"{len(suspects.rows):,} of {suspects.n_checked:,} rows"
        _print_table(f"Most at odds with their neighbours ({count}, which count from 0)", lines)
    if len(outliers := diagnosis.outliers.rows[:_MAX_ROWS]):
        print_line()
        print_line(f"The most outlying rows: {', '.join(map(str, outliers))}.")
