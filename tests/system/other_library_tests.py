"""The recipes for other libraries give what each library's own search does.

``make test-libraries`` installs those libraries and runs this file. A missing one is an error.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import scanpy
import umap
from openTSNE import affinity
from sklearn.manifold import trustworthiness

import nearkin as nk

PAGE = Path(__file__).parents[2] / "docs" / "other-libraries.md"


def run_recipe(heading):
    """Run the page's opening and one section, on rows without ties, and give the variables."""
    opening, *sections = PAGE.read_text("utf-8").split("\n## ")
    (section,) = (one for one in sections if one.startswith(heading))
    names = {}
    for text in opening, section:
        for code in re.findall(r"(?s)```python\n(.*?)```", text):
            exec(code, names)
        if text is opening:
            names["X"] = names["X"] + np.random.default_rng(0).normal(0, 0.1, names["X"].shape)
    return names


def test_umap():
    with pytest.warns(UserWarning, match="transform will be unavailable"):
        names = run_recipe("UMAP")
    X = names["X"]
    own = umap.UMAP(n_neighbors=15, metric="cosine", transform_mode="graph").fit(X)
    assert abs(names["reducer"].graph_ - own.graph_).max() < 0.01  # Its own distances are float32.
    assert trustworthiness(X, names["embedding"]) > 0.95
    with pytest.raises(ValueError, match="symmetric"):
        umap.UMAP(metric="precomputed").fit(
            nk.KNeighborsTransformer(n_neighbors=15).fit_transform(X)
        )


def test_opentsne():
    names = run_recipe("openTSNE")
    own = affinity.PerplexityBasedNN(names["X"], perplexity=30, method="exact")
    assert abs(names["affinities"].P - own.P).max() < 1e-9
    for points in names["embedding"], names["points"]:
        assert trustworthiness(names["X"], np.asarray(points)) > 0.95


def test_scanpy():
    cells = run_recipe("scanpy")["cells"]
    own = scanpy.pp.neighbors(cells, n_neighbors=15, copy=True)
    assert abs(cells.obsp["connectivities"] - own.obsp["connectivities"]).max() < 1e-3
    scanpy.tl.umap(cells, maxiter=100)
    assert trustworthiness(cells.X, cells.obsm["X_umap"]) > 0.9


def test_imbalanced_learn():
    names = run_recipe("imbalanced-learn")
    X, y = names["X"], names["is_eight"]
    for ours, own in [
        (names["smote"], names["SMOTE"](k_neighbors=5, random_state=0)),
        (names["cleaner"], names["EditedNearestNeighbours"](n_neighbors=3)),
    ]:
        np.testing.assert_array_equal(ours.fit_resample(X, y)[0], own.fit_resample(X, y)[0])
    assert names["model"].score(X, y) > 0.95
