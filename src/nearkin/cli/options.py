"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

_FILE = "Reading the file (only needed if nearkin asks)"

Data = Annotated[
    Path, Argument(help="A CSV, TSV, xlsx, Parquet, JSON Lines or .npy file.", metavar="DATA")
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
Json = Annotated[bool, Option("--json", help="Print JSON, for other programs.")]
Ignore = Annotated[
    list[str] | None, Option(metavar="COL", help="Leave a column out. May be repeated.")
]
Kind = Annotated[
    list[str] | None,
    Option(
        metavar="COL=KIND",
        help="Read a column as number, category, boolean, date or text. May be repeated.",
    ),
]
Task = Annotated[
    Literal["auto", "classification", "regression"],
    Option(help="By default, words and up to 12 whole numbers are classes."),
]
Encoding = Annotated[str | None, Option(help="Such as cp1251 or shift_jis.", rich_help_panel=_FILE)]
Delimiter = Annotated[str | None, Option(help="One character, or tab.", rich_help_panel=_FILE)]
Decimal = Annotated[
    Literal[".", ","] | None, Option(help="The decimal mark.", rich_help_panel=_FILE)
]
DayFirst = Annotated[
    bool | None,
    Option("--day-first/--month-first", help="How to read 01/02/2024.", rich_help_panel=_FILE),
]
Sheet = Annotated[str | None, Option(help="The name of a workbook's sheet.", rich_help_panel=_FILE)]


def kinds_of(ignored: list[str] | None, pairs: list[str] | None) -> dict[str, str]:
    """Join ``--ignore`` and ``--kind``."""
    kinds = dict.fromkeys(ignored or [], "ignore")
    for pair in pairs or []:
        name, sign, kind = pair.rpartition("=")
        if not sign:
            raise ValueError(
                f"--kind takes a column and its kind, such as zip=category; got {pair!r}."
            )
        kinds[name] = kind.strip().lower()
    return kinds
