"""All the diagnostics at once, and what they come to in plain words."""

import textwrap
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from nearkin._utils.progress import tracked
from nearkin.diagnostics import curves, geometry, labels
from nearkin.diagnostics.sample import Sample
from nearkin.model_selection.evaluation import evaluate
from nearkin.model_selection.grid import KNeighborsClassifierCV, KNeighborsRegressorCV
from nearkin.model_selection.result import SCORE_NAMES, Evaluation
from nearkin.tables.display import format_cell, format_score, text_table

COMPARED_ROWS = 3000

_LOW_CONTRAST, _HIGH_DIMENSION, _MANY_HUBS = 0.6, 20, 2.5


def comparison(evaluation: Evaluation) -> list[str]:
    """Say how a model stands to the baselines, allowing for the luck of the scored rows."""
    name = "r2" if evaluation.classes is None else "accuracy"
    constant, measure = next(iter(evaluation.baselines.values())), SCORE_NAMES[name]
    if evaluation.classes is not None and constant["accuracy"] > 0.8:
        name, measure = "balanced_accuracy", SCORE_NAMES["balanced_accuracy"]
    score, (low, high) = evaluation.scores[name], evaluation.intervals[name]
    guess = (
        "always guessing the mean"
        if evaluation.classes is None
        else "always guessing the commonest class"
    )
    is_useful = low > max(constant[name], 0)
    verb = "k-NN works here" if is_useful else "k-NN finds no reliable signal here"
    said = [
        f"{verb}: its {measure} on unseen rows is {format_score(score)}, against "
        f"{format_score(constant[name])} for {guess}."
    ]
    if (linear := evaluation.baselines.get("linear")) is None:
        return said
    if linear[name] > high:
        said.append(
            f"A linear model does better here ({format_score(linear[name])}), so prefer that."
        )
    elif is_useful and linear[name] >= low - 0.002:
        said.append(
            f"A linear model does as well here ({format_score(linear[name])}), and is simpler."
        )
    elif is_useful:
        said.append(f"It beats a linear model ({format_score(linear[name])}).")
    return said


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(item) for name, item in value._asdict().items() if name != "relative"}
    return (
        value.to_dict()
        if isinstance(value, Evaluation)
        else value.tolist()
        if isinstance(value, np.ndarray)
        else value
    )


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The results of every diagnostic, each under its function's name. It prints as a summary.

    Attributes
    ----------
    verdict : list of str
        A few plain sentences.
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
    outliers: labels.Outliers
    evaluation: Evaluation | None = None
    validation_curve: curves.ValidationCurve | None = None
    bias_variance: curves.BiasVariance | None = None
    learning_curve: curves.LearningCurve | None = None
    suspect_labels: labels.Suspects | None = None
    bayes_error_bounds: labels.ErrorBounds | None = None
    class_overlap: labels.Overlap | None = None

    def _on_geometry(self) -> str:
        data, dimension = self.concentration.data, self.intrinsic_dimension
        if data.contrast < _LOW_CONTRAST:
            return (
                "Distances have little contrast: a row's furthest neighbour is only "
                f"{data.contrast:.0%} further than its nearest, so weighting or dropping columns "
                "matters."
            )
        if np.isnan(dimension):
            return "The rows take only a few different values, so many neighbours tie."
        outlook = (
            "which is many for k-NN"
            if dimension > _HIGH_DIMENSION
            else "few enough for near rows to be alike"
        )
        return f"The rows vary in about {max(dimension, 1):.0f} directions, {outlook}."

    @property
    def verdict(self) -> list[str]:
        said = [*(comparison(self.evaluation) if self.evaluation else ()), self._on_geometry()]
        if self.hubness.skewness > _MANY_HUBS:
            said.append("A few rows are neighbours of very many others, and sway their answers.")
        if (
            (curve := self.learning_curve)
            and len(curve.errors) > 2
            and curve.errors[-1] < 0.85 * curve.errors[-3]
        ):
            said.append("The error is still falling as rows are added, so more rows would help.")
        if (
            (suspects := self.suspect_labels)
            and self.class_overlap
            and (count := np.count_nonzero(suspects.scores >= 0.8))
        ):
            said.append(
                f"In {count:,} of {suspects.n_checked:,} rows, nearly all the neighbours have "
                "another label."
            )
        return said

    def table(self) -> list[list[str]]:
        """Give each figure's name, its value, and what to compare it with."""
        data, uniform = self.concentration
        lines = [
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
        if suspects := self.suspect_labels:
            lines.append(
                [
                    "targets at odds with neighbours",
                    f"{len(suspects.rows):,}",
                    f"of {suspects.n_checked:,} rows checked",
                ]
            )
        if bounds := self.bayes_error_bounds:
            lines.append(
                [
                    "best possible error",
                    f"{bounds.lower:.1%} to {bounds.upper:.1%}",
                    "by 1-NN, were rows plentiful",
                ]
            )
        if (overlap := self.class_overlap) and len(overlap.classes) > 1:
            mingling = overlap.shares - 2 * np.eye(len(overlap.classes))
            own, other = (
                format_cell(overlap.classes[at])
                for at in np.unravel_index(mingling.argmax(), mingling.shape)
            )
            lines.append(
                [
                    "neighbours of another class",
                    f"{overlap.overall:.0%}",
                    f"most often {other} around {own}",
                ]
            )
        if curve := self.validation_curve:
            lines.append(
                [
                    "best plain k",
                    str(curve.best_k),
                    "from {} to {} neither overfits nor underfits".format(*curve.good_range),
                ]
            )
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Give everything as plain values."""
        return {"verdict": self.verdict} | {
            one.name: _plain(getattr(self, one.name)) for one in fields(self)
        }

    def __repr__(self) -> str:
        return "\n".join(
            [*textwrap.wrap(" ".join(self.verdict), 100), "", text_table(self.table())]
        )


def _compared(sample: Sample) -> Evaluation:
    sample = sample.part(slice(COMPARED_ROWS))
    kind = KNeighborsRegressorCV if sample.classes is None else KNeighborsClassifierCV
    model = kind([1, 2, 3, 5, 8, 12, 20, 30, 50], metric=[sample.metric])
    return evaluate(
        model,
        sample.rows,
        sample.targets if sample.classes is None else sample.classes[sample.targets],
    )


def diagnose(
    X: Any,
    y: Any = None,
    metric: Any = "euclidean",
    task: str | None = None,
    evaluation: Evaluation | None = None,
) -> Diagnosis:
    """Run every diagnostic, and say whether k-NN suits the data.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like, optional
        Without it, only the rows' geometry is examined.
    metric : str or callable, default="euclidean"
    task : {"classification", "regression"}, optional
        By default, words and a few whole numbers are classes.
    evaluation : Evaluation, optional
        Your own model's, for the verdict. By default, a plain k-NN is tuned and scored on up to
        3,000 rows.

    Returns
    -------
    Diagnosis

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> nk.diagnostics.diagnose(*load_iris(return_X_y=True)).verdict[1][:32]
    'A linear model does as well here'
    """
    sample = Sample.of(X, y, metric, task)
    steps: dict[str, Any] = {
        "concentration": geometry.concentration,
        "intrinsic_dimension": geometry.intrinsic_dimension,
        "hubness": geometry.hubness,
        "outliers": labels.outliers,
    }
    needing_targets: list[Any] = [
        curves.validation_curve,
        curves.bias_variance,
        curves.learning_curve,
        labels.suspect_labels,
    ]
    if sample.classes is not None:
        needing_targets += [labels.bayes_error_bounds, labels.class_overlap]
    if y is not None:
        steps |= {step.__name__: partial(step, y=None) for step in needing_targets}
        steps["evaluation"] = lambda sample: evaluation or _compared(sample)
    return Diagnosis(
        sample.n_given,
        **{name: step(sample) for name, step in tracked("Diagnosing", list(steps.items()))},
    )
