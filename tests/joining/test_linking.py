"""The evidence distance, and `max_distance="auto"`, on records that are made here."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.joining import candidates

SYLLABLES = [first + vowel for first in "bdfgklmnprstv" for vowel in "aeiou"]


def words(rng, count, n_distinct):
    pool = ["".join(rng.choice(SYLLABLES, rng.integers(3, 5))) for _ in range(n_distinct)]
    return rng.choice(pool, count)


def people(count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "given": words(rng, count, 100),
            "surname": words(rng, count, 300),
            "street": words(rng, count, 300),
            "state": rng.choice(["nsw", "vic", "qld"], count),
            "born": (np.datetime64("1950-01-01") + rng.integers(20_000, size=count)).astype(str),
            "zip": rng.integers(1000, 1100, count),
        }
    )


def mistyped(table, seed=1):
    rng = np.random.default_rng(seed)

    def typo(text):
        at = rng.integers(len(text))
        return text[:at] + "x" + text[at + 1 :] if rng.random() < 0.4 else text

    names = [name for name in ["given", "surname", "street"] if name in table]
    return table.assign(**{name: table[name].map(typo) for name in names})


def f1(found, matches):
    return 2 * len(found & matches) / (len(found) + len(matches))


def pairs(found):
    found = found.dropna(subset="row")
    return set(zip(found["query"], found["row"], strict=True))


def test_a_rare_value_counts_for_more_than_a_common_one():
    right = people(200)[["given", "surname"]]
    right.loc[:80, "given"] = right.loc[100:180, "surname"] = "common"
    right.loc[0], right.loc[90] = ["smith", "qqq"], ["www", "zyzzy"]
    right.loc[1:60, "given"] = "smith"
    found = nk.join(pd.DataFrame({"given": ["smith"], "surname": ["zyzzy"]}), right, k=200)
    distances = found.set_index("row")["distance"]
    assert distances[90] < distances[0] - 0.2


@pytest.mark.parametrize("kept", [["state"], ["surname", "state"], ["zip"]])
def test_a_thin_record_is_never_a_close_match(kept):
    table = people(900)
    thin = table[600:][kept].reindex(columns=table.columns)
    assert nk.join(thin, table[:600])["distance"].min() > 0.35
    # Nor are two thin records that agree.
    found = nk.join(pd.concat([table[:300], thin]))
    assert found["distance"][300:].min() > 0.35


def test_a_blank_is_between_agreement_and_a_mismatch():
    right = people(50)
    right.loc[1] = right.loc[2] = right.loc[0]
    right.loc[0, "street"], right.loc[1, "street"] = "qqq", None
    found = nk.join(right[2:3], right, k=3)
    assert found["row"].tolist() == [2, 1, 0]
    assert 0 == found["distance"][0] < found["distance"][1] < found["distance"][2]


@pytest.mark.parametrize(
    ("title", "other"),
    [
        ("Sony Bravia 40 inch LCD TV", "Sony Bravia 46 inch LCD TV"),
        ("Blue Mug", "Blue Mugs"),
        ("Monopoly", "Monopoly Junior"),
    ],
)
def test_an_identical_title_without_a_price_wins(title, other):
    right = pd.DataFrame({"title": [other, title, "Garden Hose"], "price": [499.0, None, 20]})
    left = pd.DataFrame({"title": [title], "price": [499.0]})
    assert nk.join(left, right)["row"].tolist() == [1]


@pytest.mark.boundscheck
def test_a_value_in_the_wrong_column_counts():
    right = people(300)
    left = right[:40].rename(columns={"given": "surname", "surname": "given"})
    found = nk.join(left[["given", "surname"]], right)
    assert found["given"].tolist() == found["surname_right"].tolist()
    assert found["distance"].max() < 0.1
    moved = right[:40].assign(given=right["given"] + " " + right["surname"], surname=None)
    assert nk.join(moved, right)["distance"].max() < 0.1


def test_a_column_that_matches_never_share_loses_its_weight():
    right = people(400)
    left = mistyped(right[:200]).assign(street=people(200, seed=2)["street"])
    learned = nk.join(left, right)
    assert learned["row"].tolist() == list(range(200))
    assert learned["distance"].mean() < nk.join(left[:5], right)["distance"].mean() - 0.05


def test_columns_that_go_together_do_not_link_strangers_where_few_rows_match():
    table = people(2000)
    table = table.assign(town=words(np.random.default_rng(6), 100, 100)[table["zip"] - 1000])
    table["county"] = table["town"].str[::-1]
    found = nk.join(mistyped(table[980:]), table[:1000], max_distance="auto")
    assert f1(pairs(found), {(at, 980 + at) for at in range(20)}) > 0.9


def addresses(count, n_streets):
    """Few towns, so that many rows differ in one part alone."""
    rng = np.random.default_rng(7)
    towns = rng.integers(8, size=count)
    table = {
        "house_number": rng.integers(1, 90, count),
        "street": words(rng, count, n_streets),
        "town": words(rng, 8, 500)[towns],
        "zip": 10_000 + 9973 * towns,
    }
    return pd.DataFrame(table).drop_duplicates(ignore_index=True)


def test_other_houses_of_a_street_are_no_duplicates():
    table = addresses(500, 60)
    table = pd.concat([table, mistyped(table[:50])], ignore_index=True)
    lines = table.astype(str).agg(" ".join, axis=1).rename("address")
    found = pairs(nk.join(lines, max_distance="auto").query("query < row"))
    assert f1(found, {(at, len(table) - 50 + at) for at in range(50)}) > 0.9


def test_rows_that_share_one_part_of_an_address_are_no_duplicates():
    rng, shares = np.random.default_rng(7), 1 / np.arange(3, 43)
    towns = rng.choice(40, 1000, p=shares / shares.sum())  # A few large ones, and many small.
    parts = {
        "house_number": rng.integers(1, 200, 1000),
        "street": words(rng, 1000, 150),
        "town": words(rng, 40, 500)[towns],
        "zip": 10_000 + 973 * towns,
    }
    table = pd.DataFrame(parts).drop_duplicates(ignore_index=True)
    table = pd.concat([table, mistyped(table[:10])], ignore_index=True)
    found = nk.join(table, max_distance="auto").dropna(subset="row")
    n_shared = sum(found[name] == found[f"{name}_right"] for name in table)
    assert len(found) >= 20
    assert n_shared.min() >= 2


@pytest.mark.parametrize("name", ["house_number", "StreetNo", "nr", "flat"])
def test_a_house_number_is_no_quantity(name):
    right = addresses(100, 150).rename(columns={"house_number": name})
    right.loc[1] = right.loc[0]
    right.loc[:1, name] = [87, 31]
    found = nk.join(right[:1].assign(**{name: 30}), right, k=20).set_index("row")["distance"]
    assert found[0] > 0.2
    assert found[1] == pytest.approx(found[0], abs=0.06)


@pytest.mark.parametrize("levels", [["XS", "XL"], ["XL"], ["XL", "XL"]])
def test_a_lone_ordered_category_matches_the_nearest_level(levels):
    sizes = pd.CategoricalDtype(["XS", "S", "M", "L", "XL"], ordered=True)
    left, right = (pd.Series(one, dtype=sizes, name="size") for one in (["L"], levels))
    assert nk.join(left, right)["size_right"].tolist() == ["XL"]


def test_stray_cells_beside_text_are_no_error():
    right = people(60).assign(price=[f"{one}.5" for one in range(60)])
    left = right.copy()
    left.loc[3, "price"], right.loc[4, "price"] = "on request", "12 gbp"
    left.loc[5, "born"] = "1990-13-45"
    left["zip"] = "0" + left["zip"].astype(str)
    found = nk.join(left, right)
    assert (found["row"].tolist(), found["distance"][0]) == (list(range(60)), 0)


@pytest.mark.parametrize("same", [None, "state"])
@pytest.mark.parametrize("is_self_join", [False, True])
def test_candidates_find_what_measuring_every_pair_finds(same, is_self_join, monkeypatch):
    rng = np.random.default_rng(3)
    right = people(300).assign(lat=rng.uniform(50, 60, 300), lon=rng.uniform(0, 9, 300))
    right["scores"] = list(rng.normal(size=(300, 5)))
    left = mistyped(right[:100]).assign(lat=right["lat"][:100] + 0.001)
    tables = [pd.concat([left, right[:100]])] if is_self_join else [left, right]
    expected = nk.join(*tables, same=same)
    monkeypatch.setattr(candidates, "_MAX_ALL_PAIRS", 0)
    for k in 1, 40:
        found = nk.join(*tables, same=same, k=k).query("rank == 1")
        assert found["row"].tolist() == expected["row"].tolist()
        np.testing.assert_allclose(found["distance"], expected["distance"], atol=0.005)


@pytest.mark.parametrize("seed", range(5))
def test_a_bag_keeps_its_rarest_terms_until_the_budget_is_spent(seed):
    rng = np.random.default_rng(seed)
    bags = rng.random((30, 12)) * (rng.random((30, 12)) < rng.random((30, 1)))
    bags[[0, -1]] = 0
    counts, budgets = rng.integers(8, size=12), rng.uniform(0.5, 30, 30)
    expected = np.zeros_like(bags)
    for row, budget in enumerate(budgets):
        for term in sorted(np.flatnonzero(bags[row]), key=counts.__getitem__):
            expected[row, term] = bags[row, term] * (budget > 0)
            budget -= counts[term]
    kept = candidates.rarest_terms(sparse.csr_array(bags), counts, budgets)
    np.testing.assert_array_equal(kept.toarray(), expected)


def join_with_and_without_a_budget(monkeypatch, *tables, **options):
    """Treat small tables as large. Give both results, and the budget that was chosen."""
    monkeypatch.setattr(candidates, "_MAX_ALL_PAIRS", 0)
    monkeypatch.setattr(candidates, "_MAX_CANDIDATES", 3)
    full = nk.join(*tables, **options)
    small = {"_MIN_BUDGET": 1, "_POSTINGS_PER_ROW": 0, "_MAX_SAMPLE_SHARE": 0.5, "_RECALL": 0.98}
    for name, value in small.items():
        monkeypatch.setattr(candidates, name, value)
    budgets, calibrate = [], candidates.Candidates._calibrated_budget
    monkeypatch.setattr(
        candidates.Candidates,
        "_calibrated_budget",
        lambda self: budgets.append(calibrate(self)) or budgets[0],
    )
    return nk.join(*tables, **options), full, budgets[0]


@pytest.mark.parametrize("same", [None, "state"])
@pytest.mark.parametrize("is_self_join", [False, True])
def test_rare_terms_find_the_matches_that_whole_bags_find(same, is_self_join, monkeypatch):
    right = people(1500).drop(columns="born")
    left = mistyped(right[:1000])
    tables = [pd.concat([left, right[:1000]])] if is_self_join else [left, right]
    found, full, budget = join_with_and_without_a_budget(monkeypatch, *tables, same=same)
    assert (found["row"] == full["row"]).mean() > 0.98
    if same:
        assert budget is not None
        assert (found["state"] == found["state_right"]).all()
    else:
        assert budget > 1  # The least one misses too many.


def test_a_budget_suits_all_queries_if_clean_and_mistyped_ones_alternate(monkeypatch):
    right = people(1500).drop(columns="born")
    left = pd.concat([right[:1000:2], mistyped(right[1:1000:2])]).sort_index()
    found, full, budget = join_with_and_without_a_budget(monkeypatch, left, right)
    assert budget > 1  # The clean queries alone would pass with the least one.
    assert (found["row"] == full["row"]).mean() > 0.98


def test_exact_copies_do_not_hide_the_other_matches_from_a_budget(monkeypatch):
    left = people(1000).drop(columns="born")
    right = pd.concat([left, mistyped(left)], ignore_index=True)
    found, full, budget = join_with_and_without_a_budget(monkeypatch, left, right, k=2)
    assert budget is not None
    assert f1(pairs(found), pairs(full)) > 0.98


def test_a_budget_grows_with_k(monkeypatch):
    right = people(1500).drop(columns="born")
    left = mistyped(mistyped(right[:1000]), seed=2)
    found, full, budget = join_with_and_without_a_budget(monkeypatch, left, right, k=30)
    assert budget is not None
    assert len(found) == len(full)
    assert f1(pairs(found), pairs(full)) > 0.98


def test_bags_stay_whole_if_only_all_their_terms_tell_rows_apart(monkeypatch):
    rng = np.random.default_rng(0)
    right = pd.DataFrame(rng.choice(["red", "blue"], (1500, 14))).add_prefix("part ")
    left = right[:1000].assign(**{"part 0": "green"})
    found, full, budget = join_with_and_without_a_budget(monkeypatch, left, right)
    assert budget is None
    pd.testing.assert_frame_equal(found, full)


@pytest.mark.parametrize("n_matches", [0, 20])
def test_bags_stay_whole_if_too_few_queries_match_to_check_a_budget(n_matches, monkeypatch):
    table = people(2000)
    left = mistyped(table[1000 - n_matches :])
    found, full, budget = join_with_and_without_a_budget(monkeypatch, left, table[:1000])
    assert budget is None
    pd.testing.assert_frame_equal(found, full)


def test_a_place_picks_among_many_rows_of_one_name(monkeypatch):
    monkeypatch.setattr(candidates, "_MAX_ALL_PAIRS", 0)
    degrees = np.random.default_rng(4).uniform(40, 50, (2, 2000))
    right = pd.DataFrame(
        {"name": ["Burger Hut", "Pizza Inn"] * 1000, "lat": degrees[0], "lon": degrees[1]}
    )
    left = right[:300].assign(lat=right["lat"][:300] + 0.001)
    assert nk.join(left, right)["row"].tolist() == list(range(300))


@pytest.mark.parametrize("one_to_one", [False, True])
@pytest.mark.parametrize("n_matches", [20, 380])
@pytest.mark.parametrize("columns", [["given", "surname", "street", "state", "zip"], ["name"]])
def test_auto_keeps_the_matches_whether_few_or_most_rows_have_one(columns, n_matches, one_to_one):
    table = people(800)
    left, right = mistyped(table[400 - n_matches : 800 - n_matches]), table[:400]
    left, right = (
        one.assign(name=one["given"] + " " + one["surname"] + " " + one["street"])[columns]
        for one in (left, right)
    )
    found = nk.join(left, right, max_distance="auto", one_to_one=one_to_one)
    assert f1(pairs(found), {(at, 400 - n_matches + at) for at in range(n_matches)}) > 0.93
    again = nk.join(left, right, max_distance=found.attrs["max_distance"], one_to_one=one_to_one)
    pd.testing.assert_frame_equal(found, again)


def test_auto_links_nothing_between_strangers():
    table = people(800)
    assert nk.join(table[:400], table[400:], max_distance="auto")["row"].isna().all()
    assert nk.join(table[:400], max_distance="auto")["cluster"].is_unique


def test_auto_keeps_many_matches_of_one_row_in_either_table():
    things = people(100)
    copies = mistyped(pd.concat([things] * 4))
    matches = {(copy, copy % 100) for copy in range(400)}
    assert pairs(nk.join(copies, things, max_distance="auto")) == matches
    found = nk.join(things, copies, k=9, max_distance="auto")
    assert pairs(found) == {(thing, copy) for copy, thing in matches}


def test_auto_keeps_the_units_of_numbers():
    rng = np.random.default_rng(5)
    right = pd.DataFrame(rng.uniform(0, 1000, (500, 3)), columns=list("xyz"))
    left = pd.concat([right[:100] + rng.normal(size=(100, 3)), right[:100] * rng.random((100, 3))])
    found = nk.join(left, right, max_distance="auto")
    assert f1(pairs(found), {(row, row) for row in range(100)}) > 0.97
    assert 3 < found.attrs["max_distance"] < 30


def test_auto_clusters_copies_of_any_number():
    things = people(120)
    origins = np.repeat(np.arange(120), [70, 40, *[5] * 18, *[1] * 100])
    found = nk.join(mistyped(things.iloc[origins]), max_distance="auto")
    assert found["cluster"].tolist() == origins.tolist()


def test_the_result_does_not_depend_on_the_threads():
    table = mistyped(pd.concat([people(300)] * 2))
    one, two = (nk.join(table, k=2, max_distance="auto", n_jobs=n_jobs) for n_jobs in (1, 2))
    pd.testing.assert_frame_equal(one, two, check_exact=True)


@pytest.mark.parametrize("cell", [None, "?", "a"])
def test_tables_with_next_to_nothing(cell):
    table = pd.DataFrame({"name": [cell, cell], "town": [None, None], "size": [np.nan, np.nan]})
    for right, arguments in [(None, {}), (table, {"one_to_one": True})]:
        found = nk.join(table, right, list(table), max_distance="auto", **arguments)
        assert found["row"].notna().tolist() == [cell == "a"] * 2


def test_long_integers_beside_text_are_not_rounded():
    data = people(60).assign(ref=10**17 + np.arange(60))
    data.loc[1, data.columns[:-1]] = data.loc[0, data.columns[:-1]]
    joined = nk.join(data.iloc[:2], data, on=["surname", "street", "ref"])
    assert joined["row"].tolist() == [0, 1]
