"""The report, in a real browser with no network."""

import base64
import re
import shlex
import shutil
import statistics

import pandas as pd
import pytest
from dependent_tables import months, visits
from made_up_files import CLASS_OPENING, gems, many_classes, messages, one_useful_column
from playwright.sync_api import sync_playwright
from quick_fits import tune_quickly
from sample_tables import customers, tiers

from nearkin.cli import main
from nearkin.io.dialect import Dialect
from nearkin.workflow.fitting import Job, fit_file
from nearkin.workflow.report import map as report_map
from nearkin.workflow.report import page as report

ATTACK = "</script><img src=x onerror=alert(1)>"
TEMPLATE_ATTACK = "<b>{{ 7 * 7 }}"
HAS_FOCUS = "element => element === document.activeElement"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


def write_report(folder, target):
    X, spend = customers(150)
    table = X.assign(region=X["region"].replace("south", ATTACK))
    table = table.rename(columns={"income": TEMPLATE_ATTACK})
    table[target] = tiers(spend).replace("top", ATTACK) if target == "tier" else spend
    data = folder / "data.csv"
    table.to_csv(data, index=False)
    path = folder / "report.html"
    outputs = ["--out", str(folder / "model.nk"), "--report", str(path)]
    assert main(["fit", str(data), "--target", target, *outputs]) == 0
    return path


def render(folder, text, target):
    """Write a file of this text, and its report."""
    data, path = folder / "data.csv", folder / "report.html"
    data.write_bytes(text.encode())
    fitted = fit_file(data, Job(target), Dialect())
    page = report.render_report(fitted, data.name)
    path.write_text(page, "utf-8")
    return path


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser
        browser.close()


def open_page(browser, path, width=1280):
    """Give an open report, and the list of its errors, dialogs, messages and failed requests."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    events = []
    for name in "pageerror", "dialog", "console", "requestfailed":
        page.on(name, lambda event: events.append(event))
    page.goto(path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page, events


@pytest.fixture(scope="module", params=[("tier", 1280), ("spend", 375)], ids=["tier", "spend"])
def opened(request, browser, tmp_path_factory):
    target, width = request.param
    with pytest.MonkeyPatch.context() as monkeypatch:
        tune_quickly(monkeypatch)
        path = write_report(tmp_path_factory.mktemp("report"), target)
    return open_page(browser, path, width)


def table_of(page, selector):
    """Give the first table under a selector, as a dict for each row."""
    header, *lines = page.locator(f"{selector} table").first.evaluate(
        "table => [...table.rows].map(row => [...row.cells].map(cell => cell.innerText))"
    )
    return [dict(zip(header, line, strict=True)) for line in lines]


def chosen(page):
    return table_of(page, "#map")[0]


def look_up(page, column, key):
    page.get_by_role("combobox", name="Column to look in").select_option(label=column)
    page.get_by_role("textbox", name="Find a row by").fill(key)
    page.keyboard.press("Enter")


def test_the_page_shows_its_sections_and_figures(opened):
    page, events = opened
    assert page.locator("h2").all_inner_texts()[:2] == ["Verdict", "Score"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    names = page.locator("#score img").evaluate_all("images => images.map(image => image.alt)")
    of_classes = ["Confusion matrix", "Calibration curve", "Precision-recall curve"]
    assert names == (of_classes if "tier" in page.title() else ["Residuals"])
    assert page.locator("img").count() == len(names) + 4
    assert not events


def test_markup_in_the_data_is_shown_as_text(opened):
    page, events = opened
    assert ATTACK in page.inner_text("main")
    assert TEMPLATE_ATTACK in page.inner_text("#columns")
    assert not events


def test_a_click_on_the_map_shows_that_rows_neighbors(opened):
    page, events = opened
    page.locator("#k-slider").fill("9")
    page.locator("#plane path").nth(70).click(force=True)
    assert page.locator("#plane line").count() == 9
    assert page.locator("#neighbours tr").count() == 11
    assert chosen(page)["id"] == str(customers(150)[0]["id"][70])
    assert not events


def test_the_map_and_the_slider_work_by_keyboard(opened):
    page, events = opened
    page.get_by_role("button", name="Find").focus()
    page.keyboard.press("Tab")
    assert page.get_by_role("slider", name="Number of neighbours").evaluate(HAS_FOCUS)
    for key in "Home", "ArrowRight", "ArrowRight", "Tab":
        page.keyboard.press(key)
    assert page.locator("#plane line").count() == 3
    assert page.get_by_role("application", name="Map of the rows").evaluate(HAS_FOCUS)

    ids = customers(150)[0]["id"].astype(str)
    for key, row in ("End", 149), ("PageUp", 148), ("Home", 0), ("PageDown", 1):
        page.keyboard.press(key)
        assert chosen(page)["id"] == ids[row]
        assert f"id {ids[row]}" in page.inner_text("#reading")
    for key, axis, sign in ("Right", 0, 1), ("Left", 0, -1), ("Up", 1, 1), ("Down", 1, -1):
        before = page.evaluate("data.points[chosen]")
        page.keyboard.press(f"Arrow{key}")
        assert sign * (page.evaluate("data.points[chosen]")[axis] - before[axis]) > 0
    page.keyboard.press("Tab")
    assert not page.locator("#plane").evaluate(HAS_FOCUS)
    assert not events


def test_a_row_is_looked_up_by_its_id(opened):
    page, events = opened
    wanted = str(customers(150)[0]["id"][33])
    look_up(page, "id", ATTACK)
    assert page.get_by_role("status").inner_text() == f"The map has no row with id {ATTACK}."
    look_up(page, "id", f" {wanted}")
    assert chosen(page)["id"] == wanted
    assert not page.text_content("#not-found")
    assert not events


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_clean_labels_have_no_suspects_and_no_bound_above_the_score(browser, tmp_path):
    table = one_useful_column(590)[["c16", "c17", "label"]]
    page, _ = open_page(browser, render(tmp_path, table.to_csv(index=False), "label"))
    error = 1 - float(table_of(page, "#score")[0]["model"])
    figure_lines = page.locator("#diagnostics tbody tr").evaluate_all(
        "rows => rows.map(row => [row.cells[0].innerText, row.cells[1].innerText])"
    )
    figures = dict(figure_lines)
    upper = float(re.findall(r"[\d.]+", figures["best possible error"])[1]) / 100
    assert upper <= error + 0.001 < 0.04
    assert int(figures["targets at odds with neighbours"]) <= 1
    assert float(figures["neighbours of another class"].rstrip("%")) < 6
    assert not re.search("no reliable|nearly all the neighbours", page.inner_text("#verdict"))


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_rows_have_their_ids_lines_and_written_cells(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(report_map, "_MAX_ROWS", 200)
    table = gems(1500).astype({"carat": object, "price": object})
    table.loc[1400, ["carat", "price"]] = "0.47600064", "47600.50"
    table.loc[5, "price"] = None
    lines = table.to_csv(index=False).splitlines()
    lines[700:700] = ["", ""]
    page, events = open_page(browser, render(tmp_path, "\n".join(lines), "price"))

    assert "All 1,499 rows were checked" in page.inner_text("#suspects")
    first = table_of(page, "#suspects")[0]
    assert lines[int(first["line"]) - 1].startswith(f"{first['sku']},")
    assert (first["sku"], first["carat"], first["price"]) == (
        table["sku"][1400],
        "0.47600064",
        "47600.50",
    )

    # The map holds a sample, and yet shows the neighbours that the suspect was judged by.
    look_up(page, "sku", first["sku"].lower())
    row, *nearest = table_of(page, "#map")
    assert row["line"] == first["line"]
    median = statistics.median(float(one["price"]) for one in nearest)
    assert median == pytest.approx(float(first["neighbours say"]), rel=1e-4)
    look_up(page, "line", "701")
    assert "of the 1,499 rows" in page.inner_text("#not-found")

    weightiest = [line["name"] for line in table_of(page, "#columns")][:8]
    assert set(weightiest[:2]) == {"carat", "grade"}
    header = list(table_of(page, "#examples")[0])
    assert header[: header.index("differs most in")][-8:] == weightiest
    assert not events


@pytest.mark.parametrize(("n_classes", "width"), [(40, 375), (43, 1280)])
@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_each_of_many_long_classes_is_told_apart_or_said_to_be_left_out(
    browser, tmp_path, n_classes, width
):
    path = render(tmp_path, many_classes(n_classes).to_csv(index=False), "label")
    page, events = open_page(browser, path, width)
    keys = page.locator("#legend li")
    styles = keys.locator("path").evaluate_all(
        "paths => paths.map(path => path.getAttribute('d') + path.getAttribute('fill'))"
    )
    assert len(set(keys.all_inner_texts())) == len(set(styles)) == min(n_classes, 41)
    assert ("3 smaller classes" in keys.all_inner_texts()) == (n_classes == 43)
    assert ("40 largest of 43" in page.inner_text("#score")) == (n_classes == 43)
    assert CLASS_OPENING.strip() in page.inner_text("#score")
    assert len({line["class"] for line in table_of(page, "[aria-label='Scores by class']")}) == 40

    matrix = page.get_by_role("img", name="Confusion matrix")
    drawing = base64.b64decode(matrix.get_attribute("src").partition(",")[2]).decode()
    assert len(set(re.findall(r"part \$\d\d\$", drawing))) == 40
    assert matrix.bounding_box()["height"] > 40 * 15
    assert not events


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_long_texts_are_shown_in_full(browser, tmp_path):
    table = messages(120)
    table.loc[7, "message"] += " and so on" * 60
    page, events = open_page(browser, render(tmp_path, table.to_csv(index=False), "label"), 375)
    look_up(page, "line", "9")
    for line in [*table_of(page, "#map"), *table_of(page, "#examples")[:3]]:
        assert line["message"] == table["message"][int(line["line"]) - 2]
    assert len(table_of(page, "#examples")[1]["shared words"].split(", ")) > 5
    boxes = page.locator(".long").evaluate_all(
        "all => all.map(it => [it.scrollWidth, it.scrollHeight > it.clientHeight, it.tabIndex])"
    )
    assert all(width < 375 and (tab == 0 or not scrolls) for width, scrolls, tab in boxes)
    assert any(scrolls for _, scrolls, _ in boxes)
    assert not events


def test_a_newcomer_is_told_what_each_figure_means(opened):
    page, _ = opened
    terms = page.locator("#score dt").all_inner_texts()
    assert {*terms} >= ({"AUC", "Log loss"} if "tier" in page.title() else {"R²", "RMSE"})
    assert ("AUC" in terms) != ("RMSE" in terms)
    page.locator("#k-slider").fill("1")
    assert "That of its nearest neighbour is" in page.inner_text("#reading")
    for section in page.locator("#examples h3").all():
        said = section.evaluate("title => title.nextElementSibling.innerText")
        n_rows = int(re.search(r"(\d+) (?:leading )?row", said)[1])
        n_listed = section.evaluate(
            "title => title.nextElementSibling.nextElementSibling.querySelectorAll('tr').length"
        )
        assert n_listed == 2 + n_rows + ("leading" in said)


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_an_outliers_wild_cell_is_shown_though_its_column_has_no_weight(browser, tmp_path):
    table = one_useful_column(200)
    table.loc[3, "c30"] = 999
    page, _ = open_page(browser, render(tmp_path, table.to_csv(index=False), "label"))
    first = table_of(page, "#outliers")[0]
    assert (first["line"], first["odd cells"][:19]) == ("5", "c30: 999.0, against")


@pytest.mark.parametrize("flags", ["--group who", "--ignore who -k 2 --metric chebyshev"])
@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_the_command_in_the_report_writes_its_suspects(browser, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_MAX_LISTED_ROWS", 3)
    X, y = visits()
    y[::67] += 40
    X.assign(y=y).to_csv("my data.csv", index=False, header=False, sep="\t")
    flags += f" --names {','.join(X)},y --no-header --delimiter tab --quote none"
    assert main(["fit", "my data.csv", *f"--target y --report r.html {flags}".split()]) == 0
    page, _ = open_page(browser, tmp_path / "r.html")
    assert main(shlex.split(page.inner_text("#suspects code"))[1:]) == 0
    written, listed = pd.read_csv("suspects.csv"), table_of(page, "#suspects")
    assert [int(line["line"]) for line in listed] == written["line"][:3].tolist()
    assert f"{len(written)} are at odds" in page.inner_text("#suspects")
    assert ("who" in listed[0]) == ("--group" in flags)


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_each_score_stands_under_its_heading_the_worst_first(browser, tmp_path):
    X, y = months(n_rows=120)
    table = X.rename(columns={"date": "<b>"}).assign(level=y)
    page, _ = open_page(browser, render(tmp_path, table.to_csv(index=False), "level"))
    headings = page.locator("#score h3").all_inner_texts()
    assert headings == ["Later rows (by <b>)", "Rows like the fitted ones"]
    methods = page.locator("#score h3 + p").all_inner_texts()
    assert ["the newest" in text for text in methods] == [True, False]
    assert "last known" in table_of(page, "#score")[0]
    verdict = page.locator("#verdict").inner_text()
    assert verdict.index('under "Later rows"') < verdict.index('under "Rows like the fitted ones"')
    assert page.locator("#k h3").all_inner_texts() == [
        "For rows like the fitted ones",
        "For later rows",
    ]
    assert page.locator("#score img").count() == 2
