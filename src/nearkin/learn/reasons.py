"""The methods by which a predictor gives its reasons, or holds back."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.learn.explanation import Explanations
from nearkin.learn.tallies import Floats


def chances(classes: NDArray[Any], probabilities: Floats) -> dict[Any, float]:
    """Give the classes that have any probability, the likeliest first."""
    order = np.argsort(-probabilities, kind="stable")[: np.count_nonzero(probabilities)]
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
        answers, probabilities = model.predict(X).astype(object), model.predict_proba(X)
        best = np.column_stack(
            [one.max(axis=1) for one in (probabilities if answers.ndim == 2 else [probabilities])]
        )
        is_unsure = best < min_probability - 1e-12
        if on_far_out:
            is_unsure |= model.far_out(X)[:, None]
        answers[is_unsure.reshape(answers.shape)] = None
        return answers
