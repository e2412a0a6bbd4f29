"""Names and longer texts are matched as a plain implementation of the documented distance does."""

import math
import tracemalloc
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.joining.texts import TextVectorizer
from nearkin.tables.conversion import as_column


def words(text):
    text = "".join(" " if unicodedata.category(one)[0] == "P" else one for one in text.lower())
    return sorted(text.split())


def trigrams(text):
    padded = [f" {word} " for word in words(text)]
    return Counter(word[at : at + 3] for word in padded for at in range(len(word) - 2))


def vectors(texts, data, p):
    """Give TF-IDF vectors as dicts, for texts whose words are all longer than one letter."""
    frequencies = Counter(term for text in set(data) for term in trigrams(text))
    for text in texts:
        powers = {
            term: (count**p if frequencies[term] else count)
            * (1 + math.log((1 + len(set(data))) / (1 + frequencies[term]))) ** p
            for term, count in trigrams(text).items()
        }
        shares = {term: 0.99 * power / sum(powers.values()) for term, power in powers.items()}
        shares[tuple(words(text))] = 0.01
        yield {term: share ** (1 / p) for term, share in shares.items()}


def names(rng, count):
    syllables = ["an", "ber", "co", "dor", "el", "fi", "an", "ton"]
    word = lambda: "".join(rng.choice(syllables, rng.integers(1, 4)))  # noqa: E731
    return [
        rng.choice([" ", "-", ", "]).join(word().title() for _ in range(rng.integers(1, 4)))
        for _ in range(count)
    ]


def distance(first, second):
    data = pd.DataFrame({"name": [first, "something else", "and a third"]})
    found = nk.join(pd.DataFrame({"name": [second]}), data, k=3)
    return found["distance"][found["row"] == 0].item()


def test_names_are_at_the_cosine_distance_of_their_trigrams(monkeypatch):
    monkeypatch.setattr("nearkin.joining.texts._BLOCK_CHARACTERS", 200)
    rng = np.random.default_rng(0)
    data = names(rng, 600)
    asked = [*names(rng, 20), *(f"{name}xyz Quux" for name in data[:10]), *data[:5]]
    rows = list(vectors(data, data, 2))
    expected = np.array(
        [
            [1 - sum(weight * query.get(term, 0) for term, weight in row.items()) for row in rows]
            for query in vectors(asked, data, 2)
        ]
    )
    found = nk.join(pd.DataFrame({"name": asked}), pd.DataFrame({"name": data}), k=4)
    np.testing.assert_allclose(found["distance"], np.sort(expected)[:, :4].ravel(), atol=1e-12)
    np.testing.assert_allclose(
        found["distance"], expected[found["query"], found["row"]], atol=1e-12
    )


def test_vectorizing_takes_little_more_memory_than_two_copies_of_the_result(monkeypatch):
    monkeypatch.setattr("nearkin.joining.texts._BLOCK_CHARACTERS", 1 << 13)
    letters = np.random.default_rng(0).integers(ord("a"), ord("k"), (20_000, 14), np.uint8)
    column = as_column(letters.view("S14")[:, 0].astype(str), "name")
    assert len(column.cells[0]) == 20_000
    tracemalloc.start()
    try:
        vectors = TextVectorizer(column, p=2).fitted_vectors
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * 12 * vectors.nnz  # A float64 and an int32 for each value.


def test_mixed_columns_are_at_gowers_distance_without_the_querys_gaps():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "name": names(rng, 230),
            "age": rng.uniform(20, 70, 230),
            "team": rng.choice(["red", "green"], 230),
        }
    ).mask(rng.random((230, 3)) < 0.15)
    table = table[table.notna().any(axis=1)]
    data, asked = table[:200], pd.concat([table[200:], table[:10]], ignore_index=True)
    asked.loc[0] = ["Zed Anton", 99.0, "blue"]
    texts = table["name"].dropna().tolist() + ["Zed Anton"]  # noqa: RUF005
    vector = dict(zip(texts, vectors(texts, data["name"].fillna("").tolist(), 1), strict=True))
    span = data["age"].max() - data["age"].min()
    differences = [
        lambda a, b: 1 - sum(min(w, vector[b].get(term, 0)) for term, w in vector[a].items()),
        lambda a, b: abs(a - b) / span,
        lambda a, b: a != b,
    ]

    def gower(query, row):
        cells = zip(differences, query, row, strict=True)
        return np.mean([1 if pd.isna(b) else f(a, b) for f, a, b in cells if not pd.isna(a)])

    expected = np.array([[gower(query, row) for row in data.values] for query in asked.values])
    found = nk.join(asked, data, k=3)
    np.testing.assert_allclose(found["distance"], np.sort(expected)[:, :3].ravel(), atol=1e-11)
    np.testing.assert_allclose(
        found["distance"], expected[found["query"], found["row"]], atol=1e-11
    )
    assert found["distance"][-30::3].tolist() == [0] * 10


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("O'Hare Intl.", "  ohare   INTL"),
        ("Smith, John", "John Smith"),
        ("I.B.M.", "IBM"),
        ("Straße", "STRASSE"),
        ("Sa\u0303o Paulo", "São-Paulo"),
        ("one\0two\nthree", "three\u00a0two one"),
    ],
)
def test_case_spacing_punctuation_and_word_order_do_not_count(first, second):
    assert distance(first, second) == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Walla Walla", "Walla"),
        ("abcd xbcy", "abcy xbcd"),  # They have the same trigrams.
        ("São Paulo", "Sao Paulo"),
        ("Acme", "Acme Zzz"),
        ("C++ Primer", "C Primer"),
        ("Terminal 1", "Terminal 2"),
        ("area in m²", "area in m2"),
        ("上海", "海上"),
        ("北京市", "北京"),
        ("किताब घर", "कताब घर"),
        ("party 🎉", "party 🎈"),
        ("word " * 500 + "this", "word " * 500 + "that"),
    ],
)
def test_any_other_difference_is_near_and_never_at_zero(first, second):
    assert 0.0099 < distance(first, second) < 0.75
    assert distance(second, first) > 0.0099


def test_a_word_that_occurs_once_in_many_long_texts_counts():
    filler = "the quick brown fox jumps over the lazy dog and runs far away into the forest " * 2
    data = pd.DataFrame({"review": [f"{filler} item{row}x" for row in range(1200)]})
    found = nk.join(pd.DataFrame({"review": ["What about ITEM777X?"]}), data)
    assert found["row"].tolist() == [777]
    assert nk.join(data)["distance"].min() > 0.01


@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_repeated_single_words_are_names_too(dtype):
    data = pd.DataFrame({"city": ["Stockholm", "Copenhagen", "Helsinki"] * 200}, dtype=dtype)
    found = nk.join(pd.DataFrame({"City": ["Helsinky", "Kopenhagen", None, " - "]}), data)
    assert found["row"].tolist() == [2, 1, pd.NA, pd.NA]


def test_an_empty_text_is_never_a_match():
    data = pd.DataFrame({"name": [None, "", "Acme", "?"]})
    assert nk.join(pd.DataFrame({"name": ["Zenith"]}), data, k=3)["row"].tolist() == [2]
    assert nk.join(data)["row"].isna().all()
    assert nk.join(data, data[:2], on="name")["row"].isna().all()
