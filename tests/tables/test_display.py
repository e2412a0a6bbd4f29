"""Shortened labels still tell their classes apart."""

from itertools import product

import numpy as np

from nearkin.tables.display import format_distinctly


def test_labels_keep_each_word_that_tells_them_apart():
    parts = ["Men's", "Women's"], ["Bags and Accessories", "Belts and Braces"], ["Leather", "Linen"]
    labels = [f"{who} Clothing > {what} > {how} goods" for who, what, how in product(*parts)]
    expected = [f"{who}...{what.split()[0]}...{how}..." for who, what, how in product(*parts)]
    assert format_distinctly(labels, 20) == expected


def test_different_texts_stay_different_and_are_never_numbered():
    rng = np.random.default_rng(0)
    words = ["a" * 30, "ab", "a", " ", " > ", "b" * 14 + " ", "..."]
    for _ in range(200):
        texts = list({"".join(rng.choice(words, rng.integers(1, 7))) for _ in range(12)})
        names = format_distinctly(texts, 20)
        assert len(set(names)) == len(texts)
        assert not any("(" in name for name in names)


def test_a_difference_at_the_end_of_the_width_is_shown_whole():
    links = [f"https://www.example.com/homedetails/{number}-Main-St" for number in (2527, 1942)]
    first, second = format_distinctly(links)
    assert "2527" in first and "1942" in second
