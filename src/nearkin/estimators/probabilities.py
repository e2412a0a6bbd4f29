"""Using a classifier's probabilities: in blocks that fit in memory, and to abstain."""

from collections.abc import Iterator
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, TableLike
from nearkin._utils.threads import blocks
from nearkin.estimators.decisions import class_costs_of, decide
from nearkin.estimators.protocols import Classifier
from nearkin.tables.containers import count_rows, take_rows

_MAX_PROBABILITIES = 1 << 23  # 64 MB at a time.


def rows_at_once(n_classes: int) -> int:
    """Give the number of rows in a block, so that its probabilities take bounded memory."""
    return max(16, _MAX_PROBABILITIES // max(n_classes, 1))


def probability_blocks(
    model: Classifier, X: TableLike, n_rows: int | None = None
) -> Iterator[tuple[slice, list[Floats]]]:
    """Predict in blocks of rows. Yield each block, with its probabilities for each output.

    `n_rows` must be given if `X` may be a record, whose length is that of its keys.
    """
    is_multi_output = isinstance(model.classes_, list)
    size = rows_at_once(sum(map(len, model.classes_)) if is_multi_output else len(model.classes_))
    n_rows = (n_rows or count_rows(X)) if hasattr(X, "__getitem__") else 1
    is_one_block = n_rows <= size
    for block in [slice(None)] if is_one_block else blocks(n_rows, size):
        found = model.predict_proba(X if is_one_block else take_rows(X, np.r_[block]))
        yield block, found if is_multi_output else [found]


def is_unsure(best_probabilities: Floats, min_probability: float) -> NDArray[np.bool_]:
    """Tell where the winning probability is below `min_probability` by more than rounding."""
    return best_probabilities < min_probability - 1e-12


# Every classifier has this function as a method.
def predict_or_abstain(
    self: Classifier, X: TableLike, min_probability: float = 0.6, on_far_out: bool = True
) -> NDArray[np.object_]:
    """Predict, but give None where the vote is split or the row is far out.

    Parameters
    ----------
    X : rows, as for `predict`
    min_probability : float, default=0.6
        The least probability that the predicted class must have.
    on_far_out : bool, default=True
        Whether to abstain where `far_out` holds.

    Returns
    -------
    ndarray of object, shaped like the result of `predict`

    Examples
    --------
    >>> import nearkin as nk
    >>> model = nk.KNeighborsClassifier(2).fit([[0], [1], [2], [3]], list("aabb"))
    >>> model.predict_or_abstain([[0.5], [1.5], [40]])
    array(['a', None, None], dtype=object)
    """
    if not (isinstance(min_probability, Real) and 0 <= float(min_probability) <= 1):
        raise ValueError(f"min_probability must be from 0 to 1; got {min_probability!r}.")
    predictions = self.predict(X).astype(object)
    n_outputs = predictions.shape[1] if predictions.ndim == 2 else 1
    best = np.empty((len(predictions), n_outputs))
    costs = class_costs_of(self)
    for block, outputs in probability_blocks(self, X, len(predictions)):
        for output, own in enumerate(outputs):
            best[block, output] = own[np.arange(len(own)), decide(own, costs)]
    abstains = is_unsure(best, min_probability)
    if on_far_out:
        abstains |= self.far_out(X)[:, None]
    predictions[abstains.reshape(predictions.shape)] = None
    return predictions
