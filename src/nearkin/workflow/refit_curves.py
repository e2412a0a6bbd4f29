"""The learning curve and the bias-variance curve of an Auto model, from real fits on subsets.

A distance that was learned from all the rows carries much of what they teach. Searching a subset
under that distance would flatter the subset, so each one learns its own.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions, TableLike
from nearkin._utils.progress import tracked
from nearkin.auto import AutoClassifier, AutoModel, fitted_on_subset, learned_coordinates
from nearkin.diagnostics.curves import BiasVariance, LearningCurve, decompose_error, measure_of
from nearkin.diagnostics.sample import Sample
from nearkin.tables.containers import take_rows

# Each point is a whole fit. These keep the curves' time near that of two fits of 6,000 rows.
_MAX_TRAIN_ROWS = 6000
_MAX_TEST_ROWS = 2000
_DIVISORS = (64, 16, 4, 2, 1)  # Of the training rows, to give each size.
_MIN_SIZE = 20
_N_REPEATS = 4
_MAX_REPEATED_SIZE = 1000  # A larger fit varies little, and takes long.


def _likeliest(model: AutoModel, rows: TableLike) -> NDArray[Any]:
    """Predict values, or the most probable classes whatever the model's costs."""
    if isinstance(model, AutoClassifier):
        return model.classes_[model.predict_proba(rows).argmax(axis=1)]
    return model.predict(rows)


def refit_curves(
    model: AutoModel, table: TableLike, y: NDArray[Any], sample: Sample
) -> tuple[LearningCurve, BiasVariance]:
    """Fit a model again on subsets of its table. `sample` holds all the rows, shuffled."""
    test = sample.head(min(sample.size // 4, _MAX_TEST_ROWS))
    test_rows, truth = take_rows(table, test.positions), y[test.positions]
    pool = sample.take(slice(test.size, None))
    largest = min(pool.size, _MAX_TRAIN_ROWS)
    sizes = [largest // one for one in _DIVISORS if largest // one >= _MIN_SIZE]
    sizes = sizes or [largest // 2, largest]
    # Bias and variance are told apart at the largest size whose subsets do not overlap.
    repeatable = [size for size in sizes if size <= min(_MAX_REPEATED_SIZE, pool.size / _N_REPEATS)]
    repeated_size = max(repeatable, default=sizes[0])

    def embedded(fitted: AutoModel, part: Sample) -> Sample:
        rows = learned_coordinates(fitted, take_rows(table, part.positions))
        return part._replace(rows=rows, metric=fitted.effective_metric_)

    errors = []
    splits = []
    for size in tracked("Fitting on fewer rows", sizes):
        losses = []
        for repeat in range(_N_REPEATS if size <= repeated_size else 1):
            chosen: Positions = (repeat * size + np.arange(size)) % pool.size
            train = pool.take(chosen)
            fitted = fitted_on_subset(model, table, y, train.positions)
            predicted = _likeliest(fitted, test_rows)
            is_regression = sample.classes is None
            losses.append(np.square(predicted - truth) if is_regression else predicted != truth)
            if size == repeated_size:
                splits.append((embedded(fitted, train), embedded(fitted, test)))
        errors.append(np.mean(losses))
    curve = LearningCurve(np.array(sizes), np.array(errors), None, measure_of(sample))
    return curve, _with_sample_variance(decompose_error(splits, None))


def _with_sample_variance(found: BiasVariance) -> BiasVariance:
    """Apply Bessel's correction, as the mean of so few fits keeps some of their variance."""
    variance = np.minimum(found.variance * _N_REPEATS / (_N_REPEATS - 1), found.error)
    return found._replace(bias=found.error - variance, variance=variance)
