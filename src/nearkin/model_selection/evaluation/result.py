"""The result of `evaluate`: scores, intervals and baselines, and their display."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin.model_selection.scoring.bootstrap import Interval, score_predictions
from nearkin.model_selection.scoring.predictions import (
    EncodedTargets,
    Predictions,
    concatenate_predictions,
)
from nearkin.model_selection.scoring.probability_scores import class_curves, positive_class
from nearkin.model_selection.scoring.scores import SCORE_NAMES
from nearkin.storage.objects import stored
from nearkin.tables.display import format_label, format_score, html_summary, text_table

# The headings of evaluations, which say what kind of rows were scored.
UNSEEN_ROWS = "Unseen rows"  # Where rows were held out in only one way.
FAMILIAR_ROWS = "Rows like the fitted ones"
LATER_ROWS = "Later rows"
NEW_GROUPS = "New groups"
LATER_ROWS_OF_NEW_GROUPS = "Later rows of new groups"

_MAX_LISTED_CONFUSIONS = 1000  # Classes. The matrix grows as their square.


def heading_by(heading: str, *columns: object) -> str:
    """Add the names of the time and group columns to a heading, if they have names."""
    names = [column for column in columns if isinstance(column, str)]
    return f"{heading} (by {'; '.join(names)})" if names else heading


def split_heading(heading: str) -> tuple[str, list[str]]:
    """Undo `heading_by`."""
    case, _, names = heading.partition(" (by ")
    n_splits = 1 if case == LATER_ROWS_OF_NEW_GROUPS else 0  # A name may hold a semicolon too.
    return case, names[:-1].split("; ", n_splits) if names else []


@stored
@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` found. It prints as a table, and a notebook displays it as one.

    Attributes
    ----------
    method : str
        How the rows were held out.
    scores : dict
        Those that `scoring` names. Then ``accuracy``, ``balanced_accuracy`` and, from
        probabilities, ``log_loss``, ``roc_auc``, ``average_precision`` and ``brier_score``; or
        ``r2``, ``rmse`` and ``mae``. A classifier with `costs` also has ``mean_cost``.
    intervals : dict
        The 95% interval of each score.
    baselines : dict
        The same scores for ``"majority"`` or ``"mean"``, and, up to 2,000 classes, ``"linear"``.
        On later rows, also for ``"last known"`` and, if there are seasons, ``"seasonal naive"``.
        They decide by the model's `costs`, if it has any.
    rows, truth, predictions : ndarray
        The position of each held-out row, its target, and the model's prediction.
    classes : ndarray or None
        The sorted labels, for a classifier.
    baseline_intervals : dict
        The 95% interval of each score of each baseline.
    positive_class : label or None
        Of two classes, the one that is scored: 1 or True, or with other labels the rarer one.
    calibration_curves : dict
        By label, an array with a row for each tenth of the rows by that class's probability. Its
        columns are the mean probability, the class's real share, and the number of rows.
    precision_recall_curves : dict
        By label, an array with the columns precision, recall and threshold, of up to 200 rows.
    heading : str
        What kind of rows these scores are of.
    others : tuple of Evaluation
        The evaluations of the other cases, such as later rows and new groups; see `by_case`.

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
    baseline_intervals: dict[str, dict[str, Interval]] = field(default_factory=dict)
    positive_class: Any = None
    calibration_curves: dict[Any, Floats] = field(default_factory=dict)
    precision_recall_curves: dict[Any, Floats] = field(default_factory=dict)
    heading: str = UNSEEN_ROWS
    others: tuple["Evaluation", ...] = ()

    def by_case(self) -> list[tuple[str, "Evaluation"]]:
        """List the evaluation of each kind of held-out rows with its heading, the worst first.

        They are ranked by R², by AUC or, if one of them has none, by balanced accuracy.

        Returns
        -------
        list of (str, Evaluation)
            This evaluation and its `others`, each on its own.

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[f"{year}-07-01"] for year in range(1960, 2020)]
        >>> result = nk.evaluate(nk.AutoRegressor(), X, [age**2 for age in range(60)])
        >>> [heading for heading, _ in result.by_case()]
        ['Later rows (by x0)', 'Rows like the fitted ones']
        """
        cases = [replace(self, others=()), *self.others] if self.others else [self]
        for name in "r2", "roc_auc", "balanced_accuracy":
            if all(name in one.scores for one in cases):
                cases.sort(key=lambda one: one.scores[name])
                break
        return [(one.heading, one) for one in cases]

    def _sparse_confusion_matrix(self) -> sparse.coo_array:
        if self.classes is None:
            raise AttributeError("A regressor's evaluation has no classes.")
        true = np.searchsorted(self.classes, self.truth)
        predicted = np.searchsorted(self.classes, self.predictions)
        shape = (len(self.classes), len(self.classes))
        return sparse.coo_array((np.ones(len(self.rows), np.int64), (true, predicted)), shape)

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """The counts, with a row for each true class and a column for each predicted one."""
        return self._sparse_confusion_matrix().toarray()

    @property
    def per_class(self) -> dict[Any, dict[str, float]]:
        """Each class's precision, recall and number of rows; a ratio of 0 to 0 is NaN."""
        matrix = self._sparse_confusion_matrix().tocsr()
        sizes = matrix.sum(axis=1)
        n_correct = matrix.diagonal()
        with np.errstate(invalid="ignore"):
            precisions = (n_correct / matrix.sum(axis=0)).tolist()
            recalls = (n_correct / sizes).tolist()
        labels = np.asarray(self.classes).tolist()
        return {
            label: {"precision": precision, "recall": recall, "rows": size}
            for label, precision, recall, size in zip(
                labels, precisions, recalls, sizes.tolist(), strict=True
            )
        }

    def to_dict(self) -> dict[str, Any]:
        """Give the scores and counts as built-in Python values."""
        result: dict[str, Any] = {
            "heading": self.heading,
            "method": self.method,
            "scores": self.scores,
            "intervals": self.intervals,
            "baselines": self.baselines,
            "baseline_intervals": self.baseline_intervals,
            "rows_scored": len(self.rows),
        }
        if self.others:
            result["by_case"] = [one.to_dict() for _, one in self.by_case()]
        if self.classes is None:
            return result
        if self.positive_class is not None:
            result["positive_class"] = self.positive_class
        result["per_class"] = [
            {"class": label, **scores} for label, scores in self.per_class.items()
        ]
        if len(self.classes) <= _MAX_LISTED_CONFUSIONS:
            result["confusion_matrix"] = self.confusion_matrix.tolist()
        return result

    def _title(self, name: str) -> str:
        title = SCORE_NAMES.get(name, name)
        if name == "average_precision" and self.positive_class is not None:
            return f"{title} for {format_label(self.positive_class)}"
        return title

    def table(self) -> list[list[str]]:
        """Give the scores beside the baselines as lines of text cells, the header first."""
        lines = [["", "model", "95% interval", *self.baselines]]
        for name, score in self.scores.items():
            has_units = name == "mean_cost" or (self.classes is None and name != "r2")
            as_text = partial(format_score, has_units=has_units)
            baselines = [as_text(scores[name]) for scores in self.baselines.values()]
            interval = " to ".join(map(as_text, self.intervals[name]))
            lines.append([self._title(name), as_text(score), interval, *baselines])
        return lines

    def class_table(self, most: int, with_confusions: bool = False) -> list[list[str]]:
        """Give the precision and recall of the `most` largest classes, as `table` gives scores.

        A regressor's table is empty.
        """
        if self.classes is None:
            return []
        header = ["class", "precision", "recall", "rows"]
        lines = [_class_line(label, scores) for label, scores in self.per_class.items()]
        if with_confusions:
            header += [f"called {line[0]}" for line in lines]
            for line, counts in zip(lines, self.confusion_matrix, strict=True):
                line.extend(map(str, counts))
        sizes = self._sparse_confusion_matrix().sum(axis=1)
        largest = np.argsort(-sizes, kind="stable")[:most]
        return [header, *(lines[number] for number in np.sort(largest))]

    def _caption(self) -> str:
        return f"Scored on {len(np.unique(self.rows)):,} unseen rows: {self.method}"

    def __repr__(self) -> str:
        if self.others:
            return "\n\n".join(f"{heading}\n{one!r}" for heading, one in self.by_case())
        return f"{self._caption()}\n{text_table(self.table())}"

    def _repr_html_(self) -> str:
        return "".join(
            html_summary(
                one._caption() if heading == UNSEEN_ROWS else f"{heading}. {one._caption()}",
                one.table(),
            )
            for heading, one in self.by_case()
        )


def _class_line(label: Any, scores: dict[str, float]) -> list[str]:
    ratios = [scores["precision"], scores["recall"]]
    cells = ["-" if np.isnan(ratio) else format_score(ratio) for ratio in ratios]
    return [format_label(label), *cells, f"{scores['rows']:,}"]


class SplitPredictions(NamedTuple):
    """The predictions for the test rows of one split."""

    rows: Positions
    model: Predictions
    baselines: dict[str, Predictions]


def make_evaluation(
    method: str,
    splits: Sequence[SplitPredictions],
    targets: EncodedTargets,
    clusterings: Sequence[Positions],
    scoring: Sequence[str],
) -> Evaluation:
    """Pool the splits' predictions and score them. `targets` and `clusterings` cover all the rows.

    Rows may depend on each other in several ways, such as by period and by group. Each way has its
    own bootstrap, and an interval covers those of them all.
    """
    rows = np.concatenate([split.rows for split in splits])
    truth = targets.take(rows)

    def score(
        pooled: Predictions, is_baseline: bool = False
    ) -> tuple[dict[str, float], dict[str, Interval]]:
        by_way = [
            score_predictions(truth, pooled, clusters[rows], scoring, is_baseline)
            for clusters in clusterings
        ]
        scores = by_way[0][0]
        ends = {name: np.ravel([intervals[name] for _, intervals in by_way]) for name in scores}
        return scores, {
            name: (float(np.fmin.reduce(own)), float(np.fmax.reduce(own)))
            for name, own in ends.items()
        }

    predictions = concatenate_predictions([split.model for split in splits])
    scores, intervals = score(predictions)
    baselines = {}
    baseline_intervals = {}
    # A season may show in only some of the splits.
    for name in [one for one in splits[0].baselines if all(one in s.baselines for s in splits)]:
        pooled = concatenate_predictions([split.baselines[name] for split in splits])
        baselines[name], baseline_intervals[name] = score(pooled, is_baseline=True)
    positive = positive_class(truth)
    curves = class_curves(truth, predictions)
    return Evaluation(
        method,
        scores,
        intervals,
        baselines,
        rows,
        targets.decode(truth.values),
        targets.decode(predictions.values),
        targets.classes,
        baseline_intervals,
        None if positive is None else np.asarray(targets.classes).tolist()[positive],
        curves.calibration,
        curves.precision_recall,
    )
