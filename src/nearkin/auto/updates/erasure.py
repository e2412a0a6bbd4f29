"""Erasing the levels and terms that no row has any more, and what was learned of each.

An erased key keeps its position in its vocabulary, so the rows that remain keep their coordinates.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin.auto.ensemble import EnsembleMember
from nearkin.auto.metric.embedding import LearnedEmbedding
from nearkin.auto.metric.network import NetworkEmbedding, Networks
from nearkin.auto.metric.supervised import SupervisedFeatures
from nearkin.auto.output import Output
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows

# A column's name, and whether its late keys are meant rather than those of `fit`.
Vocabulary = tuple[str, bool]
# Among the counts, this stands for the levels and crossed values that the networks have learned.
_NETWORK_KEYS = (None, False)


def _vocabularies(schema: Schema) -> list[Vocabulary]:
    fitted = [(name, False) for name, encoding in schema.encodings.items() if encoding.vocabulary]
    return fitted + [(name, True) for name in schema.late_encodings]


def key_counts(schema: Schema, vocabulary: Vocabulary, rows: FeatureRows) -> NDArray[np.int64]:
    """Count the rows that have each key of a vocabulary."""
    name, is_late = vocabulary
    column, encoding = rows.column(name), schema.encoding_of(name)
    if not is_late:
        return encoding.count_keys(column)
    late = schema.late_encodings[name]
    found = late.indicators(encoding.keys(column), column.cells[1]).indices
    return np.bincount(found, minlength=len(late.keys))[: len(late.keys)]


def _networks(output: Output) -> Networks | None:
    """Give the networks, of which there is at most one set, if they have keys of cells."""
    for member in output.members:
        if isinstance(member.embedding, NetworkEmbedding):
            networks = member.embedding.networks
            return networks if len(networks.bags.sources) else None
    return None


def with_counted_rows(
    raw_rows: RawRows, output: Output, added: FeatureRows, features: Features
) -> RawRows:
    """Bring the cached counts up to date with rows that were just added, and their features."""
    if raw_rows.key_counts is None:
        return raw_rows
    counts = dict(raw_rows.key_counts)
    for (name, is_late), old in raw_rows.key_counts.items():
        if name is not None:
            counts[name, is_late] = old + key_counts(output.schema, (name, is_late), added)
        elif networks := _networks(output):
            counts[name, is_late] = old + networks.bags.count_cell_keys(features)
    return raw_rows._replace(key_counts=counts)


def _without_unused_cells(output: Output, removed: FeatureRows) -> Output:
    """Erase the networks' vectors of the levels and crossed values that only `removed` rows had."""
    if (networks := _networks(output)) is None:
        return output
    schema, raw_rows = output.schema, output.raw_rows
    counts = dict(raw_rows.key_counts or {})
    gone = networks.bags.count_cell_keys(schema.encode_without_text(removed))
    if _NETWORK_KEYS in counts:
        left = counts[_NETWORK_KEYS] - gone
    elif output.training_set.index.n_rows:
        left = networks.bags.count_cell_keys(schema.encode_without_text(raw_rows.rows(schema)))
    else:  # A table with no rows cannot be encoded.
        left = np.zeros_like(gone)
    unused = np.flatnonzero((gone > 0) & (left == 0))
    counts[_NETWORK_KEYS] = np.delete(left, unused)
    members = [
        one._replace(embedding=one.embedding._replace(networks=networks.without_keys(unused)))
        if isinstance(one.embedding, NetworkEmbedding) and len(unused)
        else one
        for one in output.members
    ]
    return output.with_members(members, raw_rows=raw_rows._replace(key_counts=counts))


def without_unused_keys(output: Output, removed: FeatureRows) -> Output:
    """Erase the keys that only the `removed` rows had.

    The first call counts the keys of all the remaining rows. Later calls update those counts.
    """
    output = _without_unused_cells(output, removed)
    schema, raw_rows = output.schema, output.raw_rows
    counts = dict(raw_rows.key_counts or {})
    vocabularies = _vocabularies(schema)
    remaining = None if counts.keys() >= set(vocabularies) else raw_rows.rows(schema)
    unused: dict[Vocabulary, Positions] = {}
    for one in vocabularies:
        gone = key_counts(schema, one, removed)
        counts[one] = counts[one] - gone if one in counts else key_counts(schema, one, remaining)
        if len(positions := np.flatnonzero((gone > 0) & (counts[one] == 0))):
            unused[one] = positions
    output = replace(output, raw_rows=raw_rows._replace(key_counts=counts))
    if not unused:
        return output
    layout = schema.layout(removed)
    members = [_without_coefficients(member, layout, unused) for member in output.members]
    return output.with_members(members, schema=_without_keys(schema, unused))


def _zeroed(values: NDArray[Any], positions: Positions) -> NDArray[Any]:
    result = values.copy()
    result[positions] = 0.0
    return result


def _without_keys(schema: Schema, unused: dict[Vocabulary, Positions]) -> Schema:
    encodings, late_encodings = dict(schema.encodings), dict(schema.late_encodings)
    for (name, is_late), positions in unused.items():
        if is_late:
            late_encodings[name] = late_encodings[name].without(positions)
        else:
            encodings[name] = encodings[name].without(positions)
    return replace(schema, encodings=encodings).with_late_encodings(late_encodings)


def _without_coefficients(
    member: EnsembleMember, layout: Features, unused: dict[Vocabulary, Positions]
) -> EnsembleMember:
    """Set to 0 all that a member's embedding learned about the erased keys."""
    embedding = member.embedding
    _, category_names, vector_names = layout.sources
    if isinstance(embedding, NetworkEmbedding):
        for (name, is_late), positions in unused.items():
            if not is_late:
                embedding = embedding.without_keys(layout, name, positions)
        return member._replace(embedding=embedding)
    if not isinstance(embedding, LearnedEmbedding):
        return member
    encodings, coefficients = map(list, embedding.supervised)
    for (name, is_late), positions in unused.items():
        if is_late:
            continue
        # The trend's parts are the numbers, the one-hot categories, then each vector column.
        if name in category_names:
            category = category_names.index(name)
            encodings[category] = _zeroed(encodings[category], positions)
            part, start = 1, sum(layout.n_levels[:category])
        else:
            part, start = 2 + vector_names.index(name), 0
        coefficients[part] = _zeroed(coefficients[part], start + positions)
    supervised = SupervisedFeatures(encodings, coefficients)
    return member._replace(embedding=embedding._replace(supervised=supervised))
