"""Texts are compared as a plain implementation of the documented similarity does."""

import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.joining.similarity import Workspace, compare_texts
from nearkin.joining.texts import read_texts


def trigrams(word):
    return [f" {word} "[at : at + 3] for at in range(len(word))]


def terms(text):
    return [term for word in text.split() for term in [*trigrams(word), tuple(sorted(word))]]


def idf(count, n_rows):
    return 0.3 + math.log((n_rows + 1) / (min(count, n_rows) + 0.5))


def edits(a, b, swaps):
    table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1)).tolist()
    for i, j in np.ndindex(len(a), len(b)):
        ways = [table[i][j + 1] + 1, table[i + 1][j] + 1, table[i][j] + (a[i] != b[j])]
        if swaps and i and j and (a[i], a[i - 1]) == (b[j - 1], b[j]):
            ways.append(table[i - 1][j - 1] + 1)
        table[i + 1][j + 1] = min(ways)
    return table[-1][-1]


def edited_share(a, b):
    longest, count = max(len(a), len(b)), edits(a, b, True)
    if longest > 64 or not (a and b):
        return 1
    return (count - 0.3 * (edits(a, b, False) - count) * (2 * count <= longest)) / longest


def from_edits(share, slope):
    return (1 - slope * share) * (1 - slope * share > 0.35)


def word_similarity(a, b):
    short, long = sorted([a, b], key=len)
    letters = iter(long)
    is_abbreviation = short[0] == long[0] > "9" and all(one in letters for one in short)
    by_edits = from_edits(edited_share(a, b), 1.5) * (len(long) <= len(short) + 3)
    return max(by_edits, 0.6 * is_abbreviation)


@pytest.mark.boundscheck
def test_similarities_equal_those_of_a_plain_implementation():
    rng = np.random.default_rng(0)

    def text():
        lengths = rng.integers(2, 7, rng.choice([1, 2, 3, 13]))
        return " ".join("".join(rng.choice(list("abcé1"), length)) for length in lengths)

    texts = list(dict.fromkeys(["", *(text() for _ in range(60)), "ab" * 32, "ba" * 32, "a" * 70]))
    cells = rng.integers(len(texts), size=(80, 2)).astype(np.int32)
    cells[:3, 0], cells[3:9, 1] = np.arange(-3, 0) + len(texts), 0
    counts = np.bincount(cells.ravel(), minlength=len(texts))
    arrays, _ = read_texts(texts, counts, len(cells), 1)
    firsts, seconds = np.hstack([[[0, 0, 1], [1, 2, 2]], np.sort(rng.integers(80, size=(2, 150)))])
    seconds[3:] = rng.permutation(seconds[3:])
    found = np.zeros((len(firsts), 2, 2), np.float32)
    compare_texts(arrays, cells, np.zeros(2, bool), firsts, seconds, Workspace.of(arrays), found)

    records = [[texts[cell].replace("é", "e") for cell in row] for row in cells]
    word_counts = Counter(word for row in records for cell in row for word in cell.split())
    term_counts = Counter(term for row in records for cell in row for term in set(terms(cell)))

    def one_way(ours, theirs, column):
        if ours[column] == theirs[column]:
            return float(bool(ours[column])), 1
        own_words, other_words = " ".join(ours).split(), " ".join(theirs).split()
        total = weighted = 0
        numbers = [1]
        for word in ours[column].split():
            masses = [(term, idf(term_counts[term], 80) ** 2) for term in trigrams(word)]
            shared = sum(mass for term, mass in masses if term in terms(" ".join(theirs)))
            free = [other for other in theirs[column].split() if other not in own_words]
            best = [shared / sum(mass for _, mass in masses), word in other_words]
            weight = idf(word_counts[word], 80) * len(word) ** 0.5 * (1.5 if "1" in word else 1)
            alike = max(best + [word_similarity(word, other) for other in free])
            numbers += [alike] * word[0].isdigit()
            weighted += weight * alike
            total += weight
        share = edited_share(ours[column].replace(" ", ""), theirs[column].replace(" ", ""))
        result = max(weighted / (total or 1), from_edits(share, 3)) * (0.988 - 0.03 * share)
        return result, min(numbers) if share else 1

    def similarity(ours, theirs, column):
        result, own_number = one_way(ours, theirs, column)
        number = max(own_number, one_way(theirs, ours, column)[1])
        return result * (1 - 0.3 * max(1 - number / 0.7, 0))

    expected = [
        [
            [similarity(records[a], records[b], column) for column in (0, 1)]
            for a, b in [pair, pair[::-1]]
        ]
        for pair in zip(firsts, seconds, strict=True)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def names(rng, count):
    syllables = ["an", "ber", "co", "dor", "el", "fi", "an", "ton"]
    word = lambda: "".join(rng.choice(syllables, rng.integers(1, 4)))  # noqa: E731
    return [" ".join(word() for _ in range(rng.integers(1, 4))) for _ in range(count)]


def distance(first, second):
    data = pd.DataFrame({"name": [first, "something else", "and a third"]})
    found = nk.join(pd.DataFrame({"name": [second]}), data, k=3)
    return found["distance"][found["row"] == 0].item()


def test_a_named_metric_compares_tf_idf_vectors(monkeypatch):
    monkeypatch.setattr("nearkin.joining.texts._BLOCK_CHARACTERS", 200)
    rng = np.random.default_rng(0)
    data = names(rng, 600)
    asked = [*names(rng, 20), *(f"{name}xyz quux" for name in data[:10]), *data[:5]]
    counts = Counter(term for text in data + asked for term in set(terms(text)))
    weights = [
        {
            term: (1 + math.log(n)) * idf(counts[term], 635)
            for term, n in Counter(terms(text)).items()
        }
        for text in data + asked
    ]
    vectors = np.array([[own.get(term, 0) for term in counts] for own in weights])
    expected = cdist(vectors[600:], vectors[:600], "cosine")
    left, right = pd.DataFrame({"name": asked}), pd.DataFrame({"name": data})
    found = nk.join(left, right, k=4, metric="cosine")
    np.testing.assert_allclose(found["distance"], np.sort(expected)[:, :4].ravel(), atol=1e-6)
    np.testing.assert_allclose(found["distance"], expected[found["query"], found["row"]], atol=1e-6)


@pytest.mark.parametrize(
    ("first", "second"),
    [("Ann Lee", "  ann   LEE"), ("Straße", "STRASSE"), ("Sa\u0303o Paulo", "São\u00a0Paulo")],
)
def test_case_and_spacing_do_not_count(first, second):
    assert distance(first, second) == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("O'Hare Intl.", "ohare intl"),
        ("Smith, John", "John Smith"),
        ("I.B.M.", "IBM"),
        ("La Guardia", "LaGuardia"),
        ("TH-42PZ80U", "TH42PZ80U"),
        ("one\0two\nthree", "three two one"),
    ],
)
def test_punctuation_and_word_order_hardly_count(first, second):
    assert 0.01 <= distance(first, second) < 0.05


@pytest.mark.parametrize(
    "pair", [("Søren", "Soren"), ("Łódź", "Lodz"), ("Đoković", "Dokovic"), ("Ærø", "Aero")]
)
def test_marked_letters_are_as_near_as_accented_ones(pair):
    assert distance(*pair) == distance(*pair[::-1]) == distance("Müller", "Muller") < 0.02


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        ["C", "C.", "C!", "C?", "C:", "c#", "C#"],
        ["James Scott", "Scott James"],
        ["Flat 14, 2 Mill Rd", "Flat 2, 14 Mill Rd"],
        ["apple", "APPLE", "Apple"],
    ],
)
def test_an_identical_text_wins(texts, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("nearkin.joining.candidates._MAX_ALL_PAIRS", 0)
        monkeypatch.setattr("nearkin.joining.candidates._MAX_CANDIDATES", 1)
    table = pd.DataFrame({"name": [*texts, "something else"]})
    for one_to_one in False, True:
        found = nk.join(table[::-1], table, one_to_one=one_to_one)
        assert found["row"].tolist() == list(range(len(table)))[::-1]
        assert not found["distance"].any()


@pytest.mark.parametrize("max_all_pairs", [0, 10**6])
def test_short_names_survive_swapped_letters(max_all_pairs, monkeypatch):
    monkeypatch.setattr("nearkin.joining.candidates._MAX_ALL_PAIRS", max_all_pairs)
    given = [
        "john",
        "joan",
        "jon",
        "jo",
        "amy",
        "may",
        "mia",
        "liam",
        "lima",
        "noah",
        "nora",
        "ian",
    ]
    asked = pd.DataFrame({"name": ["jhon", "jaon", "aym", "laim", "naoh", "nroa", "ina"]})
    found = nk.join(asked, pd.DataFrame({"name": given}))
    assert found["name_right"].tolist() == ["john", "joan", "amy", "liam", "noah", "nora", "ian"]


@pytest.mark.parametrize("metric", [None, "cosine"])
def test_a_text_with_nothing_in_common_has_no_match(metric):
    airports = pd.DataFrame({"name": ["Albany Intl", "John F Kennedy Intl", "La Guardia"]})
    found = nk.join(pd.DataFrame({"name": ["Heathrow", "Guardia"]}), airports, k=3, metric=metric)
    assert found["row"].tolist() == [pd.NA, 2]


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
    assert nk.join(pd.DataFrame({"name": ["Acne"]}), data, k=3)["row"].tolist() == [2]
    assert nk.join(data)["row"].isna().all()
    assert nk.join(data, data[:2], on="name")["row"].isna().all()
