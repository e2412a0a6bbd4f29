"""How an Auto model reads the queries of a call, and the methods that both models share."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin._utils.progress import as_job
from nearkin.auto.allowed import Allowed
from nearkin.auto.attributes import AutoAttributes
from nearkin.auto.cross_fitting import CrossFitted
from nearkin.auto.explain import explain_ensemble
from nearkin.auto.novelty import far_out
from nearkin.auto.output import Ensemble, Queries
from nearkin.explain.explanation import Explanations
from nearkin.tables.schema import as_rows

# The positions of some queries of a call, the ensemble that answers them, and those queries.
Parts = Iterator[tuple[Positions, Ensemble, Queries]]


class AutoQueries(AutoAttributes):
    """A call reads the ensemble once, so an edit on another thread never splits a call."""

    def _aligned(self, ensemble: Ensemble, X: Any) -> Any:
        """Give `X` with its columns aligned to the fitted ones."""
        return ensemble.schema.align_columns(as_rows(X), type(self).__name__)

    def _parts(self, ensemble: Ensemble, X: Any, allow: Any) -> tuple[int, Parts]:
        """Count a call's queries for one output, and split them by the ensemble that answers."""
        index = ensemble.training_set.index
        rows = ensemble.raw_rows.rows(ensemble.schema) if X is None else self._aligned(ensemble, X)
        queries = Queries(rows, Allowed.of(allow, index, rows.shape[0]))
        if X is not None:
            return queries.n_rows, iter([(np.arange(queries.n_rows), ensemble, queries)])
        cross_fitted = CrossFitted(replace(ensemble, further_outputs=()))
        return queries.n_rows, cross_fitted.ensembles(queries, index.ids())

    @as_job("Explaining")
    def explain(self, X: Any, output: int = 0, *, allow: Any = None) -> Explanations:
        """Show the rows behind each prediction, their shares, and what sets them apart.

        A row's share is summed over the models of the query's case. Its distance is that of the
        first of them.

        Parameters
        ----------
        X, allow
            As in `predict`.
        output : int, default=0
            Which target to explain, if there are several.

        Returns
        -------
        list of Explanation
            It prints as tables, and has ``to_frame()``.

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = [[1, "north"], [2, "south"], [8, "north"], [9, "south"]], [10, 20, 80, 90]
        >>> (why,) = nk.AutoRegressor(n_neighbors=1).fit(X, y).explain([[8, "north"]])
        >>> why.prediction, why.ids, why.shares, why.rows["x1"]
        (80.0, array([2]), array([1.]), array(['north'], dtype=object))
        """
        n_rows, parts = self._parts(self._fitted().of_output(output), X, allow)
        found = {
            positions[position]: explanation
            for positions, ensemble, queries in parts
            for position, explanation in explain_ensemble(ensemble, queries)
        }
        return Explanations(found[position] for position in range(n_rows))

    @as_job("Looking for far-out rows")
    def far_out(self, X: Any) -> NDArray[np.bool_]:
        """Tell which rows are unlike the fitted ones.

        A row is far out if it lies further from the fitted rows than 99% of those do from each
        other. It is also if a column with at least 5% of the weight has an unfamiliar value: a
        number well beyond the fitted range, a new level of a category that had up to 24, or a text
        with no known word.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        ndarray of bool, of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoRegressor().fit([[0], [1], [2], [3]], [5, 6, 7, 9])
        >>> model.far_out([[1.5], [40]])
        array([False,  True])
        """
        by_output = []
        for output in self._fitted().outputs:
            n_rows, parts = self._parts(output, X, None)
            by_output.append(np.empty(n_rows, bool))
            for positions, ensemble, queries in parts:
                by_output[-1][positions] = far_out(ensemble, queries)
        return np.asarray(np.any(by_output, axis=0))
