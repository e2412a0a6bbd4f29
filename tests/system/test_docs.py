"""The manual holds together."""

import inspect
import re
from pathlib import Path

import pytest

import nearkin as nk

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("docs/jobs/*.md"),
]


def read(name):
    return (ROOT / name).read_text("utf-8")


def public_names():
    for name in [*nk.__all__, "distributed"]:
        value = getattr(nk, name)
        if inspect.ismodule(value):
            yield from (f"nearkin.{name}.{own}" for own in value.__all__)
        else:
            yield f"nearkin.{name}"


def test_the_reference_lists_each_public_name_once():
    sections = re.findall(r"(?s)currentmodule:: (\S+)(.*?)```", read("docs/reference.md"))
    listed = [
        f"{module}.{name}"
        for module, text in sections
        for name in re.findall(r"(?m)^ +(\w+)$", text)
    ]
    assert sorted(listed) == sorted(public_names())


def test_the_readme_links_to_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in PAGES} - {"README.md", "docs/index.md"}
    assert pages - set(re.findall(r"\]\(([^)#]*)\)", read("README.md"))) == set()


def test_the_readme_repeats_only_times_that_the_benchmarks_give():
    times = re.findall(r"[\d.]+ s \|", read("README.md"))
    assert times
    assert [time for time in times if f"| {time}" not in read("docs/benchmarks.md")] == []


@pytest.mark.parametrize("name", ["architecture", "algorithms", "extending", "glossary"])
def test_files_that_the_maintainers_pages_name_exist(name):
    folders = [ROOT, ROOT / "src/nearkin", ROOT / "src/nearkin/algorithms", ROOT / "tests/support"]
    paths = re.findall(r"[\w/]+\.pyi?\b", read(f"docs/{name}.md"))
    assert [path for path in paths if not any((one / path).exists() for one in folders)] == []


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
