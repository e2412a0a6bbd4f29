"""Inferring the kind of a column."""

import numpy as np
import pytest

from nearkin.tables.conversion import as_column
from nearkin.tables.kinds import infer_column_type


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("n", np.arange(1, 51), "identifier"),
        ("place", np.random.default_rng(0).permutation(200) + 1, "number"),
        ("Row No", np.random.default_rng(0).permutation(200) + 1, "identifier"),
        ("age_years", np.arange(1, 41), "number"),
        ("page", np.arange(1, 41), "identifier"),
        ("year", np.arange(1950, 2000), "number"),
        ("shop_id", np.arange(50) % 4 + 100, "category"),
        ("ref", [f"A-{number}" for number in range(50)], "identifier"),
        ("children", ["0", "1", "2", "3+", "1"] * 10, "category"),
        ("note", [f"the parcel {number} came late" for number in range(50)], "text"),
        ("paid", ["Yes", "no", "", "NA", "Y"] * 10, "boolean"),
        ("at", ["09:30", "14:05"] * 25, "number"),
        ("month", ["2024-01", "2024-02"] * 25, "date"),
        ("OrderDate", [19971231, 19980101] * 25, "date"),
        ("date_id", ["19971231", "NA", "19980101.0"] * 200, "date"),
        ("bought", [*range(20240201, 20240230), None], "date"),
        ("bought", np.arange(20230201, 20230230), "number"),  # The 29th is no day.
        ("budget", [20000101, 20100101] * 25, "number"),
        ("order_id", np.arange(20240101, 20240131), "identifier"),
        ("date", ["$19,971,231", "$19,980,101"] * 25, "number"),
        ("date", np.float32([19971230, 19980102] * 25), "number"),  # It cannot hold odd days.
        ("season", ["2009-10", "2010-11", "2012-13", "2013-14"] * 9, "category"),
        ("version", ["1.2.10", "2.0.12"] * 9, "category"),
        ("campaign", ["decaf 2024", "marketing 2023"] * 9, "category"),
        ("size", ["05", *(str(1.5 * number) for number in range(300))], "number"),
        ("note", [f"包裹{number}号今天很晚才送到" for number in range(50)], "text"),
        ("__index_level_0__", [3, 900, 41], "identifier"),
        ("blank", ["", "NA"] * 25, "constant"),
    ],
)
def test_kinds(name, values, kind):
    assert infer_column_type(as_column(values, name)).kind == kind
