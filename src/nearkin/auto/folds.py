"""Dividing the rows for tuning, by a hash of their content so that their order decides nothing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.model_selection.splits import TimeSplit

INNER_FOLDS = 3

_FOLDS = 4
_MAX_SAMPLED = 40_000
_MAX_CROSS_FITTED = 16_000  # With more rows, one held-out part is plenty.
_MAX_SCORED = 2000
_TIME_BLOCKS = 12


class Fold(NamedTuple):
    """One division of the sample into rows that shape a distance and rows that judge it."""

    is_learned: NDArray[np.bool_]
    units: Positions  # For each learned row, as is its inner fold.
    folds: Positions
    scored: Positions  # Among all the rows, as are those searched.
    # None stands for all the rows: each scored one is then left out of its own search.
    searched: Positions | None


class CVPlan(NamedTuple):
    """The rows to tune on, in an order of their own, and their trials."""

    sample: Positions
    trials: list[Fold]


def _stratified_folds(keys: NDArray[np.intp], n_hands: int) -> Positions:
    """Deal rows out in turn, class by class."""
    hands = np.empty(len(keys), np.intp)
    hands[np.argsort(keys, kind="stable")] = np.arange(len(keys)) % n_hands
    return hands


def _group_folds(groups: Positions, n_hands: int) -> Positions:
    """Give whole groups out, the largest first, each to the emptiest hand."""
    _, firsts, places, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    hands, loads = np.empty(len(sizes), np.intp), [0] * n_hands
    for group in np.lexsort((firsts, -sizes)):
        hands[group] = hand = loads.index(min(loads))
        loads[hand] += sizes[group]
    return hands[places]


def make_cv_plan(
    hashes: NDArray[np.uint64],
    targets: Floats,
    sample_weight: Floats,
    is_regression: bool,
    groups: Positions | None,
    times: Positions | None,
) -> CVPlan:
    """Plan for independent rows, for groups that stay together, or for predicting the future."""
    order = np.lexsort(
        (sample_weight, *(key for key in (groups, times) if key is not None), targets, hashes)
    )
    order = order[sample_weight[order] > 0]
    spread = np.linspace(0, len(order) - 1, min(len(order), _MAX_SAMPLED)).astype(np.intp)
    # Equal rows lie together in that order, so it is sampled evenly and then shuffled.
    sample = np.random.default_rng(0).permutation(order[spread])
    strata = np.zeros(len(sample), np.intp) if is_regression else targets[sample].astype(np.intp)
    if times is not None:
        newest = TimeSplit(times[sample], 1 / _FOLDS, 0).parts()[1]
        held_parts = [np.isin(np.arange(len(sample)), newest)]
    else:
        hands = (
            _stratified_folds(strata, _FOLDS)
            if groups is None
            else _group_folds(groups[sample], _FOLDS)
        )
        n_trials = hands.max() + 1 if len(sample) <= _MAX_CROSS_FITTED else 1
        held_parts = [hands == hand for hand in range(n_trials)]

    trials = []
    for is_held in held_parts:
        learned, held, searched = sample[~is_held], sample[is_held], None
        if not len(learned):
            raise ValueError("Tuning takes two groups or more that have some weight.")
        if times is not None:
            earlier = np.searchsorted(np.sort(times[learned]), times[learned])
            units = earlier * _TIME_BLOCKS // len(learned)
            folds, searched = units % INNER_FOLDS, order[times[order] < times[held].min()]
        elif groups is not None:
            units, folds = groups[learned], _group_folds(groups[learned], INNER_FOLDS)
            searched = order[~np.isin(groups[order], groups[held])]
        else:
            units, folds = np.arange(len(learned)), _stratified_folds(strata[~is_held], INNER_FOLDS)
        trials.append(
            Fold(~is_held, units, folds, held[: _MAX_SCORED // len(held_parts)], searched)
        )
    return CVPlan(sample, trials)
