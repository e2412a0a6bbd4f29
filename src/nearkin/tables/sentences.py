"""Text as the embeddings of a sentence encoder."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks
from nearkin.storage.objects import stored
from nearkin.tables.encoded_column import EncodedColumn
from nearkin.tables.table import Column

_MAX_CACHED_TEXTS = 50_000
_ENCODER_BATCH_SIZE = 256


class _CachingEncoder:
    """A sentence model that caches its vectors, as cross-validation encodes a text in each fold."""

    def __init__(self, name: str) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise ImportError(
                "A sentence encoder needs the text extra: in a clone, run pip install '.[text]'."
            ) from error
        self._model = SentenceTransformer(name)
        self._cache: dict[str, Any] = {}

    def encode(self, texts: list[str]) -> list[Any]:
        cache = self._cache
        if new := [text for text in texts if text not in cache]:
            if len(cache) + len(new) > _MAX_CACHED_TEXTS:
                self._cache = cache = {text: cache[text] for text in texts if text in cache}
            for block in tracked("Encoding texts", blocks(len(new), _ENCODER_BATCH_SIZE)):
                cache.update(zip(new[block], self._model.encode(new[block]), strict=True))
        return [cache[text] for text in texts]


_named_encoder = lru_cache(maxsize=1)(_CachingEncoder)


@stored
@dataclass(frozen=True, eq=False)
class SentenceEncoding:
    """The embeddings of a sentence encoder, normalised to length 1."""

    encoder: Any  # A model's name or folder, or an object with an `encode` method.

    def encode(self, column: Column) -> EncodedColumn:
        """Encode a column."""
        texts, inverse = column.cells
        model = _named_encoder(self.encoder) if isinstance(self.encoder, str) else self.encoder
        # Sorting by length minimises padding. It also fixes the batches, which affect rounding.
        order = sorted(range(len(texts)), key=lambda at: (len(texts[at]), texts[at]))
        vectors = normalize(np.asarray(model.encode([texts[at] for at in order]), np.float32))
        return EncodedColumn([], [], [vectors[np.argsort(order)[inverse]]])
