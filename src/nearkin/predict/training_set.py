"""What a fitted estimator knows: an index, and its ids' targets. An edit makes a new memory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.index.index import Index
from nearkin.index.snapshot import Snapshot
from nearkin.index.ties import LeaveOneOutIds, Neighborhoods
from nearkin.index.validation import checked_ids
from nearkin.predict.classes import Classes, balancing_factors, checked_class_weight, given_factors
from nearkin.predict.group_totals import NO_GROUPS, GroupTotals, NeighborTargets, tally_groups
from nearkin.predict.ledger import Targets
from nearkin.predict.targets import as_sample_weight
from nearkin.predict.vote import NO_FACTORS, ClassWeights
from nearkin.storage.objects import stored


@stored
@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Rows with labels and masses. Without outputs, `targets` has no column of labels."""

    index: Index  # Its rows never change.
    targets: Targets
    classes: tuple[Classes, ...] = ()  # One for each output of a classifier.
    class_weight: str | list[dict[Any, float]] | None = None
    is_2d: bool = False  # Whether y had a second dimension.
    has_masses: bool = False  # Whether any sample weight was ever other than 1,
    has_zero_mass: bool = False  # or was 0.
    # The last tallies made, with the groups and classes they are for. Most edits leave those alone.
    _tallied: list[tuple[Any, ...]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        index: Index,
        y: NDArray[Any],
        masses: Floats,
        is_classifier: bool,
        class_weight: Any = None,
    ) -> "TrainingSet":
        """Remember a new index and the checked targets of its rows."""
        n_outputs = y.shape[1] if y.ndim == 2 else 1
        targets = Targets.of(np.empty(0, np.int64), np.empty((0, n_outputs)), np.empty(0))
        classes = (Classes.none(),) * n_outputs if is_classifier else ()
        empty = cls(
            index, targets, classes, checked_class_weight(class_weight, n_outputs), y.ndim == 2
        )
        return empty._labelled(index, index.ids, y, masses)

    @property
    def snapshot(self) -> Snapshot:
        """All the rows."""
        return self.index._snapshot

    @property
    def n_outputs(self) -> int:
        """The number of columns of y."""
        return int(self.targets.all_labels.shape[1])

    @property
    def voters(self) -> Snapshot:
        """The rows that can be neighbours: those with some weight."""
        return self.kept("voters", self._find_voters)

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        """Keep a result for as long as the snapshot lasts: saving compacts the index in place."""
        snapshot, known = self.snapshot, self._kept.get(name)
        if known is None or known[0] is not snapshot:
            known = self._kept[name] = snapshot, make()
        return known[1]

    @cached_property
    def _kept(self) -> dict[str, tuple[Snapshot, Any]]:
        return {}

    def _find_voters(self) -> Snapshot:
        has_zero_class = isinstance(self.class_weight, list) and any(
            0 in one.values() for one in self.class_weight
        )
        if not (self.has_zero_mass or has_zero_class):
            return self.snapshot
        ids = self.snapshot.ids()
        labels, masses = self.targets.of_ids(ids)
        has_weight = masses > 0
        for output, factors in enumerate(self.class_factors if has_zero_class else ()):
            has_weight &= factors.of(labels[:, output]) > 0
        return self.snapshot if has_weight.all() else self.snapshot.restricted(ids[has_weight])

    @cached_property
    def class_factors(self) -> list[ClassWeights]:
        """For each output, what each class's votes are multiplied by."""
        if self.class_weight is None:
            return [NO_FACTORS] * self.n_outputs
        if isinstance(self.class_weight, list):
            return [
                ClassWeights(given_factors(classes.names, one))
                for classes, one in zip(self.classes, self.class_weight, strict=True)
            ]
        return [ClassWeights(balancing_factors(totals)) for totals in self._class_masses]

    def factors_without(self, ids: NDArray[np.int64]) -> list[ClassWeights]:
        """Give `class_factors` as they would be without each of some rows."""
        if self.class_weight != "balanced":
            return self.class_factors
        labels, masses = self.targets.of_ids(ids)
        return [
            ClassWeights(
                shared.by_class, own.copy(), balancing_factors(totals[own.astype(np.intp)] - masses)
            )
            for shared, totals, own in zip(
                self.class_factors, self._class_masses, labels.T, strict=True
            )
        ]

    @cached_property
    def _class_masses(self) -> list[NDArray[Any]]:
        if not self.has_masses:
            return [classes.counts for classes in self.classes]
        labels, masses = self.targets.of_ids(self.snapshot.ids())
        order = np.argsort(masses)  # So that row order does not change a bit.
        numbers = labels[order].astype(np.intp).T
        return [
            np.bincount(own, masses[order], len(classes.names))
            for own, classes in zip(numbers, self.classes, strict=True)
        ]

    def class_shares(self, output: int) -> Floats:
        """Give each class's share of the votes of all the rows."""
        totals = self._class_masses[output]
        totals = totals * self.class_factors[output].of(np.arange(len(totals)))
        return np.asarray(totals / (totals.sum() or 1))

    def heaviest_classes(self) -> list[Any]:
        """Give each output's class of the most weight; balancing, which would level them, aside."""
        totals = self._class_masses
        if self.class_weight != "balanced":
            totals = list(map(self.class_shares, range(self.n_outputs)))
        return [
            classes.names[total.argmax()]
            for classes, total in zip(self.classes, totals, strict=True)
        ]

    def given_targets(self) -> NDArray[Any]:
        """Give each row's labels or amounts, a column for each output."""
        labels = self.targets.of_ids(self.snapshot.ids())[0]
        named = [
            one.names[own.astype(np.intp)] for one, own in zip(self.classes, labels.T, strict=False)
        ]
        return np.stack(named, axis=1) if named else labels

    def selves(self) -> LeaveOneOutIds:
        """Describe every row as a query that must not find itself."""
        ids = self.snapshot.ids()
        heads = np.full(len(ids), -1)
        heads[np.searchsorted(ids, self.voters.ids())] = self.voters.heads()
        return LeaveOneOutIds(ids, heads)

    def ballots(
        self, neighbors: Neighborhoods, shares: Floats
    ) -> list[tuple[NeighborTargets, GroupTotals]]:
        """Look up what a batch of neighbourhoods holds, for each output."""
        slots = self.targets.slots(neighbors.entries)
        masses, labels = self.targets.all_masses[slots], self.targets.all_labels
        tallies = (
            self.kept("tallies with everyone", self._tally_with_everyone)
            if neighbors.has_everyone
            else self._tallies
        )
        shared = neighbors.counts, neighbors.entries, neighbors.distances, shares
        return [
            (NeighborTargets(*shared, labels[:, output][slots], masses), tally)
            for output, tally in enumerate(tallies)
        ]

    def entry_masses(self, entries: NDArray[np.int64]) -> Floats:
        """Give the mass of each entry of dense rows, which for a group is that of all its rows."""
        masses = self.targets.all_masses[self.targets.slots(entries)]
        if self.voters.groups:
            masses[entries < 0] = self._tallies[0].sums[~entries[entries < 0], 2:].sum(axis=1)
        return masses

    def _tally(self, starts: NDArray[np.int64], members: NDArray[np.int64]) -> list[GroupTotals]:
        labels, masses = self.targets.of_ids(members)
        return [tally_groups(starts, column, masses) for column in labels.T]

    @property
    def _tallies(self) -> list[GroupTotals]:
        groups = self.voters.groups
        if groups is None:
            return [NO_GROUPS] * self.n_outputs
        sources = (groups, *(classes.names for classes in self.classes))
        for *known, tallies in self._tallied[:]:
            if all(old is new for old, new in zip(known, sources, strict=True)):
                return list(tallies)
        tallies = self._tally(groups.starts, groups.members)
        self._tallied[:] = [(*sources, tallies)]
        return tallies

    def _tally_with_everyone(self) -> list[GroupTotals]:
        groups, ids = self.voters.groups, self.voters.ids()
        starts, members = (
            (groups.starts, groups.members) if groups else (np.zeros(1, np.int64), ids[:0])
        )
        return self._tally(np.append(starts, starts[-1] + len(ids)), np.concatenate([members, ids]))

    def _renumbered(
        self, targets: Targets, output: int, numbers: NDArray[np.intp] | None
    ) -> Targets:
        if numbers is None:
            return targets
        labels = targets.all_labels.copy()
        labels[:, output] = numbers[labels[:, output].astype(np.intp)]
        return Targets(
            targets.all_ids.copy(), labels, targets.all_masses.copy(), targets.size, [targets.size]
        )

    def _labelled(
        self, index: Index, ids: NDArray[np.int64], y: NDArray[Any], masses: Floats
    ) -> "TrainingSet":
        columns = y.reshape(len(ids), self.n_outputs)
        labels, targets, classes = np.empty(columns.shape), self.targets, list(self.classes)
        if not classes:
            labels[:] = columns
        for output, known in enumerate(self.classes):
            classes[output], labels[:, output], moved = known.including(columns[:, output])
            targets = self._renumbered(targets, output, moved)
        return replace(
            self,
            index=index,
            targets=targets.appended(ids, labels, masses),
            classes=tuple(classes),
            has_masses=self.has_masses or bool((masses != 1).any()),
            has_zero_mass=self.has_zero_mass or not masses.all(),
        )

    def added(self, rows: Any, y: NDArray[Any], masses: Floats) -> "TrainingSet":
        """Remember more rows and their checked targets."""
        n_outputs = y.shape[1] if y.ndim == 2 else 1
        if n_outputs != self.n_outputs:
            raise ValueError(
                f"y has {n_outputs} outputs, but the model was fitted with {self.n_outputs}."
            )
        index = copy.copy(self.index)
        return self._labelled(index, index._add_checked(rows), y, masses)

    def declaring(self, labels: list[NDArray[Any]]) -> "TrainingSet":
        """List classes for each output, whether or not they have rows."""
        targets, classes = self.targets, list(self.classes)
        for output, known in enumerate(self.classes):
            classes[output], _, moved = known.including(labels[output], declare=True)
            targets = self._renumbered(targets, output, moved)
        return replace(self, targets=targets, classes=tuple(classes))

    def forgetting(self, ids: Any) -> "TrainingSet":
        """Drop rows by id."""
        index, ids = copy.copy(self.index), checked_ids(ids, "ids")
        index.remove(ids)
        targets, classes = self.targets, list(self.classes)
        gone = targets.of_ids(ids)[0]
        for output, known in enumerate(self.classes):
            classes[output], moved = known.without(gone[:, output].astype(np.intp))
            targets = self._renumbered(targets, output, moved)
        if 2 * len(index) < targets.size:
            targets = Targets.of(index.ids, *targets.of_ids(index.ids))
        return replace(self, index=index, targets=targets, classes=tuple(classes))

    def newest(self, count: int | None) -> "TrainingSet":
        """Keep the last `count` rows."""
        excess = 0 if count is None else len(self.index) - count
        return self.forgetting(self.snapshot.oldest(excess)) if excess > 0 else self

    def __getstate__(self) -> dict[str, Any]:
        labels, masses = self.targets.of_ids(self.snapshot.ids())
        classes = [(classes.names, classes.declared) for classes in self.classes]
        return {
            "index": self.index,
            "labels": labels,
            "masses": masses,
            "classes": classes,
            "class_weight": self.class_weight,
            "is_2d": self.is_2d,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        index, labels = state["index"], np.array(state["labels"], np.float64, order="C")
        masses = as_sample_weight(state["masses"], len(index))
        if (
            labels.ndim != 2
            or len(labels) != len(index)
            or not np.isfinite(labels).all()
            or len(state["classes"]) not in (0, labels.shape[1])
        ):
            raise ValueError("The stored targets do not fit the stored rows.")
        classes = []
        for (names, declared), column in zip(state["classes"], labels.T, strict=False):
            if (
                names.ndim != 1
                or names.shape != declared.shape
                or not np.isin(column, np.arange(len(names))).all()
            ):
                raise ValueError("The stored labels do not fit the stored classes.")
            classes.append(
                Classes(names, np.bincount(column.astype(np.intp), minlength=len(names)), declared)
            )
        class_weight = checked_class_weight(
            state["class_weight"] if classes else None, len(classes)
        )
        targets, flags = (
            Targets.of(index.ids, labels, masses),
            (bool((masses != 1).any()), not masses.all()),
        )
        vars(self).update(
            vars(
                TrainingSet(
                    index, targets, tuple(classes), class_weight, bool(state["is_2d"]), *flags
                )
            )
        )
