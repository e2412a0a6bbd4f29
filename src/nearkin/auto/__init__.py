"""The Auto models: metric learning and a tuned ensemble of k-NN models, for a raw table.

`classifier` and `regressor` hold the public classes, and `base` their `fit`. That calls `tuning`,
which gives an `Output` for each target. An output has an `Ensemble` for each case of query.
`outliers` has the detector, which needs no target and is not tuned.

Other packages import this module and no other part of `auto`. It has what they need beyond the
models' public methods.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from nearkin._utils.arrays import CheckedRows, Positions, TableLike
from nearkin.auto.classifier import AutoClassifier
from nearkin.auto.held_out import LeaveOneOut, cross_fitted_models, fitted_on_subset
from nearkin.auto.outliers.detector import AutoOutlierDetector
from nearkin.auto.outliers.reference import Reference, outlier_threshold
from nearkin.auto.regressor import AutoRegressor, predict_with_interval
from nearkin.auto.updates.raw_rows import parsed_rows
from nearkin.explain.explanation import Explanations
from nearkin.tables.schema import Schema

__all__ = [
    "AutoClassifier",
    "AutoModel",
    "AutoOutlierDetector",
    "AutoRegressor",
    "LeaveOneOut",
    "Reference",
    "cross_fitted_models",
    "explain_leading_rows",
    "file_format_of",
    "fitted_on_subset",
    "fitted_state",
    "learned_coordinates",
    "outlier_threshold",
    "parse_cells",
    "predict_with_interval",
    "record_source",
    "reference_rows",
    "schema_of",
]

AutoModel = AutoClassifier | AutoRegressor


def schema_of(model: AutoModel) -> Schema:
    """Give the fitted column kinds and encodings, by which a model reads a table."""
    return model._output().schema


def reference_rows(detector: AutoOutlierDetector) -> TableLike:
    """Give the parsed rows that a detector compares its queries with."""
    fitted = detector._fitted()
    return fitted.raw_rows.rows(fitted.schema)


def parse_cells(model: AutoModel, rows: TableLike) -> TableLike:
    """Parse the cells of the rows that a model was fitted on, just as the model read them."""
    return parsed_rows(rows, schema_of(model))


def learned_coordinates(model: AutoModel, X: TableLike) -> CheckedRows:
    """Give `model.transform(X)` as an array or a sparse matrix, whatever `set_output` asks for."""
    return model._coordinates(model._output(), X)


def explain_leading_rows(model: AutoModel, X: TableLike, output: int) -> Explanations:
    """Give `model.explain(X, output)` with only the leading rows, which is far quicker."""
    return model._explain(X, output, allow=None, only_leading=True)


def fitted_state(model: AutoModel) -> Hashable:
    """Give a key for a cache. It changes whenever the model is fitted or edited."""
    return model._fitted()


def record_source(
    model: AutoModel, target_name: str, source_rows: Positions, file_format: Mapping[str, Any]
) -> None:
    """Note that a model was fitted on a file. This is saved with it, until the next `fit`.

    `source_rows` gives each id's row in the file, and becomes the model's `source_rows_`.
    `file_format` says how the file was written, in built-in Python values.
    """
    model._set_source(target_name, source_rows, dict(file_format))


def file_format_of(model: AutoModel) -> dict[str, Any]:
    """Give the file format that `record_source` noted, or an empty dict."""
    return dict(model._file_format or {})
