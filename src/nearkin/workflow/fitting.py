"""The fit command: from a file to a tuned Auto model and its held-out score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from sklearn.base import clone

from nearkin._utils.arrays import Positions
from nearkin._utils.messages import option
from nearkin.auto import (
    AutoClassifier,
    AutoModel,
    AutoRegressor,
    parse_cells,
    record_source,
)
from nearkin.estimators.decisions import class_costs_of
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.reading import Chunk
from nearkin.io.source import display_name
from nearkin.model_selection.evaluation.nested import evaluate_on_fewest_splits
from nearkin.model_selection.evaluation.result import FAMILIAR_ROWS, Evaluation, heading_by
from nearkin.model_selection.splits.cv_splits import group_numbers, time_columns, time_numbers
from nearkin.model_selection.splits.row_keys import time_label
from nearkin.model_selection.splits.structure import kinds_with_groups
from nearkin.predict.classes import encode_labels
from nearkin.tables.display import format_cell, format_label
from nearkin.tables.table import FeatureRows
from nearkin.workflow.saved_models import classes_of
from nearkin.workflow.targets import class_number, features_of, labeled_rows, read_with_target

_MIN_ROWS = 5  # A fifth of the rows are held out for scoring.
_MAX_COSTS_SHOWN = 8


class Job(NamedTuple):
    """The options of the fit command: what to learn, and from which columns."""

    target: str | None  # A name or a position. A LIBSVM file needs neither.
    is_classification: bool | None = None
    time: str | None = None
    group: str | None = None
    arguments: Mapping[str, Any] = {}  # For the Auto model.
    class_arguments: Mapping[str, Any] = {}  # Those that only a classifier takes.
    is_scored: bool = True
    has_report: bool = False
    costs: Sequence[tuple[str, float]] = ()  # Each with its class, as the user typed that.
    dialect: Dialect = Dialect()  # The options that `fit_file` read the file with.

    def with_default_tuning(self) -> "Job | None":
        """Give the job without the options that override tuning, or None if it has none."""
        overrides = [value for name, value in self.arguments.items() if name != "kinds"]
        if not any(overrides) and not self.drops_rows():
            return None
        return self._replace(arguments={"kinds": self.arguments.get("kinds")}, class_arguments={})

    def drops_rows(self) -> bool:
        """Tell whether the model is edited or condensed."""
        return bool(self.class_arguments.keys() & {"edit", "condense"})


class Fitted(NamedTuple):
    """A model fitted on all the labelled rows, and the held-out score of the same tuning."""

    model: AutoModel
    table: FeatureRows  # The labelled rows, parsed.
    y: NDArray[Any]
    positions: Positions  # Of those rows, in the file.
    n_unlabeled: int
    evaluation: Evaluation | None
    file_format: FileFormat
    file: Chunk  # As it was read.
    job: Job

    def _columns(self) -> list[dict[str, Any]]:
        weights, notes = self.model.column_weights_, self.model.notes_
        return [
            {"name": name, "kind": kind, "weight": weights.get(name), "note": notes.get(name)}
            for name, kind in self.model.kinds_.items()
        ]

    def target_sentence(self) -> str | None:
        """Name the rows with wild targets, if there are any."""
        name = self.model.target_name_
        note = self.model.notes_.get(name or "")
        return note and f"Check {name} where it is {note}. Rows count from 0."

    def leading_columns(self, most: int) -> list[dict[str, Any]]:
        """Describe the `most` columns of largest weight, and up to as many others with a note."""
        columns = self._columns()
        used = [column for column in columns if column["weight"] is not None]
        left_out = [column for column in columns if column["weight"] is None]
        ranked = sorted(used, key=lambda column: -column["weight"]) + left_out
        others_with_notes = [column for column in ranked[most:] if column["note"]]
        return ranked[:most] + others_with_notes[:most]

    def model_tables(self) -> dict[str, list[list[str]]]:
        """Give each case's models as lines of cells, under the name that its scores have.

        If the model has only one case, its name is empty.
        """
        cases = self.model.cases_ or {"": self.model.models_}
        names = {"familiar rows": FAMILIAR_ROWS.lower()}
        return {names.get(case, case): self._model_table(models) for case, models in cases.items()}

    @staticmethod
    def _model_table(models: list[dict[str, Any]]) -> list[list[str]]:
        lines = [["share", "k", "metric", "scaling", "weights", "aggregate"]]
        for model in models:
            scaling = model["scaling"]
            if model["trend"]:
                scaling += " and trend"
            aggregate = model["aggregate"]
            if aggregate == "linear":
                aggregate += f", ridge {model['ridge']:g}"
            share = f"{model['share']:.0%}"
            k = str(model["n_neighbors"])
            lines.append([share, k, model["metric"], scaling, model["weights"], aggregate])
        return lines

    def costs(self) -> dict[Any, float] | None:
        """Give the cost of missing each class, if the model decides by cost."""
        costs = class_costs_of(self.model)
        if costs is None:
            return None
        return dict(zip(classes_of(self.model).tolist(), costs.tolist(), strict=True))

    def cost_sentence(self) -> str:
        """Say which costs the model decides by, the largest first. With none, it is empty."""
        costs = self.costs()
        if costs is None:
            return ""
        ranked = sorted(costs, key=lambda label: -costs[label])[:_MAX_COSTS_SHOWN]
        listed = ", ".join(f"{format_cell(costs[one])} for {format_label(one)}" for one in ranked)
        more = ", ..." if len(ranked) < len(costs) else "."
        return (
            "The model predicts the class of least expected cost, which may not be the likeliest. "
            f"Missing a row costs {listed}{more}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Give all that is reported, as built-in Python values."""
        model = self.model
        return {
            "read_as": self.file_format.to_dict(),
            "target": model.target_name_,
            "task": "classification" if isinstance(model, AutoClassifier) else "regression",
            "costs": self.costs(),
            "rows": len(self.y),
            "rows_kept": len(model.ids_),
            "rows_without_target": self.n_unlabeled,
            "target_note": model.notes_.get(model.target_name_ or ""),
            "columns": self._columns(),
            "models": model.models_,
            "time_column": model.time_column_,
            "group_column": model.group_column_,
            "cases": model.cases_,
            "evaluation": self.evaluation and self.evaluation.to_dict(),
        }


def _check_other_columns(whole: Chunk, job: Job, target: str) -> None:
    """Refuse an option that names the target, or any column of a sparse file."""
    table = whole.table
    named = [job.time, job.group, *(job.arguments.get("kinds") or {})]
    if whole.matrix is not None and any(named):
        raise ValueError(
            f"{option('time')}, {option('group')}, {option('ignore')} and {option('kinds')} name "
            "columns, which a LIBSVM file does not have."
        )
    if whole.matrix is not None and job.has_report:
        raise ValueError(
            f"{option('report')} shows named columns, which a LIBSVM file does not have."
        )
    if target in [table.column(name).name for name in named if name is not None]:
        raise ValueError(f"{target!r} is the target, so it cannot be named in another option too.")


def _check_learnable(y: NDArray[Any], job: Job, target: str, data: str) -> None:
    if len(y) < _MIN_ROWS:
        raise ValueError(
            f"Tuning and scoring take at least {_MIN_ROWS} rows with a target; {data} has {len(y)}."
        )
    k = job.arguments.get("n_neighbors") or 0
    if k > (0.8 * len(y) - 1 if job.is_scored else len(y)):
        held_out = ", of which a fifth are held out for scoring" if job.is_scored else ""
        raise ValueError(
            f"k={k} is too many for {len(y)} rows{held_out}; pass a smaller {option('k')}."
        )
    if len(set(y)) < 2:
        raise ValueError(f"Every row has the same {target!r}, so there is nothing to learn.")


def _costs_by_label(typed: Sequence[tuple[str, float]], y: NDArray[Any]) -> dict[Any, float]:
    """Match the classes that the user typed with the labels of the file."""
    classes, _ = encode_labels(y)
    costs: dict[Any, float] = {}
    for text, cost in typed:
        label = classes.tolist()[class_number(text, classes, "costs")]
        if label in costs:
            raise ValueError(f"{option('costs')} gives the class {label!r} two costs; give it one.")
        costs[label] = cost
    return costs


def _tunes_each_case(table: FeatureRows, job: Job) -> bool:
    """Tell whether the job names both a time and a group, and the model will read both."""
    if job.time is None or job.group is None or job.drops_rows():
        return False
    _, group_column = kinds_with_groups(table, job.arguments.get("kinds"), job.group, job.time)
    return group_column is not None


def _make_model(
    table: FeatureRows, y: NDArray[Any], job: Job, target: str, is_classification: bool
) -> AutoModel:
    kinds = dict(job.arguments.get("kinds") or {})
    if job.group is not None and not _tunes_each_case(table, job):
        kinds = {table.column(job.group).name: "identifier", **kinds}
    params: dict[str, Any] = {**job.arguments, "kinds": kinds}
    if is_classification:
        if job.costs:
            params["costs"] = _costs_by_label(job.costs, y)
        return AutoClassifier(**params).set_params(**job.class_arguments)
    if job.class_arguments or job.costs:
        raise ValueError(
            f"{option('costs')}, {option('balanced')}, {option('edit')} and {option('condense')} "
            f"are for classes, and {target!r} is read as an amount."
        )
    return AutoRegressor(**params)


def fit_file(data: Path, job: Job, dialect: Dialect) -> Fitted:
    """Tune a model on a file's labelled rows.

    To score it, the whole tuning is run again without some of the rows, and tested on those.
    """
    whole, target = read_with_target(data, dialect, job.target)
    return fit_table(whole, job._replace(target=target, dialect=dialect), display_name(data))


def fit_table(whole: Chunk, job: Job, source: str) -> Fitted:
    """Do as `fit_file` does, for a file that has been read. `job.target` is a column's name."""
    target = job.target
    assert target is not None
    _check_other_columns(whole, job, target)
    labeled = labeled_rows(whole.table, target, job.is_classification)
    table = features_of(whole, labeled)
    y = labeled.y
    _check_learnable(y, job, target, source)

    groups: Any = job.group
    times: Any = job.time
    if not (has_cases := _tunes_each_case(table, job)):  # The model may leave their columns out.
        groups = None if job.group is None else group_numbers(job.group, table)
        times = None if job.time is None else time_numbers(job.time, table)
    model = _make_model(table, y, job, target, labeled.is_classification)
    model.fit(table, y, groups=groups, time=times)
    file_format = whole.file_format._replace(target=target)
    record_source(model, target, labeled.positions, file_format.to_dict())

    # With the cells parsed and the kinds fixed, every fold reads the rows as the model did.
    parsed = parse_cells(model, table)
    evaluation = None
    if job.is_scored:
        unfitted = clone(model).set_params(kinds=model.kinds_)
        evaluation = evaluate_on_fewest_splits(unfitted, parsed, y, groups, times)
        if not has_cases:  # The evaluation saw only the columns' numbers.
            time = job.time and time_label(*time_columns(job.time, table))
            group = job.group and table.column(job.group).name
            evaluation = replace(evaluation, heading=heading_by(evaluation.heading, time, group))
    return Fitted(
        model,
        parsed,
        y,
        labeled.positions,
        labeled.n_unlabeled,
        evaluation,
        file_format,
        whole,
        job,
    )


def penguins() -> Path:
    """Give the path of the bundled table of Palmer penguins (CC0).

    They were collected by Kristen Gorman and the Palmer Station LTER, and published by Allison
    Horst, Alison Hill and Kristen Gorman.
    """
    return Path(str(files(__package__) / "penguins.csv"))
