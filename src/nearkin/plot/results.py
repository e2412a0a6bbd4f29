"""Figures of held-out predictions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.plot.style import BLUE, get_axes, label_axes
from nearkin.predict.classes import encode_labels, joined_labels
from nearkin.tables.display import format_distinctly

MAX_CLASSES = 40
_MAX_ANNOTATED_CLASSES = 12
_MAX_POINTS = 2000
_MAX_LABEL_LENGTH = 20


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
    """Give a figure's size in inches, with room for a label on each row and column."""
    side = max(4.2, 1.9 + 0.16 * min(n_classes, MAX_CLASSES))
    return side + 0.6, side


def confusion_matrix(truth: Any, predictions: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix, with each count shaded by its share of the true class.

    Parameters
    ----------
    truth, predictions : array-like of labels
        Or the result of `evaluate` alone. The 40 largest classes are drawn.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
    names = format_distinctly(classes[shown], _MAX_LABEL_LENGTH)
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


def residuals(truth: Any, predictions: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw each residual against its prediction.

    Parameters
    ----------
    truth, predictions : array-like of numbers
        Or the result of `evaluate` alone. Up to 2,000 rows are drawn.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
