"""Results as tables for people or JSON for programs, and progress on a terminal."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from nearkin._utils.progress import progress_listener
from nearkin.diagnostics.verdict import Diagnosis, comparison
from nearkin.explain.explanation import Explanation
from nearkin.io import writing
from nearkin.model_selection.result import Evaluation
from nearkin.tables.display import brief, printable

_MAX_COLUMNS, _MAX_CLASSES, _MAX_CONFUSION_CLASSES, _MAX_ROWS = 40, 20, 8, 10


def _text(value: Any) -> Text:
    """Keep a user's text from being read as markup, or from steering the terminal."""
    return Text(printable(str(value)))


def print_line(line: str = "", style: str = "", to_stderr: bool = False) -> None:
    """Print a line."""
    console = Console(stderr=to_stderr)
    console.print(_encodable(_text(line), console), style=style, soft_wrap=True)


def _encodable(text: Text, console: Console) -> Text:
    return Text(text.plain.encode(console.encoding, "replace").decode(console.encoding))


def _print_table(title: str, lines: list[list[Any]]) -> None:
    console, table = Console(), Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    header, *rows = ([_encodable(_text(cell), console) for cell in line] for line in lines)
    for cell in header:
        table.add_column(cell, overflow="fold")
    for row in rows:
        table.add_row(*row)
    print_line()
    print_line(title, "bold")
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_json(value: Any) -> None:
    """Print one strict JSON document."""
    print(json.dumps(writing.to_json_value(value), indent=2))


@contextlib.contextmanager
def progress(enabled: bool = True) -> Iterator[None]:
    """Show a bar for each running job, if standard error is a terminal."""
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    is_shown, tasks = enabled and sys.stderr.isatty(), dict[str, TaskID]()
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)

    def show(job: str, done: int, total: int | None) -> None:
        if job not in tasks:
            tasks[job] = bars.add_task(job, total=total)
        description = f"{job}: {done:,} rows" if done and total is None else job
        bars.update(tasks[job], completed=done, description=description)
        if done == total:
            bars.remove_task(tasks.pop(job))

    with contextlib.ExitStack() as stack:
        if is_shown:
            stack.enter_context(bars)
            stack.enter_context(progress_listener(show))
        yield


def write_rows(tables: Iterable[Any], out: Path | None, as_json: bool) -> None:
    """Write rows to a file, or else to standard output."""
    with progress(out is not None or not sys.stdout.isatty()):
        if out is None:
            (writing.write_json_lines if as_json else writing.write_delimited)(
                tables, sys.stdout.buffer
            )
            sys.stdout.flush()
            return
        n_rows = writing.write_file(tables, out)
    print_written(n_rows, out, as_json)


def print_written(n_rows: int, out: Path | None, as_json: bool) -> None:
    """Say where rows went."""
    if as_json:
        print_json({"rows": n_rows, "file": out})
    else:
        print_line(f"Wrote {n_rows:,} rows to {out}.")


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the scores beside the baselines, and how each class fared."""
    _print_table(
        f"Score on {len(evaluation.rows):,} unseen rows ({evaluation.method})", evaluation.table()
    )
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
    """Say how many rows were left out."""
    if count:
        print_line(f"Left out {count:,} {'row' if count == 1 else 'rows'} with no target.")


def print_fit(fitted: Any) -> None:
    """Print how the columns were read, what was chosen, and the held-out score."""
    summary, classes = fitted.to_dict(), fitted.evaluation.classes
    kind = "an amount" if classes is None else f"one of {len(classes):,} classes"
    kept = f", and kept {summary['rows_kept']:,} of them" * (summary["rows_kept"] < summary["rows"])
    print_line(f"Learned {summary['target']}, as {kind}, from {summary['rows']:,} rows{kept}.")
    print_unlabeled(summary["rows_without_target"])
    shown, n_columns = fitted.leading_columns(_MAX_COLUMNS), len(summary["columns"])
    lines = [
        [
            one["name"],
            one["kind"],
            "" if one["weight"] is None else f"{one['weight']:.0%}",
            one["note"] or "",
        ]
        for one in shown
    ]
    more = f" ({len(shown)} of {n_columns:,}; --json lists all)" * (len(shown) < n_columns)
    _print_table(f"Columns{more}", [["name", "read as", "weight", ""], *lines])
    _print_table("Neighbour models", fitted.model_table())
    print_evaluation(fitted.evaluation)
    print_line()
    print_line(" ".join(comparison(fitted.evaluation)))


def print_explanation(explanation: Explanation) -> None:
    """Print the rows behind a prediction; in two tables, so that they fit a terminal."""
    print_line(" ".join(explanation.sentences()))
    lines = explanation.table()
    cut = lines[0].index("differs most in", 4) if explanation.voter == "row" else len(lines[0])
    _print_table("Neighbours", [line[:4] + line[cut:] for line in lines if line[0] != "query"])
    if cut > 4:
        _print_table(
            "Their cells",
            [line[:1] + line[4:cut] for line in lines if not line[0].endswith("more")],
        )


def print_diagnosis(diagnosis: Diagnosis) -> None:
    """Print the verdict, the figures behind it, and the oddest rows."""
    print_line(" ".join(diagnosis.verdict))
    _print_table(
        "Standardised columns, before any weighting", [["", "here", ""], *diagnosis.table()]
    )
    if (suspects := diagnosis.suspect_labels) and len(suspects.rows):
        lines = list(
            zip(
                suspects.rows,
                *(map(brief, one[:_MAX_ROWS]) for one in suspects[1:3]),
                strict=False,
            )
        )
        _print_table(
            "Most at odds with their neighbours (rows count from 0)",
            [["row", "is", "neighbours say"], *map(list, lines)],
        )
    if len(outliers := diagnosis.outliers.rows[:_MAX_ROWS]):
        print_line()
        print_line(f"The most outlying rows: {', '.join(map(str, outliers))}.")
