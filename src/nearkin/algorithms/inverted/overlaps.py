"""Each metric follows from two rows' *sizes*, and an *overlap* that only shared terms add to.

metric     size               overlap             distance
cosine     unused             dot product         1 - overlap
Euclidean  sum of squares     dot product         sqrt(sizes - 2 overlap)
Manhattan  sum of weights     sum of minima       sizes - 2 overlap
Jaccard    number of terms    terms in common     1 - overlap / (sizes - overlap)
"""

import math

from nearkin.algorithms.inverted.postings import PostingLists
from nearkin.algorithms.inverted.terms import COSINE, EUCLIDEAN, JACCARD, MIN_WEIGHT
from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import maximum, minimum


@inlined
def min_overlap(
    postings: PostingLists, distance: float, size: float, margin: float
) -> tuple[float, float]:
    """Give the overlap that a row needs to be within `distance` of a query of `size`.

    It is ``slope * the row's size + intercept``, less a relative `margin` for rounding.
    """
    if postings.kind == COSINE:
        return 0.0, (1.0 - distance) - margin
    if postings.kind == JACCARD:
        share = maximum((1.0 - distance) / (2.0 - minimum(distance, 1.0)) - margin, 0.0)
        return share, share * size
    norm_bound = distance * postings.scale * (1.0 + margin) + MIN_WEIGHT
    half = 0.5 * (1.0 - margin)
    sum_bound = norm_bound * norm_bound if postings.kind == EUCLIDEAN else norm_bound
    return half, half * size - 0.5 * sum_bound


@inlined
def distance_from_overlap(postings: PostingLists, overlap: float, sizes: float) -> float:
    """Give the distance that an overlap suggests, for two rows whose sizes add up to `sizes`."""
    if postings.kind == COSINE:
        return 1.0 - overlap
    if postings.kind == JACCARD:
        return 1.0 - overlap / (sizes - overlap)
    rest = maximum(sizes - 2.0 * overlap, 0.0)
    return (math.sqrt(rest) if postings.kind == EUCLIDEAN else rest) / postings.scale
