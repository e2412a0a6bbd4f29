"""What the other packages may ask of an Auto model, beyond its public methods."""

from collections.abc import Mapping
from typing import Any, TypeVar

from nearkin._utils.arrays import Positions
from nearkin.auto.base import AutoBase
from nearkin.auto.classifier import AutoClassifier
from nearkin.auto.output import Ensemble
from nearkin.auto.regressor import AutoRegressor

AutoModel = AutoClassifier | AutoRegressor
Model = TypeVar("Model", bound=AutoBase)


def ensemble_of(model: AutoBase) -> Ensemble:
    """Give what a fitted Auto model has learned."""
    return model._fitted()


def fit_for_familiar_rows(model: Model, X: Any, y: Any) -> Model:
    """Fit a model that will be asked only about rows like its own."""
    return model._fit_for_familiar_rows(X, y)


def record_source(model: AutoBase, target_name: str, source_rows: Positions) -> None:
    """Note that a model was fitted on a file: its target column, and each id's row in it.

    Both are saved with the model, and the next `fit` discards them.
    """
    model.__dict__.update(target_name_=target_name, source_rows_=source_rows)


def source_rows_of(model: AutoBase) -> Positions | None:
    """Give the rows that `record_source` noted, if it has been called since the last `fit`."""
    return model.__dict__.get("source_rows_")


def record_file_format(model: AutoBase, file_format: Mapping[str, Any]) -> None:
    """Note how the file that a model was fitted on was written, in plain values."""
    model.__dict__["_file_format"] = dict(file_format)


def file_format_of(model: AutoBase) -> dict[str, Any]:
    """Give what `record_file_format` noted since the last `fit`, or nothing."""
    return dict(model.__dict__.get("_file_format", {}))
