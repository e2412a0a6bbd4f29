"""Each metric follows from two sizes, and an *overlap* that only shared terms add to."""

import math

from nearkin.algorithms.inverted.postings import PostingLists
from nearkin.algorithms.inverted.terms import COSINE, EUCLIDEAN, JACCARD, MIN_WEIGHT
from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import maximum, minimum


@inlined
def min_overlap(
    postings: PostingLists, limit: float, size: float, margin: float
) -> tuple[float, float]:
    """Give a and b such that a row within `limit` has an overlap of at least a * its size + b."""
    if postings.kind == COSINE:
        return 0.0, (1.0 - limit) - margin
    if postings.kind == JACCARD:
        share = maximum((1.0 - limit) / (2.0 - minimum(limit, 1.0)) - margin, 0.0)
        return share, share * size
    norm_bound = limit * postings.scale * (1.0 + margin) + MIN_WEIGHT
    half = 0.5 * (1.0 - margin)
    return half, half * size - 0.5 * (
        norm_bound * norm_bound if postings.kind == EUCLIDEAN else norm_bound
    )


@inlined
def distance_from_overlap(postings: PostingLists, overlap: float, sizes: float) -> float:
    """Give the distance that an overlap suggests, for two rows whose sizes add up to `sizes`."""
    if postings.kind == COSINE:
        return 1.0 - overlap
    if postings.kind == JACCARD:
        return 1.0 - overlap / (sizes - overlap)
    rest = maximum(sizes - 2.0 * overlap, 0.0)
    return (math.sqrt(rest) if postings.kind == EUCLIDEAN else rest) / postings.scale
