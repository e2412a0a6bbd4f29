"""From a file to a tuned model and its held-out score."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from nearkin._utils.progress import report
from nearkin.auto.estimators import AutoClassifier, AutoRegressor
from nearkin.auto.raw_rows import RawRows
from nearkin.io.reading import Dialect, read_whole
from nearkin.model_selection.evaluation import evaluate
from nearkin.model_selection.result import Evaluation
from nearkin.model_selection.splits import group_numbers, time_numbers
from nearkin.tables.table import Table
from nearkin.workflow.labels import labeled_rows

PENGUINS_CREDIT = (
    "Palmer penguins (CC0), collected by Kristen Gorman and the Palmer Station LTER, and "
    "published by Allison Horst, Alison Hill and Kristen Gorman."
)

_MIN_ROWS = 5


class Job(NamedTuple):
    """What to learn, from which columns."""

    target: str
    is_classes: bool | None = None
    time: str | None = None
    group: str | None = None
    arguments: Mapping[str, Any] = {}  # For the Auto model.
    class_arguments: Mapping[str, Any] = {}  # Those that only a classifier takes.


class Fitted(NamedTuple):
    """A model fitted on all the labelled rows, and the score of models fitted on fewer."""

    model: Any
    table: Table  # The labelled rows, parsed,
    y: NDArray[Any]
    positions: NDArray[np.intp]  # and their places in the file.
    n_unlabeled: int
    evaluation: Evaluation

    def leading_columns(self, most: int) -> list[dict[str, Any]]:
        """Describe the weightiest columns, and as many that have a note."""
        columns = sorted(
            self.to_dict()["columns"],
            key=lambda one: 1 if one["weight"] is None else -one["weight"],
        )
        return columns[:most] + [one for one in columns[most:] if one["note"]][:most]

    def model_table(self) -> list[list[str]]:
        """Give the neighbour models as lines of text cells, the header first."""
        return [["share", "k", "metric", "scaling", "weights", "aggregate"]] + [
            [
                f"{one['share']:.0%}",
                str(one["n_neighbors"]),
                one["metric"],
                one["scaling"] + " and trend" * one["trend"],
                one["weights"],
                one["aggregate"] + f", ridge {one['ridge']:g}" * (one["aggregate"] == "linear"),
            ]
            for one in self.model.models_
        ]

    def to_dict(self) -> dict[str, Any]:
        """Give all that is reported, as plain values."""
        model = self.model
        return {
            "target": model.target_name_,
            "task": "classification" if isinstance(model, AutoClassifier) else "regression",
            "rows": len(self.y),
            "rows_kept": len(model.ids_),
            "rows_without_target": self.n_unlabeled,
            "columns": [
                {"name": name, "kind": kind, "weight": weights.get(name), "note": notes.get(name)}
                for weights, notes in [(model.column_weights_, model.notes_)]
                for name, kind in model.kinds_.items()
            ],
            "models": model.models_,
            "evaluation": self.evaluation.to_dict(),
        }


def fit_file(data: Path, job: Job, dialect: Dialect) -> Fitted:
    """Tune on a file's labelled rows, and score that tuning on held-out ones."""
    report("Reading", 0)
    whole = read_whole(data, dialect, [job.target]).table
    target, kinds = whole.column(job.target).name, dict(job.arguments.get("kinds") or {})
    if target in [
        whole.column(name).name for name in (job.time, job.group, *kinds) if name is not None
    ]:
        raise ValueError(f"{target!r} is the target, so it cannot be named in another option too.")
    table, y, is_classes, n_unlabeled, positions = labeled_rows(whole, target, job.is_classes)
    report("Reading", 1, 1)
    if len(y) < _MIN_ROWS:
        raise ValueError(
            f"Tuning and scoring take at least {_MIN_ROWS} rows with a target; {data} has {len(y)}."
        )
    if (k := job.arguments.get("n_neighbors") or 0) > 0.8 * len(y) - 1:
        raise ValueError(
            f"k={k} is too many for {len(y)} rows, of which a fifth are held out for scoring."
        )
    if len(set(y)) < 2:
        raise ValueError(f"Every row has the same {target!r}, so there is nothing to learn.")

    if job.group is not None:
        kinds = {table.column(job.group).name: "identifier", **kinds}
    held_out_by: dict[str, Any] = {
        "groups": None if job.group is None else group_numbers(job.group, table),
        "time": None if job.time is None else time_numbers(job.time, table),
    }
    model: Any = (AutoClassifier if is_classes else AutoRegressor)(
        **{**job.arguments, "kinds": kinds}
    )
    if job.class_arguments and not is_classes:
        raise ValueError(
            f"--balanced, --edit and --condense are for classes, and {target!r} is read as an "
            "amount."
        )
    model.set_params(**job.class_arguments).fit(table, y, **held_out_by)
    model.target_name_, model.source_rows_ = target, positions
    # Parsed once, the rows are read by every fold as they were by the model.
    schema = model._fitted().schema
    table = RawRows.of(schema).added(positions, table, schema).rows(schema)
    evaluation = evaluate(clone(model).set_params(kinds=model.kinds_), table, y, **held_out_by)
    return Fitted(model, table, y, positions, n_unlabeled, evaluation)


def penguins() -> Path:
    """Give the bundled table."""
    return Path(str(files(__package__) / "penguins.csv"))
