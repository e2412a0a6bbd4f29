"""How an Auto model reads the queries of a call, and the query methods that both models share."""

from collections.abc import Iterator
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from nearkin._utils.arrays import CheckedRows, Positions, TableLike, check_count
from nearkin._utils.progress import as_job
from nearkin.algorithms.collector import NO_ROW
from nearkin.auto.allowed import EVERY_ROW, Allowed
from nearkin.auto.attributes import AutoAttributes
from nearkin.auto.cross_fitting import CrossFitted
from nearkin.auto.ensemble import Queries
from nearkin.auto.explain import explanations, far_out
from nearkin.auto.output import Output
from nearkin.explain.explanation import Explanations
from nearkin.tables.records import is_series
from nearkin.tables.schema import concatenate_rows
from nearkin.tables.table import FeatureRows

# The positions of some queries of a call, the output that answers them, and those queries.
Parts = Iterator[tuple[Positions, Output, Queries]]
Class = TypeVar("Class", bound=type["AutoQueries"])


def _transforming_series(cls: Class) -> Class:
    """Give scikit-learn's wrapper of `transform` a Series as a table.

    Under ``set_output``, the wrapper would take the labels of the Series for those of the rows.
    """
    wrapped = cls.transform

    @wraps(wrapped)
    def transform(self: "AutoQueries", X: TableLike, output: int = 0) -> Any:
        return wrapped(self, self._aligned(self._output(output), X) if is_series(X) else X, output)

    cls.transform = transform  # type: ignore[method-assign]
    return cls


@_transforming_series
class AutoQueries(ClassNamePrefixFeaturesOutMixin, TransformerMixin, AutoAttributes):
    """The methods that take queries and are the same for classes and for numbers.

    A call reads the model's outputs once, so an edit on another thread cannot change them midway.
    """

    def _aligned(self, output: Output, X: TableLike) -> FeatureRows:
        """Give `X` with its columns aligned to the fitted ones."""
        return output.schema.align_columns(X, type(self).__name__)

    def _coordinates(self, output: Output, X: TableLike) -> CheckedRows:
        """Embed rows under an output's learned distance. One with gaps is its draws' mean."""
        rows = self._aligned(output, X)
        if not rows.shape[0]:
            return output.training_set.index.rows_of(np.empty(0, np.int64)).copy()
        encoded = Queries(rows, EVERY_ROW).encoded(output.schema)
        by_block = [
            draws.mean_points(output.embedding.transform(draws.queries.features))
            for _, draws in output.drawn_blocks(encoded, keeps_learned_gaps=True)
        ]
        return concatenate_rows(by_block)

    def _parts(self, output: Output, X: TableLike | Queries, allow: Any) -> tuple[int, Parts]:
        """Read a call's queries for one output. Give their number, and the parts to answer.

        There is one part, unless `X` is None. The learned rows are then the queries, and each fold
        of them is answered by its own cross-fitted output.
        """
        index = output.training_set.index
        if X is None:
            rows = output.raw_rows.rows(output.schema)
            queries = Queries(rows, Allowed.of(allow, index, rows.shape[0]), index.ids())
            by_fold = CrossFitted([output]).by_fold(queries)
            return queries.n_rows, ((positions, one, own) for positions, (one,), own in by_fold)
        if isinstance(X, Queries):  # From `LeaveOneOut.models`.
            queries = X
        else:
            rows = self._aligned(output, X)
            queries = Queries(rows, Allowed.of(allow, index, rows.shape[0]))
        return queries.n_rows, iter([(np.arange(queries.n_rows), output, queries)])

    @as_job("Explaining")
    def explain(self, X: TableLike, output: int = 0, *, allow: Any = None) -> Explanations:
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
        return self._explain(X, output, allow, only_leading=False)

    def _explain(self, X: TableLike, output: int, allow: Any, only_leading: bool) -> Explanations:
        n_rows, parts = self._parts(self._output(output), X, allow)
        found = {
            positions[position]: explanation
            for positions, fitted, queries in parts
            for position, explanation in explanations(fitted, queries, only_leading)
        }
        return Explanations(found[position] for position in range(n_rows))

    @as_job("Looking for far-out rows")
    def far_out(self, X: TableLike) -> NDArray[np.bool_]:
        """Tell which rows are unlike the fitted ones.

        A row is far out if it lies further from the fitted rows than 99% of those do from each
        other. It is also if a column with at least 5% of the weight has an unfamiliar value: a
        number or date well beyond the fitted range, a new level of a category that had up to 24, or
        a text with no known word. And it is if its missing cells hold 90% of the weight.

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
        for output in self._fitted():
            n_rows, parts = self._parts(output, X, None)
            by_output.append(np.empty(n_rows, bool))
            for positions, fitted, queries in parts:
                by_output[-1][positions] = far_out(fitted, queries)
        return np.asarray(np.any(by_output, axis=0))

    @as_job("Searching")
    def kneighbors(
        self,
        X: TableLike = None,
        n_neighbors: int = 5,
        return_distance: bool = True,
        *,
        allow: Any = None,
        ragged: bool = False,
        output: int = 0,
    ) -> Any:
        """Find the learned rows that are most like each query, by the learned distance.

        Parameters
        ----------
        X : rows, optional
            As in `predict`; by default, each learned row, which is then not its own neighbour.
        n_neighbors : int, default=5
            The number of rows for each query.
        return_distance : bool, default=True
            With False, only the ids are returned.
        allow : optional
            As in `predict`.
        ragged : bool, default=False
            Give an array for each query, so that too few allowed rows is no error.
        output : int, default=0
            The target whose distance is used, if there are several.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, n_neighbors)
        ids : ndarray of int64, of shape (n_queries, n_neighbors)
            Each row of the two is sorted by distance, and then by id. The distances are those
            between the rows of `transform`, under `effective_metric_`.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoRegressor().fit([[0], [1], [2], [8], [9]], [0, 1, 2, 8, 9])
        >>> model.kneighbors([[8.9]], 2, return_distance=False)
        array([[4, 3]])
        >>> model.kneighbors([[8.9]], 2, return_distance=False, allow=[0, 1, 2])
        array([[2, 1]])
        """
        fitted = self._output(output)
        k = check_count(n_neighbors, "n_neighbors")
        training_set = fitted.training_set
        index = training_set.weighted_rows
        if X is None:
            points, own_ids = training_set.index.rows(), training_set.index.ids()
        else:
            points, own_ids = self._coordinates(fitted, X), None
        n_queries = points.shape[0]
        allowed = Allowed.of(allow, training_set.index, n_queries)
        size = max(1, min(k, index.n_rows))
        distances, ids = np.empty((0, size)), np.empty((0, size), np.int64)
        if n_queries:
            distances, ids = allowed.filter(index).nearest(index.validate(points), size, own_ids)
        counts = np.count_nonzero(ids != NO_ROW, axis=1)
        if ragged:
            distances, ids = (
                np.fromiter((row[:count] for row, count in zip(one, counts, strict=True)), object)
                for one in (distances, ids)
            )
        elif counts.min(initial=k) < k:
            raise ValueError(
                f"n_neighbors={k} is more than the {counts.min()} rows that query "
                f"{counts.argmin()} may find; lower it, or pass ragged=True."
            )
        return (distances, ids) if return_distance else ids

    def transform(self, X: TableLike, output: int = 0) -> Any:
        """Give coordinates in which rows with similar targets lie close, for maps and clustering.

        They were learned from the targets, so the learned rows lie in cleaner clusters than new
        ones will.

        Parameters
        ----------
        X
            As in `predict`.
        output : int, default=0
            The target whose distance is used, if there are several.

        Returns
        -------
        ndarray or sparse matrix of shape (n_rows, n_coordinates)
            To be compared by `effective_metric_`. It is sparse if the cosine distance of
            unweighted text, or of a sparse matrix, served best.

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[1, "north"], [2, "south"], [8, "north"], [9, "south"]]
        >>> model = nk.AutoRegressor().fit(X, [10, 20, 80, 90])
        >>> nk.Index(model.transform(X), model.effective_metric_).search(model.transform(X), 1)[1].T
        array([[0, 1, 2, 3]])
        """
        return self._coordinates(self._output(output), X)

    @property
    def effective_metric_(self) -> str:
        """The metric of `kneighbors`, by which the rows of `transform` are to be compared."""
        return self._output().embedding.metric

    @property
    def _n_features_out(self) -> int:
        return self._output().training_set.index.n_features

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags
