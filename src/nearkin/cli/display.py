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

from nearkin.kernels.progress import listening
from nearkin.selection.report_card import Evaluation, figure
from nearkin.tables import writing

_MOST_COLUMNS, _MOST_CLASSES, _MOST_CONFUSED = 40, 20, 8


def _text(value: Any) -> Text:
    """Keep a user's text from being read as markup, or from steering the terminal."""
    return Text("".join(one if one.isprintable() else repr(one)[1:-1] for one in str(value)))


def say(line: str = "", style: str = "", to_errors: bool = False) -> None:
    """Print a line."""
    console = Console(stderr=to_errors)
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
    say()
    say(title, "bold")
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_json(value: Any) -> None:
    """Print one strict JSON document."""
    print(json.dumps(writing.plain_json(value), indent=2))


@contextlib.contextmanager
def progress(is_wanted: bool = True) -> Iterator[None]:
    """Show a bar for each running job, if standard error is a terminal."""
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    is_shown, tasks = is_wanted and sys.stderr.isatty(), dict[str, TaskID]()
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
            stack.enter_context(listening(show))
        yield


def deliver(tables: Iterable[Any], out: Path | None, as_json: bool) -> None:
    """Write rows to a file, or else to standard output."""
    sizes: list[int] = []

    def counted() -> Iterator[Any]:
        for table in tables:
            sizes.append(table.num_rows)
            yield table

    with progress(out is not None or not sys.stdout.isatty()):
        if out is None:
            (writing.write_json_lines if as_json else writing.write_delimited)(
                counted(), sys.stdout.buffer
            )
            sys.stdout.flush()
            return
        writing.write_file(counted(), out)
    if as_json:
        print_json({"rows": sum(sizes), "file": str(out)})
    else:
        say(f"Wrote {sum(sizes):,} rows to {out}.")


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the scores beside the baselines, and how each class fared."""
    _print_table(
        f"Score on {len(evaluation.rows):,} unseen rows ({evaluation.method})", evaluation.table()
    )
    if evaluation.classes is None:
        return
    per_class, is_confused = evaluation.per_class, len(evaluation.classes) <= _MOST_CONFUSED
    lines: list[list[Any]] = [
        [
            name,
            *("-" if one[key] != one[key] else figure(one[key]) for key in ("precision", "recall")),
            one["rows"],
        ]
        for name, one in per_class.items()
    ]
    header = ["class", "precision", "recall", "rows"]
    if is_confused:
        header += [f"called {name}" for name in per_class]
        lines = [
            line + counts
            for line, counts in zip(lines, evaluation.confusion_matrix.tolist(), strict=True)
        ]
    largest = (
        sorted(lines, key=lambda line: -line[3])[:_MOST_CLASSES]
        if len(lines) > _MOST_CLASSES
        else lines
    )
    title = (
        "By class" if largest is lines else f"The {_MOST_CLASSES} largest of {len(lines):,} classes"
    )
    _print_table(title, [header, *largest])


def print_unlabelled(count: int) -> None:
    """Say how many rows were left out."""
    if count:
        say(f"Left out {count:,} {'row' if count == 1 else 'rows'} with no target.")


def print_fit(summary: dict[str, Any], evaluation: Evaluation) -> None:
    """Print how the columns were read, what was chosen, and the held-out score."""
    classes = evaluation.classes
    kind = "an amount" if classes is None else f"one of {len(classes):,} classes"
    say(f"Learned {summary['target']}, as {kind}, from {summary['rows']:,} rows.")
    print_unlabelled(summary["rows_without_target"])

    columns = sorted(
        summary["columns"], key=lambda one: -(-1 if one["weight"] is None else one["weight"])
    )
    shown = [one for place, one in enumerate(columns) if place < _MOST_COLUMNS or one["note"]][
        : 3 * _MOST_COLUMNS
    ]
    lines = [
        [
            one["name"],
            one["kind"],
            "" if one["weight"] is None else f"{one['weight']:.0%}",
            one["note"] or "",
        ]
        for one in shown
    ]
    more = (
        f" ({len(shown)} of {len(columns):,}; --json lists all)"
        if len(shown) < len(columns)
        else ""
    )
    _print_table(f"Columns{more}", [["name", "read as", "weight", ""], *lines])
    lines = [
        [
            f"{one['share']:.0%}",
            one["n_neighbors"],
            one["metric"],
            one["scaling"] + " and trend" * one["trend"],
            one["weights"],
            one["aggregate"] + f", ridge {one['ridge']:g}" * (one["aggregate"] == "linear"),
        ]
        for one in summary["models"]
    ]
    _print_table(
        "Neighbour models", [["share", "k", "metric", "scaling", "weights", "aggregate"], *lines]
    )
    print_evaluation(evaluation)
    if summary["model_file"]:
        say()
        say(f"Saved the model to {summary['model_file']}.")
