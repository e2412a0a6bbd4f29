"""Erasing the levels and terms that no row has any more, and what was learned of each.

An erased key keeps its position, so the rows that remain keep their coordinates.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin.auto.ensemble import EnsembleMember
from nearkin.auto.metric.embedding import LearnedEmbedding
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.metric.supervised import SupervisedFeatures
from nearkin.auto.output import Ensemble
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.tables.encodings import (
    CategoryEncoding,
    Encoding,
    SentenceEncoding,
    TfidfEncoding,
    erased,
)
from nearkin.tables.late_encoding import cell_keys
from nearkin.tables.schema import Features, Schema

# A column's name, and whether its late keys are meant rather than those of `fit`.
Vocabulary = tuple[str, bool]


def _vocabularies(schema: Schema) -> list[Vocabulary]:
    fitted = [
        (name, False)
        for name, encoding in schema.encodings.items()
        if isinstance(encoding, CategoryEncoding | TfidfEncoding)
    ]
    return fitted + [(name, True) for name in schema.late_encodings]


def key_counts(schema: Schema, vocabulary: Vocabulary, rows: Any) -> NDArray[np.int64]:
    """Count the rows that have each key of a vocabulary."""
    name, is_late = vocabulary
    column, encoding = rows.column(name), schema.encodings.get(name)
    if is_late:
        late = schema.late_encodings[name]
        found = late.indicators(cell_keys(column, encoding), column.cells[1]).indices
        return np.bincount(found, minlength=len(late.keys))[: len(late.keys)]
    if isinstance(encoding, CategoryEncoding):
        ((codes, n_levels),) = encoding.encode(column).codes
        return np.bincount(codes[codes >= 0], minlength=n_levels)
    assert isinstance(encoding, TfidfEncoding)
    found = encoding.encode(column).vectors[0].indices if column.n_rows else np.empty(0, np.intp)
    return np.bincount(found, minlength=len(encoding.terms))


def with_counted_rows(raw_rows: RawRows, schema: Schema, added: Any) -> RawRows:
    """Bring the cached counts up to date with rows that were just added."""
    if raw_rows.key_counts is None:
        return raw_rows
    counts = {one: old + key_counts(schema, one, added) for one, old in raw_rows.key_counts.items()}
    return raw_rows._replace(key_counts=counts)


def without_unused_keys(ensemble: Ensemble, removed: Any) -> Ensemble:
    """Erase the keys that only the rows just `removed` had. The others are read once, at first."""
    schema, raw_rows = ensemble.schema, ensemble.raw_rows
    counts = dict(raw_rows.key_counts or {})
    vocabularies = _vocabularies(schema)
    remaining = raw_rows.rows(schema) if len(counts) < len(vocabularies) else None
    unused: dict[Vocabulary, Positions] = {}
    for one in vocabularies:
        gone = key_counts(schema, one, removed)
        counts[one] = counts[one] - gone if one in counts else key_counts(schema, one, remaining)
        if len(positions := np.flatnonzero((gone > 0) & (counts[one] == 0))):
            unused[one] = positions
    ensemble = replace(ensemble, raw_rows=raw_rows._replace(key_counts=counts))
    if not unused:
        return ensemble
    layout = layout_of(schema, removed)
    members = [_without_coefficients(member, layout, schema, unused) for member in ensemble.members]
    return replace(ensemble, schema=_without_keys(schema, unused), members=members)


def layout_of(schema: Schema, rows: Any) -> Features:
    """Give features that show where each column is among them, without a sentence encoder."""
    no_terms = TfidfEncoding([""], np.ones(1))
    encodings: dict[str, Encoding] = {
        name: no_terms if isinstance(encoding, SentenceEncoding) else encoding
        for name, encoding in schema.encodings.items()
    }
    return replace(schema, encodings=encodings).encode(rows.take([0]))


def _overwritten(values: NDArray[Any], positions: Positions, fill: float = 0.0) -> NDArray[Any]:
    result = values.copy()
    result[positions] = fill
    return result


def _without_keys(schema: Schema, unused: dict[Vocabulary, Positions]) -> Schema:
    encodings, late_encodings = dict(schema.encodings), dict(schema.late_encodings)
    for (name, is_late), positions in unused.items():
        encoding = encodings.get(name)
        if is_late:
            late = late_encodings[name]
            offsets = _overwritten(late.offsets, positions)
            late_encodings[name] = replace(late, keys=erased(late.keys, positions), offsets=offsets)
        elif isinstance(encoding, CategoryEncoding):
            encodings[name] = replace(encoding, levels=erased(encoding.levels, positions))
        elif isinstance(encoding, TfidfEncoding):
            idf = _overwritten(encoding.idf, positions, 1.0)
            encodings[name] = TfidfEncoding(erased(encoding.terms, positions), idf)
    return replace(schema, encodings=encodings).with_late_encodings(late_encodings)


def _without_coefficients(
    member: EnsembleMember, layout: Features, schema: Schema, unused: dict[Vocabulary, Positions]
) -> EnsembleMember:
    """Zero the target encodings, the trend's coefficients and the channels of erased keys."""
    embedding = member.embedding
    _, category_names, vector_names = layout.sources
    if isinstance(embedding, NetworkEmbedding):
        for (name, is_late), positions in unused.items():
            if not is_late and isinstance(schema.encodings[name], CategoryEncoding):
                embedding = embedding.without_levels(category_names.index(name), positions)
        return member._replace(embedding=embedding)
    if not isinstance(embedding, LearnedEmbedding):
        return member
    encodings, coefficients = map(list, embedding.supervised)
    for (name, is_late), positions in unused.items():
        if is_late:
            continue
        # The trend's parts are the numbers, the one-hot categories, then each vector column.
        if isinstance(schema.encodings[name], CategoryEncoding):
            category = category_names.index(name)
            encodings[category] = _overwritten(encodings[category], positions)
            part, start = 1, sum(layout.n_levels[:category])
        else:
            part, start = 2 + vector_names.index(name), 0
        coefficients[part] = _overwritten(coefficients[part], start + positions)
    supervised = SupervisedFeatures(encodings, coefficients)
    return member._replace(embedding=embedding._replace(supervised=supervised))
