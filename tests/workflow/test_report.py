"""The report, in a real browser with no network."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from sample_tables import customers, tiers

from nearkin.cli import main

ATTACK = "</script><img src=x onerror=alert(1)>"
TEMPLATE_ATTACK = "<b>{{ 7 * 7 }}"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


def write_report(folder, target):
    X, spend = customers(150)
    table = X.assign(region=X["region"].replace("south", ATTACK))
    table = table.rename(columns={"income": TEMPLATE_ATTACK})
    table[target] = tiers(spend).replace("top", ATTACK) if target == "tier" else spend
    data = folder / "data.csv"
    table.to_csv(data, index=False)
    report = folder / "report.html"
    outputs = ["--out", str(folder / "model.nk"), "--report", str(report)]
    assert main(["fit", str(data), "--target", target, *outputs]) == 0
    return report


@pytest.fixture(scope="module", params=[("tier", 1280), ("spend", 375)], ids=["tier", "spend"])
def opened(request, tmp_path_factory):
    """An open report, and the list of its errors, dialogs, messages and failed requests."""
    target, width = request.param
    report = write_report(tmp_path_factory.mktemp("report"), target)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        events = []
        for name in "pageerror", "dialog", "console", "requestfailed":
            page.on(name, lambda event: events.append(event))
        page.goto(report.as_uri())
        yield page, events
        browser.close()


def test_the_page_shows_its_sections_and_figures_within_the_window(opened):
    page, events = opened
    assert page.locator("h2").all_inner_texts()[:2] == ["Verdict", "Score"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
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
    row = page.evaluate("data.cells[70][0]")
    assert page.inner_text("#reading").startswith(f"Row {row} is")
    assert not events
