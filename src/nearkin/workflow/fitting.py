"""From a file to a tuned model and its held-out score."""

import warnings
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from sklearn.base import clone

from nearkin.auto.estimators import AutoClassifier, AutoRegressor
from nearkin.kernels.progress import report
from nearkin.persistence import save
from nearkin.selection.evaluation import evaluate
from nearkin.selection.report_card import Evaluation
from nearkin.selection.splits import group_numbers, time_numbers
from nearkin.tables.reading import Dialect, read_whole
from nearkin.workflow.labels import labelled_rows

PENGUINS_CREDIT = (
    "Palmer penguins (CC0), collected by Kristen Gorman and the Palmer Station LTER, and "
    "published by Allison Horst, Alison Hill and Kristen Gorman."
)

_FEWEST_ROWS = 5


class Job(NamedTuple):
    """What to learn, from which columns."""

    target: str
    is_classes: bool | None = None
    time: str | None = None
    group: str | None = None
    is_balanced: bool = False
    arguments: Mapping[str, Any] = {}  # For the Auto model.


class Fitted(NamedTuple):
    """A model fitted on all the labelled rows, and the score of models fitted on fewer."""

    model: Any
    n_unlabelled: int
    evaluation: Evaluation
    path: Path | None

    def to_dict(self) -> dict[str, Any]:
        """Give all that is reported, as plain values."""
        model = self.model
        return {
            "target": model.target_name_,
            "task": "classification" if isinstance(model, AutoClassifier) else "regression",
            "rows": len(model.ids_),
            "rows_without_target": self.n_unlabelled,
            "columns": [
                {"name": name, "kind": kind, "weight": weights.get(name), "note": notes.get(name)}
                for weights, notes in [(model.column_weights_, model.notes_)]
                for name, kind in model.kinds_.items()
            ],
            "models": model.models_,
            "evaluation": self.evaluation.to_dict(),
            "model_file": self.path and str(self.path),
        }


def fit_file(data: Path, job: Job, dialect: Dialect, out: Path | None) -> Fitted:
    """Tune on a file's labelled rows, score that tuning on held-out ones, and save the model."""
    report("Reading", 0)
    whole = read_whole(data, dialect, [job.target]).table
    target, kinds = whole.column(job.target).name, dict(job.arguments.get("kinds") or {})
    if target in [
        whole.column(name).name for name in (job.time, job.group, *kinds) if name is not None
    ]:
        raise ValueError(f"{target!r} is the target, so it cannot be named in another option too.")
    table, y, is_classes, n_unlabelled = labelled_rows(whole, target, job.is_classes)
    report("Reading", 1, 1)
    if len(y) < _FEWEST_ROWS:
        raise ValueError(
            f"Tuning and scoring take at least {_FEWEST_ROWS} rows with a target; {data} has "
            f"{len(y)}."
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
    if job.is_balanced and not is_classes:
        raise ValueError(f"--balanced is for classes, and {target!r} is read as an amount.")
    if job.is_balanced:
        model.set_params(class_weight="balanced")
    model.fit(table, y, **held_out_by).target_name_ = target
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        # The kept rows are parsed already, and every fold reads them as the model did.
        evaluation = evaluate(
            clone(model).set_params(kinds=model.kinds_), model._training_data()[0], y, **held_out_by
        )
    if out is not None:
        save(model, out)
    return Fitted(model, n_unlabelled, evaluation, out)


def penguins() -> Path:
    """Give the bundled table."""
    return Path(str(files(__package__) / "penguins.csv"))
