"""A pytest plugin that puts nearkin's classes in the place of scikit-learn's before collection."""

import fnmatch

import sklearn.cluster
import sklearn.manifold  # These two must keep the classes whose private parts they read.
import sklearn.neighbors

import nearkin
from nearkin.estimators.neighbors_mixins import KNeighborsMixin

# Patterns of test names, each with the reason that it cannot apply.
LEFT_OUT = {
    "test_unsupervised_inputs[*": "fits on scikit-learn's own tree objects",
    "test_auto_algorithm[*": "reads the private _fit_method",
    "test_neighbors_minkowski_semimetric_algo_warn[*": "reads the private _fit_method",
    "test_lof[*": "reads the private _fit_X",
    "test_kneighbors_classifier_predict_proba[*": "lets row order settle a tie at the k-th place",
    "test_neighbors_validate_parameters[*": "expects fit to take three haversine columns",
    "test_k_and_radius_neighbors_duplicates[*": "expects a tie to go to the higher id",
    "test_lof_duplicate_samples": "expects identical rows to blow the scores up",
    **{
        f"test_neighbors_metrics[*-{metric}]": "expects kd_tree to refuse what it can search"
        for metric in ("haversine", "mahalanobis", "minkowski", "seuclidean")
    },
}

for name in set(nearkin.__all__) & set(sklearn.neighbors.__all__):
    setattr(sklearn.neighbors, name, getattr(nearkin, name))
# The tests tell by this class whether an estimator's first argument is k or a radius.
sklearn.neighbors._base.KNeighborsMixin = KNeighborsMixin


def pytest_collection_modifyitems(config, items):
    left_out = []
    for pattern in LEFT_OUT:
        matches = [
            item for item in items if fnmatch.fnmatchcase(item.name, pattern.replace("[", "[[]"))
        ]
        assert matches, f"no test is named {pattern}"
        left_out += matches
    for module in {item.module for item in items}:
        for name in nearkin.__all__:
            assert getattr(module, name, getattr(nearkin, name)) is getattr(nearkin, name)
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
