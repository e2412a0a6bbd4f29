"""Keeping the times of all the rows that a model holds within the reach of its distances.

A distance clips a number soon after the range that `fit` saw. Times always leave that range, so
the rows that `partial_fit` adds would otherwise all seem to be of one day.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.metric.embedding import IdentityEmbedding
from nearkin.auto.metric.learn import Candidate
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.updates.erasure import layout_of
from nearkin.model_selection.splits.row_keys import column_times
from nearkin.tables.schema import Features


def with_time_coordinate(candidate: Candidate, features: Features, time_column: str) -> Candidate:
    """Give networks, which cannot extrapolate, a coordinate for times beyond their knots."""
    if not isinstance(candidate.final, NetworkEmbedding):
        return candidate
    number = features.sources[0].index(time_column)
    return candidate._replace(final=candidate.final._replace(time_number=number))


def with_time_range(ensemble: Ensemble, edited: Any, is_addition: bool) -> Ensemble:
    """Widen the unclipped times for rows that are to be added, or fit them to the rows left."""
    name, schema = ensemble.time_column, ensemble.schema
    if name is None or not edited.shape[0]:
        return ensemble
    column = edited.column(name) if is_addition else ensemble.raw_rows.column(name)[1]
    times: Floats = column_times(schema, column)
    least, most = np.fmin.reduce(times, initial=np.inf), np.fmax.reduce(times, initial=-np.inf)
    number = layout_of(schema, edited).sources[0].index(name)  # A date's first number is its day.
    members = []
    for member in ensemble.members:
        embedding = member.embedding
        if not isinstance(embedding, IdentityEmbedding):
            old = embedding.basis
            basis = old.spanning(number, least, most)
            if is_addition:
                lows, highs = np.minimum(old.lows, basis.lows), np.maximum(old.highs, basis.highs)
                basis = basis._replace(lows=lows, highs=highs)
            embedding = embedding._replace(basis=basis)
        members.append(member._replace(embedding=embedding))
    return replace(ensemble, members=members)
