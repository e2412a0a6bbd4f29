"""Ordering the columns by their content, so that their order in the table decides nothing.

The order of the features decides the rows' hashes and so the folds, the random draws of metric
learning, and the rounding of every sum.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin._utils.hashes import content_hashes, mix_bits
from nearkin.tables.schema import Features, Schema


def in_content_order(
    schema: Schema, features: Features, targets: Floats
) -> tuple[Schema, Features]:
    """Sort a schema's encodings, and the features that it gave, by a hash of each column.

    Each cell is hashed with the rank of its target, which tells apart columns of the same values.
    """
    if len(schema.encodings) < 2:
        return schema, features
    of_targets = content_hashes(np.unique(targets, return_inverse=True)[1][:, None], seed=1)
    matrices: Any = features.numbers.T[:, :, None], features.codes.T[:, :, None], features.vectors
    keys: dict[str, list[int]] = defaultdict(list)
    for names, of_kind in zip(features.sources, matrices, strict=True):
        for name, matrix in zip(names, of_kind, strict=True):
            keys[name].append(int(mix_bits(content_hashes(matrix) + of_targets).sum()))
    ordered = sorted(schema.encodings, key=lambda name: (keys[name], name))
    places = {name: place for place, name in enumerate(ordered)}
    numbers, codes, vectors = (
        sorted(range(len(names)), key=[places[name] for name in names].__getitem__)
        for names in features.sources
    )
    features = features._replace(
        numbers=features.numbers.T[numbers].T,
        codes=features.codes.T[codes].T,
        vectors=[features.vectors[at] for at in vectors],
        n_levels=[features.n_levels[at] for at in codes],
        sources=tuple(sorted(names, key=places.__getitem__) for names in features.sources),
    )
    return replace(schema, encodings={name: schema.encodings[name] for name in ordered}), features
