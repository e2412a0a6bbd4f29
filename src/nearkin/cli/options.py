"""The arguments that several commands share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from importlib import import_module
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from nearkin._utils.progress import job

if TYPE_CHECKING:
    from nearkin.joining.request import ColumnPair

_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400}
_FILE_PANEL = "Reading the file (only needed if nearkin asks)"

Data = Annotated[
    Path,
    Argument(
        help="A table: CSV or other text, xlsx, Parquet, JSON, ARFF, LIBSVM or .npy. It may be "
        "compressed, and - is standard input.",
        metavar="DATA",
    ),
]
Model = Annotated[Path, Argument(help="A model file, as nearkin fit writes.", metavar="MODEL")]
OutTable = Annotated[
    Path | None,
    Option(
        "--out",
        metavar="FILE",
        help="A .csv, .tsv, .xlsx, .parquet or .jsonl file; by default, standard output.",
    ),
]
K = Annotated[int, Option("-k", "--k", min=1, help="The number of neighbours.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for other programs.")]
Time = Annotated[str | None, Option(metavar="COL", help="Tune and score on later rows.")]
Group = Annotated[
    str | None,
    Option(metavar="COL", help="Tune and score on new groups; with --time, on known ones too."),
]
Ignore = Annotated[
    list[str] | None, Option(metavar="COL", help="Leave a column out. May be repeated.")
]
Kind = Annotated[
    list[str] | None,
    Option(
        metavar="COL=KIND",
        help="Read a column as number, category, boolean, date, text or vector. May be repeated.",
    ),
]
Task = Annotated[
    Literal["auto", "classification", "regression"],
    Option(help="By default, words and up to 12 whole numbers are classes."),
]
_DIALECT_OPTIONS = {
    "encoding": Annotated[
        str | None, Option(help="Such as cp1251 or shift_jis.", rich_help_panel=_FILE_PANEL)
    ],
    "delimiter": Annotated[
        str | None,
        Option(
            help="One character, tab, space, or a code such as \\x01.", rich_help_panel=_FILE_PANEL
        ),
    ],
    "quote": Annotated[
        str | None,
        Option(help="The character around quoted cells, or none.", rich_help_panel=_FILE_PANEL),
    ],
    "header": Annotated[
        bool | None,
        Option(
            "--header/--no-header",
            help="Whether the first row holds the names.",
            rich_help_panel=_FILE_PANEL,
        ),
    ],
    "header_rows": Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many rows the header takes, as in a survey's export.",
            rich_help_panel=_FILE_PANEL,
        ),
    ],
    "names": Annotated[
        str | None,
        Option(metavar="A,B,C", help="The names of all the columns.", rich_help_panel=_FILE_PANEL),
    ],
    "decimal": Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark.", rich_help_panel=_FILE_PANEL)
    ],
    "day_first": Annotated[
        bool | None,
        Option(
            "--day-first/--month-first", help="How to read 01/02/2024.", rich_help_panel=_FILE_PANEL
        ),
    ],
    "sheet": Annotated[
        str | None, Option(help="The name of a workbook's sheet.", rich_help_panel=_FILE_PANEL)
    ],
}


@contextmanager
def running() -> Iterator[None]:
    """Load the libraries, and show a command's progress and notes while it runs."""
    with job():
        with job("Starting"):
            import_module("nearkin.io.reading")
            from nearkin.cli import display
        with display.notes():
            yield


def with_dialect_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the file-reading options to a command.

    The command's last parameter, `dialect`, receives them as one checked `Dialect`.
    """

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _DIALECT_OPTIONS}
        if given["names"] is not None:
            given["names"] = tuple(name.strip() for name in given["names"].split(","))
        with running():
            from nearkin.io.dialect import Dialect

            command(**arguments, dialect=Dialect(**given).checked())

    *parameters, _ = signature(command).parameters.values()
    parameters += [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _DIALECT_OPTIONS.items()
    ]
    # Typer builds the options from the signature and the annotations.
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


def parse_kinds(ignored: list[str] | None, pairs: list[str] | None) -> dict[str, str]:
    """Merge ``--ignore`` and ``--kind`` into one mapping from columns to kinds."""
    kinds = dict.fromkeys(ignored or [], "ignore")
    for pair in pairs or []:
        name, sign, kind = pair.rpartition("=")
        if not sign:
            raise ValueError(
                f"--kind takes a column and its kind, such as zip=category; got {pair!r}."
            )
        kinds[name] = kind.strip().lower()
    return kinds


def parse_costs(pairs: list[str] | None) -> list[tuple[str, float]]:
    """Read the values of ``--cost``. Each is split at its last ``=``, as a label may hold one."""
    costs = []
    for pair in pairs or []:
        label, sign, cost = pair.rpartition("=")
        try:
            costs.append((label, float(cost if sign else "")))
        except ValueError:
            raise ValueError(
                f"--cost takes a class and the cost of missing it, such as bad=2.5; got {pair!r}."
            ) from None
    return costs


def parse_limit(text: str | None) -> float | timedelta | str | None:
    """Read ``--max-distance`` as a number or a length of time. The join checks any other text."""
    if text is not None:
        with suppress(ValueError, OverflowError):
            time = re.fullmatch(rf"(.+?)({'|'.join(_SECONDS)})", text)
            return timedelta(seconds=float(time[1]) * _SECONDS[time[2]]) if time else float(text)
    return text


def parse_column_pairs(texts: list[str] | None) -> tuple["ColumnPair", ...]:
    """Read the values of ``--on`` or ``--same``, each ``COL`` or ``DATA_COL=QUERY_COL``."""
    from nearkin.joining.request import ColumnPair

    halves = (text.partition("=") for text in texts or [])
    return tuple(ColumnPair(data, query or data) for data, _, query in halves)
