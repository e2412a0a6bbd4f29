"""The methods by which a predictor gives its reasons, or holds back."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks
from nearkin.explain.explanation import Explanations
from nearkin.tables.containers import count_rows, take_rows

_MAX_PROBABILITIES = 1 << 23


def rows_at_once(n_classes: int) -> int:
    """Give the number of rows whose probabilities may be held together."""
    return max(16, _MAX_PROBABILITIES // max(n_classes, 1))


def probability_blocks(model: Any, X: Any) -> Iterator[tuple[slice, list[Floats]]]:
    """Yield blocks of rows with each output's probabilities, which need not all fit in memory."""
    has_outputs = isinstance(model.classes_, list)
    size = rows_at_once(sum(map(len, model.classes_)) if has_outputs else len(model.classes_))
    is_whole = X is None or not hasattr(X, "__getitem__") or count_rows(X) <= size
    for block in [slice(None)] if is_whole else blocks(count_rows(X), size):
        found = model.predict_proba(X if is_whole else take_rows(X, np.r_[block]))
        yield block, found if has_outputs else [found]


def chances(classes: NDArray[Any], probabilities: Floats) -> dict[Any, float]:
    """Give the classes that have any probability, the likeliest first."""
    (possible,) = np.nonzero(probabilities > 0)
    order = possible[np.argsort(-probabilities[possible], kind="stable")]
    return dict(zip(classes[order].tolist(), probabilities[order].tolist(), strict=True))


class Reasoning:
    """A predictor that can show its reasons."""

    def _explain(self, X: Any, output: int) -> Explanations:
        raise NotImplementedError

    def _far_out(self, X: Any) -> NDArray[np.bool_]:
        raise NotImplementedError

    def explain(self, X: Any, output: int = 0) -> Explanations:
        """Show the rows behind each prediction, their shares, and what sets them apart.

        Parameters
        ----------
        X : rows, as for `predict`
        output : int, default=0
            Which column of y to explain, if there are several.

        Returns
        -------
        list of Explanation
            It prints as tables, and has ``to_frame()``.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(2).fit([[0], [1], [2]], list("aab")).explain([[1]])
        Predicted a, with probability 0.75, from 3 rows. 2 rows tie at 1, and split the last place.
        id     share  distance  target  x0  differs most in
        query                           1
        1      50.0%  0         a       1
        0      25.0%  1         a       0   x0 100%
        2      25.0%  1         b       2   x0 100%
        """
        return self._explain(X, output)

    def far_out(self, X: Any) -> NDArray[np.bool_]:
        """Tell which rows lie further from the fitted rows than 99% of those do from each other.

        Parameters
        ----------
        X : rows, as for `predict`

        Returns
        -------
        ndarray of bool, of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsRegressor(1).fit([[0], [1], [2]], [5, 6, 7]).far_out([[1.5], [40]])
        array([False,  True])
        """
        return self._far_out(X)


class Abstaining:
    """A classifier that can decline to answer."""

    def predict_or_abstain(
        self, X: Any, min_probability: float = 0.6, on_far_out: bool = True
    ) -> NDArray[np.object_]:
        """Predict, but give None where the vote is split or the row is far out.

        Parameters
        ----------
        X : rows, as for `predict`
        min_probability : float, default=0.6
            The least probability that the winning class must have.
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
        model: Any = self
        answers = model.predict(X).astype(object)
        best = np.empty((len(answers), *(answers.shape[1:] or [1])))
        for block, outputs in probability_blocks(model, X):
            best[block] = np.column_stack([one.max(axis=1) for one in outputs])
        is_unsure = best < min_probability - 1e-12
        if on_far_out:
            is_unsure |= model.far_out(X)[:, None]
        answers[is_unsure.reshape(answers.shape)] = None
        return answers
