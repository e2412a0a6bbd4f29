"""The report, in a real browser with no network."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from sample_tables import customers, tiers

from nearkin.cli import main

ATTACK = "</script><img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.parametrize(("target", "width"), [("tier", 1280), ("spend", 375)])
def test_the_page(tmp_path, target, width):
    X, spend = customers(150)
    X = X.assign(region=X["region"].replace("south", ATTACK)).rename(
        columns={"income": "<b>{{ 7 * 7 }}"}
    )
    X.assign(**{target: tiers(spend).replace("top", ATTACK) if target == "tier" else spend}).to_csv(
        tmp_path / "data.csv", index=False
    )
    report = tmp_path / "report.html"
    assert (
        main(
            [
                "fit",
                str(tmp_path / "data.csv"),
                "--target",
                target,
                "--out",
                str(tmp_path / "model.nk"),
                "--report",
                str(report),
            ]
        )
        == 0
    )

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
        for name in "pageerror", "dialog", "console", "requestfailed":
            page.on(name, lambda event: events.append(event))
        page.goto(report.as_uri())
        assert page.locator("h2").all_inner_texts()[:2] == ["Verdict", "Score"]
        assert ATTACK in page.inner_text("main") and "<b>{{ 7 * 7 }}" in page.inner_text("#columns")
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.locator("#k-slider").fill("9")
        page.locator("#plane path").nth(70).click(force=True)
        assert (
            page.locator("#plane line").count() == 9
            and page.locator("#neighbours tr").count() == 11
        )
        assert page.inner_text("#reading").startswith(
            f"Row {page.evaluate('data.cells[70][0]')} is"
        )
        assert not events
        browser.close()
