"""The commands. Each imports what it needs when it runs, which keeps ``--help`` quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import nearkin
from nearkin._utils import progress
from nearkin.cli import options

if TYPE_CHECKING:
    from nearkin.io.dialect import Dialect
    from nearkin.workflow.fitting import Fitted, Job

app = typer.Typer(
    help="k-nearest neighbours, from a raw table to a tuned and honestly scored model.",
    epilog="Start with: nearkin demo",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_IS_CLASSIFICATION = {"auto": None, "classification": True, "regression": False}
_OVERRIDES_PANEL = "Settling what is otherwise chosen"


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"  nearkin {line}" for line in lines)])


def _print_version(requested: bool) -> None:
    if requested:
        print(f"nearkin {nearkin.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _fit(
    data: Path,
    job: "Job",
    dialect: "Dialect",
    out: Path | None,
    report: Path | None,
    credit: str = "",
) -> "Fitted":
    """Fit a file, and save the model and the report where they are asked for."""
    from nearkin.workflow.fitting import fit_file
    from nearkin.workflow.output_paths import check_report

    check_report(report, data, out)
    fitted = fit_file(data, job._replace(has_report=report is not None), dialect)
    if out is not None:
        nearkin.save(fitted.model, out)
    if report is not None:
        with progress.job("Writing the report"):  # Loading Matplotlib is part of the wait.
            from nearkin.workflow.report.page import write_report

            write_report(fitted, report, data.name, credit)
    return fitted


@app.command(epilog=_examples("demo", "demo --report houses.html"))
def demo(
    report: Annotated[Path, Option(metavar="PAGE", help="Where to write the report.")] = Path(
        "nearkin-demo.html"
    ),
    as_json: options.Json = False,
) -> None:
    """Value a house by comparable sales, from a bundled table."""
    with options.running():
        from nearkin.cli import display
        from nearkin.io.dialect import Dialect
        from nearkin.workflow.demo import DEMO_JOB, HOUSES_CREDIT, Valuation, houses

        fitted = _fit(houses(), DEMO_JOB, Dialect(), None, report, HOUSES_CREDIT)
        valuation = Valuation.of(fitted)
    if as_json:
        files = {"model_file": None, "report_file": report}
        own = {"credit": HOUSES_CREDIT, "valuation": valuation.to_dict()}
        display.print_json(fitted.to_dict() | files | own)
        return
    display.print_valuation(valuation)
    display.print_line(f"Saved the report to {report}.")
    display.print_line(HOUSES_CREDIT, "dim")


@app.command(
    epilog=_examples(
        "fit credit.csv --target Status --report credit.html",
        "fit credit.csv --target Status --cost bad=10",
        "fit iris.data --target -1 --no-score",
        "fit sales.xlsx --target revenue --time date --group shop --out sales.nk",
        "fit visits.parquet --target outcome --group patient --ignore notes -k 15",
    )
)
@options.with_dialect_options
def fit(
    data: options.Data,
    target: Annotated[
        str | None,
        Option(metavar="COL", help="The column to predict: its name, or a position such as -1."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="MODEL", help="The model file; by default, a new one named after DATA."),
    ] = None,
    time: options.Time = None,
    group: options.Group = None,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    task: options.Task = "auto",
    report: Annotated[Path | None, Option(metavar="PAGE", help="Write an HTML report too.")] = None,
    no_score: Annotated[
        bool, Option("--no-score", help="Skip the score, for which the model is tuned again.")
    ] = False,
    cost: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=COST",
            help="The cost of missing a row of this class, where others cost 1. May be repeated.",
        ),
    ] = None,
    balanced: Annotated[
        bool, Option("--balanced", help="Make a class cost the more to miss, the rarer it is.")
    ] = False,
    edit: Annotated[
        bool, Option("--edit", help="Drop the rows that their neighbours outvote.")
    ] = False,
    condense: Annotated[
        bool, Option("--condense", help="Keep only the rows that 1-NN needs.")
    ] = False,
    text_encoder: Annotated[
        str | None, Option(metavar="NAME", help="A sentence-transformers model, instead of TF-IDF.")
    ] = None,
    k: Annotated[
        int | None,
        Option(
            "-k", "--k", min=1, help="The number of neighbours.", rich_help_panel=_OVERRIDES_PANEL
        ),
    ] = None,
    metric: Annotated[
        str | None,
        Option(help="euclidean, manhattan, chebyshev or cosine.", rich_help_panel=_OVERRIDES_PANEL),
    ] = None,
    weights: Annotated[
        str | None,
        Option(help="Such as uniform, distance or tricube.", rich_help_panel=_OVERRIDES_PANEL),
    ] = None,
    aggregate: Annotated[
        str | None,
        Option(help="vote, mean, median, mode or linear.", rich_help_panel=_OVERRIDES_PANEL),
    ] = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """Tune a model on a table, score it on held-out rows, and save it."""
    from nearkin.cli import display
    from nearkin.workflow.fitting import Job
    from nearkin.workflow.output_paths import model_destination

    if no_score and report is not None:
        raise ValueError("--report shows the score; leave out either it or --no-score.")
    if balanced and cost:
        raise ValueError("--balanced sets every class's cost; leave out either it or --cost.")
    arguments = {
        "kinds": options.parse_kinds(ignore, kind),
        "n_neighbors": k,
        "metric": metric,
        "weights": weights,
        "aggregate": aggregate,
        "text_encoder": text_encoder,
    }
    for_classes = {"costs": balanced and "balanced", "edit": edit, "condense": condense}
    class_arguments = {name: value for name, value in for_classes.items() if value}
    job = Job(
        target,
        _IS_CLASSIFICATION[task],
        time,
        group,
        arguments,
        class_arguments,
        not no_score,
        costs=options.parse_costs(cost),
    )
    out = model_destination(out, data)
    fitted = _fit(data, job, dialect, out, report)
    if as_json:
        display.print_json(fitted.to_dict() | {"model_file": out, "report_file": report})
        return
    display.print_fit(fitted)
    for name, path in ("model", out), ("report", report):
        if path is not None:
            display.print_line(f"Saved the {name} to {path}.")


@app.command(
    epilog=_examples(
        "predict credit.nk applicants.csv",
        "predict credit.nk parts/ --out scored/ --scheduler tcp://127.0.0.1:8786",
        "predict credit.nk applicants.csv --positive bad --threshold 0.2",
        "predict credit.nk credit.csv --leave-one-out",
        "predict sales.nk next.xlsx --out forecast.xlsx --coverage 0.8",
    )
)
@options.with_dialect_options
def predict(
    model: options.Model,
    data: options.Data,
    out: options.OutTable = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Score a folder of Parquet files on this Dask cluster."),
    ] = None,
    abstain_below: Annotated[
        float,
        Option(min=0, max=1, metavar="P", help="Leave a class empty if its probability is lower."),
    ] = 0.0,
    abstain_far_out: Annotated[
        bool, Option("--abstain-far-out", help="Leave the class of far-out rows empty.")
    ] = False,
    coverage: Annotated[
        float, Option(help="The share of amounts that the intervals should hold.")
    ] = 0.9,
    positive: Annotated[
        str | None, Option(metavar="CLASS", help="The class that --threshold applies to.")
    ] = None,
    threshold: Annotated[
        float | None,
        Option(metavar="P", help="Predict the --positive class from this probability up."),
    ] = None,
    leave_one_out: Annotated[
        bool,
        Option("--leave-one-out", help="Predict each row that was learned from the other rows."),
    ] = False,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """Give every row back, with its prediction and its probabilities or interval."""
    from nearkin.cli import display
    from nearkin.workflow.output_paths import check_output
    from nearkin.workflow.predicting import (
        PredictOptions,
        predict_file,
        predict_folder,
        writes_folder,
    )
    from nearkin.workflow.saved_models import load_predictor

    predict_options = PredictOptions(
        coverage, abstain_below, abstain_far_out, positive, threshold, leave_one_out
    )
    if writes_folder(data, out) or scheduler is not None:
        n_rows = predict_folder(model, data, out, dialect, predict_options, scheduler)
        display.print_written(n_rows, out, as_json)
        return
    check_output(out, model, data)
    display.write_rows(
        predict_file(load_predictor(model), data, dialect, predict_options), out, as_json
    )


@app.command(
    epilog=_examples(
        "explain credit.nk applicants.csv --row 3",
        "explain houses.nk new.csv --out comparables.xlsx",
    )
)
@options.with_dialect_options
def explain(
    model: options.Model,
    data: options.Data,
    row: Annotated[
        int | None,
        Option(
            min=0, help="The row of DATA, counted from 0; by default the first, or all with --out."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write each row's answer and leading rows to a .csv, .tsv, .xlsx, .parquet or "
            ".jsonl file.",
        ),
    ] = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """Show the rows behind a prediction, their shares, and what sets them apart."""
    from nearkin.cli import display
    from nearkin.workflow.explaining import explain_file, explain_row
    from nearkin.workflow.output_paths import check_table_output
    from nearkin.workflow.saved_models import load_predictor

    if out is not None:
        check_table_output(out, model, data)
        display.write_rows(explain_file(load_predictor(model), data, dialect, row), out, as_json)
        return
    explanation = explain_row(load_predictor(model), data, dialect, row or 0)
    if as_json:
        display.print_json(explanation.to_dict())
    else:
        display.print_explanation(explanation)


@app.command(
    epilog=_examples(
        "diagnose credit.csv --target Status --out suspects.csv",
        "diagnose vectors.npy --metric cosine",
    )
)
@options.with_dialect_options
def diagnose(
    data: options.Data,
    target: Annotated[
        str | None, Option(metavar="COL", help="Without it, only the rows' geometry is examined.")
    ] = None,
    task: options.Task = "auto",
    metric: Annotated[
        str | None,
        Option(help="A fixed distance between standardised rows, in place of the learned one."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write all the rows with a suspect target.")
    ] = None,
    time: options.Time = None,
    group: options.Group = None,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """Say whether k-NN suits a table, and which rows look wrong."""
    from nearkin.cli import display
    from nearkin.tables.time_series import DTW
    from nearkin.workflow.diagnosing import diagnose_file

    kinds = options.parse_kinds(ignore, kind)
    diagnosis = diagnose_file(
        data, dialect, target, _IS_CLASSIFICATION[task], kinds, metric, out, time, group
    )
    if as_json:
        display.print_json(diagnosis.to_dict())
        return
    if target is not None and metric is None:
        title = "Under the learned distance"
    else:
        title = "The series as they are" if metric == DTW else "Standardised columns, unweighted"
    display.print_diagnosis(diagnosis, title)
    if out is not None and diagnosis.suspect_labels is not None:
        display.print_written(len(diagnosis.suspect_labels.rows), out, as_json=False)


@app.command(
    epilog=_examples(
        "outliers claims.csv --out odd.csv",
        "outliers claims.xlsx --ignore notes --contamination 0.01",
        "outliers claims.csv --all --out scored.parquet",
    )
)
@options.with_dialect_options
def outliers(
    data: options.Data,
    out: options.OutTable = None,
    contamination: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="List this share of the rows, up to 0.5, however odd they are."
        ),
    ] = None,
    lists_all: Annotated[
        bool, Option("--all", help="Give every row back, in the file's order, with its score.")
    ] = False,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """List the rows that are unlike the others, and the cells that set each apart."""
    from nearkin.cli import display
    from nearkin.workflow.finding_outliers import find_outliers
    from nearkin.workflow.output_paths import check_table_output

    check_table_output(out, data)
    kinds = options.parse_kinds(ignore, kind)
    found = find_outliers(data, dialect, kinds, contamination, lists_all)
    display.write_rows([found.cells], out, as_json)
    display.print_line(found.summary, "dim", to_stderr=True)


@app.command(
    epilog=_examples(
        "impute survey.csv --out filled.csv",
        "impute survey.xlsx --missing -999 --ignore outcome -k 10 --out filled.xlsx",
    )
)
@options.with_dialect_options
def impute(
    data: options.Data,
    out: options.OutTable = None,
    k: options.K = 5,
    weights: Annotated[str, Option(help="uniform or distance.")] = "uniform",
    missing: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A cell that marks a gap, such as -999. May be repeated."),
    ] = None,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """Fill a table's gaps from the nearest rows, and leave every other cell as it is."""
    from nearkin.cli import display
    from nearkin.workflow.imputing import impute_file
    from nearkin.workflow.output_paths import check_table_output

    check_table_output(out, data)
    kinds = options.parse_kinds(ignore, kind)
    with progress.job():
        imputed = impute_file(data, dialect, k, weights, kinds, missing or [])
    display.write_rows([imputed.cells], out, as_json)
    for note in imputed.notes:
        display.print_line(note, "dim", to_stderr=True)


@app.command(epilog=_examples("evaluate credit.nk last_month.csv"))
@options.with_dialect_options
def evaluate(
    model: options.Model,
    data: options.Data,
    target: Annotated[
        str | None,
        Option(metavar="COL", help="The true values; by default, the column that was learned."),
    ] = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """Score a model on labelled rows that it has not learned, beside the baselines."""
    from nearkin.cli import display
    from nearkin.workflow.evaluating import evaluate_file
    from nearkin.workflow.saved_models import load_predictor

    evaluation, n_unlabeled = evaluate_file(load_predictor(model), data, dialect, target)
    if as_json:
        display.print_json(evaluation.to_dict() | {"rows_without_target": n_unlabeled})
    else:
        display.print_unlabeled(n_unlabeled)
        display.print_evaluation(evaluation)


@app.command(
    epilog=_examples(
        "neighbors houses.csv wanted.csv -k 3",
        "neighbors airports.csv asked.csv --on name --same country -k 1",
        "neighbors customers.csv --on name --on street --max-distance 0.3",
        "neighbors credit.csv applicants.csv --model credit.nk",
        "neighbors recordings.csv new.csv --metric dtw --ignore label",
        "neighbors vectors.npy queries.npy -k 10 --metric cosine --out found.parquet",
    )
)
@options.with_dialect_options
def neighbors(
    data: options.Data,
    queries: Annotated[
        Path | None,
        Argument(
            help="A file of rows like those of DATA. Without it, DATA is joined to itself.",
            metavar="[QUERIES]",
        ),
    ] = None,
    k: Annotated[
        int | None,
        Option("-k", "--k", min=1, help="The number of neighbours: 5, or 1 with --one-to-one."),
    ] = None,
    on: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Compare this column, or DATA_COL=QUERY_COL. May be repeated."),
    ] = None,
    same: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column that must be equal, as in --on. May be repeated."),
    ] = None,
    max_distance: Annotated[
        str | None,
        Option(
            metavar="D",
            help="Rows that are further apart do not match: a number, a time such as 90s, 5min, 2h "
            "or 3d, or auto for those that are likely the same thing.",
        ),
    ] = None,
    one_to_one: Annotated[
        bool, Option("--one-to-one", help="Use no row of DATA twice, at the least total distance.")
    ] = False,
    model: Annotated[
        Path | None,
        Option("--model", metavar="MODEL", help="Use the distance that this model has learned."),
    ] = None,
    metric: Annotated[
        str | None,
        Option(help="By default, what suits the columns: names, a place, numbers or a mixture."),
    ] = None,
    ignore: options.Ignore = None,
    kind: options.Kind = None,
    out: options.OutTable = None,
    as_json: options.Json = False,
    *,
    dialect: "Dialect",
) -> None:
    """List the nearest rows of DATA for each row of QUERIES, both counted from 0."""
    from nearkin.cli import display
    from nearkin.joining.request import JoinRequest
    from nearkin.storage.model_file import load_file
    from nearkin.workflow.finding_neighbors import FileJoin
    from nearkin.workflow.output_paths import check_table_output

    if str(data) == str(queries) == "-":
        raise ValueError("Only one of DATA and QUERIES can be standard input.")
    check_table_output(out, *filter(None, [data, queries, model]))
    request = JoinRequest(
        k=k or (1 if one_to_one else 5),
        on=options.parse_column_pairs(on),
        same=options.parse_column_pairs(same),
        max_distance=options.parse_limit(max_distance),
        one_to_one=one_to_one,
        metric=metric,
        kinds=options.parse_kinds(ignore, kind),
        model=None if model is None else load_file(model),
    )
    with progress.job():
        joined = FileJoin(data, queries, dialect, request)
    display.write_rows(joined.tables(), out, as_json)
    display.print_line(joined.summary(), "dim", to_stderr=True)


@app.command("compile", epilog=_examples("compile houses.nk"))
def compile_(
    model: Annotated[
        Path, Argument(help="A model or an index, as nearkin fit or save writes.", metavar="MODEL")
    ],
    as_json: options.Json = False,
) -> None:
    """Compile all that a saved model needs, so that a container answers without that wait."""
    with options.running():
        from nearkin.cli import display
        from nearkin.workflow.compiling import compile_model

        compiled = compile_model(model)
    if as_json:
        display.print_json(compiled._asdict())
    else:
        display.print_line(
            f"Compiled {compiled.kernels} kernels for {compiled.instruction_set} CPUs, "
            f"into {compiled.folder}."
        )
