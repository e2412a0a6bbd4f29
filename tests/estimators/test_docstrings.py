"""The shared descriptions of parameters."""

import inspect

import pytest

from nearkin.estimators.docstrings import documented


@pytest.mark.parametrize("indent", ["    ", ""], ids=["to Python 3.12", "from Python 3.13"])
def test_parameters_line_up_whether_or_not_python_strips_the_indentation(indent):
    cls = type("Model", (), {"__doc__": f"Title.\n\n{indent}k : int\n{indent}$more\n{indent}"})
    documented(more="p : float\n        First.\n    q : float\n        Second.")(cls)
    expected = "Title.\n\nk : int\np : float\n    First.\nq : float\n    Second."
    assert inspect.getdoc(cls) == expected
