"""The outlier detector for raw tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Floats, TableLike, TargetsLike
from nearkin._utils.progress import as_job
from nearkin._utils.threads import blocks
from nearkin.algorithms.config import SearchParams, check_search_params
from nearkin.auto.outliers.explanation import OutlierExplanation, odd_cells
from nearkin.auto.outliers.novel_cells import constant_values, novel_cells
from nearkin.auto.outliers.perplexity import schema_with_perplexities
from nearkin.auto.outliers.reference import Reference, outlier_threshold
from nearkin.auto.outliers.scaling import OutlierScaling
from nearkin.auto.updates.raw_rows import RawRows, parsed_rows
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import check_optional_count
from nearkin.estimators.neighbors.outliers import check_contamination
from nearkin.explain.attribution import scaled_to
from nearkin.explain.explanation import Explanations
from nearkin.metrics import make_space
from nearkin.storage.objects import stored
from nearkin.tables.containers import take_rows
from nearkin.tables.kinds import check_long_integers
from nearkin.tables.schema import Features, Schema, as_rows
from nearkin.tables.table import FeatureRows, Table

_BLOCK_VALUES = 1 << 22  # Of the differences between explained rows and their neighbours.


def _cells_by_column(rows: FeatureRows, schema: Schema) -> dict[str, NDArray[Any]]:
    """Give the cells of parsed rows, but for those of ignored columns. Sparse rows have none."""
    columns = rows.columns if isinstance(rows, Table) else []
    return {one.name: one.values for one in columns if schema.column_types[one.name][0] != "ignore"}


@stored
class FittedDetector(NamedTuple):
    """All that scores and explains a row. It is immutable."""

    schema: Schema
    scaling: OutlierScaling
    reference: Reference
    raw_rows: RawRows  # Those of the reference, by its ids.
    constants: dict[str, list[str]]  # From `constant_values`.

    def _novel(self, rows: FeatureRows, features: Features) -> tuple[dict[str, Any], Floats]:
        """Mark the novel cells by column, and give how far out they put each row."""
        masks = novel_cells(rows, features, self.schema, self.constants)
        counts = sum(masks.values(), np.zeros(features.n_rows))
        return masks, self.scaling.novel_length * np.sqrt(counts)

    def scores(self, rows: FeatureRows, features: Features) -> Floats:
        """Score rows, given with their encoding."""
        _, offsets = self._novel(rows, features)
        transform = self.scaling.transform
        return self.reference.scores(
            features.n_rows, lambda at: transform(features.take(at)), offsets
        )

    def explanations(self, rows: FeatureRows, threshold: float) -> Iterator[OutlierExplanation]:
        """Explain the score of each row."""
        schema, reference = self.schema, self.reference
        features = schema.encode(rows)
        names, sources = self.scaling.sources(features, list(self.constants))
        novel, offsets = self._novel(rows, features)
        own_cells = _cells_by_column(parsed_rows(rows, schema), schema)
        other_cells = _cells_by_column(self.raw_rows.rows(schema), schema)
        k = reference.k
        width = reference.points.size // len(reference.rows) + 1
        for block in blocks(features.n_rows, max(1, _BLOCK_VALUES // (k * width))):
            points = self.scaling.transform(features.take(block))
            all_distances, all_ids = reference.nearest(points, offsets[block])
            repeated = points[np.arange(all_ids.size) // k]
            with np.errstate(over="ignore"):  # Sparse rows are not scaled.
                squares = (reference.points[all_ids.ravel()] - repeated) ** 2 @ sources
            squares = squares.toarray() if sparse.issparse(squares) else squares
            for name, mask in novel.items():
                squares[mask[block].repeat(k), names.index(name)] += self.scaling.novel_length**2
            all_parts = scaled_to(squares, all_distances.ravel()).reshape(-1, k, len(names))
            by_row = zip(all_distances, all_ids, all_parts, strict=True)
            for row, (distances, ids, parts) in enumerate(by_row, block.start):
                score = float(distances.mean())
                query = {name: values[row] for name, values in own_cells.items()}
                nearest = {name: values[ids] for name, values in other_cells.items()}
                positions = reference.rows[ids]
                yield OutlierExplanation(
                    prediction=-1 if score > threshold else 1,
                    probabilities=None,
                    ids=positions,
                    distances=distances,
                    shares=np.full(k, 1 / k),
                    targets=np.ones(k, np.int64),
                    query=query,
                    rows=nearest,
                    columns=names,
                    contributions=parts,
                    is_far_out=score > threshold,
                    score=score,
                    threshold=threshold,
                    cells=odd_cells(parts, names, query, nearest, positions) if query else (),
                )


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class AutoOutlierDetector(OutlierMixin, BaseEstimator):
    """Find the rows of a raw table that are unlike the others, and the cells that set them apart.

    Each column is scaled by its own typical deviation. A row's score is its mean distance to its
    nearest rows in a sample of ordinary ones, so the time is linear in the rows.

    Parameters
    ----------
    kinds : dict, optional
        Overrides how columns are read, as for `AutoClassifier`.
    n_neighbors : int, optional
        Over how many rows of the sample the distance is averaged. By default it is 7.5% of the
        sample, which has up to 1,800 rows. With fewer, a smaller cluster counts as ordinary.
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to call outliers, up to 0.5. ``"auto"`` takes those whose score
        is far above the usual ones, and at most a tenth of the rows.
    $n_jobs
    random_state : int, default=0
        Seeds the hash of row content by which the sample is drawn.

    Attributes
    ----------
    scores_ : ndarray of shape (n_rows,)
        The score of each fitted row, higher for an outlier. `score_samples` gives minus this.
    offset_ : float
        Minus the score above which a row is an outlier.
    kinds_, n_features_in_, feature_names_in_
        As for `AutoClassifier`.

    Examples
    --------
    >>> import nearkin as nk
    >>> rows = [[age, "north" if age % 2 else "south"] for age in [*range(20, 60), 420]]
    >>> detector = nk.AutoOutlierDetector().fit(rows)
    >>> int(detector.scores_.argmax()), detector.predict([[35, "north"], [-90, "south"]])
    (40, array([ 1, -1]))
    """

    kinds: Mapping[Any, str] | None = None
    n_neighbors: int | None = None
    contamination: float | str = "auto"
    n_jobs: int | None = None
    random_state: int = 0

    @as_job("Looking for outliers")
    def fit(self, X: TableLike, y: TargetsLike = None) -> Self:
        """Read the columns, draw the sample of ordinary rows, and score every row.

        Parameters
        ----------
        X : data frame, Arrow table, list of dicts, array-like or sparse matrix
            The rows, gaps and all, as (n_rows, n_columns).
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoOutlierDetector().fit([[1, "a", 7], [None, "b", 7], [3, "a", 7]]).kinds_
        {'x0': 'number', 'x1': 'category', 'x2': 'constant'}
        """
        check_optional_count(self.n_neighbors, "n_neighbors")
        check_contamination(self.contamination)
        search = SearchParams(n_jobs=self.n_jobs, random_state=self.random_state)
        check_search_params(search, make_space("euclidean", None))
        rows = as_rows(X)
        if rows.shape[0] < 2:
            raise ValueError(
                f"Finding outliers takes at least 2 rows; got n_samples={rows.shape[0]}."
            )
        check_long_integers(rows, self.kinds)
        schema = schema_with_perplexities(rows, self.kinds)
        schema.require_columns()
        features = schema.encode(rows)
        scaling = OutlierScaling.of(features)
        reference = Reference.of(
            features.hashes(self.random_state),
            lambda at: scaling.transform(features.take(at)),
            "euclidean",
            self.n_neighbors,
            self.n_jobs,
        )
        raw_rows = RawRows.of(take_rows(rows, reference.rows), schema)
        fitted = FittedDetector(schema, scaling, reference, raw_rows, constant_values(rows, schema))
        scores = fitted.scores(rows, features)
        if self.contamination == "auto":
            # Where columns have few values, most rows score 0. But it is no oddity to be one
            # typical deviation away. Vectors are not scaled, and so have no such unit.
            threshold = outlier_threshold(scores, least=0.0 if features.vectors else 1.0)
        else:
            threshold = float(np.quantile(scores, 1 - float(self.contamination)))
        self._detector, self.scores_, self.offset_ = fitted, scores, -threshold
        return self

    def _fitted(self) -> FittedDetector:
        check_is_fitted(self)
        return self._detector

    def _aligned(self, X: TableLike) -> FeatureRows:
        return self._fitted().schema.align_columns(X, type(self).__name__)

    @property
    def kinds_(self) -> dict[str, str]:
        """How each column was read, by name."""
        return self._fitted().schema.kinds

    @property
    def n_features_in_(self) -> int:
        """The number of columns, used or not."""
        return self._fitted().schema.n_columns

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The names of the columns, if they had names."""
        return self._fitted().schema.feature_names()

    def fit_predict(self, X: TableLike, y: TargetsLike = None) -> NDArray[np.int64]:
        """Fit, and give -1 for each outlier and 1 for the other rows.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoOutlierDetector().fit_predict([[size] for size in [*range(10), 99]])
        array([ 1,  1,  1,  1,  1,  1,  1,  1,  1,  1, -1])
        """
        return np.where(self.fit(X).scores_ > -self.offset_, -1, 1)

    def predict(self, X: TableLike) -> NDArray[np.int64]:
        """Give -1 for each outlier and 1 for the other rows, whether they are fitted or new.

        Parameters
        ----------
        X : data frame, Arrow table, record, list of records, array-like or sparse matrix
            Columns are matched by name where they have names, and read as they were in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoOutlierDetector().fit([[size % 7] for size in range(50)]).predict([[3], [30]])
        array([ 1, -1])
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def decision_function(self, X: TableLike) -> Floats:
        """Give `score_samples` minus `offset_`, which is negative for outliers.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> detector = nk.AutoOutlierDetector().fit([[size % 7] for size in range(50)])
        >>> detector.decision_function([[3], [30]]) < 0
        array([False,  True])
        """
        scores: Floats = self.score_samples(X)
        return scores - self.offset_

    @as_job("Looking for outliers")
    def score_samples(self, X: TableLike) -> Floats:
        """Give minus each row's score, so that an outlier's is low, as in scikit-learn.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> detector = nk.AutoOutlierDetector().fit([[0], [1], [5]])
        >>> bool(detector.score_samples([[5]])[0] == -detector.scores_[2])
        True
        """
        fitted = self._fitted()
        rows = self._aligned(X)
        return -fitted.scores(rows, fitted.schema.encode(rows)) if rows.shape[0] else np.empty(0)

    @as_job("Explaining")
    def explain(self, X: TableLike) -> Explanations:
        """Show each row's nearest ordinary rows, and the cells in which it differs from them.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        list of Explanation
            It prints as tables, and has ``to_frame()``. The `ids` are positions among the fitted
            rows. Each also has its ``score``, the ``threshold``, and up to three ``cells``: named
            tuples of the ``column``, its ``value``, the ``usual`` one among those rows, the
            ``usual_row`` that has it, and the column's ``share`` of the score.

        Examples
        --------
        >>> import nearkin as nk
        >>> rows = [{"age": age, "town": "Ayr" if age % 2 else "Oslo"} for age in range(20, 60)]
        >>> (why,) = nk.AutoOutlierDetector().fit(rows).explain({"age": 420, "town": "Ayr"})
        >>> why.prediction, why.cells[0].column
        (-1, 'age')
        """
        rows = self._aligned(X)
        found = self._fitted().explanations(rows, -self.offset_) if rows.shape[0] else ()
        return Explanations(found)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags
