"""Learning embeddings that make no use of one column, as those for new groups must not."""

import numpy as np

from nearkin.auto.metric.embedding import Embedding, LearnedEmbedding
from nearkin.auto.metric.learn import Candidate
from nearkin.tables.schema import Features


def with_constant_column(features: Features, column: str) -> Features:
    """Give a column the same value in every row. A number then gets no basis functions."""
    number_names, category_names, _ = features.sources
    is_number = np.array([name == column for name in number_names], bool)
    is_category = np.array([name == column for name in category_names], bool)
    return features._replace(
        numbers=np.where(is_number, 0.0, features.numbers),
        codes=np.where(is_category, np.int32(0), features.codes),
    )


def without_levels(candidate: Candidate, features: Features, column: str) -> Candidate:
    """Take an unused column's levels out of the distance; they kept their initial weights."""
    is_kept = np.array([name != column for name in features.sources[1]], bool)

    def cleared(embedding: Embedding) -> Embedding:
        if not isinstance(embedding, LearnedEmbedding):
            return embedding
        weights = embedding.weights._replace(
            mismatches=embedding.weights.mismatches * is_kept,
            supervised=embedding.weights.supervised * np.append(is_kept, True),
        )
        numbers, levels, *vectors = embedding.supervised.ridge_coefficients
        levels = levels * np.repeat(is_kept, features.n_levels)[:, None]
        supervised = embedding.supervised._replace(ridge_coefficients=[numbers, levels, *vectors])
        return embedding._replace(weights=weights, supervised=supervised)

    return Candidate(list(map(cleared, candidate.by_fold)), cleared(candidate.final))
