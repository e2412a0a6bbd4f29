"""The rows that a diagnostic looks at."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Positions
from nearkin._utils.hashes import content_hashes
from nearkin._utils.threads import blocks
from nearkin.algorithms.config import SearchParams
from nearkin.estimators.probabilities import rows_at_once
from nearkin.index.frozen import FrozenIndex
from nearkin.index.validation import checked_queries
from nearkin.metrics import make_space
from nearkin.predict.classes import encode_labels
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.targets import as_label_targets, as_number_targets, as_targets, single_output
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.kinds import looks_like_classes
from nearkin.tables.schema import Schema
from nearkin.tables.table import Table, as_table

MAX_SEARCHED, MAX_ASKED = 50_000, 3000

_MIN_ROWS = 4


def coordinates(X: Any, metric: Any, kinds: Any = None) -> Any:
    """Give rows to search: an array as it is, and a table standardised and one-hot encoded."""
    space = make_space(metric, None)
    if space.name == "precomputed":
        raise ValueError("This needs the rows themselves, and not precomputed distances.")
    if not isinstance(X, Table) and nw.from_native(X, pass_through=True) is X:
        return checked_queries(X, "X", space, None)
    table = as_table(X)
    schema = Schema.of(table, kinds)
    schema.require_columns()
    return schema.encode(table).standardized()


class Sample(NamedTuple):
    """Rows in an order that follows from their content, so that any first few are a fair draw."""

    rows: Any
    targets: NDArray[Any]  # Amounts or class numbers.
    classes: NDArray[Any] | None
    positions: Positions  # Among the caller's rows.
    metric: Any
    n_given: int

    @classmethod
    def of(
        cls, X: Any, y: Any, metric: Any, task: str | None = None, most: int = MAX_SEARCHED
    ) -> "Sample":
        """Draw up to `most` rows; `X` may be a sample already."""
        if isinstance(X, Sample):
            return X.part(slice(most))
        rows, classes = coordinates(X, metric), None
        n_rows = rows.shape[0]
        if n_rows < _MIN_ROWS:
            raise ValueError(f"This takes at least {_MIN_ROWS} rows; got {n_rows}.")
        if task not in (None, "classification", "regression"):
            raise ValueError(f"task must be 'classification' or 'regression'; got {task!r}.")
        targets = np.zeros(n_rows)
        if y is not None or task is not None:
            given = single_output(as_targets(y, n_rows, "This diagnostic"))
            if task == "classification" or (task is None and looks_like_classes(given)):
                classes, targets = encode_labels(as_label_targets(given, n_rows, ""))
            else:
                targets = as_number_targets(given, n_rows, "")
        order = np.lexsort((targets, content_hashes(rows)))
        # Equal rows lie together in that order, so it is shuffled.
        positions = order[np.random.default_rng(0).permutation(n_rows)[:most]]
        return cls(rows[positions], targets[positions], classes, positions, metric, n_rows)

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.positions)

    def part(self, some: Any) -> "Sample":
        """Pick some rows."""
        return self._replace(
            rows=self.rows[some], targets=self.targets[some], positions=self.positions[some]
        )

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

    def search(self, ks: Any, queries: Any, leaves_out: bool = False) -> SharedSearch:
        """Prepare plain votes or means; with `leaves_out`, the queries are the first rows."""
        training_set = self._training_set()
        left_out = None
        if leaves_out:
            left_out = training_set.leave_one_out_ids().part(slice(queries.shape[0]))
        queries = training_set.index.validate(queries)
        return SharedSearch(training_set, queries, list(map(self._params, ks)), left_out)

    def losses(self, ks: Any, asked: "Sample", leaves_out: bool = False) -> NDArray[np.float64]:
        """Give each query's squared error or 0/1 loss, with a column for each k."""
        predictions = self.search(ks, asked.rows, leaves_out).all_values()[:, :, 0]
        misses = predictions - asked.targets[:, None]
        return np.square(misses) if self.classes is None else (misses != 0).astype(np.float64)

    def left_out_answers(self, k: int, count: int) -> Any:
        """Give the first rows' means, or their sparse class shares, from their k nearest others."""
        training_set = self._training_set()
        params = self._params(min(k, self.size - 1))
        left_out = training_set.leave_one_out_ids()
        parts = []
        for block in blocks(min(count, self.size), rows_at_once(sum(training_set.n_classes))):
            queries = training_set.index.validate(self.rows[block])
            search = SharedSearch(training_set, queries, [params], left_out.part(block))
            expected = search.expected_targets(params)
            parts.append(expected[:, 0] if self.classes is None else sparse.csr_array(expected))
        return np.concatenate(parts) if self.classes is None else sparse.vstack(parts, "csr")
