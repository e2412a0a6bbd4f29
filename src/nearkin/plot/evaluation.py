"""Figures of held-out predictions and probabilities, as `evaluate` gives them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from nearkin.estimators.docstrings import documented
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.plot.style import (
    BLUE,
    GRAY,
    add_legend,
    class_color,
    class_marker,
    get_axes,
    label_axes,
)
from nearkin.predict.classes import encode_labels, joined_labels
from nearkin.tables.display import format_distinctly

MAX_CLASSES = 40
_MAX_ANNOTATED_CLASSES = 12  # With more, the counts do not fit in their cells.
_MAX_POINTS = 2000
_MAX_TICK_CHARACTERS = 20

_MAX_CURVES = 6
_MAX_LEGEND_CHARACTERS = 24
_MAX_CLASSES_BESIDE_CURVES = 3  # The legend of more would hide them.

_EVALUATION = """evaluation : Evaluation
        The result of `evaluate`. Of two classes the positive one is drawn, and of more the six
        largest."""


def _truth_and_predictions(truth: Any, predictions: Any) -> tuple[Any, Any]:
    if isinstance(truth, Evaluation):
        return truth.truth, truth.predictions
    if (
        predictions is None
        or np.shape(truth) != np.shape(predictions)
        or np.ndim(truth) != 1
        or not len(truth)
    ):
        raise ValueError("Pass the result of evaluate, or true values and as many predictions.")
    return np.asarray(truth), np.asarray(predictions)


def _annotate_counts(ax: Axes, counts: NDArray[Any], shares: NDArray[Any]) -> None:
    size = "medium" if len(counts) < 7 else "x-small"
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if shares[row, column] > 0.55 else "black"
        ax.text(column, row, f"{count:,}", ha="center", va="center", color=color, fontsize=size)


def matrix_size(n_classes: int) -> tuple[float, float]:
    """Give a figure's size in inches, with space for a label on each row and column."""
    side = max(4.2, 1.9 + 0.16 * min(n_classes, MAX_CLASSES))
    return side + 0.6, side


@documented()
def confusion_matrix(truth: Any, predictions: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix, with each count shaded by its share of the true class.

    Parameters
    ----------
    truth, predictions : array-like of labels
        Or the result of `evaluate` alone. The 40 largest classes are drawn.
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> [text.get_text() for text in nk.plot.confusion_matrix(list("aab"), list("abb")).texts]
    ['1', '1', '0', '1']
    """
    classes, class_codes = encode_labels(joined_labels(*_truth_and_predictions(truth, predictions)))
    true, predicted = np.split(class_codes, 2)
    sizes = np.bincount(true, minlength=len(classes))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MAX_CLASSES])
    counts = np.array(
        [np.bincount(predicted[true == one], minlength=len(classes))[shown] for one in shown]
    )
    shares = counts / np.maximum(sizes[shown], 1)[:, None]
    ax = get_axes(ax, matrix_size(len(shown)))
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    if len(shown) <= _MAX_ANNOTATED_CLASSES:
        _annotate_counts(ax, counts, shares)
    names = format_distinctly(classes[shown], _MAX_TICK_CHARACTERS)
    style: dict[str, Any] = {"parse_math": False}
    slant: dict[str, Any] = {}
    if len(names) > _MAX_ANNOTATED_CLASSES:
        style["fontsize"] = "small"
        slant = {"rotation": 90}
    elif len(names) * max(map(len, names)) > 36:
        slant = {"rotation": 45, "ha": "right"}
    ax.set_xticks(range(len(names)), names, **style, **slant)
    ax.set_yticks(range(len(names)), names, **style)
    title = ""
    if len(shown) < len(classes):
        title = f"The {len(shown)} largest of {len(classes):,} classes"
    return label_axes(ax, "predicted", "true", title)


@documented()
def residuals(truth: Any, predictions: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw each residual against its prediction.

    Parameters
    ----------
    truth, predictions : array-like of numbers
        Or the result of `evaluate` alone. Up to 2,000 rows are drawn.
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.plot.residuals([1, 2, 4], [1, 3, 3]).get_ylabel()
    'true less predicted'
    """
    truth, predictions = (
        np.asarray(one, np.float64) for one in _truth_and_predictions(truth, predictions)
    )
    ax = get_axes(ax)
    shown = np.random.default_rng(0).permutation(len(truth))[:_MAX_POINTS]
    ax.scatter(
        predictions[shown], (truth - predictions)[shown], s=12, color=BLUE, alpha=0.5, linewidths=0
    )
    ax.axhline(0, color="black", linewidth=0.8)
    ax.locator_params("x", nbins=5)  # More labels of five digits would run together.
    return label_axes(ax, "predicted", "true less predicted")


def _drawn_classes(evaluation: Evaluation) -> tuple[list[Any], str]:
    """Choose the positive class or else the largest ones, with a title if any are left out."""
    if not isinstance(evaluation, Evaluation) or not evaluation.calibration_curves:
        raise ValueError("Pass the result of evaluate, for a classifier that gives probabilities.")
    labels = list(evaluation.calibration_curves)
    if evaluation.positive_class in labels:
        return [evaluation.positive_class], ""
    if len(labels) <= _MAX_CURVES:
        return labels, ""
    per_class = evaluation.per_class
    largest = sorted(labels, key=lambda label: -per_class[label]["rows"])[:_MAX_CURVES]
    return largest, f"The {_MAX_CURVES} largest of {len(labels):,} classes"


def _name_classes(ax: Axes, lines: list[Any], labels: list[Any], evaluation: Evaluation) -> None:
    # All the classes are formatted together, so that a shortened name cannot mean an undrawn one.
    classes = list(evaluation.calibration_curves)
    names = dict(zip(classes, format_distinctly(classes, _MAX_LEGEND_CHARACTERS), strict=True))
    place: dict[str, Any] = {}
    if len(lines) > _MAX_CLASSES_BESIDE_CURVES:
        place = {"loc": "upper center", "bbox_to_anchor": (0.45, -0.22), "ncols": 2}
    add_legend(ax, lines, [names[label] for label in labels], frameon=False, **place)


@documented(evaluation=_EVALUATION)
def calibration(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw a reliability diagram: each class's real share against its predicted probability.

    Each point is a tenth of the rows. Calibrated probabilities lie on the diagonal.

    Parameters
    ----------
    $evaluation
    $ax_and_returns

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> result = nk.evaluate(nk.KNeighborsClassifier(15), *load_iris(return_X_y=True))
    >>> nk.plot.calibration(result).get_xlabel()
    'predicted probability'
    """
    labels, title = _drawn_classes(evaluation)
    ax = get_axes(ax)
    curves = [evaluation.calibration_curves[label][:, :2] for label in labels]
    lines = [
        ax.plot(*curve.T, color=class_color(code), marker=class_marker(code), markersize=4)[0]
        for code, curve in enumerate(curves)
    ]
    highest = max(curve.max() for curve in curves)  # For a rare class, this is far below 1.
    ax.plot([0, highest], [0, highest], color=GRAY, linestyle=":", zorder=1)
    _name_classes(ax, lines, labels, evaluation)
    return label_axes(ax, "predicted probability", "real share", title)


@documented(evaluation=_EVALUATION)
def precision_recall(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw precision against recall, as the threshold on a class's probability falls.

    For a single class, a dotted line marks its share of the rows: the precision of guessing.

    Parameters
    ----------
    $evaluation
    $ax_and_returns

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> result = nk.evaluate(nk.KNeighborsClassifier(15), *load_iris(return_X_y=True))
    >>> len(nk.plot.precision_recall(result).lines)
    3
    """
    labels, title = _drawn_classes(evaluation)
    ax = get_axes(ax)
    lines = []
    for code, label in enumerate(labels):
        precisions, recalls, _ = evaluation.precision_recall_curves[label].T
        # Steps, as in average precision: straight lines between thresholds overstate it.
        lines += ax.step(
            [*recalls, 0],
            [*precisions, precisions[-1]],
            where="post",
            color=class_color(code),
            marker=class_marker(code) if len(labels) > 1 else None,
            markersize=4,
            markevery=0.2,
        )
    if len(labels) == 1:
        share = evaluation.per_class[labels[0]]["rows"] / len(evaluation.rows)
        ax.axhline(share, color=GRAY, linestyle=":", zorder=1)
    ax.set(xlim=(-0.02, 1.02), ylim=(0, 1.03))
    _name_classes(ax, lines, labels, evaluation)
    return label_axes(ax, "recall", "precision", title)
