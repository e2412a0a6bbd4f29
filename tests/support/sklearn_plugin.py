"""A pytest plugin that puts nearkin's classes in the place of scikit-learn's before collection."""

import fnmatch

import sklearn.cluster
import sklearn.impute
import sklearn.manifold  # Cluster and manifold must keep the classes whose private parts they read.
import sklearn.neighbors

import nearkin
from nearkin.estimators.neighbors.mixins import KNeighborsMixin

_THEIR_CODE = "runs none of nearkin's code"
_THEIR_WORDS = "expects scikit-learn's wording of an error"
_THEIR_ORDER = "expects the order in which scikit-learn's tree meets the rows"
_NO_LATITUDES = "gives haversine latitudes beyond the poles"
_NO_SCALE = "expects a rule of thumb to ignore the scale of the rows"

# For each module, patterns of test names, each with the reason that it cannot apply.
LEFT_OUT = {
    "test_neighbors": {
        "test_auto_algorithm[*": "reads the private _fit_method",
        "test_neighbors_minkowski_semimetric_algo_warn[*": "reads the private _fit_method",
        "test_kneighbors_classifier_predict_proba[*": "lets row order settle a tie for a place",
        "test_neighbors_validate_parameters[*": "expects fit to take three haversine columns",
        "test_k_and_radius_neighbors_duplicates[*": "expects a tie to go to the higher id",
        **{
            f"test_neighbors_metrics[*-{metric}]": "expects kd_tree to refuse what it can search"
            for metric in [
                "braycurtis",
                "canberra",
                "haversine",
                "mahalanobis",
                "minkowski",
                "seuclidean",
            ]
        },
    },
    "test_lof": {
        "test_lof[*": "reads the private _fit_X",
        "test_lof_duplicate_samples": "expects identical rows to blow the scores up",
    },
    "test_neighbors_tree": dict.fromkeys(
        ["test_neighbors_heap[*", "test_node_heap[*", "test_simultaneous_sort[*"], _THEIR_CODE
    ),
    "test_kd_tree": {
        "*KDTree32*": _THEIR_CODE,
        "test_kd_tree_numerical_consistency[*": _THEIR_ORDER,
        "test_array_object_type[*": _THEIR_WORDS,
    },
    "test_ball_tree": {
        "*BallTree32*": _THEIR_CODE,
        "test_ball_tree_numerical_consistency[*": _THEIR_ORDER,
        "test_array_object_type[*": _THEIR_WORDS,
        "test_bad_pyfunc_metric[*": "expects a function to be tried out when the tree is built",
        "test_query_haversine[*": _NO_LATITUDES,
    },
    "test_kde": {
        "test_kde_algorithm_metric_choice[haversine-*": _NO_LATITUDES,
        "test_bandwidth[s*": _NO_SCALE,
        "test_kernel_density[s*": _NO_SCALE,
    },
    "test_nca": {
        "test_toy_example_collapse_points": "calls the private _loss_grad_lbfgs",
        "test_finite_differences[*": "calls the private _loss_grad_lbfgs",
        "test_params_validation": _THEIR_WORDS,
        "test_n_components": _THEIR_WORDS,
        "test_init_transformation": _THEIR_WORDS,
        "test_warm_start_validation": _THEIR_WORDS,
    },
    "test_common": {"*IterativeImputer*": _THEIR_CODE, "*SimpleImputer*": _THEIR_CODE},
}

for module in sklearn.neighbors, sklearn.impute:
    for name in set(nearkin.__all__) & set(module.__all__):
        setattr(module, name, getattr(nearkin, name))
# Some tests import these from where they are defined.
sklearn.neighbors._kd_tree.KDTree = sklearn.neighbors._kd_tree.KDTree64 = nearkin.KDTree
sklearn.neighbors._ball_tree.BallTree = sklearn.neighbors._ball_tree.BallTree64 = nearkin.BallTree
sklearn.neighbors._base.sort_graph_by_row_values = nearkin.sort_graph_by_row_values
# The tests tell by this class whether an estimator's first argument is k or a radius.
sklearn.neighbors._base.KNeighborsMixin = KNeighborsMixin


def pytest_collection_modifyitems(config, items):
    left_out = set()
    for module in {item.module for item in items}:
        for name in nearkin.__all__:
            assert getattr(module, name, getattr(nearkin, name)) is getattr(nearkin, name), name
        own = [item for item in items if item.module is module]
        for pattern in LEFT_OUT.get(module.__name__.rpartition(".")[2], ()):
            escaped = pattern.replace("[", "[[]")
            matches = [item for item in own if fnmatch.fnmatchcase(item.name, escaped)]
            assert matches, f"no test is named {pattern}"
            left_out.update(matches)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]
