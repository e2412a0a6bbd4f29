"""Headers of several rows, as survey tools and pandas write them."""

import csv
import json

import pytest
import xlsxwriter

from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole

pytestmark = pytest.mark.usefixtures("flags_in_messages")

NAMES = ["StartDate", "ResponseId", "Q1", "Q2"]
QUESTIONS = ["Start Date", "Response ID", "How old are you?", "Do you cycle?"]
IMPORT_IDS = [json.dumps({"ImportId": name}) for name in NAMES]
ANSWERS = [
    [f"2024-03-{1 + row:02}", f"R_{row}", str(20 + row), ["Yes", "No"][row % 2]]
    for row in range(20)
]
# A grid of check boxes: its question is written once, and a ticked box holds its label.
GRID = ["Respondent ID", "Which do you ride?", "", "", "", "", "Why?"]
BOXES = ["Bus", "Tram", "Train", "Bike", "Boat"]
TICKS = [
    [str(900 + row), *(box if (row + at) % 3 else "" for at, box in enumerate(BOXES)), f"a {row}"]
    for row in range(20)
]
GRID_NAMES = ["Respondent ID", *(f"Which do you ride? - {box}" for box in BOXES), "Why?"]


@pytest.fixture(params=["csv", "xlsx"])
def read(request, tmp_path):
    path = tmp_path / f"survey.{request.param}"

    def read(rows, expected=(), **options):
        if request.param == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(rows)
        else:
            with xlsxwriter.Workbook(path) as book:
                sheet = book.add_worksheet()
                for at, row in enumerate(rows):
                    sheet.write_row(at, 0, row)
        return read_whole(path, Dialect(**options).checked(), expected)

    return read


def contents(chunk):
    return [
        chunk.original.column_names,
        *(list(row.values()) for row in chunk.original.to_pylist()),
    ]


@pytest.mark.parametrize("titles", [[], [["Cycling"], []]])
@pytest.mark.parametrize("n_rows", [1, 20])
def test_qualtrics_is_read(read, caplog, n_rows, titles):
    chunk = read([*titles, NAMES, QUESTIONS, IMPORT_IDS, *ANSWERS[:n_rows]], ["Q2"])
    assert contents(chunk) == [NAMES, *ANSWERS[:n_rows]]
    assert f"Read rows {len(titles) + 1} to {len(titles) + 3} of" in caplog.text


def test_surveymonkey_is_read(read):
    chunk = read([GRID, ["", *BOXES, "Open-Ended Response"], *TICKS])
    assert contents(chunk) == [GRID_NAMES, *TICKS]


@pytest.mark.parametrize(
    ("header", "rows", "names"),
    [
        ([NAMES, QUESTIONS], ANSWERS, NAMES),
        ([NAMES, QUESTIONS, ["date", "text", "years", "choice"]], ANSWERS, NAMES),
        ([NAMES, ["", "", "Antwort", "Antwort"]], ANSWERS, NAMES),
        ([["a", "b"], ["Tea?", "Milk?"]], [["Yes", "No"], ["No", "Yes"]] * 9, ["a", "b"]),
        ([["x", "y"], ["m", "kg"]], [["1", "2"], ["3", "4"]] * 3, ["x", "y"]),
        ([["x", "x"], ["min", "max"]], [["1", "2"], ["3", "4"]] * 3, ["x - min", "x - max"]),
        ([NAMES, ["-", "", "years", ""]], ANSWERS, NAMES),
        ([GRID, ["", *BOXES, "Antwort"]], TICKS, GRID_NAMES),
    ],
)
def test_another_header_of_several_rows_is_refused_with_a_flag_that_works(
    read, header, rows, names
):
    height = len(header)
    with pytest.raises(ValueError, match=f"Rows 1 to {height} .* --header-rows {height} if"):
        read([*header, *rows])
    chunk = read([*header, *rows], header_rows=height)
    assert contents(chunk) == [names, *rows]
    assert contents(read([["Title"], *header, *rows], header_rows=height)) == [names, *rows]
    remembered = chunk.file_format
    assert contents(read([*header, *rows], names, remembered=remembered)) == [names, *rows]
    assert contents(read([names, *rows], names, remembered=remembered)) == [names, *rows]


def test_a_later_file_of_one_row_keeps_that_row(read):
    remembered = read([NAMES, QUESTIONS, *ANSWERS], header_rows=2).file_format
    for header in [NAMES, QUESTIONS], [NAMES]:
        assert contents(read([*header, ANSWERS[0]], remembered=remembered)) == [NAMES, ANSWERS[0]]


def test_a_sorted_table_may_start_with_levels_of_its_own(read):
    rows = [[f"land {row}", f"town {row}"] for row in range(30)] + [["Zambia", "Lusaka"]] * 80
    assert contents(read([["land", "town"], *rows], ["land"])) == [["land", "town"], *rows]


def test_the_flag_can_say_that_the_second_row_is_data(read):
    assert contents(read([NAMES, QUESTIONS, *ANSWERS], header_rows=1))[1] == QUESTIONS
    with pytest.raises(ValueError, match="either --no-header or --header-rows"):
        read(ANSWERS, header=False, header_rows=2)


@pytest.mark.parametrize(
    "first",
    [
        ["", "R_x", "", "Maybe"],
        ["NA", "R_x", "?", "Yes"],
        ["2024-02-01", "R_x", "unknown", "Response"],
    ],
)
def test_an_unusual_first_answer_is_data(read, first):
    assert contents(read([NAMES, first, *ANSWERS])) == [NAMES, first, *ANSWERS]
