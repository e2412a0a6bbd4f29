"""The sample of rows that a diagnostic works on, and unweighted k-NN predictions within it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Positions, TableLike, TargetsLike
from nearkin._utils.hashes import content_hashes
from nearkin._utils.threads import blocks
from nearkin.algorithms.config import SearchParams
from nearkin.estimators.probabilities import rows_at_once
from nearkin.index import FrozenIndex, checked_queries
from nearkin.metrics import make_space
from nearkin.predict.classes import encode_labels
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.targets import as_label_targets, as_number_targets, as_targets, single_output
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.conversion import as_table
from nearkin.tables.kinds import looks_like_classes
from nearkin.tables.schema import Schema
from nearkin.tables.table import Table
from nearkin.tables.time_series import series_matrix

# These keep a diagnostic quick on large data. 3,000 queries put an error rate within two points.
MAX_SAMPLE_ROWS = 50_000
MAX_QUERIES = 3000

_MIN_ROWS = 4  # A quarter of the rows is held out.


def coordinates(X: TableLike, metric: Any, kinds: Any = None) -> CheckedRows:
    """Give rows to search: arrays and series as they are, and tables scaled and one-hot."""
    space = make_space(metric, None)
    if space.name == "precomputed":
        raise ValueError("This needs the rows themselves, and not precomputed distances.")
    X = X if isinstance(X, Table) else space.as_rectangle(X, "X")
    if not isinstance(X, Table) and nw.from_native(X, pass_through=True) is X:
        return checked_queries(X, "X", space, None)
    table = as_table(X)
    if space.is_series:
        return series_matrix(table, kinds or {})
    schema = Schema.of(table, kinds)
    schema.require_columns()
    return schema.encode(table).standardized()


def encode_targets(
    y: TargetsLike, n_rows: int, task: str | None
) -> tuple[NDArray[Any] | None, NDArray[Any]]:
    """Give the classes and each row's class number, or None and each row's value."""
    if task not in (None, "classification", "regression"):
        raise ValueError(f"task must be 'classification' or 'regression'; got {task!r}.")
    if y is None and task is None:
        return None, np.zeros(n_rows)
    y = single_output(as_targets(y, n_rows, "This diagnostic"))
    if task == "classification" or (task is None and looks_like_classes(y)):
        return encode_labels(as_label_targets(y, n_rows, ""))
    return None, as_number_targets(y, n_rows, "")


class Sample(NamedTuple):
    """Shuffled rows, so that any prefix is a random sample. Their given order does not matter."""

    rows: CheckedRows
    targets: NDArray[Any]  # Values or class numbers; all 0 if there is no y.
    classes: NDArray[Any] | None
    positions: Positions  # Among the caller's rows.
    metric: Any
    n_given: int  # The number of the caller's rows.

    @classmethod
    def of(
        cls,
        X: TableLike,
        y: TargetsLike,
        metric: Any,
        task: str | None = None,
        max_rows: int | None = MAX_SAMPLE_ROWS,
    ) -> "Sample":
        """Draw up to `max_rows` rows, or all for None; `X` may be a sample already."""
        if isinstance(X, Sample):
            return X.head(max_rows)
        rows = coordinates(X, metric)
        n_rows = rows.shape[0]
        if n_rows < _MIN_ROWS:
            raise ValueError(f"This takes at least {_MIN_ROWS} rows; got {n_rows}.")
        classes, targets = encode_targets(y, n_rows, task)
        order = np.lexsort((targets, content_hashes(rows)))
        # Equal rows lie together in that order, so it is shuffled.
        positions = order[np.random.default_rng(0).permutation(n_rows)[:max_rows]]
        return cls(rows[positions], targets[positions], classes, positions, metric, n_rows)

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.positions)

    def take(self, some: Positions | slice) -> "Sample":
        """Select rows."""
        return self._replace(
            rows=self.rows[some], targets=self.targets[some], positions=self.positions[some]
        )

    def head(self, count: int | None) -> "Sample":
        """Select the first `count` rows, or all if there are fewer."""
        return self.take(slice(count))

    def _training_set(self) -> TrainingSet:
        """Index the rows. A classifier's set lists every class, even one that has no row here."""
        index = FrozenIndex.build(self.rows, self.metric, None, SearchParams())
        is_classifier = self.classes is not None
        training_set = TrainingSet.of(index, self.targets, np.ones(self.size), is_classifier)
        if self.classes is None:
            return training_set
        return training_set.declaring([np.arange(len(self.classes))])

    def _params(self, k: int) -> PredictParams:
        aggregate = "mean" if self.classes is None else "vote"
        return PredictParams(int(k), "uniform", aggregate, tie_break="nearest")

    def search(
        self, ks: Iterable[int], queries: CheckedRows, leave_one_out: bool = False
    ) -> SharedSearch:
        """Search once for unweighted votes or means at all the `ks`.

        With `leave_one_out`, the queries must be the sample's first rows.
        """
        training_set = self._training_set()
        left_out = None
        if leave_one_out:
            left_out = training_set.leave_one_out_ids().part(slice(queries.shape[0]))
        queries = training_set.index.validate(queries)
        return SharedSearch(training_set, queries, list(map(self._params, ks)), left_out)

    def losses(self, ks: Iterable[int], test: "Sample", leave_one_out: bool = False) -> Floats:
        """Give each query's squared error or 0/1 loss, with a column for each k."""
        predictions = self.search(ks, test.rows, leave_one_out).all_values()[:, :, 0]
        errors = predictions - test.targets[:, None]
        return np.square(errors) if self.classes is None else (errors != 0).astype(np.float64)

    def leave_one_out_probabilities(self, k: int, count: int) -> Iterator[tuple[slice, Floats]]:
        """Yield the first `count` rows in blocks, with their probabilities as (row, class)."""
        training_set = self._training_set()
        params = self._params(min(k, self.size - 1))
        left_out = training_set.leave_one_out_ids()
        for block in blocks(min(count, self.size), rows_at_once(sum(training_set.n_classes))):
            queries = training_set.index.validate(self.rows[block])
            search = SharedSearch(training_set, queries, [params], left_out.part(block))
            yield block, search.probabilities(params)[0]
