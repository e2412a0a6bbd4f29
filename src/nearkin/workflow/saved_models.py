"""Loading a saved model, and giving it a file's rows in the form that it takes."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import SparseRows, TableLike
from nearkin._utils.messages import option
from nearkin.auto import (
    AutoModel,
    file_format_of,
)
from nearkin.estimators.neighbors.base import NeighborsBase, training_set_of
from nearkin.estimators.protocols import Classifier, FittedPredictor, Predictor
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.formats.libsvm import with_width
from nearkin.io.reading import Chunk, read_chunks
from nearkin.storage.model_file import load_file
from nearkin.tables.cells import as_numbers
from nearkin.tables.table import FeatureRows, Table

_log = logging.getLogger(__name__)


def load_predictor(path: Path) -> FittedPredictor:
    """Load a fitted classifier or regressor."""
    model = load_file(path)
    if isinstance(model, Predictor):
        with suppress(NotFittedError):
            check_is_fitted(model, "n_features_in_")
            return cast(FittedPredictor, model)
    raise ValueError(
        f"{path} holds a {type(model).__name__}, and not a fitted classifier or regressor."
    )


def best_estimator_of(model: Any) -> Any:
    """Give the estimator that a CV estimator has chosen, or any other model itself."""
    return getattr(model, "best_estimator_", model)


def feature_names_of(model: FittedPredictor) -> list[str]:
    """Give the names of the model's columns, or an empty list if they had none."""
    try:
        return list(model.feature_names_in_)
    except AttributeError:  # That is how scikit-learn's API says that the columns had no names.
        return []


def target_name_of(model: Predictor) -> str | None:
    """Give the name of the column that was learned. Only an Auto model keeps it."""
    return model.target_name_ if isinstance(model, AutoModel) else None


def classes_of(model: Predictor) -> Any:
    """Give a classifier's labels, or None for a regressor. Several outputs give a list of them."""
    return cast(Classifier, model).classes_ if is_classifier(model) else None


def with_remembered_format(model: FittedPredictor, dialect: Dialect) -> Dialect:
    """Add the format of the file that the model was fitted on.

    A model that was fitted in Python has no such file, and gives only its column names.
    """
    stored = file_format_of(model) if isinstance(model, AutoModel) else {}
    if not stored:
        return dialect._replace(remembered=FileFormat(names=tuple(feature_names_of(model))))
    return dialect._replace(remembered=FileFormat.from_dict(stored))


def read_chunks_for(model: FittedPredictor, data: Path, dialect: Dialect) -> Iterator[Chunk]:
    """Read a file in chunks, helped by the model's column names and its own file's format."""
    return read_chunks(data, with_remembered_format(model, dialect), feature_names_of(model))


def count_unknown_cells(model: FittedPredictor, matrix: SparseRows | None) -> int:
    """Count the cells of sparse rows that lie beyond the model's last column."""
    return 0 if matrix is None else int(np.count_nonzero(matrix.indices >= model.n_features_in_))


def note_unknown_cells(model: FittedPredictor, count: int) -> None:
    """Tell the user how many cells lay beyond the model's last column, if any did."""
    if count:
        _log.warning(
            "Left out the values beyond the model's %s columns: %s in all.",
            f"{model.n_features_in_:,}",
            f"{count:,}",
        )


def model_input(model: FittedPredictor, table: FeatureRows) -> TableLike:
    """Give a file's rows, a `Table` or a sparse matrix, in the form that the model takes."""
    if not isinstance(table, Table):
        return with_width(table, model.n_features_in_)
    if not table.has_names and len(table.columns) == model.n_features_in_ + 1:
        target = target_name_of(model)
        table = Table([one for one in table.columns if one.name != target], has_names=False)
    if not table.has_names and len(table.columns) != model.n_features_in_:
        raise ValueError(
            f"The file has {len(table.columns)} columns and no header, and the model takes "
            f"{model.n_features_in_}; pass {option('names')}, or {option('header')} if the first "
            "row holds the names."
        )
    if isinstance(model, AutoModel):
        return table
    names = feature_names_of(model)
    columns = table.columns
    if names and table.has_names:
        columns = [table.column(name) for name in names]
    estimator = best_estimator_of(model)
    if isinstance(estimator, NeighborsBase):
        space = training_set_of(estimator).index.space
        values = [space.read_column(column, position) for position, column in enumerate(columns)]
    else:
        values = list(map(as_numbers, columns))
    if names and len(columns) == model.n_features_in_:
        return pa.table(values, names)
    return np.column_stack(values)
