"""What a fitted estimator knows: an index, and the targets and sample weight of each id."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, DenseRows, Floats, Ids, Positions, TargetsLike
from nearkin._utils.threads import cached_property
from nearkin.index import (
    FrozenIndex,
    IdTable,
    LeaveOneOutIds,
    Neighborhoods,
    PreparedCall,
    PreparedCalls,
    freeze,
    unfreeze,
)
from nearkin.predict.classes import (
    NO_CLASS_WEIGHTS,
    Classes,
    ClassWeights,
    ClassWeightSetting,
    balanced_weights,
    checked_class_weight,
    make_class_weights,
)
from nearkin.predict.neighbor_targets import NO_TIE_SETS, TieSetTotals, total_by_set
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams
from nearkin.predict.targets import as_sample_weight, one_target
from nearkin.predict.weights import needs_bandwidth
from nearkin.storage.objects import stored


class TargetStore(IdTable):
    """The targets, with a column for each output, and the sample weight of each id."""

    @property
    def all_targets(self) -> Floats:
        """The targets, by slot."""
        return self.columns[0]

    @property
    def all_sample_weight(self) -> Floats:
        """The sample weights, by slot."""
        return self.columns[1]

    def renumbered(self, output: int, numbers: Positions | None) -> "TargetStore":
        """Give one output's classes new numbers, if any are given."""
        if numbers is None:
            return self
        targets = self.all_targets.copy()
        targets[:, output] = numbers[targets[:, output].astype(np.intp)]
        columns = targets, self.all_sample_weight.copy()
        return TargetStore(self.all_ids.copy(), columns, self.size)


class _KnownTotals(NamedTuple):
    """The totals of some duplicate sets, with the very objects that they were made from."""

    duplicate_sets: object
    all_targets: Floats
    totals: list[TieSetTotals]


@stored
@dataclass(eq=False)
class TrainingSet:
    """Rows with their targets and sample weights.

    It never changes, but for values that it caches, so any thread may use it. An edit makes a new
    training set. It is not declared frozen, as that would double the time to make one.
    """

    index: FrozenIndex
    store: TargetStore  # With no column of targets for an unsupervised estimator.
    classes: tuple[Classes, ...] = ()  # One for each output of a classifier.
    class_weight: ClassWeightSetting = None
    is_2d: bool = False  # Whether y had a second dimension.
    has_sample_weight: bool = False  # Whether any sample weight was ever other than 1.
    has_zero_weight: bool = False  # Whether any was ever 0.
    # The totals of the training set that this one was edited from. Most edits leave them valid.
    inherited_totals: _KnownTotals | None = None

    @classmethod
    def of(
        cls,
        index: FrozenIndex,
        y: NDArray[Any],
        sample_weight: Floats,
        is_classifier: bool,
        class_weight: Any = None,
    ) -> "TrainingSet":
        """Join a new index and the checked targets of its rows."""
        n_outputs = y.shape[1] if y.ndim == 2 else 1
        empty = cls(
            index,
            TargetStore.of(np.empty(0, np.int64), np.empty((0, n_outputs)), np.empty(0)),
            (Classes.empty(),) * n_outputs if is_classifier else (),
            checked_class_weight(class_weight, n_outputs),
            is_2d=y.ndim == 2,
        )
        return empty._with_targets(index, index.ids(), y, sample_weight)

    @property
    def n_outputs(self) -> int:
        """The number of columns of y."""
        return int(self.store.all_targets.shape[1])

    @cached_property
    def n_classes(self) -> tuple[int, ...]:
        """The number of classes of each output, or nothing for regression."""
        return tuple(len(classes.labels) for classes in self.classes)

    def y(self) -> NDArray[Any]:
        """Give each row's labels or values, in the shape in which they were given."""
        return self.as_y(self.store.of_ids(self.index.ids())[0])

    def as_y(self, targets: Floats) -> NDArray[Any]:
        """Turn values or class numbers, a column for each output, into the form of y."""
        if not self.classes:
            return targets if self.is_2d else targets[:, 0]
        numbers = targets.astype(np.intp)
        if not self.is_2d:
            return self.classes[0].labels[numbers[:, 0]]
        columns = [one.labels[own] for one, own in zip(self.classes, numbers.T, strict=True)]
        return np.stack(columns, axis=1)

    # Weights.

    def _has_zero_class(self) -> bool:
        """Tell whether `class_weight` gives a label the weight 0, even one that no row has yet."""
        given = self.class_weight
        return isinstance(given, list) and any(0 in weights.values() for weights in given)

    @cached_property
    def weighted_rows(self) -> FrozenIndex:
        """The rows that can be neighbours: those whose sample and class weights are above 0."""
        has_zero_class = self._has_zero_class()
        if not (self.has_zero_weight or has_zero_class):
            return self.index
        ids = self.index.ids()
        targets, sample_weight = self.store.of_ids(ids)
        has_weight = sample_weight > 0
        if has_zero_class:
            for output, class_weights in enumerate(self.class_weights):
                has_weight &= class_weights.of(targets[:, output]) > 0
        return self.index if has_weight.all() else self.index.restricted(ids[has_weight])

    @cached_property
    def class_totals(self) -> list[NDArray[Any]]:
        """For each output, the total sample weight of each class."""
        if not self.has_sample_weight:
            return [classes.counts for classes in self.classes]
        targets, sample_weight = self.store.of_ids(self.index.ids())
        order = np.argsort(sample_weight)  # So that row order does not change a bit.
        numbers = targets[order].astype(np.intp).T
        return [
            np.bincount(own, sample_weight[order], count)
            for own, count in zip(numbers, self.n_classes, strict=True)
        ]

    @cached_property
    def class_weights(self) -> list[ClassWeights]:
        """For each output, what each class's votes are multiplied by."""
        if self.class_weight is None:
            return [NO_CLASS_WEIGHTS] * self.n_outputs
        return [
            make_class_weights(self.class_weight, output, classes.labels, self.class_totals[output])
            for output, classes in enumerate(self.classes)
        ]

    def _class_weights_without(self, ids: Ids) -> list[ClassWeights]:
        """Give the class weights for leave-one-out, where each query's own row does not count."""
        if self.class_weight != "balanced":
            return self.class_weights
        targets, sample_weight = self.store.of_ids(ids)
        result = []
        for output, totals in enumerate(self.class_totals):
            own_classes = targets[:, output].copy()
            own_weights = balanced_weights(totals[own_classes.astype(np.intp)] - sample_weight)
            result.append(
                ClassWeights(self.class_weights[output].by_class, own_classes, own_weights)
            )
        return result

    def class_priors(self, output: int) -> Floats:
        """Give each class's share of the votes of all the rows."""
        totals = self.class_totals[output]
        totals = totals * self.class_weights[output].of(np.arange(len(totals)))
        return np.asarray(totals / (totals.sum() or 1))

    # Searching.

    @cached_property
    def _calls(self) -> PreparedCalls:
        return PreparedCalls()

    def run_prepared(
        self,
        key: tuple[Any, ...],
        query: DenseRows,
        prepare: Callable[["TrainingSet", tuple[Any, ...]], PreparedCall | None],
    ) -> Any:
        """Run a call on the `neighborhood_steps` of `weighted_rows`, or give None.

        `key` starts with k, and holds all else that ``prepare(self, key)`` depends on.
        """
        index = self.weighted_rows
        if not index.is_newest:
            return None
        result = self._calls.run((*key, index.steps_key(key[0])), query, prepare, self)
        return result if index.is_newest else None

    def narrowed_to(self, rows: FrozenIndex) -> "TrainingSet":
        """Give the set whose `batch` reads a search of `rows`, which are some of `weighted_rows`.

        Class weights depend on all the rows, so the caller takes them from this set.
        """
        if rows is self.weighted_rows:
            return self
        return replace(self, index=rows, class_weight=None, has_zero_weight=False)

    def leave_one_out_ids(self) -> LeaveOneOutIds:
        """Describe every row as a query that must not find itself."""
        return self.weighted_rows.leave_one_out_ids(self.index.ids())

    @cached_property
    def _all_left_out(self) -> LeaveOneOutIds:
        return self.leave_one_out_ids()

    def left_out(self, ids: Ids) -> LeaveOneOutIds:
        """Describe some rows, in any order, as queries that must not find themselves."""
        return self._all_left_out.part(np.searchsorted(self._all_left_out.ids, ids))

    def search(
        self, queries: CheckedRows, params: PredictParams, left_out: LeaveOneOutIds | None = None
    ) -> Iterator[NeighborBatch]:
        """Yield the neighbours that `params` need, for each of the checked queries once."""
        index = self.weighted_rows
        k = None
        if params.radius is None:
            k = params.n_neighbors
            found = index.neighborhoods(queries, k, needs_bandwidth(params.weights), left_out)
        else:
            radii = np.full(queries.shape[0], params.radius)
            found = index.radius_neighborhoods(
                queries, radii, False, left_out, params.needs_sorted_rows
            )
        for neighborhoods in found:
            yield self.batch(neighborhoods, k, queries, left_out)

    def batch(
        self,
        neighborhoods: Neighborhoods,
        k: int | None = None,
        queries: CheckedRows | None = None,
        left_out: LeaveOneOutIds | None = None,
    ) -> NeighborBatch:
        """Look up the targets of what a search of `weighted_rows` found."""
        store = self.store
        entries = neighborhoods.entries
        # An entry that is a tie set or padding gets any row's values.
        slots = entries if store.ids_are_slots else store.slots(entries)
        targets = store.all_targets[: store.size].take(slots, axis=0, mode="clip")
        if self.has_sample_weight:
            sample_weight = store.all_sample_weight[: store.size].take(slots, mode="clip")
        else:
            sample_weight = np.ones(slots.shape)
        class_weights = self.class_weights
        if left_out is not None:
            class_weights = self._class_weights_without(left_out.ids[neighborhoods.queries])
        has_all_rows = neighborhoods.has_all_rows_set
        return NeighborBatch(
            neighborhoods,
            k,
            list(np.ascontiguousarray(targets.transpose(2, 0, 1))),
            sample_weight,
            self._totals_with_all_rows if has_all_rows else self.set_totals,
            class_weights,
            self.n_classes,
            self.weighted_rows,
            queries,
        )

    def _total_by_set(self, starts: Ids, members: Ids) -> list[TieSetTotals]:
        targets, sample_weight = self.store.of_ids(members)
        return [total_by_set(starts, column, sample_weight) for column in targets.T]

    @cached_property
    def _known_totals(self) -> _KnownTotals:
        sets, targets = self.weighted_rows.duplicate_sets, self.store.all_targets
        known = self.inherited_totals
        if known and known.duplicate_sets is sets and known.all_targets is targets:
            return known
        totals = [NO_TIE_SETS] * self.n_outputs
        if sets is not None:
            totals = self._total_by_set(sets.starts, sets.members)
        return _KnownTotals(sets, targets, totals)

    @property
    def set_totals(self) -> list[TieSetTotals]:
        """For each output, the total targets of each duplicate set."""
        return self._known_totals.totals

    @cached_property
    def _totals_with_all_rows(self) -> list[TieSetTotals]:
        """`set_totals`, and one more tie set of all the rows, as a sparse search needs."""
        sets = self.weighted_rows.duplicate_sets
        ids = self.weighted_rows.ids()
        if sets is None:
            return self._total_by_set(np.array([0, len(ids)], np.int64), ids)
        starts = np.append(sets.starts, sets.starts[-1] + len(ids))
        return self._total_by_set(starts, np.concatenate([sets.members, ids]))

    # Edits.

    def _edited(
        self, index: FrozenIndex, store: TargetStore, classes: tuple[Classes, ...]
    ) -> "TrainingSet":
        """Give the set after an edit, with the totals and the prepared calls that still hold."""
        cached = vars(self)
        edited = TrainingSet(
            index,
            store,
            classes,
            self.class_weight,
            self.is_2d,
            self.has_sample_weight,
            self.has_zero_weight,
            cached.get("_known_totals", self.inherited_totals),
        )
        calls = cached.get("_calls")
        if calls is not None and self.weighted_rows is self.index and not self._has_zero_class():
            still_hold = (
                index.shares_steps_with(self.index)
                and store.columns is self.store.columns
                and (not classes or classes[0].labels is self.classes[0].labels)
                and self.class_weight != "balanced"
            )
            if still_hold:
                edited._calls = calls
            elif self.class_weight != "balanced" and index.is_journaled:
                edited._calls = calls.successor()
        return edited

    def _with_targets(
        self, index: FrozenIndex, ids: Ids, y: NDArray[Any], sample_weight: Floats
    ) -> "TrainingSet":
        columns = y.reshape(len(ids), self.n_outputs)
        targets = np.empty(columns.shape)
        store = self.store
        classes = list(self.classes)
        if not classes:
            targets[:] = columns
        for output, known in enumerate(self.classes):
            classes[output], targets[:, output], renumbering = known.including(columns[:, output])
            store = store.renumbered(output, renumbering)
        edited = self._edited(index, store.appended(ids, targets, sample_weight), tuple(classes))
        if (sample_weight == 1).all():
            return edited
        if sample_weight.all():
            edited.has_sample_weight = True
            return edited
        return replace(edited, has_sample_weight=True, has_zero_weight=True)

    def with_row(self, row: DenseRows, y: TargetsLike, window: int | None) -> "TrainingSet | None":
        """Do what `added` and `newest` do for one row, without making arrays of one value.

        Give None if the target needs the general checks, or if the list of classes would change.
        """
        index, store, classes = self.index, self.store, self.classes
        target = one_target(y, classes[0].numbers if classes else None)
        is_full = window is not None and index.n_rows >= window
        if (
            target is None
            or self.is_2d
            or (is_full and not (index.n_rows == window and self.has_no_gaps))
        ):
            return None
        oldest = store.size - index.n_rows
        if classes:
            removed_class = int(store.columns[0].item(oldest)) if is_full else None
            counted = classes[0].with_one(int(target), removed_class)
            if counted is None:
                return None
            classes = (counted,)
        ids = (index.next_id,)
        removed = (store.all_ids.item(oldest),) if is_full else ()
        index = index.edited(removed, row, ids)
        store = store.appended(ids, target, 1.0)
        edited = self._edited(index, store.shrunk(index) if is_full else store, classes)
        if is_full:
            edited.has_no_gaps = True
        if self.class_weight is None and not self.has_zero_weight:
            edited.weighted_rows = index
        return edited

    @cached_property
    def has_no_gaps(self) -> bool:
        """Whether the rows are the last of the store, as they are if only the oldest ever leave."""
        oldest = self.store.all_ids[self.store.size - self.index.n_rows]
        return bool(self.index.oldest_ids(1)[0] == oldest)

    def added(self, rows: CheckedRows, y: NDArray[Any], sample_weight: Floats) -> "TrainingSet":
        """Add checked rows and targets."""
        n_outputs = y.shape[1] if y.ndim == 2 else 1
        if n_outputs != self.n_outputs:
            raise ValueError(
                f"y has {n_outputs} outputs, but the model was fitted with {self.n_outputs}."
            )
        index = self.index.added(rows)
        ids = np.arange(self.index.next_id, index.next_id)
        return self._with_targets(index, ids, y, sample_weight)

    def reweighted(self, sample_weight: Floats) -> "TrainingSet":
        """Give the rows other sample weights, in the order of their ids."""
        ids = self.index.ids()
        return replace(
            self,
            store=TargetStore.of(ids, self.store.of_ids(ids)[0], sample_weight),
            has_sample_weight=True,
            has_zero_weight=not sample_weight.all(),
            inherited_totals=None,
        )

    def declaring(self, labels: list[NDArray[Any]]) -> "TrainingSet":
        """List classes for each output, whether or not they have rows."""
        store = self.store
        classes = list(self.classes)
        for output, known in enumerate(self.classes):
            classes[output], _, renumbering = known.including(labels[output], declare=True)
            store = store.renumbered(output, renumbering)
        return replace(self, store=store, classes=tuple(classes))

    def removed(self, ids: Any) -> "TrainingSet":
        """Drop rows by id."""
        ids = self.index.validate_ids(ids, "ids")
        index = self.index.removed(ids)
        store = self.store
        classes = list(self.classes)
        gone, _ = store.of_ids(ids)
        for output, known in enumerate(self.classes):
            classes[output], renumbering = known.without(gone[:, output].astype(np.intp))
            store = store.renumbered(output, renumbering)
        return self._edited(index, store.shrunk(index), tuple(classes))

    def newest(self, count: int | None) -> "TrainingSet":
        """Keep the last `count` rows, or all if that is None."""
        excess = 0 if count is None else self.index.n_rows - count
        return self.removed(self.index.oldest_ids(excess)) if excess > 0 else self

    # Saving.

    def __getstate__(self) -> dict[str, Any]:
        targets, sample_weight = self.store.of_ids(self.index.ids())
        return {
            "index": unfreeze(self.index),
            "targets": targets,
            "sample_weight": sample_weight,
            "classes": [(classes.labels, classes.is_declared) for classes in self.classes],
            "class_weight": self.class_weight,
            "is_2d": self.is_2d,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        index = freeze(state["index"])
        targets = np.array(state["targets"], np.float64, order="C")
        sample_weight = as_sample_weight(state["sample_weight"], index.n_rows)
        if (
            targets.ndim != 2
            or len(targets) != index.n_rows
            or not np.isfinite(targets).all()
            or len(state["classes"]) not in (0, targets.shape[1])
        ):
            raise ValueError("The stored targets do not fit the stored rows.")
        classes = tuple(
            Classes.restored(labels, is_declared, column)
            for (labels, is_declared), column in zip(state["classes"], targets.T, strict=False)
        )
        restored = TrainingSet(
            index,
            TargetStore.of(index.ids(), targets, sample_weight),
            classes,
            checked_class_weight(state["class_weight"] if classes else None, len(classes)),
            is_2d=bool(state["is_2d"]),
            has_sample_weight=bool((sample_weight != 1).any()),
            has_zero_weight=not sample_weight.all(),
        )
        vars(self).update(vars(restored))
