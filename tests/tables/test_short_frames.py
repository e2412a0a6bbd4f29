"""A few rows of a pandas frame give the columns that its series give one by one."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from nearkin.tables.conversion import as_column, as_table

DAYS = pd.to_datetime(["2024-01-01 00:00:00.000000999", None, "1960-05-06 07:08:09.000000001"])
FRAME = pd.DataFrame(
    {
        "float": [0.1, np.nan, -0.0],
        "float32": np.float32([0.1, np.nan, 3]),
        "float16": np.float16([0.1, np.nan, 3]),
        "int": [2**62 + 1, -1, 0],
        "uint": np.uint64([2**64 - 1, 1, 0]),
        "int8": np.int8([1, 2, 3]),
        "bool": [True, False, True],
        "text": ["a", None, " b"],
        "string": pd.array(["a", None, "1"], "string"),
        "objects": pd.Series(["a", np.nan, pd.NA], dtype=object),
        "mixed": pd.Series(["a", None, 1.5], dtype=object),
        "decimals": [Decimal("1.5"), None, Decimal(2)],
        "lists": [[1.0, 2.0], None, np.array([3.0, 4.0])],
        "levels": pd.Categorical(["a", None, "b"]),
        "codes": pd.Categorical([7, None, 9]),
        "nullable int": pd.array([2**62 + 1, None, 1], "Int64"),
        "nullable float": pd.array([0.5, None, 1], "Float64"),
        "nullable bool": pd.array([True, None, False], "boolean"),
        "day": DAYS,
        "zoned": DAYS.tz_localize("Asia/Kolkata"),
        "date": [datetime.date(2024, 1, 1), None, datetime.date(1, 1, 1)],
        "duration": pd.to_timedelta([1.5, None, 3], unit="s"),
        "period": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M"),
    }
)


@pytest.mark.parametrize("rows", [[0, 1, 2], [0], [1], []], ids=str)
@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME[["float32", "int", "uint", "bool"]],
        FRAME[["text"]],
        FRAME[["int"]],
        FRAME[["objects"]],
        FRAME[["float", "int", "text", "day"]].convert_dtypes(dtype_backend="pyarrow"),
    ],
    ids=["all", "numbers", "text", "int", "objects", "arrow"],
)
def test_columns_equal_those_of_the_series(frame, rows):
    frame = frame.iloc[rows]
    for column, name in zip(as_table(frame).columns, frame, strict=True):
        expected = as_column(frame[name], name)
        assert column.name == name
        assert (column.dtype, column.is_categorical) == (expected.dtype, expected.is_categorical)
        assert repr(column.values.tolist()) == repr(expected.values.tolist())
