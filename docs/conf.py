"""Sphinx settings. The build needs no network, and runs no example: pytest runs those.

The source folder is the repository's root, and not docs/. Sphinx keeps the top-level name "search"
for its own page, which would overwrite that of search.md.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path

from sphinx.application import Sphinx

import nearkin

project = "nearkin"
release = nearkin.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
root_doc = "docs/index"
include_patterns = ["docs/**", "CHANGELOG.md"]
exclude_patterns = [".*", "docs/_build", "docs/_templates"]
templates_path = [str(Path(__file__).parent / "_templates")]

myst_heading_anchors = 3  # The anchors that git hosts give, so that one link works in both.
smartquotes = False  # They would curl the quotes in default="auto".
default_role = "py:obj"  # `Index` in a docstring becomes a link.

autodoc_typehints = "none"  # The docstrings give the types.
numpydoc_show_class_members = False  # The class template lists them.
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = f"nearkin {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_show_sourcelink = False
html_copy_source = False
html_additional_pages = {"index": "redirect.html"}
html_sidebars = {"**": ["all-pages"]}
html_theme_options = {"navbar_center": [], "show_toc_level": 2}


def own_members(module: str, name: str) -> dict[str, list[str]]:
    """List a class's public methods and properties, without scikit-learn's plumbing."""
    cls = getattr(import_module(module), name)
    members = {"methods": [], "properties": []}
    for member in dir(cls):
        if member.startswith("_") or re.fullmatch(r"set_\w+_request", member):
            continue
        owner = next(base for base in cls.__mro__ if member in vars(base))
        if not owner.__module__.startswith("nearkin"):
            continue
        if isinstance(vars(owner)[member], property):
            if vars(owner)[member].__doc__:  # The class's docstring describes the others.
                members["properties"].append(member)
        elif inspect.isfunction(getattr(cls, member)):
            members["methods"].append(member)
    return members


autosummary_context = {"own_members": own_members}
suppress_warnings = ["config.cache"]  # Sphinx cannot pickle that function, and need not.


def _trim_examples(app: Sphinx, page: str, source: list[str]) -> None:
    """Drop the blank line that doctest needs before the end of a code block."""
    source[0] = re.sub(r"\n\n```\n(?=\n|\Z)", "\n```\n", source[0])


def setup(app: Sphinx) -> None:
    """Register our hook; Sphinx calls this."""
    app.connect("source-read", _trim_examples)
