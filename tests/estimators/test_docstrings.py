"""The shared descriptions of parameters."""

import inspect
import re

import pytest

import nearkin as nk
from nearkin.estimators.docstrings import documented


@pytest.mark.parametrize("indent", ["    ", ""], ids=["to Python 3.12", "from Python 3.13"])
def test_parameters_line_up_whether_or_not_python_strips_the_indentation(indent):
    cls = type("Model", (), {"__doc__": f"Title.\n\n{indent}k : int\n{indent}$more\n{indent}"})
    documented(more="p : float\n        First.\n    q : float\n        Second.")(cls)
    expected = "Title.\n\nk : int\np : float\n    First.\nq : float\n    Second."
    assert inspect.getdoc(cls) == expected


def test_the_methods_of_a_class_are_filled_too():
    model = nk.LocalOutlierFactor(novelty=True)
    for method in nk.LocalOutlierFactor.predict, model.score_samples, nk.NearestCentroid.predict:
        assert "of shape (n_queries, n_features)" in inspect.getdoc(method)


def test_no_public_help_has_an_unfilled_field():
    modules = nk, nk.diagnostics, nk.plot, nk.distributed
    public = [getattr(module, name) for module in modules for name in module.__all__]
    classes = [one for one in public if inspect.isclass(one)]
    public += [getattr(cls, name) for cls in classes for name in dir(cls) if name[0] != "_"]
    docs = [inspect.getdoc(one) or "" for one in public if callable(one)]
    assert len(docs) > 300
    assert [doc for doc in docs if re.search(r"(?m)^ *\$\w+$", doc)] == []
