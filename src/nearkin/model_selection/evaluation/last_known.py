"""The baseline for later rows: the last known value, of the row's own group if it has one."""

from typing import IO

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Positions
from nearkin._utils.threads import blocks
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.evaluation.predictions import EncodedTargets, Predictions
from nearkin.model_selection.scoring.probability_store import keep_probabilities
from nearkin.model_selection.splits.cv_splits import Split
from nearkin.tables.schema import Features

LAST_KNOWN = "last known"


def series_numbers(features: Features, times: Positions) -> Positions | None:
    """Find a category that divides a table into series: none of its levels has a time twice."""
    n_times = len(np.unique(times))
    if n_times == len(times):
        return None
    for codes, n_levels in zip(features.codes.T, features.n_levels, strict=True):
        is_repeated = 2 * n_levels <= len(times) <= n_levels * n_times
        if is_repeated and len(np.unique(times * (n_levels + 1) + codes)) == len(times):
            return codes.astype(np.intp)
    return None


def _last_rows(
    split: Split, times: Positions, groups: Positions
) -> tuple[Positions, Positions, Positions]:
    """Give the training rows at each group's last time, their groups, and each test row's group.

    Group 0 holds all the rows. It serves the test rows whose own group has no training row.
    """
    train, test = split
    grouped = train[groups[train] >= 0]
    rows = np.append(train, grouped)
    keys = np.append(np.zeros(len(train), np.intp), groups[grouped] + 1)
    last_times = np.full(groups.max() + 2, -1)
    np.maximum.at(last_times, keys, times[rows])
    is_last = times[rows] == last_times[keys]
    test_keys = groups[test] + 1
    return rows[is_last], keys[is_last], np.where(last_times[test_keys] < 0, 0, test_keys)


def last_known_predictions(
    targets: EncodedTargets,
    split: Split,
    times: Positions,
    groups: Positions | None,
    store: IO[bytes],
) -> Predictions:
    """Predict the mean, or the classes' shares, of the rows at the last training time."""
    train, test = split
    rows, keys, test_keys = _last_rows(
        split, times, np.full(len(times), -1) if groups is None else groups
    )
    y = targets.values
    sizes = np.bincount(keys)[test_keys]
    if targets.classes is None:
        order = np.argsort(y[rows])  # So that rounding does not depend on row order.
        return Predictions(np.bincount(keys[order], y[rows[order]])[test_keys] / sizes)

    n_classes = len(targets.classes)
    priors = np.bincount(y[train], minlength=n_classes) / len(train)
    counts = sparse.csr_array((np.ones(len(rows)), (keys, y[rows])), (keys.max() + 1, n_classes))
    predicted, of_true_class, row_blocks = np.empty(len(test), np.intp), np.empty(len(test)), []
    for block in blocks(len(test), rows_at_once(n_classes)):
        # One imaginary row with the overall shares keeps the log loss finite.
        shares = (counts[test_keys[block]].toarray() + priors) / (sizes[block, None] + 1)
        predicted[block] = shares.argmax(axis=1)
        of_true_class[block] = shares[np.arange(len(shares)), y[test[block]]]
        row_blocks.append(keep_probabilities(store, shares.T))
    return Predictions(predicted, of_true_class, row_blocks)
