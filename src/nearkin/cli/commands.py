"""The commands. Each imports what it needs when it runs, which keeps ``--help`` quick."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import nearkin
from nearkin.cli import options

app = typer.Typer(
    help="k-nearest neighbours, from a raw table to a tuned and honestly scored model.",
    epilog="Start with: nearkin demo",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_CHOICES = "Settling what is otherwise chosen"


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"  nearkin {line}" for line in lines)])


def _dialect(arguments: dict[str, Any]) -> Any:
    from nearkin.tables.reading import Dialect

    return Dialect(*(arguments[name] for name in Dialect._fields)).checked()


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"nearkin {nearkin.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog=_examples("demo", "demo --json"))
def demo(as_json: options.Json = False) -> None:
    """Tell penguins' sex from a bundled table with mixed columns and gaps."""
    from nearkin.cli import display
    from nearkin.tables.reading import Dialect
    from nearkin.workflow import fitting

    with display.progress():
        fitted = fitting.fit_file(fitting.penguins(), fitting.Job("sex"), Dialect(), None)
    if as_json:
        display.print_json(fitted.to_dict() | {"credit": fitting.PENGUINS_CREDIT})
        return
    display.say(fitting.PENGUINS_CREDIT, "dim")
    display.print_fit(fitted.to_dict(), fitted.evaluation)
    display.say()
    display.say("For a table of your own: nearkin fit DATA --target COLUMN")


@app.command(
    epilog=_examples(
        "fit credit.csv --target Status",
        "fit sales.xlsx --target revenue --time date --out sales.nk",
        "fit visits.parquet --target outcome --group patient --ignore notes -k 15",
    )
)
def fit(
    data: options.Data,
    target: Annotated[str, Option(metavar="COL", help="The column to predict.")],
    out: Annotated[
        Path | None,
        Option(metavar="MODEL", help="The model file; by default, a new one named after DATA."),
    ] = None,
    time: Annotated[str | None, Option(metavar="COL", help="Tune and score on later rows.")] = None,
    group: Annotated[
        str | None, Option(metavar="COL", help="Tune and score on groups that were not learned.")
    ] = None,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    task: Annotated[
        Literal["auto", "classification", "regression"],
        Option(help="By default, words and up to 12 whole numbers are classes."),
    ] = "auto",
    balanced: Annotated[
        bool, Option("--balanced", help="Give rare classes as much say as common ones.")
    ] = False,
    text_encoder: Annotated[
        str | None, Option(metavar="NAME", help="A sentence-transformers model, instead of TF-IDF.")
    ] = None,
    k: Annotated[
        int | None,
        Option("-k", "--k", min=1, help="The number of neighbours.", rich_help_panel=_CHOICES),
    ] = None,
    metric: Annotated[
        str | None,
        Option(help="euclidean, manhattan, chebyshev or cosine.", rich_help_panel=_CHOICES),
    ] = None,
    weights: Annotated[
        str | None, Option(help="Such as uniform, distance or tricube.", rich_help_panel=_CHOICES)
    ] = None,
    aggregate: Annotated[
        str | None, Option(help="vote, mean, median, mode or linear.", rich_help_panel=_CHOICES)
    ] = None,
    as_json: options.Json = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    day_first: options.DayFirst = None,
    sheet: options.Sheet = None,
) -> None:
    """Tune a model on a table, score it on held-out rows, and save it."""
    dialect = _dialect(locals())
    from nearkin.cli import display
    from nearkin.workflow.destinations import model_destination
    from nearkin.workflow.fitting import Job, fit_file

    arguments = {
        "kinds": options.kinds_of(ignore, kind),
        "n_neighbors": k,
        "metric": metric,
        "weights": weights,
        "aggregate": aggregate,
        "text_encoder": text_encoder,
    }
    job = Job(
        target,
        None if task == "auto" else task == "classification",
        time,
        group,
        balanced,
        arguments,
    )
    with display.progress():
        fitted = fit_file(data, job, dialect, model_destination(out, data))
    if as_json:
        display.print_json(fitted.to_dict())
    else:
        display.print_fit(fitted.to_dict(), fitted.evaluation)


@app.command(
    epilog=_examples(
        "predict credit.nk applicants.csv",
        "predict sales.nk next.xlsx --out forecast.xlsx --coverage 0.8",
    )
)
def predict(
    model: options.Model,
    data: options.Data,
    out: options.OutTable = None,
    coverage: Annotated[
        float, Option(help="The share of amounts that the intervals should hold.")
    ] = 0.9,
    as_json: options.Json = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    day_first: options.DayFirst = None,
    sheet: options.Sheet = None,
) -> None:
    """Give every row back, with its prediction and its probabilities or interval."""
    dialect = _dialect(locals())
    from nearkin.cli import display
    from nearkin.workflow.applying import load_predictor, predict_file
    from nearkin.workflow.destinations import check_output

    check_output(out, model, data)
    display.deliver(predict_file(load_predictor(model), data, dialect, coverage), out, as_json)


@app.command(epilog=_examples("evaluate credit.nk last_month.csv"))
def evaluate(
    model: options.Model,
    data: options.Data,
    target: Annotated[
        str | None,
        Option(metavar="COL", help="The true values; by default, the column that was learned."),
    ] = None,
    as_json: options.Json = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    day_first: options.DayFirst = None,
    sheet: options.Sheet = None,
) -> None:
    """Score a model on labelled rows that it has not learned, beside the baselines."""
    dialect = _dialect(locals())
    from nearkin.cli import display
    from nearkin.workflow.applying import evaluate_file, load_predictor

    with display.progress():
        evaluation, n_unlabelled = evaluate_file(load_predictor(model), data, dialect, target)
    if as_json:
        display.print_json(evaluation.to_dict() | {"rows_without_target": n_unlabelled})
    else:
        display.print_unlabelled(n_unlabelled)
        display.print_evaluation(evaluation)


@app.command(
    epilog=_examples(
        "neighbors houses.csv wanted.csv -k 3",
        "neighbors vectors.npy queries.npy -k 10 --metric cosine --out found.parquet",
    )
)
def neighbors(
    data: options.Data,
    queries: Annotated[
        Path, Argument(help="A file of rows like those of DATA.", metavar="QUERIES")
    ],
    k: Annotated[int, Option("-k", "--k", min=1, help="The number of neighbours.")] = 5,
    metric: Annotated[
        str | None,
        Option(help="By default euclidean; gower for mixed columns or gaps; cosine for text."),
    ] = None,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    out: options.OutTable = None,
    as_json: options.Json = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    day_first: options.DayFirst = None,
    sheet: options.Sheet = None,
) -> None:
    """List the nearest rows of DATA for each row of QUERIES, both counted from 0."""
    dialect = _dialect(locals())
    from nearkin.cli import display
    from nearkin.workflow.destinations import check_output
    from nearkin.workflow.matching import Matcher

    check_output(out, data, queries)
    with display.progress():
        matcher = Matcher(data, dialect, metric, options.kinds_of(ignore, kind))
    display.deliver(matcher.nearest(queries, k), out, as_json)
    left_out = "".join(f"; left out {name} ({why})" for name, why in matcher.left_out.items())
    display.say(
        f"By {matcher.metric} distance on {len(matcher.used)} columns{left_out}.",
        "dim",
        to_errors=True,
    )
