"""Reading a text as one number: how unusual its words are for its column.

TF-IDF does not serve here. Short texts are all about equally far apart under it, and it leaves out
the very words that make a text odd.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored
from nearkin.tables.encodings import EncodedColumn, Encoding, imputed, present_median
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, FeatureRows, Table
from nearkin.tables.text_encodings import TfidfEncoding


def _words(column: Column) -> list[list[str]]:
    """Give the words of each distinct cell."""
    return TfidfEncoding([""], np.ones(1)).keys(column)


def _perplexities(all_words: list[list[str]], log_counts: Mapping[str, float]) -> Floats:
    """Give 1 over the geometric mean of each text's word counts, or NaN if it has no word."""
    means = [
        sum(log_counts.get(word, 0.0) for word in words) / len(words) if words else math.nan
        for words in all_words
    ]
    return np.exp(-np.array(means))


@stored
@dataclass(frozen=True, eq=False)
class PerplexityEncoding(Encoding):
    """A text's perplexity under the unigram model of its column, up to a constant factor."""

    log_counts: Mapping[str, float]  # Of the distinct texts that have each word, if several do.
    fill: float
    has_missing_indicator: bool

    @classmethod
    def fit(cls, column: Column) -> "PerplexityEncoding":
        """Fit to a training column."""
        all_words = _words(column)
        counts = Counter(chain.from_iterable(all_words))
        log_counts = {word: math.log(count) for word, count in counts.items() if count > 1}
        values = _perplexities(all_words, log_counts)[column.cells[1]]
        return cls(log_counts, present_median(values), bool(np.isnan(values).any()))

    def encode(self, column: Column) -> EncodedColumn:
        values = _perplexities(_words(column), self.log_counts)[column.cells[1]]
        return imputed([values], [self.fill], self.has_missing_indicator)


def schema_with_perplexities(rows: FeatureRows, kinds: Mapping[Any, str] | None) -> Schema:
    """Fit a schema as `Schema.of` does, but with a `PerplexityEncoding` for each text."""
    if not isinstance(rows, Table):
        return Schema.of(rows, kinds)
    types = infer_column_types(rows, kinds)
    texts = [name for name, (kind, _) in types.items() if kind == "text"]
    others = {name: "ignore" if name in texts else kind for name, (kind, _) in types.items()}
    schema = Schema.of(rows, others)
    encodings = {name: PerplexityEncoding.fit(rows.column(name)) for name in texts}
    return replace(schema, column_types=types, encodings=schema.encodings | encodings)
