"""Figures of held-out predictions."""

from typing import Any

import numpy as np

from nearkin.model_selection.result import Evaluation
from nearkin.plot.style import BLUE, get_axes, label_axes
from nearkin.predict.classes import distinct, joined_labels
from nearkin.tables.display import brief

_MAX_CLASSES, _MAX_ANNOTATED_CLASSES, _MAX_POINTS, _MAX_LABEL_LENGTH = 25, 12, 2000, 16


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


def confusion_matrix(truth: Any, predictions: Any = None, *, ax: Any = None) -> Any:
    """Draw what each class was taken for, shaded by its share of the true class.

    Parameters
    ----------
    truth, predictions : array-like of labels
        Or the result of `evaluate` alone. The 25 largest classes are drawn.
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
    classes, class_codes = distinct(joined_labels(*_truth_and_predictions(truth, predictions)))
    true, predicted = np.split(class_codes, 2)
    sizes = np.bincount(true, minlength=len(classes))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MAX_CLASSES])
    counts = np.array(
        [np.bincount(predicted[true == one], minlength=len(classes))[shown] for one in shown]
    )
    ax, shares = get_axes(ax, (4.8, 4.2)), counts / np.maximum(sizes[shown], 1)[:, None]
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in (
        np.ndenumerate(counts) if len(shown) <= _MAX_ANNOTATED_CLASSES else ()
    ):
        color = "white" if shares[row, column] > 0.55 else "black"
        ax.text(
            column,
            row,
            f"{count:,}",
            ha="center",
            va="center",
            color=color,
            fontsize="medium" if len(shown) < 7 else "x-small",
        )
    names = [brief(name)[:_MAX_LABEL_LENGTH] for name in classes[shown]]
    slant = {"rotation": 45, "ha": "right"} if len(names) * max(map(len, names)) > 36 else {}
    ax.set_xticks(range(len(names)), names, parse_math=False, **slant)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    return label_axes(
        ax,
        "predicted",
        "true",
        f"The {len(shown)} largest of {len(classes):,} classes" * (len(shown) < len(classes)),
    )


def residuals(truth: Any, predictions: Any = None, *, ax: Any = None) -> Any:
    """Draw each miss against its prediction.

    Parameters
    ----------
    truth, predictions : array-like of amounts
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
    ax, shown = get_axes(ax), np.random.default_rng(0).permutation(len(truth))[:_MAX_POINTS]
    ax.scatter(
        predictions[shown], (truth - predictions)[shown], s=12, color=BLUE, alpha=0.5, linewidths=0
    )
    ax.axhline(0, color="black", linewidth=0.8)
    return label_axes(ax, "predicted", "true less predicted")
