"""Which columns count as a table's time and its groups."""

import calendar

import numpy as np
import pandas as pd
import pytest
from dependent_tables import months, shops, visits

from nearkin.model_selection.splits.structure import find_structure
from nearkin.tables.schema import Schema, as_rows

N_ROWS = 1200
RNG = np.random.default_rng(0)
OTHER, NOISE = RNG.normal(size=(2, N_ROWS))
EFFECTS = RNG.normal(size=N_ROWS)
STEPS = np.arange(N_ROWS)


def found(X, y, is_regression=True):
    rows = as_rows(X)
    schema = Schema.of(rows)
    return find_structure(rows, schema, schema.encode(rows), np.asarray(y, float), is_regression)


def found_beside_another_column(name, values, effect):
    return found(pd.DataFrame({name: values, "other": OTHER}), effect + OTHER + 0.3 * NOISE)


def test_a_date_a_group_and_both_are_found():
    assert found(*months()) == ("date", None)
    assert found(*visits()) == found(*visits(as_words=True)) == (None, "who")
    assert found(*shops()) == ("date", "shop")


def test_a_time_is_found_though_many_groups_differ_far_more():
    X, y = shops(n_shops=60)
    assert found(X, y + 300 * EFFECTS[np.arange(1800) // 30]) == ("date", "shop")


def test_a_season_alone_makes_a_time():
    X, _ = months()
    assert found(X, np.sin(STEPS[:300] * np.pi / 4) + 0.3 * NOISE[:300]).time == "date"


def test_the_groups_of_classes_are_found():
    X, y = visits()
    assert found(X, y > 0, is_regression=False) == (None, "who")


def test_groups_are_found_though_their_own_columns_could_fit_their_means():
    X, y = visits(n_patients=12)
    traits = np.random.default_rng(1).normal(size=(12, 6))[X["who"]]
    assert found(X.join(pd.DataFrame(traits).add_prefix("trait")), y).group == "who"


def test_ids_in_order_of_treatment_are_groups():
    X, y = visits(n_patients=24)
    arm = X["who"] // 8
    assert found(X.assign(arm=arm), y + 20 * arm).group == "who"


def test_gaps_hide_neither_column():
    X, y = shops()
    has_gap = np.random.default_rng(1).random((len(X), 3)) < 0.1
    assert found(X.mask(has_gap), y) == ("date", "shop")


@pytest.mark.parametrize(
    ("name", "values"),
    [("year", 1990 + STEPS % 10), ("fy", 1990 + STEPS % 10), ("period", 1 + STEPS % 10)],
)
def test_whole_numbers_may_be_times(name, values):
    assert found_beside_another_column(name, values, STEPS % 10) == (name, None)


def study(name, visits, n_subjects=40):
    who, visit = np.divmod(STEPS[: n_subjects * len(visits)], len(visits))
    X = pd.DataFrame({"who": who, name: np.array(visits)[visit], "other": OTHER[: len(who)]})
    return X, 3 * EFFECTS[who] + 2 * visit + 0.3 * NOISE[: len(who)]


@pytest.mark.parametrize(
    ("name", "visits"),
    [
        ("Time", [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 21]),
        ("visit", [1, 2, 3]),
        ("VisitNo", [1, 2, 3, 4]),
        ("study_days", [0, 7, 14, 28, 56]),
        ("month", [0, 0.5, 1, 3, 6, 12]),
        ("age", [8, 10, 12, 14]),
        ("year", [2018, 2019, 2020]),
    ],
)
def test_a_number_that_each_subject_has_once_counts_its_visits(name, visits):
    X, y = study(name, visits)
    assert found(X, y) == (name, "who")
    assert found(X.assign(who=RNG.permutation(X["who"])), y).time is None


@pytest.mark.parametrize("name", ["dose", "day_of_week"])
def test_other_numbers_that_each_subject_has_once_are_no_time(name):
    assert found(*study(name, range(7))) == (None, "who")


def test_durations_that_never_repeat_are_no_visits():
    X, y = visits()
    assert found(X.assign(time=y + NOISE[: len(y)]), y).time is None


def test_two_years_are_a_time_with_their_months():
    X = pd.DataFrame({"year": 2011 + STEPS % 24 // 12, "month": 1 + STEPS % 12})
    assert found(X, STEPS % 24 + NOISE) == ("year", None)


AGES = RNG.integers(18, 80, N_ROWS)
BUILT = 2020 - RNG.exponential(20, N_ROWS).astype(int)


@pytest.mark.parametrize(
    ("name", "values", "effect"),
    [
        ("region", np.array(["north", "south", "west"])[STEPS % 3], 3 * EFFECTS[STEPS % 3]),
        ("age", AGES, np.sin(AGES / 5) * 3),
        ("age", AGES, 3.0 * (AGES > 40)),
        ("hour", STEPS % 24, 3 * np.sin(STEPS % 24 / 2)),
        ("month", 1 + STEPS % 12, 3 * np.sin(STEPS % 12 / 2)),
        ("month", np.array(calendar.month_name)[1 + STEPS % 12], EFFECTS[STEPS % 12]),
        ("year built", BUILT, BUILT / 10),
        ("shop", [f"s{one % 40}" for one in STEPS], 0),
        ("date", pd.date_range("2020-01-01", periods=N_ROWS), 0),
    ],
)
def test_other_columns_are_neither(name, values, effect):
    assert found_beside_another_column(name, values, effect) == (None, None)


def test_copies_of_rows_make_no_groups():
    X = pd.DataFrame({"size": RNG.integers(0, 5000, 300), "other": OTHER[:300]})
    assert found(pd.concat([X] * 3), np.tile(NOISE[:300], 3)) == (None, None)


def test_ten_numbered_subjects_are_mostly_found_and_ten_doses_seldom():
    values = np.repeat(np.arange(10), 10)
    n_subjects = n_doses = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"g": values, "x": rng.normal(size=100)})
        effects, y = rng.normal(0, 0.8, 10), X["x"] + rng.normal(size=100)
        n_subjects += found(X, y + effects[values]).group == "g"
        n_doses += found(X, y + np.sin(0.7 * values)).group == "g"
    assert n_subjects >= 140
    assert n_doses <= 4
