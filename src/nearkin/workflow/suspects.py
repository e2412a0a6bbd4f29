"""The rows whose target both their neighbours and an Auto model reject."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from nearkin._utils.arrays import Floats, Positions
from nearkin.diagnostics.sample import Sample
from nearkin.diagnostics.suspect_rows import (
    MIN_SUSPECT_Z_SCORE,
    Suspects,
    Votes,
    neighbor_residuals,
    neighbor_votes,
)
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.tables.containers import take_rows
from nearkin.workflow.held_out import HeldOut

N_NEIGHBORS = 10

_MIN_MARGIN = 0.45  # Five votes of ten. Rows on a border between classes stay below it.
_SIGNIFICANCE = 0.05
_N_BATCHES = 5


class _Found(NamedTuple):
    rows: Positions
    suggested: NDArray[Any]
    scores: Floats


def _predict_without(held_out: HeldOut, table: Any, y: NDArray[Any], rows: Positions) -> Any:
    """Predict rows in a few batches, each by a model that has forgotten the batch.

    Rows of one target go to different batches, so that a small class can vouch for itself.
    """
    predictions = y[rows]
    by_target = np.argsort(y[rows], kind="stable")
    for first in range(min(_N_BATCHES, len(rows))):
        batch = by_target[first::_N_BATCHES]
        model = held_out.model_without(rows[batch])
        predictions[batch] = model.predict(take_rows(table, rows[batch]))
    return predictions


def _is_unusual_for_class(votes: Votes, sample: Sample) -> NDArray[np.bool_]:
    """Test whether each row has fewer neighbours of its class than is usual for that class.

    It is a one-sided binomial test. Without it, every row of a rare class that overlaps a common
    one would be a suspect. A class of very few rows has nothing usual, and may be a misspelling.
    """
    classes = sample.targets[: len(votes.own_shares)]
    usual = np.bincount(classes, votes.own_shares)[classes] / np.bincount(classes)[classes]
    n_own = np.round(N_NEIGHBORS * votes.own_shares)
    is_tiny = np.bincount(sample.targets)[classes] <= N_NEIGHBORS
    return is_tiny | (binom.cdf(n_own, N_NEIGHBORS, usual.clip(0, 1)) < _SIGNIFICANCE)


def _suspect_classes(held_out: HeldOut, sample: Sample, table: Any, y: NDArray[Any]) -> _Found:
    assert sample.classes is not None
    votes = neighbor_votes(sample, N_NEIGHBORS, len(held_out.rows))
    at = np.flatnonzero((votes.margins > _MIN_MARGIN) & _is_unusual_for_class(votes, sample))
    rows = sample.positions[at]
    at = at[_predict_without(held_out, table, y, rows) != y[rows]]
    return _Found(sample.positions[at], sample.classes[votes.winners[at]], votes.margins[at])


def _suspect_values(held_out: HeldOut, sample: Sample, table: Any, y: NDArray[Any]) -> _Found:
    medians, scales, z_scores = neighbor_residuals(sample, N_NEIGHBORS, len(held_out.rows))
    at = np.flatnonzero(z_scores > MIN_SUSPECT_Z_SCORE)
    rows = sample.positions[at]
    errors = np.abs(_predict_without(held_out, table, y, rows) - y[rows])
    # Half the threshold, as a similar wrong value nearby draws the model's mean towards itself.
    at = at[errors > MIN_SUSPECT_Z_SCORE / 2 * scales[at]]
    return _Found(sample.positions[at], medians[at], z_scores[at])


def find_suspects(
    models: list[HeldOut], table: Any, y: NDArray[Any], evaluation: Evaluation
) -> Suspects:
    """Check every row by its neighbours, and keep those that the whole model misses too.

    A row whose class was predicted right in `evaluation` is never a suspect.
    """
    find = _suspect_values if evaluation.classes is None else _suspect_classes
    found = [find(held_out, held_out.sample(y), table, y) for held_out in models]
    rows, suggested, scores = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(-scores, kind="stable")
    if evaluation.classes is not None:
        were_right = evaluation.rows[evaluation.truth == evaluation.predictions]
        order = order[~np.isin(rows[order], were_right)]
    return Suspects(rows[order], y[rows[order]], suggested[order], scores[order], len(y))
