"""Each metric follows from two sizes, and an *overlap* that only shared terms add to."""

import math

from nearkin.algorithms.inverted.postings import Lists
from nearkin.algorithms.inverted.terms import (
    COSINE,
    EUCLIDEAN,
    JACCARD,
    MIN_WEIGHT,
)
from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import maximum, minimum


@inlined
def needed(lists: Lists, limit: float, size: float, margin: float) -> tuple[float, float]:
    """Give a and b such that a row within `limit` has an overlap of at least a * its size + b."""
    if lists.kind == COSINE:
        return 0.0, (1.0 - limit) - margin
    if lists.kind == JACCARD:
        share = maximum((1.0 - limit) / (2.0 - minimum(limit, 1.0)) - margin, 0.0)
        return share, share * size
    reach = limit * lists.scale * (1.0 + margin) + MIN_WEIGHT
    half = 0.5 * (1.0 - margin)
    return half, half * size - 0.5 * (reach * reach if lists.kind == EUCLIDEAN else reach)


@inlined
def estimate(lists: Lists, overlap: float, sizes: float) -> float:
    """Give the distance that an overlap suggests, for two rows whose sizes add up to `sizes`."""
    if lists.kind == COSINE:
        return 1.0 - overlap
    if lists.kind == JACCARD:
        return 1.0 - overlap / (sizes - overlap)
    rest = maximum(sizes - 2.0 * overlap, 0.0)
    return (math.sqrt(rest) if lists.kind == EUCLIDEAN else rest) / lists.scale
