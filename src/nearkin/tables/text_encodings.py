"""The encodings of text: TF-IDF, and the embeddings of a sentence encoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks, cached_property
from nearkin.storage.objects import stored
from nearkin.tables.cells import is_missing
from nearkin.tables.encodings import EncodedColumn, Encoding, erased, missing_rows
from nearkin.tables.kinds import IDEOGRAPHS
from nearkin.tables.table import Column

_MAX_TERMS = 100_000  # A model stores coefficients for each term.
_MIN_TEXTS_TO_PRUNE = 1000  # With this many texts, a term that only one of them has is dropped.
_MAX_CACHED_TEXTS = 50_000  # About 150 MB of 768-dimensional embeddings.
_ENCODER_BATCH_SIZE = 256
_MAX_SPECIAL_TOKENS = 4  # That a tokenizer puts around a text.
_MIN_LIBRARY_VERSION = 6  # Earlier ones import any Python file that a model's folder names.
# Part of the model file format: a stored fingerprint is the embedding of this text.
FINGERPRINT_TEXT = "On 3 May, the quick brown fox paid 25 euros for a ticket to Zurich."
_FINGERPRINT_TOLERANCE = 0.03  # Between unit vectors. It allows for 16-bit arithmetic.


# Part of the model file format: stored terms were made by these options, and by `_with_fragments`.
_words_and_pairs = CountVectorizer(
    strip_accents="unicode",
    ngram_range=(1, 2),
    token_pattern=rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]+",
).build_analyzer()
_N_OPENING_WORDS, _PREFIX_LENGTH, _SUFFIX_LENGTH = 3, 5, 3
_FRAGMENT_MARK = "#"  # No word has it.


def _with_fragments(text: str) -> list[str]:
    """Give a text's words and word pairs, and its *fragments*, which help to predict a target.

    Those are the start and the end of each long word, which the forms of a word share, and the
    opening words once more, which often tell what kind of text it is.
    """
    terms: list[str] = _words_and_pairs(text)
    words = terms[: (len(terms) + 1) // 2]  # The n words come before their n - 1 pairs.
    long = [word for word in words if len(word) >= _PREFIX_LENGTH and word.isalpha()]
    return [
        *terms,
        *[f"#^{word}" for word in words[:_N_OPENING_WORDS]],
        *[f"#{word[:_PREFIX_LENGTH]}-" for word in long],
        *[f"#-{word[-_SUFFIX_LENGTH:]}" for word in long],
    ]


def words_by_cell(column: Column) -> list[list[str]]:
    """Give each distinct cell's words, sorted. Word pairs and fragments are left out."""
    by_cell = map(_words_and_pairs, column.cells[0])
    return [sorted({term for term in terms if " " not in term}) for terms in by_cell]


def is_fragment(term: str) -> bool:
    """Tell whether a term is other than a word or a word pair."""
    return term.startswith(_FRAGMENT_MARK)


def _make_vectorizer(has_fragments: bool, **arguments: Any) -> CountVectorizer:
    analyzer = _with_fragments if has_fragments else _words_and_pairs
    return CountVectorizer(analyzer=analyzer, **arguments)


@stored
@dataclass(frozen=True, eq=False)
class TfidfEncoding(Encoding):
    """Sublinear TF-IDF of unigrams and bigrams, normalised to length 1."""

    is_text = True

    terms: list[str]
    idf: Floats
    has_fragments: bool = False  # Whether the terms are those of `_with_fragments`.

    @classmethod
    def fit(cls, column: Column, has_fragments: bool = False) -> "TfidfEncoding":
        """Fit to a training column."""
        texts = column.cells[0]
        vectorizer = _make_vectorizer(has_fragments, binary=True)
        if not any(map(_words_and_pairs, texts)):
            return cls([""], np.ones(1))
        counts = np.asarray(vectorizer.fit_transform(texts).sum(axis=0)).ravel()
        kept = np.argsort(-counts, kind="stable")[:_MAX_TERMS]
        if len(texts) >= _MIN_TEXTS_TO_PRUNE and counts.max() > 1:
            kept = kept[counts[kept] > 1]
        idf = 1 + np.log((1 + len(texts)) / (1 + counts[kept]))
        return cls(vectorizer.get_feature_names_out()[kept].tolist(), idf, has_fragments)

    @cached_property
    def _vectorizer(self) -> CountVectorizer:
        return _make_vectorizer(self.has_fragments, vocabulary=self.terms, dtype=np.float64)

    @cached_property
    def _term_set(self) -> frozenset[str]:
        return frozenset(self.terms)

    @cached_property
    def _is_whole(self) -> NDArray[np.bool_]:
        return np.array([not is_fragment(term) for term in self.terms])

    @property
    def vocabulary(self) -> list[str]:
        return self.terms

    def keys(self, column: Column) -> list[list[str]]:
        return words_by_cell(column)

    def knows(self, key: str) -> bool:
        return key in self._term_set

    def count_keys(self, column: Column) -> NDArray[np.int64]:
        texts, inverse = column.cells
        found = self._vectorizer.transform(texts)[inverse].indices if texts else inverse
        return np.bincount(found, minlength=len(self.terms))

    def without(self, positions: Positions) -> "TfidfEncoding":
        idf = self.idf.copy()
        idf[positions] = 1.0
        return TfidfEncoding(erased(self.terms, positions), idf, self.has_fragments)

    def encode(self, column: Column) -> EncodedColumn:
        texts, inverse = column.cells
        counts = sparse.csr_array(self._vectorizer.transform(texts))
        counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
        if self.has_fragments:  # A text that has only fragments in the vocabulary gets zeros.
            n_whole = np.append(0, np.cumsum(self._is_whole[counts.indices]))[counts.indptr]
            counts.data *= np.repeat(np.diff(n_whole) > 0, np.diff(counts.indptr))
            counts.eliminate_zeros()
        # A cell such as "none" is a text, if the word was learned.
        sizes = zip(texts, np.diff(counts.indptr).tolist(), strict=True)
        missing = missing_rows(column, [not size and is_missing(text) for text, size in sizes])
        return EncodedColumn([], [], [normalize(counts).astype(np.float32)[inverse]], missing)


class _CachingEncoder:
    """A sentence model that caches its vectors, as cross-validation encodes a text in each fold.

    Threads share it without a lock: a cache only gains entries, and a full one is replaced whole.
    """

    def __init__(self, source: str, revision: str | None) -> None:
        try:
            import sentence_transformers as library
        except ImportError as error:
            raise ImportError(
                "A sentence encoder needs the text extra: in a clone, run pip install '.[text]'."
            ) from error
        version = getattr(library, "__version__", None)
        if version and int(version.partition(".")[0]) < _MIN_LIBRARY_VERSION:
            raise ImportError(
                f"sentence-transformers {version} runs code that it finds in a model's folder; "
                "in a clone, run pip install '.[text]' to upgrade it."
            )
        pinned = {"revision": revision} if revision else {}
        self.model = library.SentenceTransformer(source, **pinned)
        self._cache: dict[str, Any] = {}
        self.source = source
        card = None if Path(source).is_dir() else getattr(self.model, "model_card_data", None)
        self.revision = revision or (card and card.base_model_revision)
        self.fingerprint = _unit_vectors(self.model, [FINGERPRINT_TEXT])[0]

    def encode(self, texts: list[str]) -> list[Any]:
        cache = self._cache
        if new := [text for text in texts if text not in cache]:
            if len(cache) + len(new) > _MAX_CACHED_TEXTS:
                self._cache = cache = {text: cache[text] for text in texts if text in cache}
            for block in tracked("Encoding texts", blocks(len(new), _ENCODER_BATCH_SIZE)):
                cache.update(zip(new[block], self.model.encode(new[block]), strict=True))
        return [cache[text] for text in texts]


_last_loaded: _CachingEncoder | None = None


def _loaded(source: str, revision: str | None) -> _CachingEncoder:
    """Load a model, unless it is the one that was loaded last."""
    global _last_loaded
    model = _last_loaded
    if model is None or model.source != source or revision not in (None, model.revision):
        _last_loaded = model = _CachingEncoder(source, revision)
    return model


def _unit_vectors(model: Any, texts: list[str]) -> Floats32:
    return normalize(np.asarray(model.encode(texts), np.float32))


@stored
@dataclass(frozen=True, eq=False)
class SentenceEncoding(Encoding):
    """The embeddings of a sentence encoder, normalised to length 1."""

    is_text = True

    encoder: Any  # A model's name or folder, as given, or an object with an `encode` method.
    folder: str | None = None  # The absolute path, if it was a folder.
    revision: str | None = None  # The commit, if it came from the hub.
    fingerprint: Floats32 | None = None

    @classmethod
    def fit(cls, encoder: Any) -> "SentenceEncoding":
        """Record which model a name or a folder stands for now."""
        if not isinstance(encoder, str):
            return cls(encoder)
        folder = str(Path(encoder).resolve()) if Path(encoder).is_dir() else None
        model = _loaded(folder or encoder, None)
        return cls(encoder, folder, model.revision, model.fingerprint)

    def _source(self) -> str:
        """Give the name on the hub, or else the folder, which may have moved with the work."""
        if self.folder is None:
            return self.encoder
        for path in Path(self.folder), Path(self.encoder):
            if path.is_dir():
                return str(path.resolve())
        places = dict.fromkeys([self.folder, str(Path(self.encoder).resolve())])
        raise FileNotFoundError(
            "The folder of the sentence encoder that the model was fitted with is missing. Copy it "
            f"to {' or '.join(places)}."
        )

    def _model(self) -> Any:
        if not isinstance(self.encoder, str):
            return self.encoder
        model = _loaded(self._source(), self.revision)
        if self.fingerprint is not None and not (
            np.shape(self.fingerprint) == model.fingerprint.shape
            and np.linalg.norm(self.fingerprint - model.fingerprint) <= _FINGERPRINT_TOLERANCE
        ):
            raise ValueError(
                f"The sentence encoder {model.source} has changed since the model was fitted, and "
                "gives other embeddings. Restore it, or fit the model again."
            )
        return model

    def note(self, column: Column) -> str:
        model = self._model()
        model = model.model if isinstance(model, _CachingEncoder) else model
        window = getattr(model, "max_seq_length", None)
        tokenizer: Any = getattr(model, "tokenizer", None)
        if not isinstance(window, int) or not callable(tokenizer):
            return ""
        texts, inverse = column.cells
        # A token has at least one byte, so only these texts can be too long.
        long = [
            at
            for at, text in enumerate(texts)
            if len(text.encode(errors="replace")) + _MAX_SPECIAL_TOKENS > window
        ]
        is_cut = np.zeros(len(texts), bool)
        for block in blocks(len(long), _ENCODER_BATCH_SIZE):
            tokens = tokenizer([texts[at] for at in long[block]], truncation=False, verbose=False)
            is_cut[long[block]] = [len(ids) > window for ids in tokens["input_ids"]]
        if not is_cut.any():
            return ""
        return (
            f"the encoder reads only the first {window:,} tokens, which cuts short "
            f"{is_cut[inverse].sum():,} of {column.n_rows:,} texts"
        )

    def encode(self, column: Column) -> EncodedColumn:
        texts, inverse = column.cells
        # Sorting by length minimises padding. It also fixes the batches, which affect rounding.
        order = sorted(range(len(texts)), key=lambda at: (len(texts[at]), texts[at]))
        vectors = _unit_vectors(self._model(), [texts[at] for at in order])
        missing = missing_rows(column, [not text for text in texts])
        return EncodedColumn([], [], [vectors[np.argsort(order)[inverse]]], missing)
