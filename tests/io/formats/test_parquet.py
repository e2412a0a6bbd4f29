"""Parquet files and folders, and what their metadata declares."""

import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.tables.kinds import infer_column_type

FRAME = pd.DataFrame({"x": [1.5, 2.5, 4.0], "kind": ["a", "é", "a"]})


def records(path):
    return read_whole(path, Dialect()).original.to_pylist()


def test_a_partitioned_folder_has_its_keys_as_columns(tmp_path):
    for folder, rows in ("code=007", FRAME[:2]), ("code=a%2Fb", FRAME[2:]), ("_temporary", FRAME):
        (tmp_path / folder).mkdir()
        rows.to_parquet(tmp_path / folder / "part.parquet")
    codes = ["007", "007", "a/b"]
    assert records(tmp_path) == FRAME.assign(code=codes).to_dict("records")


@pytest.mark.parametrize("index", [pd.RangeIndex(10, 16, 2), pd.Index([7, 3, 9])])
def test_a_named_pandas_index_is_a_column(tmp_path, index):
    FRAME.set_axis(index.rename("id")).to_parquet(tmp_path / "a.parquet")
    assert [row["id"] for row in records(tmp_path / "a.parquet")] == list(index)


def test_a_range_index_of_another_length_gives_no_ids(tmp_path, caplog):
    frame = FRAME.set_axis(pd.RangeIndex(1000, 1003, name="id"))
    frame.to_parquet(tmp_path / "parts", partition_cols=["kind"])
    table = pa.Table.from_pandas(frame)
    parquet.write_table(table[1:], tmp_path / "fewer.parquet")
    parquet.write_table(pa.concat_tables([table, table]), tmp_path / "more.parquet")
    for name in "parts", "fewer.parquet", "more.parquet":
        caplog.clear()
        assert list(records(tmp_path / name)[0]) == ["x", "kind"]
        assert caplog.text.count("Left out the index 'id'") == 1


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_table_with_a_transaction_log_is_refused(tmp_path, log, name):
    table = tmp_path / "table"
    part = table / "data" / "year=2024"
    for folder in part, (table / log).parent:
        folder.mkdir(parents=True)
    (table / log).write_text("{}")
    FRAME.to_parquet(part / "a.parquet")
    for folder in tmp_path, table, part.parent, part:
        with pytest.raises(ValueError, match=f"table is an? {name} table, which is not supported"):
            records(folder)


def test_a_folders_files_are_known_by_their_content(tmp_path, caplog):
    FRAME[:2].to_parquet(tmp_path / "000000_0")
    FRAME[2:].to_parquet(tmp_path / "part.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert records(tmp_path) == FRAME.to_dict("records")
    assert not caplog.text
    FRAME.to_csv(tmp_path / "more.csv")
    assert records(tmp_path) == FRAME.to_dict("records")
    assert "more.csv, which is not a Parquet file" in caplog.text


def test_int96_dates_do_not_overflow(tmp_path):
    rows = [{"until": datetime.datetime(9999, 12, 31)}]
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.Table.from_pylist(rows), path, use_deprecated_int96_timestamps=True)
    assert records(path) == rows


def write_with_pandas_metadata_only(path, frame):
    table = pa.Table.from_pandas(frame)
    with parquet.ParquetWriter(path, table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(table.schema.metadata)


def write_with_arrow_schema_only(path, frame):
    parquet.write_table(pa.Table.from_pandas(frame).replace_schema_metadata(), path)


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("levels", [[1, 2, 10], [0.5, 1.5, 2.0], ["low", "mid", "high"]])
@pytest.mark.parametrize("write", [write_with_pandas_metadata_only, write_with_arrow_schema_only])
def test_a_category_keeps_its_type_and_order(tmp_path, write, levels, is_ordered):
    cells = [levels[2], None, levels[0], levels[1]]
    frame = pd.DataFrame({"grade": pd.Categorical(cells, levels, is_ordered)})
    write(tmp_path / "a.parquet", frame[:3])
    write(tmp_path / "b.parquet", frame[3:])
    chunk = read_whole(tmp_path, Dialect())
    grade = chunk.original["grade"].combine_chunks()
    assert (grade.to_pylist(), grade.dictionary.to_pylist()) == (cells, levels)
    assert grade.type.ordered == is_ordered
    assert infer_column_type(chunk.table.column("grade")).kind == "category"


def test_a_category_may_be_empty_or_plain_in_some_files(tmp_path):
    empty = pd.Categorical([None], pd.Index([7], "int32"))
    pd.DataFrame({"grade": empty}).to_parquet(tmp_path / "a.parquet")
    assert records(tmp_path) == [{"grade": None}]
    pd.DataFrame({"grade": [3]}).to_parquet(tmp_path / "b.parquet")
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "c.parquet")
    assert [row["grade"] for row in records(tmp_path)] == [None, 3, None]


def test_a_polars_enum_is_ordered(tmp_path):
    levels = ["low", "mid", "high"]
    frame = pl.DataFrame({"grade": ["high", "low"]}, {"grade": pl.Enum(levels)})
    frame.write_parquet(tmp_path / "a.parquet")
    grade = read_whole(tmp_path / "a.parquet", Dialect()).original["grade"].combine_chunks()
    assert (grade.dictionary.to_pylist(), grade.type.ordered) == (levels, True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "unit", ["Y", "Y-JUN", "Q", "Q-JAN", "M", "2M", "W", "W-WED", "B", "D", "h", "min", "s", "ms"]
)
def test_a_period_is_the_date_on_which_it_starts(tmp_path, unit):
    periods = pd.PeriodIndex(["2024-01-05 10:20:30", None, "1960-08-01", "1970-01-05"], freq=unit)
    pd.DataFrame({"when": periods}, periods.rename("label")).to_parquet(tmp_path / "a.parquet")
    table = read_whole(tmp_path / "a.parquet", Dialect()).table
    for name in "when", "label":
        assert infer_column_type(table.column(name)).kind == "date"
        assert list(pd.to_datetime(table.column(name).values)) == list(periods.start_time)
