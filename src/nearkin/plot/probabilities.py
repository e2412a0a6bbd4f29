"""Figures of a classifier's held-out probabilities."""

from typing import Any

from matplotlib.axes import Axes

from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.plot.style import GRAY, add_legend, class_color, class_marker, get_axes, label_axes
from nearkin.tables.display import format_distinctly

_MAX_CURVES = 6
_MAX_LABEL_LENGTH = 24
_MAX_CLASSES_BESIDE_CURVES = 3  # The legend of more would hide them.


def _drawn_classes(evaluation: Evaluation) -> tuple[list[Any], str]:
    """Choose the positive class or else the largest ones, and say if any are left out."""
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
    # All the classes are formatted together, so that a name fits none that is left out either.
    classes = list(evaluation.calibration_curves)
    names = dict(zip(classes, format_distinctly(classes, _MAX_LABEL_LENGTH), strict=True))
    place: dict[str, Any] = {}
    if len(lines) > _MAX_CLASSES_BESIDE_CURVES:
        place = {"loc": "upper center", "bbox_to_anchor": (0.45, -0.22), "ncols": 2}
    add_legend(ax, lines, [names[label] for label in labels], frameon=False, **place)


def calibration(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw a reliability diagram: each class's real share against its predicted probability.

    Each point is a tenth of the rows. Calibrated probabilities lie on the diagonal.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `evaluate`. Of two classes the positive one is drawn, and of more the six
        largest.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
    highest = max(curve.max() for curve in curves)  # That of a rare class is far below 1.
    ax.plot([0, highest], [0, highest], color=GRAY, linestyle=":", zorder=1)
    _name_classes(ax, lines, labels, evaluation)
    return label_axes(ax, "predicted probability", "real share", title)


def precision_recall(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw precision against recall, as the threshold on a class's probability falls.

    For a single class, a dotted line marks its share of the rows: the precision of guessing.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `evaluate`. Of two classes the positive one is drawn, and of more the six
        largest.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
