"""Running all the diagnostics, and summarising them in a few sentences."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from nearkin._utils.arrays import TableLike, TargetsLike
from nearkin._utils.progress import as_job, tracked
from nearkin.diagnostics import curves, geometry
from nearkin.diagnostics.comparison import verdict_paragraphs
from nearkin.diagnostics.outlier_rows import Outliers, outliers
from nearkin.diagnostics.overlap import (
    ErrorBounds,
    Overlap,
    bayes_error_bounds,
    class_overlap,
    tightened,
)
from nearkin.diagnostics.sample import Sample
from nearkin.diagnostics.suspect_rows import Suspects, suspect_labels
from nearkin.estimators.docstrings import documented
from nearkin.model_selection.evaluation.nested import evaluate
from nearkin.model_selection.evaluation.result import UNSEEN_ROWS, Evaluation
from nearkin.model_selection.search_cv import KNeighborsClassifierCV, KNeighborsRegressorCV
from nearkin.storage.objects import stored
from nearkin.tables.display import format_label, html_summary, text_table

_MAX_EVALUATED_ROWS = 3000  # Enough to put an accuracy within two points.

# The thresholds at which the verdict's wording changes.
_LOW_CONTRAST = 0.6
_HIGH_DIMENSION = 20
_HIGH_HUBNESS = 2.5
_FALLING_ERROR_RATIO = 0.85  # Of the learning curve's last error to that two sizes earlier.
_HIGH_SUSPECT_SCORE = 0.8


def _as_builtin(value: Any) -> Any:
    """Turn a result into dicts and lists, leaving out the long array of `relative` distances."""
    if hasattr(value, "_asdict"):
        items = value._asdict().items()
        return {name: _as_builtin(item) for name, item in items if name != "relative"}
    if isinstance(value, Evaluation):
        return value.to_dict()
    if isinstance(value, np.ndarray):
        return value.tolist()
    return value


def _is_still_falling(curve: curves.LearningCurve, n_rows: int) -> bool:
    """Tell whether the error falls at the curve's end, if that is near the table's own size."""
    errors = curve.errors
    is_near = 2 * curve.sizes[-1] >= n_rows
    return is_near and len(errors) > 2 and errors[-1] < _FALLING_ERROR_RATIO * errors[-3]


def _largest_overlap(overlap: Overlap) -> str:
    """Name the class that is commonest among the neighbours of another."""
    shares = overlap.shares.copy()
    np.fill_diagonal(shares, -np.inf)
    own, other = np.unravel_index(shares.argmax(), shares.shape)
    return f"{format_label(overlap.classes[other])} around {format_label(overlap.classes[own])}"


@stored
@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The results of every diagnostic, each under its function's name. It prints as a summary.

    Attributes
    ----------
    verdict : list of str
        A few sentences that sum it up.
    evaluation : Evaluation or None
        k-NN beside the baselines. This and the others that need a target are None without one.

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin as nk
    >>> nk.diagnostics.diagnose(np.random.default_rng(0).random((300, 500))).verdict[0][:30]
    'Distances have little contrast'
    """

    n_rows: int
    concentration: geometry.Concentration
    intrinsic_dimension: float
    hubness: geometry.Hubness
    outliers: Outliers
    evaluation: Evaluation | None = None
    validation_curve: curves.ValidationCurve | None = None
    bias_variance: curves.BiasVariance | None = None
    learning_curve: curves.LearningCurve | None = None
    suspect_labels: Suspects | None = None
    bayes_error_bounds: ErrorBounds | None = None
    class_overlap: Overlap | None = None

    def _geometry_sentence(self) -> str:
        contrast = self.concentration.data.contrast
        dimension = self.intrinsic_dimension
        if contrast < _LOW_CONTRAST:
            return (
                "Distances have little contrast: a row's furthest neighbour is only "
                f"{contrast:.0%} further than its nearest, so weighting or dropping columns "
                "matters."
            )
        if np.isnan(dimension):
            return "The rows take only a few different values, so many neighbours tie."
        directions = "one direction" if dimension < 1.5 else f"{dimension:.0f} directions"
        if self.evaluation:  # The score already says whether k-NN copes with the dimension.
            return f"The rows vary in about {directions}."
        if dimension > _HIGH_DIMENSION:
            outlook = "which is many for k-NN"
        else:
            outlook = "few enough for near rows to be alike"
        return f"The rows vary in about {directions}, {outlook}."

    @property
    def verdict(self) -> list[str]:
        return [sentence for paragraph in paragraphs_of(self) for sentence in paragraph]

    def _data_sentences(self) -> list[str]:
        sentences = [self._geometry_sentence()]
        if self.hubness.skewness > _HIGH_HUBNESS:
            sentences.append(
                "A few rows are neighbours of very many others, and sway their answers."
            )
        if self.learning_curve and _is_still_falling(self.learning_curve, self.n_rows):
            # The curve is of shuffled rows, and says nothing of later ones or of new groups.
            has_cases = self.evaluation is not None and self.evaluation.heading != UNSEEN_ROWS
            of = " on rows like the fitted ones" if has_cases else ""
            sentences.append(
                f"The error{of} is still falling as rows are added, so more rows would help."
            )
        is_classification = self.class_overlap is not None
        if self.suspect_labels and is_classification:
            count = np.count_nonzero(self.suspect_labels.scores >= _HIGH_SUSPECT_SCORE)
            if count:
                sentences.append(
                    f"In {count:,} of {self.suspect_labels.n_checked:,} rows, nearly all the "
                    "neighbours have another label."
                )
        return sentences

    def table(self) -> list[list[str]]:
        """Give each figure's name, its value, and what to compare it with."""
        return self._geometry_lines() + self._target_lines()

    def _geometry_lines(self) -> list[list[str]]:
        data, uniform = self.concentration
        return [
            [
                "spread of distances",
                f"{data.spread:.2f}",
                f"{uniform.spread:.2f} in {uniform.n_columns:,} uniform columns",
            ],
            [
                "contrast, furthest to nearest",
                f"{data.contrast:.3g}",
                f"{uniform.contrast:.3g} in those",
            ],
            [
                "intrinsic dimension",
                f"{self.intrinsic_dimension:.1f}",
                f"of {data.n_columns:,} coordinates",
            ],
            [
                "hubness",
                f"{self.hubness.skewness:.2f}",
                f"{self.hubness.never:.0%} of rows are nobody's neighbour",
            ],
            [
                "outliers",
                f"{len(self.outliers.rows):,}",
                f"of {self.outliers.n_checked:,} rows checked",
            ],
        ]

    def _target_lines(self) -> list[list[str]]:
        lines = []
        if suspects := self.suspect_labels:
            note = f"of {suspects.n_checked:,} rows checked"
            lines.append(["targets at odds with neighbours", f"{len(suspects.rows):,}", note])
        if bounds := self.bayes_error_bounds:
            interval = f"{bounds.lower:.1%} to {bounds.upper:.1%}"
            lines.append(["best possible error", interval, "by 1-NN and the model's own error"])
        overlap = self.class_overlap
        if overlap and len(overlap.classes) > 1:
            note = f"most often {_largest_overlap(overlap)}"
            lines.append(["neighbours of another class", f"{overlap.overall:.0%}", note])
        if curve := self.validation_curve:
            low, high = curve.good_range
            note = f"from {low} to {high} neither overfits nor underfits"
            lines.append(["best k for an unweighted k-NN", str(curve.best_k), note])
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Give everything as built-in Python values."""
        results = {field.name: _as_builtin(getattr(self, field.name)) for field in fields(self)}
        return {"verdict": self.verdict, **results}

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(" ".join(one), 100) for one in paragraphs_of(self)]
        return "\n\n".join([*paragraphs, text_table(self.table())])

    def _repr_html_(self) -> str:
        return html_summary(" ".join(self.verdict), [["", "here", ""], *self.table()])


def paragraphs_of(diagnosis: Diagnosis) -> list[list[str]]:
    """Give the verdict's sentences by paragraph: those on the scores, and one on the rows."""
    on_scores = verdict_paragraphs(diagnosis.evaluation) if diagnosis.evaluation else []
    return [*on_scores, diagnosis._data_sentences()]


def _evaluate_default_knn(sample: Sample) -> Evaluation:
    """Tune and score a CV estimator on the first rows of a sample."""
    sample = sample.head(_MAX_EVALUATED_ROWS)
    ks = [1, 2, 3, 5, 8, 12, 20, 30, 50]
    if sample.classes is None:
        regressor = KNeighborsRegressorCV(ks, metric=[sample.metric])
        return evaluate(regressor, sample.rows, sample.targets)
    classifier = KNeighborsClassifierCV(ks, metric=[sample.metric])
    return evaluate(classifier, sample.rows, sample.classes[sample.targets])


@documented()
@as_job("Diagnosing")
def diagnose(
    X: TableLike,
    y: TargetsLike = None,
    metric: Any = None,
    task: str | None = None,
    evaluation: Evaluation | None = None,
) -> Diagnosis:
    """Run every diagnostic, and say whether k-NN suits the data.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like, optional
        Without it, only the rows' geometry is examined.
    metric : str or callable, optional
        A fixed distance for every diagnostic. By default, `outliers` and `suspect_labels` choose
        their own, and the others use the Euclidean one.
    $task
    evaluation : Evaluation, optional
        Your own model's, for the verdict. By default, a CV estimator is tuned and scored on up to
        3,000 rows.

    Returns
    -------
    Diagnosis

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> nk.diagnostics.diagnose(*load_iris(return_X_y=True)).verdict[0][:15]
    'k-NN works here'
    """
    sample = Sample.of(X, y, "euclidean" if metric is None else metric, task, max_rows=None)
    rows = X if metric is None else sample
    if y is None:
        return diagnose_sample(sample, outliers(rows, metric))
    return diagnose_sample(
        sample,
        outliers(rows, metric),
        evaluation or _evaluate_default_knn(sample),
        suspect_labels(rows, y, metric, task=task),
    )


def diagnose_sample(
    sample: Sample,
    outliers: Outliers,
    evaluation: Evaluation | None = None,
    suspects: Suspects | None = None,
    **given: Any,
) -> Diagnosis:
    """Add the other diagnostics to those given. With no `evaluation`, only the geometry is run."""
    # Each diagnostic takes the sample for `X`, and finds the metric and the targets in it.
    steps: dict[str, Callable[[Sample], Any]] = {
        "concentration": geometry.concentration,
        "intrinsic_dimension": geometry.intrinsic_dimension,
        "hubness": geometry.hubness,
    }
    if evaluation is not None:
        steps["validation_curve"] = partial(curves.validation_curve, y=None)
        steps["bias_variance"] = partial(curves.bias_variance, y=None)
        steps["learning_curve"] = partial(curves.learning_curve, y=None)
        if sample.classes is not None:
            steps["bayes_error_bounds"] = partial(_error_bounds, evaluation=evaluation)
            steps["class_overlap"] = partial(class_overlap, y=None)
    left = [(name, step) for name, step in steps.items() if name not in given]
    results = given | {name: step(sample) for name, step in tracked("Diagnosing", left)}
    return Diagnosis(
        sample.n_given, outliers=outliers, evaluation=evaluation, suspect_labels=suspects, **results
    )


def _error_bounds(sample: Sample, evaluation: Evaluation) -> ErrorBounds:
    bounds = bayes_error_bounds(sample, None)
    if evaluation.classes is None:
        return bounds
    return tightened(bounds, 1 - evaluation.scores["accuracy"], len(evaluation.classes))
