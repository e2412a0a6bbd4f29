"""Everything that an Auto model has learned. An edit makes a new blend."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks
from nearkin.auto.conformal import ConformalScores
from nearkin.auto.members import LOCAL_VARIANCE_PARAMS, EnsembleMember, expected_targets
from nearkin.auto.raw_rows import RawRows
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.base import training_set_of
from nearkin.estimators.probabilities import rows_at_once
from nearkin.index.validation import checked_ids
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import TIE_TOLERANCE
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features, Schema

_BLOCK_ROWS = 4096


@stored
@dataclass(frozen=True, eq=False)
class Ensemble:
    """Neighbour models on the same rows under the same ids, the weightiest first."""

    schema: Schema
    members: list[EnsembleMember]
    conformal_scores: ConformalScores
    amounts: TargetScaler | None  # None for classes.
    raw_rows: RawRows
    column_weights: dict[str, float]
    dropped_fingerprints: NDArray[
        np.uint64
    ]  # The hashes of rows that tuning saw and thinning dropped.

    @property
    def training_set(self) -> TrainingSet:
        """The ids, targets and classes, which all members share."""
        return training_set_of(self.members[0].model)

    def blocks(self, rows: Any) -> Iterator[tuple[slice, Features]]:
        """Encode conformed rows, and go through them in blocks."""
        if rows.shape[0]:
            features = self.schema.encode(rows)
            n_classes = sum(self.training_set.n_classes)
            for block in blocks(features.n_rows, min(_BLOCK_ROWS, rows_at_once(n_classes))):
                yield block, features.take(block)

    def means(self, rows: Any) -> tuple[Floats, Floats]:
        """Give each row's predicted amount, and the unit of its interval."""
        assert self.amounts is not None
        means, variances = np.zeros((2, rows.shape[0]))
        for block, features in self.blocks(rows):
            for place, member in enumerate(self.members):
                extra = [] if place else [LOCAL_VARIANCE_PARAMS]
                answers = expected_targets(member.search(features, *extra))
                means[block] += sum(share * next(answers)[:, 0] for share in member.shares)
                if not place:
                    variances[block] = self.amounts.variances(next(answers))
        return means, self.conformal_scores.scales(variances) * self.amounts.spread

    def probabilities(self, rows: Any) -> Iterator[tuple[slice, Floats]]:
        """Yield the smoothed probabilities of blocks of rows."""
        smoothing, prior = self.conformal_scores.smoothing, self.training_set.class_priors(0)
        for block, features in self.blocks(rows):
            totals, leaders = np.zeros((features.n_rows, len(prior))), None
            for member in self.members:
                answers = expected_targets(member.search(features))
                for share, votes in zip(member.shares, answers, strict=True):
                    leaders = votes.argmax(axis=1) if leaders is None else leaders
                    totals += share * votes
            totals = (1 - smoothing) * totals + smoothing * prior
            # A draw goes to the first model's winner, whose voters are closer, by the last bit.
            most, everyone = totals.max(axis=1), np.arange(len(totals))
            is_drawn = totals >= most[:, None] * (1 - TIE_TOLERANCE)
            winners = np.where(is_drawn[everyone, leaders], leaders, is_drawn.argmax(axis=1))
            totals[everyone, winners] = np.where(
                is_drawn.sum(axis=1) > 1, np.nextafter(most, 2), most
            )
            yield block, totals

    def added(self, rows: Any, y: NDArray[Any], sample_weight: Floats, **extras: Any) -> "Ensemble":
        """Learn more rows, under the distances learned so far."""
        if not rows.shape[0]:
            return self
        features, outputs = (
            self.schema.encode(rows),
            y if self.amounts is None else self.amounts.outputs(y),
        )
        members = [
            member._replace(
                model=copy.copy(member.model).partial_fit(
                    member.embedding.coordinates(features),
                    outputs,
                    sample_weight=sample_weight,
                    **extras,
                )
            )
            for member in self.members
        ]
        ids = self.training_set.index.next_id + np.arange(features.n_rows)
        return replace(self, members=members, raw_rows=self.raw_rows.added(ids, rows, self.schema))

    def without(self, ids: Any) -> "Ensemble":
        """Forget rows."""
        ids = checked_ids(ids, "ids")
        members = [one._replace(model=copy.copy(one.model).forget(ids)) for one in self.members]
        return replace(self, members=members, raw_rows=self.raw_rows.without(ids))
