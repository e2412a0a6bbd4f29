"""Calibration for the queries that keep an informative missing cell.

Such a query is answered from the learned rows that lack the cell too. Their errors are often larger
than those of complete rows, so each such column has conformal scores of its own (Mondrian conformal
prediction). They are leave-one-out scores, and only ever widen an interval or a set.
"""

from collections.abc import Mapping

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.auto.allowed import EVERY_ROW
from nearkin.auto.ensemble import EncodedQueries, Ensemble, TargetScaler
from nearkin.auto.missing.donors import Donors
from nearkin.auto.uncertainty.conformal import ConformalScores, conformal_quantile
from nearkin.auto.uncertainty.intervals import Bounds
from nearkin.tables.schema import Features

_MAX_SCORED_ROWS = 300  # Of each column.
_LEVEL = 0.95  # On each side, a regressor's scores are compared with its calibration at this level.
# The distance was learned from the scored rows too, so they are missed less often than a query is.
# Their quantile is therefore taken for only this share of the misses that the coverage allows.
_MISS_SHARE = 0.7


def scores_without(
    name: str, donors: Donors, ensemble: Ensemble, scaler: TargetScaler | None, bounds: Bounds
) -> Floats:
    """Give the ascending nonconformity scores of the rows that lack a column.

    Those of a regressor are signed.
    """
    features, ids = donors.rows_lacking(name, _MAX_SCORED_ROWS)
    queries = EncodedQueries(features, EVERY_ROW, ids)
    targets = ensemble.training_set.store.of_ids(ids)[0][:, 0]
    if scaler is None:
        probabilities = ensemble.probabilities(queries)
        return np.sort(1 - probabilities[np.arange(len(ids)), targets.astype(np.intp)])
    values, local_means = ensemble.values(queries, needs_local_means=True)
    predictions = scaler.standardize(values.clip(*bounds))
    residuals = scaler.standardize(targets) - predictions
    below, above = ensemble.conformal_scores.spreads(predictions, scaler.variances(local_means))
    return np.sort(residuals / np.where(residuals < 0, below, above))


def scores_covering(scores: Mapping[str, Floats], queries: Features, coverage: float) -> Floats:
    """Give the score that covers each query, by the columns of `scores` that it lacks, or 0."""
    result = np.zeros(queries.n_rows)
    for name, own in scores.items():
        limit = min(conformal_quantile(own, 1 - _MISS_SHARE * (1 - coverage)), own[-1])
        result = np.maximum(result, limit * queries.missing[name])
    return result


def spread_factors(
    scores: Mapping[str, Floats], queries: Features, usual: ConformalScores
) -> tuple[Floats, Floats]:
    """Give what each query's spreads, below its prediction and above it, are multiplied by."""
    mirrored = {name: -own[::-1] for name, own in scores.items()}
    below = scores_covering(mirrored, queries, _LEVEL) / _positive(
        -usual.signed_quantile(1 - _LEVEL)
    )
    above = scores_covering(scores, queries, _LEVEL) / _positive(usual.signed_quantile(_LEVEL))
    return np.maximum(below, 1), np.maximum(above, 1)


def _positive(quantile: float) -> float:
    """Give a divisor that leaves a side of no width as it is."""
    return quantile if quantile > 0 else np.inf
