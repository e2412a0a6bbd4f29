"""The scores of held-out predictions, with their uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.stats import binomtest

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.estimators.probabilities import rows_at_once
from nearkin.predict.scoring import r2
from nearkin.storage.objects import stored
from nearkin.tables.display import format_cell, format_score, text_table

SCORE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}

_RESAMPLES, _MAX_UNITS = 1000, 2000
_MIN_PROBABILITY = 1e-15
_MAX_LISTED_CONFUSIONS = 1000


class Predictions(NamedTuple):
    """Amounts, or class numbers with the probability that the true class was given."""

    answers: NDArray[Any]
    truth_probabilities: Floats | None


def _class_scores(
    truth: Floats, predictions: Predictions
) -> tuple[Any, Callable[[Floats], dict[str, Floats]]]:
    is_right, (_, classes) = predictions.answers == truth, np.unique(truth, return_inverse=True)
    probabilities = predictions.truth_probabilities
    losses = (
        np.zeros(len(truth))
        if probabilities is None
        else -np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    )
    members = sparse.csr_array((np.ones(len(truth)), (np.arange(len(truth)), classes)))

    def finish(sums: Floats) -> dict[str, Floats]:
        sizes, rights = np.split(sums[:, 1:], 2, axis=1)
        scores = {
            "accuracy": rights.sum(axis=1) / sizes.sum(axis=1),
            "balanced_accuracy": (rights / np.maximum(sizes, 1)).sum(axis=1)
            / np.count_nonzero(sizes, axis=1),
        }
        return (
            scores
            if probabilities is None
            else scores | {"log_loss": sums[:, 0] / sizes.sum(axis=1)}
        )

    return sparse.hstack(
        [sparse.csr_array(losses[:, None]), members, members * is_right[:, None]]
    ), finish


def _amount_scores(
    truth: Floats, predictions: Predictions
) -> tuple[Any, Callable[[Floats], dict[str, Floats]]]:
    misses, offsets = predictions.answers - truth, truth - truth.mean()
    terms = np.column_stack([np.ones(len(truth)), misses**2, np.abs(misses), offsets, offsets**2])

    def finish(sums: Floats) -> dict[str, Floats]:
        square, size, offset, offset_square = (sums[:, 1:] / sums[:, :1]).T
        variance = offset_square - offset**2
        is_varied = variance > 1e-12 * offset_square
        return {
            "r2": r2(square, np.where(is_varied, variance, 0)),
            "rmse": np.sqrt(square),
            "mae": size,
        }

    return sparse.csr_array(terms), finish


def score_predictions(
    truth: Floats, predictions: Predictions, is_classifier: bool, units: Positions
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Give the scores, and 95% intervals from resampling whole `units` of rows."""
    terms, finish = (_class_scores if is_classifier else _amount_scores)(truth, predictions)
    units = np.unique(units, return_inverse=True)[1] % _MAX_UNITS
    sums = sparse.csr_array((np.ones(len(units)), (units, np.arange(len(units))))) @ terms
    n_units = sums.shape[0]
    draws = np.random.default_rng(0).multinomial(n_units, np.full(n_units, 1 / n_units), _RESAMPLES)
    draws = np.vstack([np.ones(n_units), draws])
    parts = [
        finish(draws[block] @ sums) for block in blocks(len(draws), rows_at_once(sums.shape[1]))
    ]
    found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    scores = {name: float(values[0]) for name, values in found.items()}
    intervals = {
        name: np.quantile(values[1:], [0.025, 0.975]).tolist() for name, values in found.items()
    }
    if is_classifier:  # Resampling sees no doubt in a perfect score.
        low, high = binomtest(round(scores["accuracy"] * len(truth)), len(truth)).proportion_ci(
            method="wilson"
        )
        intervals["accuracy"] = (
            min(low, intervals["accuracy"][0]),
            max(high, intervals["accuracy"][1]),
        )
    return scores, {name: (float(low), float(high)) for name, (low, high) in intervals.items()}


@stored
@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` found. It prints as a table.

    Attributes
    ----------
    method : str
        How the rows were held out.
    scores : dict
        ``accuracy``, ``balanced_accuracy`` and ``log_loss``; or ``r2``, ``rmse`` and ``mae``.
    intervals : dict
        The 95% interval of each score.
    baselines : dict
        The same scores for ``"majority"`` or ``"mean"``, and, up to 2,000 classes, ``"linear"``.
    rows, truth, predictions : ndarray
        The position of each held-out row, its target, and the model's answer.
    classes : ndarray or None
        The sorted labels, for a classifier.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y = [[x] for x in range(20)], ["low"] * 10 + ["high"] * 10
    >>> result = nk.evaluate(nk.KNeighborsClassifier(1), X, y, groups=[0, 1] * 10)
    >>> int(result.confusion_matrix.sum()), result.per_class["low"]["rows"]
    (20, 10)
    """

    method: str
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    baselines: dict[str, dict[str, float]]
    rows: Positions
    truth: NDArray[Any]
    predictions: NDArray[Any]
    classes: NDArray[Any] | None

    def _confusions(self) -> Any:
        if self.classes is None:
            raise AttributeError("A regressor's evaluation has no classes.")
        cells = tuple(
            np.searchsorted(self.classes, labels) for labels in (self.truth, self.predictions)
        )
        return sparse.coo_array(
            (np.ones(len(self.rows), np.int64), cells), (len(self.classes),) * 2
        )

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """The counts, with a row for each true class and a column for each predicted one."""
        return self._confusions().toarray()

    @property
    def per_class(self) -> dict[Any, dict[str, float]]:
        """Each class's precision, recall and number of rows; a share of nothing is NaN."""
        matrix = self._confusions().tocsr()
        sizes, rights = matrix.sum(axis=1), matrix.diagonal()
        with np.errstate(invalid="ignore"):
            columns = (
                (rights / matrix.sum(axis=0)).tolist(),
                (rights / sizes).tolist(),
                sizes.tolist(),
            )
        return {
            name: {"precision": precision, "recall": recall, "rows": size}
            for name, precision, recall, size in zip(
                np.asarray(self.classes).tolist(), *columns, strict=True
            )
        }

    def to_dict(self) -> dict[str, Any]:
        """Give the scores and counts as plain values."""
        result = {
            name: getattr(self, name) for name in ("method", "scores", "intervals", "baselines")
        }
        result["rows_scored"] = len(self.rows)
        if self.classes is not None:
            result["per_class"] = [
                {"class": name, **scores} for name, scores in self.per_class.items()
            ]
        if self.classes is not None and len(self.classes) <= _MAX_LISTED_CONFUSIONS:
            result["confusion_matrix"] = self.confusion_matrix.tolist()
        return result

    def table(self) -> list[list[str]]:
        """Give the scores beside the baselines as lines of text cells, the header first."""
        lines = [["", "model", "95% interval", *self.baselines]]
        for name, score in self.scores.items():
            written = partial(format_score, has_units=name in ("rmse", "mae"))
            others = (written(scores[name]) for scores in self.baselines.values())
            interval = " to ".join(map(written, self.intervals[name]))
            lines.append([SCORE_NAMES[name], written(score), interval, *others])
        return lines

    def class_table(self, most: int, with_confusions: bool = False) -> list[list[str]]:
        """Give the precision and recall of the largest classes, likewise; a regressor has none."""
        if self.classes is None:
            return []
        lines = [
            [
                format_cell(name),
                *(
                    "-" if np.isnan(one[key]) else format_score(one[key])
                    for key in ("precision", "recall")
                ),
                f"{one['rows']:,}",
            ]
            for name, one in self.per_class.items()
        ]
        header = ["class", "precision", "recall", "rows"]
        if with_confusions:
            header += [f"called {line[0]}" for line in lines]
            lines = [
                line + list(map(str, counts))
                for line, counts in zip(lines, self.confusion_matrix, strict=True)
            ]
        largest = np.argsort(-self._confusions().sum(axis=1), kind="stable")[:most]
        return [header, *(lines[place] for place in np.sort(largest))]

    def __repr__(self) -> str:
        heading = f"Scored on {len(np.unique(self.rows)):,} unseen rows: {self.method}"
        return f"{heading}\n{text_table(self.table())}"
