"""A file's diagnosis agrees with its model, and all its suspects can be had as a file."""

import numpy as np
import pandas as pd
import pytest
from made_up_files import gems, messages, one_useful_column

import nearkin as nk
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.workflow.diagnosing import diagnose_file
from nearkin.workflow.file_rows import FileRows

pytestmark = pytest.mark.usefixtures("flags_in_messages")


@pytest.fixture
def diagnose(tmp_path):
    def run(table, target="label", **arguments):
        table.to_csv(tmp_path / "data.csv", index=False)
        return diagnose_file(tmp_path / "data.csv", Dialect(), target, None, {}, **arguments)

    return run


def suspects_of(table):
    """Give what the command lists, from one fit and without its score and its curves."""
    return nk.diagnostics.suspect_labels(table.drop(columns="label"), table["label"])


def flip(table, rows):
    first, second = table["label"].unique()
    table.loc[rows, "label"] = np.where(table["label"][rows] == first, second, first)


@pytest.mark.usefixtures("short_curves")
def test_noise_columns_neither_make_nor_hide_suspects(diagnose):
    table = one_useful_column(590)
    flipped = table.index[table["c17"].abs() > 0.5][:4]
    flip(table, flipped)
    diagnosis = diagnose(table)
    assert set(diagnosis.suspect_labels.rows[:4]) == set(flipped)
    assert len(diagnosis.suspect_labels.rows) <= 5
    assert diagnosis.bayes_error_bounds.upper <= 1 - diagnosis.evaluation.scores["accuracy"] < 0.04
    assert diagnosis.class_overlap.overall < 0.15


def test_the_curves_show_what_a_fit_on_so_few_rows_gives(diagnose):
    table = one_useful_column(900).drop(columns="label")
    y = table.iloc[:, :12].sum(axis=1)  # Few rows cannot show which columns count.
    diagnosis = diagnose(table.assign(label=y)[:590])

    def real_error(size):
        starts = range(0, 3 * size, size)
        fits = (nk.AutoRegressor().fit(table[at : at + size], y[at : at + size]) for at in starts)
        return np.mean([np.square(one.predict(table[600:]) - y[600:]) for one in fits])

    curve, split = diagnosis.learning_curve, diagnosis.bias_variance
    # The errors of single fits on so few rows differ fourfold.
    assert 0.5 < curve.errors[0] / real_error(curve.sizes[0]) < 2.5
    assert curve.errors[0] > 5 * curve.errors[-1]
    assert split.error.min() > 0.8 * real_error(split.train_size)
    np.testing.assert_allclose(split.bias + split.variance, split.error)


def test_a_time_or_a_group_needs_an_auto_model(diagnose):
    with pytest.raises(ValueError, match="no --metric"):
        diagnose(one_useful_column(30), metric="manhattan", group="c0")


def test_a_given_metric_is_that_of_the_score_too(diagnose):
    diagnosis = diagnose(one_useful_column(300), metric="manhattan")
    assert diagnosis.class_overlap.overall > 0.3
    assert 1 - diagnosis.evaluation.scores["accuracy"] > 0.1


@pytest.mark.usefixtures("short_curves")
def test_a_distance_that_memorises_texts_does_not_promise_a_low_error(diagnose):
    diagnosis = diagnose(messages(400, has_signal=False))
    assert "no reliable signal" in diagnosis.verdict[0]
    assert diagnosis.bayes_error_bounds.upper > 0.3  # Chance is 0.5, give or take 0.05.
    assert diagnosis.class_overlap.overall > 0.42


def test_wrong_labels_of_texts_are_found():
    table = messages(200)
    flip(table, [3, 50, 199])
    assert sorted(suspects_of(table).rows) == [3, 50, 199]


def test_a_rare_class_that_overlaps_is_not_suspect():
    rng = np.random.default_rng(0)
    is_bad = rng.random(2500) < 0.05
    table = pd.DataFrame(rng.normal(size=(2500, 2)) + 0.6 * is_bad[:, None]).add_prefix("x")
    suspects = suspects_of(table.assign(label=np.where(is_bad, "bad", "good")))
    assert len(suspects.rows) < 0.1 * is_bad.sum()


def test_a_misspelt_class_is_suspect_and_a_small_one_that_the_model_finds_is_not():
    x = np.append(np.random.default_rng(0).random(3200), [5, 5.01, 5.02]).round(5)
    labels = np.where(x > 2, "rare", np.where(x > 0.5, "large", "small"))
    misspelt = np.flatnonzero(x < 0.3)[0]
    labels[misspelt] = "smal"
    suspects = suspects_of(pd.DataFrame({"x": x, "label": labels}))
    assert (suspects.rows.tolist(), suspects.suggested.tolist()) == ([misspelt], ["small"])


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_six_prices_ten_times_too_high_lead_the_file(diagnose, tmp_path):
    table = gems(24_000)[["sku", "noise0", "grade", "carat", "price"]]
    planted = np.argsort(table["price"].to_numpy())[[0, 200, 3000, 12_000, 20_000, 23_999]]
    table.loc[planted, "price"] *= 10
    suspects = diagnose(table, "price", out=tmp_path / "out.csv").suspect_labels
    written = pd.read_csv(tmp_path / "out.csv")
    assert suspects.n_checked == 24_000
    assert written["row"].tolist() == suspects.rows.tolist()
    assert set(written["sku"][:6]) == set(table["sku"][planted])
    np.testing.assert_allclose(written["suggested"][:6], written["price"][:6] / 10, rtol=0.5)
    assert len(written) < 0.005 * len(table)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"])
@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_suspects_are_written_with_their_lines_and_cells(tmp_path, suffix):
    rows = [
        f"K{row:03},{row // 30}.{row:02}0,,{'low' if row < 30 else 'high'}" for row in range(60)
    ]
    rows[2] = 'K002,0.020,"two\nlines",'
    rows[44] = "K044,1.4400064,,low"
    text = "\n".join(["id,x,score,label", *rows[:20], "", *rows[20:]])
    data, out = tmp_path / "data.csv", tmp_path / f"out{suffix}"
    data.write_text(text)
    diagnose_file(data, Dialect(), "label", None, {"score": "ignore"}, out=out)
    (written,) = read_whole(out, Dialect(header=True)).original.to_pylist()
    assert list(written) == ["id", "x", "score", "label", "row", "line", "suggested", "score_new"]
    assert [str(written[name]) for name in ("id", "x", "suggested")] == [
        "K044",
        "1.4400064",
        "high",
    ]
    assert int(written["row"]) == 44
    assert text.splitlines()[int(written["line"]) - 1] == rows[44]


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_without_suspects_the_file_has_its_header(diagnose, tmp_path):
    table = pd.DataFrame({"x": [0.5, 0.7, 5.5, 5.7] * 15, "label": list("aabb") * 15})
    diagnose(table, out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["x,label,row,line,suggested,score"]


@pytest.mark.parametrize(
    ("target", "out", "message"),
    [(None, "out.csv", "--target"), ("y", "out.html", "must end in"), ("y", "in.csv", "be lost")],
)
def test_a_wrong_destination_is_refused_before_the_file_is_read(tmp_path, target, out, message):
    (tmp_path / "in.csv").touch()
    with pytest.raises(ValueError, match=message):
        diagnose_file(tmp_path / "in.csv", Dialect(), target, None, {}, out=tmp_path / out)


@pytest.mark.parametrize(
    ("name", "content", "place_name", "places"),
    [
        ("a.csv", 'x,y\n1,"a\r\nb"\n\n2,"\nc\n"\n3,d\n', "line", [2, 5, 8]),
        ("a.csv", '"long\nname",y\n1,a\n2,b\n3,c\n', "line", [3, 4, 5]),
        ("a.jsonl", '{"x": "a\\nb"}\n\n{"x": "c"}\n{"x": "d"}\n', "line", [1, 3, 4]),
        ("a.json", '[{"x": 1},\n\n{"x": 2}, {"x": 3}]', "row", [0, 1, 2]),
    ],
)
def test_where_rows_stand_in_a_file(tmp_path, name, content, place_name, places):
    (tmp_path / name).write_bytes(content.encode())
    rows = FileRows.of(read_whole(tmp_path / name, Dialect(), ["y"]), np.arange(3))
    assert (rows.place_name, rows.places.tolist()) == (place_name, places)


def test_neither_groups_nor_ignored_columns_pass_for_ids(tmp_path):
    (tmp_path / "a.csv").write_text("patient,code,visitId,paid\n1,a,7,5\n1,b,8,6\n2,c,9,7\n")
    rows = FileRows.of(read_whole(tmp_path / "a.csv", Dialect()), np.arange(3))
    kinds = {"patient": "identifier", "paid": "ignore", "code": "identifier", "visitId": "ignore"}
    assert rows.id_names(kinds) == ["visitId", "code"]


def _flipped(table, rows):
    flip(table, rows)
    return table


@pytest.mark.parametrize(
    "make_table",
    [
        lambda: _flipped(one_useful_column(500), np.arange(20)),
        lambda: _flipped(messages(150), [3, 50]),
        lambda: gems(400).pipe(lambda t: t.assign(label=t.pop("price") * np.r_[9, 9, [1] * 398])),
    ],
    ids=["classes", "texts", "amounts"],
)
@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_python_lists_the_same_suspects_in_any_row_order(diagnose, make_table):
    table = make_table()
    expected = diagnose(table).suspect_labels
    found = suspects_of(table[::-1])
    assert len(found.rows) >= 2
    assert (len(table) - 1 - found.rows).tolist() == expected.rows.tolist()
    assert found.suggested.tolist() == expected.suggested.tolist()
    np.testing.assert_allclose(found.scores, expected.scores)
