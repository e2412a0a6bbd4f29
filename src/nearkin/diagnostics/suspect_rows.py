"""The rows whose target is at odds with those of their neighbours, which are called *suspects*.

Each row is first compared with a few neighbours. Under an Auto model's distance, the whole model
then judges the rows that those contradict, each without its own target.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import (
    CheckedRows,
    Floats,
    Positions,
    TableLike,
    TargetsLike,
    check_count,
)
from nearkin._utils.progress import as_job, tracked
from nearkin.algorithms.config import SearchParams
from nearkin.auto import AutoClassifier, AutoModel, AutoRegressor, parse_cells
from nearkin.diagnostics.held_out import HeldOut, LeftOutModels, ModelQueries, held_out_models
from nearkin.diagnostics.sample import Sample, encode_targets
from nearkin.estimators.docstrings import documented
from nearkin.index import FrozenIndex
from nearkin.predict.targets import as_targets
from nearkin.storage.objects import stored
from nearkin.tables.schema import as_rows

N_NEIGHBORS = 10

_MIN_Z_SCORE = 4.0  # Normal noise exceeds this in about one row of 16,000.
# A label is suspect if its probability is below a limit, which spares the rows on a border. The
# limit is lower for a class whose rows usually have little probability, as do those of a rare class
# that overlaps a common one. The benchmark suite `wrong_labels` measures what is found.
_USUAL_PROBABILITIES = (0.0, 0.25, 0.5)
_PROBABILITY_LIMITS = (0.0, 0.06, 0.25)
_MAX_SEARCHED_ROWS = 100_000
# For normal residuals, from a quantile of their absolute values to their standard deviation.
_MEDIAN_TO_STD = 1.4826
_NINTH_DECILE_TO_STD = 0.608
# The rows are binned by their prediction, and each bin needs enough rows for its ninth decile.
_MAX_BINS = 20
_MIN_BIN_ROWS = 100
_MIN_LEAD = 1e-9  # More than rounding.
_OWN, _LEAD = 1, 2  # Columns of `_votes`.


class _Checked(NamedTuple):
    """The rows that are checked, each with three figures from its neighbours."""

    rows: Positions
    targets: NDArray[Any]  # Values or class numbers.
    figures: Floats  # The columns of `_votes` for classes, and of `_part_medians` for values.


def _check(samples: list[tuple[Sample, int]], k: int) -> _Checked:
    """For each (sample, count), compare the first `count` rows with their k nearest others.

    A sample is searched in parts of a bounded size, so the time is linear in any dimension.
    """
    checked = []
    for sample, count in samples:
        measure = _part_medians if sample.classes is None else _part_votes
        n_parts = math.ceil(sample.size / _MAX_SEARCHED_ROWS)
        for first in tracked("Checking the targets", range(min(n_parts, count))):
            part = sample.take(slice(first, None, n_parts))
            n_rows = len(range(first, count, n_parts))
            figures = measure(part, min(k, part.size - 1), n_rows)
            checked.append((part.positions[:n_rows], part.targets[:n_rows], figures))
    return _Checked(*map(np.concatenate, zip(*checked, strict=True)))


def _votes(probabilities: Floats, classes: NDArray[Any]) -> Floats:
    """Give each row's likeliest class, its own class's probability, and the former's lead."""
    own = probabilities[np.arange(len(classes)), classes]
    return np.column_stack([probabilities.argmax(axis=1), own, probabilities.max(axis=1) - own])


def _part_votes(sample: Sample, k: int, count: int) -> Floats:
    by_block = sample.leave_one_out_probabilities(k, count)
    return np.vstack([_votes(shares, sample.targets[block]) for block, shares in by_block])


def nearest_others(
    rows: CheckedRows, metric: Any, queries: NDArray[np.intp], k: int
) -> NDArray[np.int64]:
    """Give the positions of the k nearest other rows, for the rows at the positions `queries`."""
    index = FrozenIndex.build(rows, metric, None, SearchParams())
    _, found = index.nearest_others(index.validate(rows[queries]), queries, k)
    return found


def _part_medians(sample: Sample, k: int, count: int) -> Floats:
    """Give the median of each row's neighbours, their robust deviation, and the row's error."""
    targets = sample.targets[nearest_others(sample.rows, sample.metric, np.arange(count), k)]
    medians = np.median(targets, axis=1)
    deviations = _MEDIAN_TO_STD * np.median(np.abs(targets - medians[:, None]), axis=1)
    return np.column_stack([medians, deviations, np.abs(sample.targets[:count] - medians)])


def _scales_by_prediction(predictions: Floats, errors: Floats) -> Floats:
    """Give each row a robust scale of the errors, from the rows with a similar prediction."""
    n_bins = int(np.clip(len(predictions) // _MIN_BIN_ROWS, 1, _MAX_BINS))
    edges = np.quantile(predictions, np.arange(1, n_bins) / n_bins)
    bins = np.searchsorted(edges, predictions)
    centers, scales = [], []
    for number in np.unique(bins):
        own = errors[bins == number]
        centers.append(np.median(predictions[bins == number]))
        scales.append(_NINTH_DECILE_TO_STD * np.quantile(own, 0.9, method="lower"))
    # Where nearly every prediction is exact, as among mostly zeros, the quantile is 0.
    largest = errors.max() or 1.0
    root_mean_square = largest * np.sqrt(np.square(errors / largest).mean()) or 1.0
    return np.interp(predictions, centers, [scale or root_mean_square for scale in scales])


@stored
class Suspects(NamedTuple):
    """Rows whose target disagrees with their neighbours', the highest score first."""

    rows: Positions
    targets: NDArray[Any]
    suggested: NDArray[Any]
    # 1 less the label's probability over its class's usual one, or a robust z-score.
    scores: Floats
    n_checked: int


def _model_votes(parts: ModelQueries, classes: NDArray[Any], targets: NDArray[Any]) -> Floats:
    """Give the `_votes` of whole models, on rows whose class numbers are `targets`."""
    votes = np.empty((len(targets), 3))
    for at, model, queries in parts:
        probabilities = np.zeros((len(at), len(classes)))
        # A model lacks a class if it was given none of its rows.
        probabilities[:, np.searchsorted(classes, model.classes_)] = model.predict_proba(queries)
        votes[at] = _votes(probabilities, targets[at])
    return votes


def _suspect_classes(
    sample: Sample, checked: _Checked, k: int, left_out: LeftOutModels | None
) -> Suspects:
    """Find the improbable labels, by the *self-confidence* of Northcutt, Jiang and Chuang (2021).

    That is the held-out probability of a row's own class. With more than two classes, it ranks
    wrong labels better than the lead of the likeliest class does.
    """
    classes = sample.classes
    assert classes is not None
    rows, targets, votes = checked
    usual = np.bincount(targets, votes[:, _OWN])[targets] / np.bincount(targets)[targets]
    # A class of very few rows may be a misspelling, so its low probability is no excuse.
    usual[np.bincount(sample.targets)[targets] <= k] = 1
    limits = np.interp(usual, _USUAL_PROBABILITIES, _PROBABILITY_LIMITS)
    at = np.flatnonzero(votes[:, _OWN] <= 0.5)  # To ask the model about every row would be slow.
    if left_out is not None:
        votes[at] = _model_votes(left_out.each_left_out(rows[at]), classes, targets[at])
    at = at[(votes[at, _OWN] < limits[at]) & (votes[at, _LEAD] > _MIN_LEAD)]
    winners, own, _ = votes[at].T
    if left_out is not None:
        # Wrong labels that lie together support each other, and so do right ones in a small
        # cluster. The mean of the probabilities with and without the other suspects ranks best.
        without_suspects = _model_votes(left_out.all_left_out(rows[at]), classes, targets[at])
        own = (own + without_suspects[:, _OWN]) / 2
    suggested = classes[winners.astype(np.intp)]
    return Suspects(rows[at], classes[targets[at]], suggested, 1 - own / usual[at], len(rows))


def _suspect_values(checked: _Checked, left_out: LeftOutModels | None) -> Suspects:
    """Find the values that are far from their neighbours' median, as a Hampel filter does.

    A wrong value does not move the median, so its neighbours are not blamed for it. The deviation
    among k values is often far too small by chance, so the scale is at least that of all the rows
    with a similar median.
    """
    rows, targets, figures = checked
    medians, deviations, errors = figures.T
    scales = np.maximum(deviations, _scales_by_prediction(medians, errors))
    z_scores = errors / scales
    at = np.flatnonzero(z_scores > _MIN_Z_SCORE)
    if left_out is not None:
        predictions = np.empty(len(at))
        for own, model, queries in left_out.each_left_out(rows[at]):
            predictions[own] = model.predict(queries)
        # Half the threshold, as a similar wrong value nearby draws the model's mean towards itself.
        at = at[np.abs(predictions - targets[at]) > _MIN_Z_SCORE / 2 * scales[at]]
    return Suspects(rows[at], targets[at], medians[at], z_scores[at], len(rows))


def _suspects(
    samples: list[tuple[Sample, int]], k: int, left_out: LeftOutModels | None
) -> Suspects:
    sample, checked = samples[0][0], _check(samples, k)
    if sample.classes is None:
        found = _suspect_values(checked, left_out)
    else:
        found = _suspect_classes(sample, checked, k, left_out)
    rows, targets, suggested, scores, n_checked = found
    order = np.argsort(-scores, kind="stable")
    return Suspects(rows[order], targets[order], suggested[order], scores[order], n_checked)


def suspects_by_model(
    model: AutoModel,
    models: list[HeldOut],
    table: TableLike,
    y: NDArray[Any],
    k: int = N_NEIGHBORS,
    max_rows: int | None = None,
) -> Suspects:
    """Find the suspects of a model that was fitted on `table` and `y`, given its `held_out_models`.

    Python, the command line and the report all come here, so that they give one list.
    """
    ends = np.cumsum([0, *(len(one.rows) for one in models)]).clip(max=max_rows or len(y))
    counts = np.diff(ends).tolist()
    samples = [(one.sample(y), count) for one, count in zip(models, counts, strict=True)]
    return _suspects(samples, k, LeftOutModels(model, models, table))


@documented()
@as_job("Checking the targets")
def suspect_labels(
    X: TableLike,
    y: TargetsLike,
    metric: Any = None,
    k: int = N_NEIGHBORS,
    task: str | None = None,
    max_rows: int | None = None,
) -> Suspects:
    """Rank the rows whose label is improbable, or whose value is far from its neighbours'.

    An Auto model is fitted, and judges each row without that row's own target. The list is the one
    that ``nearkin diagnose`` and the report give.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like
    metric : str or callable, optional
        A fixed distance. No model is then fitted, and the k nearest rows judge alone.
    k : int, default=10
        The number of neighbours that each row is first compared with.
    $task
    max_rows : int, optional
        How many rows to check; by default all.

    Returns
    -------
    named tuple of ``rows``, ``targets``, ``suggested``, ``scores`` and ``n_checked``

    Examples
    --------
    >>> import nearkin as nk
    >>> labels = ["low", "high"] * 30
    >>> labels[4] = "high"
    >>> found = nk.diagnostics.suspect_labels([[0.5], [9.5]] * 30, labels)
    >>> found.rows, found.suggested.tolist()
    (array([4]), ['low'])
    """
    k = check_count(k, "k")
    max_rows = None if max_rows is None else check_count(max_rows, "max_rows")
    if metric is not None:
        sample = Sample.of(X, y, metric, task, max_rows=None)
        return _suspects([(sample, min(max_rows or sample.size, sample.size))], k, left_out=None)
    rows = as_rows(X)
    classes, targets = encode_targets(
        as_targets(y, rows.shape[0], "This diagnostic"), rows.shape[0], task
    )
    y = targets if classes is None else classes[targets]
    model = (AutoRegressor() if classes is None else AutoClassifier()).fit(rows, y)
    table = parse_cells(model, rows)
    return suspects_by_model(model, held_out_models(model, table, y), table, y, k, max_rows)
