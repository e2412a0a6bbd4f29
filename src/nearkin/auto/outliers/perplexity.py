"""Reading a text as one number: how unusual its words are for its column.

TF-IDF does not serve here. Short texts are all about equally far apart under it, and it leaves out
the very words that make a text odd.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored
from nearkin.tables.encodings import EncodedColumn, Encoding, imputed, present_median
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, FeatureRows, Table
from nearkin.tables.text_encodings import words_by_cell


def _log_perplexities(all_words: list[list[str]], log_counts: Mapping[str, float]) -> Floats:
    """Give minus the mean log count of each text's words, or NaN if it has no word."""
    means = [
        sum(log_counts.get(word, 0.0) for word in words) / len(words) if words else math.nan
        for words in all_words
    ]
    return -np.array(means)


@stored
@dataclass(frozen=True, eq=False)
class PerplexityEncoding(Encoding):
    """The log of a text's perplexity under the unigram model of its column, up to a constant.

    The perplexity itself is so skewed that many short texts of a clean column would be outliers.
    """

    log_counts: Mapping[str, float]  # Of the rows that have each word, if several do.
    fill: float
    has_missing_indicator: bool

    @classmethod
    def fit(cls, column: Column) -> "PerplexityEncoding":
        """Fit to a training column."""
        all_words = words_by_cell(column)
        counts: Counter[str] = Counter()
        n_copies = np.bincount(column.cells[1], minlength=len(all_words)).tolist()
        for words, n_rows in zip(all_words, n_copies, strict=True):
            counts.update(dict.fromkeys(words, n_rows))
        log_counts = {word: math.log(count) for word, count in counts.items() if count > 1}
        values = _log_perplexities(all_words, log_counts)[column.cells[1]]
        return cls(log_counts, present_median(values), bool(np.isnan(values).any()))

    def encode(self, column: Column) -> EncodedColumn:
        values = _log_perplexities(words_by_cell(column), self.log_counts)[column.cells[1]]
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
