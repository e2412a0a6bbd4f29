"""The report's figures."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from nearkin import plot
from nearkin.diagnostics.verdict import Diagnosis
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.plot.evaluation import matrix_size

_SIZE = (4.6, 3.2)  # In inches.
_CURVES_SIZE = (4.6, 3.8)
_MAX_CLASSES_IN_SMALL_MATRIX = 8


class Picture(NamedTuple):
    """A figure as a data URL. In an `img` element, the user's text cannot run as a script."""

    url: str
    is_wide: bool  # Whether its labels would be too small in half the page's width.


def _picture(draw: Callable[..., Any], result: Any, size: tuple[float, float] = _SIZE) -> Picture:
    figure = Figure(size, layout="constrained")
    image = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nearkin"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        draw(result, ax=figure.subplots())
        figure.savefig(
            image, format="svg", transparent=True, metadata={"Date": None, "Creator": None}
        )
    url = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return Picture(url, is_wide=size[0] > 1.2 * _SIZE[0])


def score_pictures(evaluation: Evaluation) -> dict[str, Picture]:
    """Draw the held-out predictions."""
    if evaluation.classes is None:
        return {"residuals": _picture(plot.residuals, evaluation)}
    n_classes = len(evaluation.classes)
    size = _SIZE if n_classes <= _MAX_CLASSES_IN_SMALL_MATRIX else matrix_size(n_classes)
    pictures = {"confusion": _picture(plot.confusion_matrix, evaluation, size)}
    if evaluation.calibration_curves:
        pictures["calibration"] = _picture(plot.calibration, evaluation, _CURVES_SIZE)
        pictures["precision_recall"] = _picture(plot.precision_recall, evaluation, _CURVES_SIZE)
    return pictures


def diagnosis_pictures(diagnosis: Diagnosis) -> dict[str, Picture]:
    """Draw the diagnostics."""
    return {
        "error_by_k": _picture(plot.error_by_k, diagnosis.validation_curve),
        "bias_variance": _picture(plot.bias_variance, diagnosis.bias_variance),
        "learning_curve": _picture(plot.learning_curve, diagnosis.learning_curve),
        "distances": _picture(plot.distances, diagnosis.concentration),
    }
