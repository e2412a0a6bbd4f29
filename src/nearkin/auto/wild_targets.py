"""Finding the few targets that lie far beyond all the others, such as 99999 for "unknown".

One such *wild* target would dominate every squared error in tuning, and every mean that it enters.
So tuning leaves it out. Its row then gets a weight that falls with the square of its deviation, as
in a redescending M-estimator. It hardly moves its neighbours' predictions, and widens their
intervals as an ordinary extreme would. It still answers a query that finds no other row.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin.auto.output import Output
from nearkin.auto.uncertainty.intervals import bounds_allowing
from nearkin.estimators.neighbors.base import with_sample_weight
from nearkin.tables.schema import Features

# A wild target is many times as far from the median as any other. The ratio that is needed lies
# between these two, and follows from how heavy the tail of the others is.
_MIN_RATIO, _MAX_RATIO = 3.0, 100.0
_SIGNIFICANCE = 0.001
_MIN_TAIL_ROWS, _MAX_TAIL_ROWS = 10, 50
# The most rows that may be wild: 1% of them, or up to `_FEW_ROWS` if those are at most 5%. Any more
# are a part of the distribution.
_MAX_SHARE_IF_FEW, _MAX_SHARE = 0.05, 0.01
_FEW_ROWS = 3
_MAX_CHANCE = 0.05  # Rows that are alike with less chance than this are a real kind of row.
_MIN_SUSPECT_SCORE = 5.0  # An added target with a smaller standard score is not looked into.
_MIN_WEIGHT_FACTOR = 1e-200  # Less counts as 0, so that no product of weights underflows.


def _counts_set_apart(deviations: Floats, most: int, n_rows: int) -> list[int]:
    """List each count, up to `most`, of the largest deviations that lie far beyond the rest.

    `deviations` are positive and descending. The tail of the rest is taken to follow a power law,
    with the estimator of Hill (1975).
    """
    logs = np.log(deviations)
    steps = -np.diff(logs[: min(most + 1, max(len(logs) - _MIN_TAIL_ROWS, 0))])
    counts = []
    for count in 1 + np.flatnonzero(steps > math.log(_MIN_RATIO)):
        tail = logs[count : count + min(_MAX_TAIL_ROWS, max(n_rows // 4, _MIN_TAIL_ROWS))]
        needed = -math.log(_SIGNIFICANCE) * (tail[:-1] - tail[-1]).mean()
        if steps[count - 1] > min(needed, math.log(_MAX_RATIO)):
            counts.append(int(count))
    return counts


def _are_alike(features: Features, rows: Positions) -> bool:
    """Tell whether some rows share a narrow range of a number, a rare level or a rare word."""
    shares = [
        np.mean((values >= values[rows].min()) & (values <= values[rows].max()))
        for values in features.numbers.T
    ]
    for codes in features.codes.T:
        shares.append(np.mean(codes == codes[rows[0]]) if np.ptp(codes[rows]) == 0 else 1.0)
    for matrix in filter(sparse.issparse, features.vectors):
        terms, counts = np.unique(matrix[rows].indices, return_counts=True)
        shares += (
            (matrix[:, terms[counts == len(rows)]] != 0).sum(axis=0) / matrix.shape[0]
        ).tolist()
    # One of the rows sets the place, and each of the others falls there by that share.
    chance = len(rows) * min(shares, default=1.0) ** (len(rows) - 1)
    return bool(len(shares) * chance < _MAX_CHANCE)


def wild_factors(
    y: Floats, sample_weight: Floats, features: Callable[[], Features]
) -> dict[int, float]:
    """Give the position of each wild target, with what its row's weight is to be multiplied by.

    Several different targets are not wild if their rows are alike, as those of mansions are among
    houses. `features` gives the rows, and is called only to check that.
    """
    (weighted,) = np.nonzero(sample_weight)
    n_rows = len(weighted)
    most = max(min(int(_MAX_SHARE_IF_FEW * n_rows), _FEW_ROWS), int(_MAX_SHARE * n_rows))
    if not most:
        return {}
    deviations = np.abs(y[weighted] - np.median(y[weighted]))
    n_largest = min(most + _MAX_TAIL_ROWS, int(np.count_nonzero(deviations)))
    largest = np.argpartition(-deviations, n_largest - 1)[:n_largest]
    order = largest[np.argsort(-deviations[largest])]
    for count in reversed(_counts_set_apart(deviations[order], most, n_rows)):
        rows = weighted[order[:count]]
        if np.ptp(y[rows]) == 0 or not _are_alike(features(), rows):
            factors = np.square(deviations[order[count]] / deviations[order[:count]])
            factors[factors < _MIN_WEIGHT_FACTOR] = 0.0
            return dict(sorted(zip(rows.tolist(), factors.tolist(), strict=True)))
    return {}


def with_wild_targets(
    output: Output, sample_weight: Floats, factors: Mapping[int, float]
) -> Output:
    """Weigh a regressor's rows anew. Both arguments go by position among its rows.

    `sample_weight` is the user's. A wild target that crosses a bound of the others gets no weight,
    since the bound would otherwise be lost for every query.
    """
    ids = output.training_set.index.ids()
    y = output.training_set.store.of_ids(ids)[0][:, 0]
    weights = sample_weight.copy()
    weights[list(factors)] = 0.0
    lower, upper = bounds_allowing(output.target_bounds, y[weights > 0])
    wild_weights = {int(ids[row]): float(sample_weight[row]) for row in factors}
    output = replace(output, target_bounds=(lower, upper))
    if not factors and not output.wild_weights:
        return output
    for row, factor in factors.items():
        weights[row] = sample_weight[row] * factor * (lower <= y[row] <= upper)
    members = [one._replace(model=with_sample_weight(one.model, weights)) for one in output.members]
    return output.with_members(members, wild_weights=wild_weights)


def with_new_targets(output: Output, y: Floats) -> Output:
    """Find any wild targets among some just added, and give up the bounds that the others cross.

    Earlier wild targets get their weight back, if enough like them have come.
    """
    assert output.target_scaler is not None
    if np.abs(output.target_scaler.bounded_scores(y)).max(initial=0) < _MIN_SUSPECT_SCORE:
        return replace(output, target_bounds=bounds_allowing(output.target_bounds, y))
    ids = output.training_set.index.ids()
    targets, sample_weight = output.training_set.store.of_ids(ids)
    sample_weight = sample_weight.copy()
    sample_weight[np.searchsorted(ids, list(output.wild_weights))] = [*output.wild_weights.values()]
    factors = wild_factors(
        targets[:, 0],
        sample_weight,
        lambda: output.schema.encode(output.raw_rows.rows(output.schema)),
    )
    return with_wild_targets(output, sample_weight, factors)
