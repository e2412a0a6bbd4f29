"""The compile command: filling the kernel cache with all that a saved model or index runs.

The model answers made-up queries in every way that it can, and learns and forgets some. Then each
index that it has made on the way is used in every way too. The model's file is only read.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import TableLike
from nearkin._utils.progress import job
from nearkin._utils.threads import assuming_threads
from nearkin.auto import AutoModel, AutoOutlierDetector, explain_leading_rows, reference_rows
from nearkin.estimators.impute.imputer import KNNImputer, filling
from nearkin.estimators.neighbors.base import NeighborsBase, OwnRows, training_set_of
from nearkin.estimators.protocols import KeepsRows, training_data_of
from nearkin.index import (
    LARGE_CALL,
    REPEATS,
    SMALL_CALLS,
    FrozenIndex,
    Index,
    has_room_for,
    in_each_form,
    recording_indexes,
    similar_rows,
    use_index,
    use_similar_indexes,
)
from nearkin.simd.baseline import checked_folder, compile_for_baseline, loaded_kernels
from nearkin.simd.cpu import INSTRUCTION_SET
from nearkin.storage.model_file import load_file
from nearkin.tables.containers import take_rows
from nearkin.tables.table import Column, Table
from nearkin.workflow.saved_models import best_estimator_of

_THREADS = 4  # Some kernels run only on several cores, which the machine that compiles may lack.
_N_SINGLE_QUERIES = 48  # Enough for each of an Auto model's cases to come up.
_UNUSUAL_SHARE = 0.15  # Of a made-up table's cells that are blank, and of those that are unseen.

# The methods that answer queries, with the arguments that they need besides those.
_METHODS: dict[str, tuple[Any, ...]] = {
    "predict": (),
    "predict_proba": (),
    "predict_set": (),
    "predict_interval": (),
    "predict_quantiles": ([0.5],),
    "far_out": (),
    "explain": (),
    "kneighbors": (),
    "radius_neighbors": (),
    "radius_neighbors_graph": (),
    "transform": (),
    "score_samples": (),
    "kernel_density": (1.0,),
    "two_point_correlation": ([0.5, 1.0],),
    "query_radius": (1.0,),
}

Call = Callable[[Any], object]


class Compiled(NamedTuple):
    """What the compile command has done."""

    kernels: int
    instruction_set: str
    folder: Path


def _unusual_column(column: Column, rng: np.random.Generator) -> Column:
    """Shuffle a column, blank some cells, and give others a value that the model has not seen."""
    data = np.array(column.data)[rng.permutation(column.n_rows)]
    is_blank, is_unseen = rng.random((2, len(data))) < _UNUSUAL_SHARE
    if data.dtype.kind == "O":
        data[is_unseen], data[is_blank] = "unseen", None
    elif data.dtype.kind == "M":
        data[is_unseen], data[is_blank] = np.datetime64("2200-01-01"), np.datetime64("NaT")
    elif data.dtype.kind == "f":
        data[is_unseen], data[is_blank] = 2 * np.nanmax(np.abs(data), initial=0) + 1, np.nan
    return replace(column, data=data)


def _unusual_rows(rows: Any) -> Any:
    """Make up queries that the model has not learned, with gaps where it may take them."""
    rng = np.random.default_rng(0)
    if isinstance(rows, Table):
        return replace(rows, columns=[_unusual_column(one, rng) for one in rows.columns])
    if sparse.issparse(rows):  # Some rows become empty, and so tie with most of the model's.
        return sparse.csr_array(rows.multiply(rng.uniform(-0.3, 1, (rows.shape[0], 1)).clip(0)))
    return rng.permuted(rows, axis=0)


def _calls(model: Any) -> list[Call]:
    """List the ways in which a model answers queries."""
    calls: list[Call] = [
        partial(lambda method, others, X: method(X, *others), getattr(model, name), others)
        for name, others in _METHODS.items()
        if hasattr(model, name)
    ]
    if isinstance(model, AutoModel):
        allow = model.ids_[::2]
        calls += [partial(model.predict, allow=allow), partial(model.explain, allow=allow)]
        calls.append(lambda X: explain_leading_rows(model, X, 0))
    return calls


def _answer(calls: list[Call], rows: Any) -> None:
    """Make each call on one row at a time and on a few, and the first call on many too."""
    sizes = [*[1] * _N_SINGLE_QUERIES, *SMALL_CALLS]
    parts = [take_rows(rows, np.arange(first, first + size)) for first, size in enumerate(sizes)]
    jobs = [partial(calls[0], X) for X in [*parts, *in_each_form(parts[-1]), rows]]
    jobs += [partial(call, X) for call in calls[1:] for X in parts[-REPEATS - 2 :]]
    for one in jobs:
        # What the model refuses needs no kernel, such as a query with no row in its radius.
        with suppress(ValueError):
            one()


def _many(rows: Any) -> Any:
    """Pick rows for a large call, and repeat them if they are too few."""
    if not rows.shape[0]:
        raise ValueError("The model has forgotten all its rows, so there are none to try it on.")
    order = np.random.default_rng(0).permutation(rows.shape[0])
    return take_rows(rows, np.resize(order, LARGE_CALL))


def _learned_rows(model: Any, index: FrozenIndex | None) -> TableLike:
    """Give many rows like those that a model has learned. `index` is its first, if it has one."""
    if isinstance(model, AutoOutlierDetector):
        return _many(reference_rows(model))
    if isinstance(model, AutoModel):
        return _many(training_data_of(model).rows)
    if index is None:
        return np.random.default_rng(0).random((LARGE_CALL, model.n_features_in_))
    return index.space.as_given(similar_rows(index, LARGE_CALL))


def _use_imputer(imputer: KNNImputer) -> None:
    """Fill scattered gaps, and then gaps that many rows share."""
    fill, rows = filling(imputer)
    rows, rng = _many(rows), np.random.default_rng(0)
    for is_gap in rng.random(rows.shape) < _UNUSUAL_SHARE, np.arange(rows.shape[1]) == 0:
        _answer([fill], np.where(is_gap, np.nan, rows))


def _learn(model: Any, rows: Any, y: Any) -> None:
    """Add rows to a model, unless its memory budget has no room for them."""
    is_limited = isinstance(model, NeighborsBase)
    if not is_limited or has_room_for(training_set_of(model).index, rows.shape[0]):
        model.partial_fit(rows, y)


def _use_with_tree(model: NeighborsBase, rows: Any, y: Any) -> None:
    """Answer with a like model on a k-d tree, which more queries or more rows may earn it."""
    if model.algorithm == "auto":
        with suppress(ValueError):  # The metric may have no tree.
            twin = clone(model).set_params(algorithm="kd_tree", memory=None, device="cpu")
            _answer(_calls(twin.fit(rows, y)), rows)


def _use_estimator(model: Any, index: FrozenIndex | None, with_edits: bool) -> None:
    """Answer queries with a model, and perhaps again after each kind of edit."""
    rows = _learned_rows(model, index)
    unusual, everything = _unusual_rows(rows), np.arange(LARGE_CALL)
    few_unusual = take_rows(unusual, everything[: 2 * _N_SINGLE_QUERIES])
    _answer(_calls(model), rows)
    _answer(_calls(model), few_unusual)
    if isinstance(model, NeighborsBase) and isinstance(model, KeepsRows):  # For leave-one-out.
        with suppress(ValueError):
            model.predict(OwnRows(training_set_of(model).index.ids()[: SMALL_CALLS[-1]]))
    if not with_edits or (index is not None and index.is_precomputed):
        return
    y = _many(training_data_of(model).y) if isinstance(model, KeepsRows) else None
    if isinstance(model, NeighborsBase):
        _use_with_tree(model, rows, y)
    try:
        _learn(model, unusual, y)
    except ValueError:  # Such as for a series with a gap. A failed edit changes nothing.
        _learn(model, rows, y)
    # The second edit adds many identical rows, which are stored once.
    for positions in everything[:1], everything % 3:
        for _ in range(REPEATS if len(positions) == 1 else 1):
            _learn(model, take_rows(rows, positions), take_rows(y, positions))
        if len(model.ids_) > 1:
            model.forget(model.ids_[-1:])
        _answer(_calls(model)[:1], few_unusual)


def _use_file(path: Path, mmap: bool) -> None:
    """Open a model and use it. Large edits copy the rows, so they are tried only in memory."""
    with recording_indexes() as indexes:
        model = load_file(path, mmap)
        if isinstance(model, BaseEstimator):
            check_is_fitted(model, msg="The file holds a %(name)s that is not fitted.")
        model = best_estimator_of(model)
        is_editable = isinstance(model, Index) or hasattr(model, "partial_fit")
        if isinstance(model, KNNImputer):
            _use_imputer(model)
        elif not isinstance(model, Index):
            _use_estimator(model, next(iter(indexes.values()), None), is_editable and not mmap)
    for index in indexes.values():
        use_index(index)
    if not mmap:
        # An Auto model makes the rows of its indexes itself, always in one dtype.
        takes_any_dtype = is_editable and not isinstance(model, AutoModel)
        use_similar_indexes(indexes.values(), takes_any_dtype)


def use_model(path: Path) -> None:
    """Load every kernel that a saved model needs, whether or not it is memory-mapped."""
    # Any warning would be about the made-up queries.
    with assuming_threads(_THREADS), warnings.catch_warnings(action="ignore"):
        for mmap in False, True:
            _use_file(path, mmap)


def compile_model(path: Path) -> Compiled:
    """Cache the kernels that a model needs, for this CPU and for others of its instruction set."""
    folder = checked_folder()
    with job("Trying the model"):
        use_model(path)
    kernels = loaded_kernels()
    with job("Compiling for other CPUs"):
        compile_for_baseline(kernels)
    return Compiled(len(kernels), INSTRUCTION_SET, folder)
