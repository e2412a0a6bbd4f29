"""Every name that a model file or a pickle holds. These names are frozen.

A class or an attribute may be renamed or moved freely: change its `path` or `renamed` here, and
leave the stored name alone. A new key needs an entry in `defaults`, so that older files still open.

Some constants give stored numbers their meaning, and so are frozen too. Each is marked in the
source with the words "Part of the model file format".
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class StoredClass(NamedTuple):
    """How the objects of one class are stored. Lists of keys are separated by spaces."""

    # A record is made by passing its keys to the constructor. The others have `__setstate__`.
    kind: Literal["record", "state", "estimator"]
    path: str  # Of today's class, which is imported only when it is needed.
    keys: str  # Always written.
    fitted: str = ""  # An estimator has all of these, or none.
    optional: str = ""  # An estimator may have any of these.
    # The value that a missing key stands for. One that is not in `keys` is written if it differs.
    defaults: Mapping[str, Any] = {}
    renamed: Mapping[str, str] = {}  # From a key to today's attribute, where they differ.


def _record(path: str, keys: str, **renamed: str) -> StoredClass:
    return StoredClass("record", path, keys, renamed=renamed)


def _splitter(name: str, keys: str) -> tuple[str, StoredClass]:
    return name, _record(f"sklearn.model_selection:{name}", keys)


# scikit-learn's `set_output` leaves this on a transformer.
_OUTPUT_CONFIG = "_sklearn_output_config"
_SEARCH_KEYS = "algorithm p metric metric_params n_jobs recall device"
# A field that is added to `SearchParams` goes here, with the value that older files imply.
_LATER_SEARCH_PARAMS: dict[str, Any] = {"memory": None}
_SEARCH_DEFAULTS = {
    "device": "cpu",
    "algorithm_params": None,
    "random_state": 0,
    **_LATER_SEARCH_PARAMS,
}
_PREDICT_KEYS = "weights aggregate ridge"
_VOTE_KEYS = "class_weight tie_break"


def _neighbors(path: str, keys: str, fitted: str = "", **renamed: str) -> StoredClass:
    return StoredClass(
        "estimator",
        path,
        f"{keys} {_SEARCH_KEYS} leaf_size algorithm_params",
        f"{fitted} n_features_in_ effective_metric_ effective_metric_params_ n_samples_fit_ "
        "_memory",
        f"feature_names_in_ {_OUTPUT_CONFIG}",
        _SEARCH_DEFAULTS,
        {"_memory": "_training_set", **renamed},
    )


def _grid(path: str, keys: str = "") -> StoredClass:
    return StoredClass(
        "estimator",
        path,
        f"n_neighbors cv scoring refit {keys} {_PREDICT_KEYS} {_SEARCH_KEYS}",
        "cv_results_ best_index_ best_params_ best_score_ n_splits_ _split_columns",
        "best_estimator_ test_score_",
        _SEARCH_DEFAULTS,
    )


def _lsh(path: str, keys: str = "", fitted: str = "") -> StoredClass:
    return StoredClass(
        "estimator",
        path,
        f"n_tables n_hashes metric n_jobs random_state {keys}",
        f"{fitted} n_features_in_ n_hashes_ _fitted_as _buckets",
        "feature_names_in_",
    )


def _auto(path: str, keys: str = "", **renamed: str) -> StoredClass:
    return StoredClass(
        "estimator",
        path,
        "kinds n_neighbors metric weights aggregate blend text_encoder n_jobs random_state recall "
        + keys,
        "_blend target_name_",
        f"source_rows_ _file_format {_OUTPUT_CONFIG}",
        renamed={"_blend": "_outputs", **renamed},
    )


def _estimator(path: str, keys: str, fitted: str) -> StoredClass:
    optional = f"feature_names_in_ {_OUTPUT_CONFIG}"
    return StoredClass("estimator", path, f"{keys} n_jobs", f"{fitted} n_features_in_", optional)


ESTIMATORS = {
    "KNeighborsClassifier": _neighbors(
        "nearkin.estimators.neighbors.classifiers:KNeighborsClassifier",
        f"n_neighbors window {_PREDICT_KEYS} {_VOTE_KEYS}",
        "classes_ outputs_2d_",
    ),
    "RadiusNeighborsClassifier": _neighbors(
        "nearkin.estimators.neighbors.classifiers:RadiusNeighborsClassifier",
        f"radius outlier_label window {_PREDICT_KEYS} {_VOTE_KEYS}",
        "classes_ outputs_2d_ outlier_label_",
    ),
    "KNeighborsRegressor": _neighbors(
        "nearkin.estimators.neighbors.regressors:KNeighborsRegressor",
        f"n_neighbors window {_PREDICT_KEYS}",
    ),
    "RadiusNeighborsRegressor": _neighbors(
        "nearkin.estimators.neighbors.regressors:RadiusNeighborsRegressor",
        f"radius window {_PREDICT_KEYS}",
    ),
    "NearestNeighbors": _neighbors(
        "nearkin.estimators.neighbors.unsupervised:NearestNeighbors", "n_neighbors radius window"
    ),
    "KNeighborsTransformer": _neighbors(
        "nearkin.estimators.neighbors.graphs:KNeighborsTransformer", "mode n_neighbors"
    ),
    "RadiusNeighborsTransformer": _neighbors(
        "nearkin.estimators.neighbors.graphs:RadiusNeighborsTransformer", "mode radius"
    ),
    "LocalOutlierFactor": _neighbors(
        "nearkin.estimators.neighbors.outliers:LocalOutlierFactor",
        "n_neighbors contamination novelty",
        "n_neighbors_ negative_outlier_factor_ offset_ _radii _spreads",
        _radii="_k_distances",
        _spreads="_mean_reachability",
    ),
    "LSHClassifier": _lsh("nearkin.estimators.lsh:LSHClassifier", fitted="classes_"),
    "LSHRegressor": _lsh("nearkin.estimators.lsh:LSHRegressor", "aggregate"),
    "KNeighborsClassifierCV": _grid(
        "nearkin.model_selection.search_cv:KNeighborsClassifierCV", _VOTE_KEYS
    ),
    "KNeighborsRegressorCV": _grid("nearkin.model_selection.search_cv:KNeighborsRegressorCV"),
    # In formats 1 and 2, `class_weight` weighed the members' votes, and the output has no costs.
    "AutoClassifier": _auto(
        "nearkin.auto.classifier:AutoClassifier",
        "class_weight edit condense",
        class_weight="costs",
    ),
    "AutoRegressor": _auto("nearkin.auto.regressor:AutoRegressor"),
    "AutoOutlierDetector": StoredClass(
        "estimator",
        "nearkin.auto.outliers.detector:AutoOutlierDetector",
        "kinds n_neighbors contamination n_jobs random_state",
        "scores_ offset_ _detector",
    ),
    "KNNImputer": _estimator(
        "nearkin.estimators.impute.imputer:KNNImputer",
        "missing_values n_neighbors weights metric copy add_indicator keep_empty_features kinds",
        "_donors _had_gaps",
    ),
    "KernelDensity": _estimator(
        "nearkin.estimators.density.kernel_density:KernelDensity",
        "bandwidth algorithm kernel metric atol rtol breadth_first leaf_size metric_params",
        "bandwidth_ tree_",
    ),
    "NearestCentroid": _estimator(
        "nearkin.estimators.centroids:NearestCentroid",
        "metric shrink_threshold priors",
        "classes_ class_prior_ centroids_ deviations_ within_class_std_dev_",
    ),
    "NeighborhoodComponentsAnalysis": _estimator(
        "nearkin.estimators.nca:NeighborhoodComponentsAnalysis",
        "n_components init warm_start max_iter tol callback verbose random_state",
        "components_ n_iter_",
    ),
}

TREES = {
    name: StoredClass("state", f"nearkin.estimators.trees:{name}", "index sample_weight")
    for name in ("KDTree", "BallTree")
}

_IMPUTER_PARTS = {
    "Donors": StoredClass(
        "record",
        "nearkin.estimators.impute.donors:Donors",
        "rows metric n_jobs categories marker",
        defaults={"ordinals": ()},
    ),
    "TableDonors": _record(
        "nearkin.estimators.impute.table_donors:TableDonors", "kinds markers columns donors"
    ),
    "ImputedColumn": _record(
        "nearkin.estimators.impute.table_donors:ImputedColumn",
        "position encoding numbers cells decimals",
    ),
}

_SEARCH_PARTS = {
    "Index": StoredClass(
        "state",
        "nearkin.index.index:Index",
        "rows ids next_id metric metric_params spellings algorithm recall algorithm_params "
        "segments n_jobs random_state device",
        defaults={
            "column_names": None,
            "efforts": None,
            "own_ids": None,
            "tags": None,
            **_LATER_SEARCH_PARAMS,
        },
        renamed={"efforts": "effort_factors"},
    ),
    "Memory": StoredClass(
        "state",
        "nearkin.predict.training_set:TrainingSet",
        "index labels masses classes class_weight is_2d",
        renamed={"labels": "targets", "masses": "sample_weight"},
    ),
    "Buckets": _record(
        "nearkin.estimators.lsh:Buckets",
        "family n_tables keys answers overall",
        answers="targets",
    ),
    "Family": _record(
        "nearkin.algorithms.lsh.families:HashFamily",
        "name n_hashes seed n_columns centre width",
        centre="center",
    ),
    "Rule": StoredClass(
        "record",
        "nearkin.predict.predict:PredictParams",
        "n_neighbors weights aggregate ridge",
        defaults={"tie_break": "first", "radius": None},
    ),
    "TimeSplit": _record(
        "nearkin.model_selection.splits.cv_splits:TimeSplit", "time validation test"
    ),
}
# An approximate segment of an index is stored as a dict, and its graph as a dict in that. The
# segment's keys hold the approximate algorithm's state, and the calibrated ef of each k.
SEGMENT_KEYS = ("searcher", "efforts")
GRAPH_KEYS = (
    *("layout", "scaler", "axes", "grid", "longest", "positions", "starts", "held_out"),
    *("centroids", "coarse_starts", "codes", "edges", "exact"),
)
EARLY_GRAPH_KEYS = ("positions", "starts", "edges")  # Of formats 1 and 2, which held no codes.
VA_FILE_KEYS = ("tile_form", "scaler", "axes", "tables")  # An exact segment's, if it has any.

_TABLE_PARTS = {
    "Schema": StoredClass(
        "record",
        "nearkin.tables.schema:Schema",
        "readings encodings n_columns has_names",
        defaults={"late_columns": (), "year_parts": {}, "missing_offsets": {}},
        renamed={"readings": "column_types"},
    ),
    "Reading": _record("nearkin.tables.kinds:ColumnType", "kind note"),
    "NumberEncoding": StoredClass(
        "record",
        "nearkin.tables.encodings:NumberEncoding",
        "fill marks_gaps had_percent_signs",
        defaults={"decimal": None, "clock_clues": None},
        renamed={"marks_gaps": "has_missing_indicator"},
    ),
    "DateEncoding": StoredClass(
        "record",
        "nearkin.tables.encodings:DateEncoding",
        "fills marks_gaps day_first",
        defaults={"last_year": 2068},
        renamed={"marks_gaps": "has_missing_indicator"},
    ),
    "CategoryEncoding": StoredClass(
        "record",
        "nearkin.tables.encodings:CategoryEncoding",
        "levels is_boolean",
        defaults={"ranks": None},
    ),
    "OrdinalEncoding": _record(
        "nearkin.tables.encodings:OrdinalEncoding", "order fill has_missing_indicator"
    ),
    "TermEncoding": StoredClass(
        "record",
        "nearkin.tables.text_encodings:TfidfEncoding",
        "terms rarities",
        defaults={"has_fragments": False},
        renamed={"rarities": "idf"},
    ),
    "SentenceEncoding": StoredClass(
        "record",
        "nearkin.tables.text_encodings:SentenceEncoding",
        "encoder",
        defaults={"folder": None, "revision": None, "fingerprint": None},
    ),
    "VectorEncoding": _record(
        "nearkin.tables.encodings:VectorEncoding",
        "fill has_missing_indicator scale has_equal_norms",
    ),
}

_AUTO_PARTS = {
    "Blend": StoredClass(
        "record",
        "nearkin.auto.stored_form:StoredOutput",
        "schema members calibration amounts archive column_weights thinned_out",
        defaults={
            "target_bounds": (-math.inf, math.inf),
            "time_column": None,
            "group_column": None,
            "wild_weights": {},
            "further_outputs": (),
            "costs": None,
        },
        renamed={
            "calibration": "conformal_scores",
            "amounts": "target_scaler",
            "archive": "raw_rows",
            "thinned_out": "dropped_fingerprints",
        },
    ),
    "Member": StoredClass(
        "record",
        "nearkin.auto.stored_form:StoredMember",
        "view model rules shares",
        defaults={"case": 0},
        renamed={"view": "embedding", "rules": "all_params", "shares": "weights"},
    ),
    "Amounts": _record(
        "nearkin.auto.ensemble:TargetScaler", "centre spread", centre="center", spread="scale"
    ),
    "Archive": StoredClass(
        "record",
        "nearkin.auto.updates.raw_rows:RawRows",
        "names runs",
        defaults={"first_late_id": None, "n_pending": 0, "donor_id_limit": None},
        renamed={"names": "column_names", "runs": "segments"},
    ),
    "Calibration": StoredClass(
        "record",
        "nearkin.auto.stored_form:StoredScores",
        "scores smoothing typical_variance isolations",
        defaults={
            "class_scores": {},
            "signed_scores": (),
            "exponents_below": (0.0, 0.0, 0.0),
            "exponents_above": (0.0, 0.0, 0.0),
            "spread_bounds": (-math.inf, math.inf),
            "growth": (math.inf, 0.0),
            "slopes": {},
            "by_case": {},
        },
        renamed={"typical_variance": "median_variance", "isolations": "held_out_nn_distances"},
    ),
    "LearnedView": StoredClass(
        "record",
        "nearkin.auto.metric.embedding:LearnedEmbedding",
        "metric p scaling ramps guides scales",
        defaults={"offset_scale": 0.0},
        renamed={"ramps": "basis", "guides": "supervised", "scales": "weights"},
    ),
    "PlainView": StoredClass(
        "record",
        "nearkin.auto.metric.embedding:IdentityEmbedding",
        "metric block scaling has_trend",
        defaults={"offset_scale": 0.0},
        renamed={"block": "vector_column"},
    ),
    "NetworkEmbedding": _record(
        "nearkin.auto.metric.network:NetworkEmbedding",
        "basis knots networks n_coordinates folds time_number time_scale offset_scale",
    ),
    "Softmax": _record("nearkin.auto.metric.embedding:Softmax", "sharpness"),
    "Networks": StoredClass(
        "record",
        "nearkin.auto.metric.network:Networks",
        "tables first_layers second_layers projection",
        defaults={"vectors": None, "bags": None},
        renamed={"bags": "stored_bags"},
    ),
    "Bags": _record("nearkin.auto.metric.bags:Bags", "sources starts values"),
    "Ramps": _record(
        "nearkin.auto.metric.basis:PiecewiseLinearBasis",
        "starts widths lows highs means by_rank by_value",
        by_rank="rank_coefficients",
        by_value="value_coefficients",
    ),
    "Guides": _record(
        "nearkin.auto.metric.supervised:SupervisedFeatures",
        "effects slopes",
        effects="target_encodings",
        slopes="ridge_coefficients",
    ),
    "Scales": _record(
        "nearkin.auto.metric.train_weights:MetricWeights",
        "heights mismatches guides",
        heights="basis_coefficients",
        guides="supervised",
    ),
}

_OUTLIER_PARTS = {
    "FittedDetector": _record(
        "nearkin.auto.outliers.detector:FittedDetector",
        "schema scaling reference raw_rows constants",
    ),
    "Reference": _record(
        "nearkin.auto.outliers.reference:Reference", "points rows metric k n_jobs"
    ),
    "OutlierScaling": _record(
        "nearkin.auto.outliers.scaling:OutlierScaling", "n_fitted numbers level_lengths centers"
    ),
    "NumberScales": _record(
        "nearkin.auto.outliers.scaling:NumberScales", "medians units lows highs reaches weights"
    ),
    "PerplexityEncoding": _record(
        "nearkin.auto.outliers.perplexity:PerplexityEncoding",
        "log_counts fill has_missing_indicator",
    ),
}

# A CV estimator's `cv` may be one of these.
_SPLITTERS = dict(
    [
        _splitter("GroupKFold", "n_splits shuffle random_state"),
        _splitter("GroupShuffleSplit", "n_splits test_size train_size random_state"),
        _splitter("KFold", "n_splits shuffle random_state"),
        _splitter("LeaveOneGroupOut", ""),
        _splitter("LeaveOneOut", ""),
        _splitter("LeavePGroupsOut", "n_groups"),
        _splitter("LeavePOut", "p"),
        _splitter("PredefinedSplit", "test_fold"),
        _splitter("RepeatedKFold", "n_splits n_repeats random_state"),
        _splitter("RepeatedStratifiedKFold", "n_splits n_repeats random_state"),
        _splitter("ShuffleSplit", "n_splits test_size train_size random_state"),
        _splitter("StratifiedGroupKFold", "n_splits shuffle random_state"),
        _splitter("StratifiedKFold", "n_splits shuffle random_state"),
        _splitter("StratifiedShuffleSplit", "n_splits test_size train_size random_state"),
        _splitter("TimeSeriesSplit", "n_splits max_train_size test_size gap"),
    ]
)

# Results are in pickles only.
_RESULTS = {
    "Explanation": StoredClass(
        "record",
        "nearkin.explain.explanation:Explanation",
        "prediction probabilities ids distances shares targets query rows columns contributions "
        "shared tie prior_share remoteness unfamiliar is_far_out voter",
        defaults={"id_column": None, "date_column": None, "costs": None, "missing": ()},
        renamed={"voter": "neighbor_kind"},
    ),
    "OutlierExplanation": _record(
        "nearkin.auto.outliers.explanation:OutlierExplanation",
        "prediction probabilities ids distances shares targets query rows columns contributions "
        "is_far_out score threshold cells",
    ),
    "OddCell": _record(
        "nearkin.auto.outliers.explanation:OddCell", "column value usual usual_row share"
    ),
    "Explanations": StoredClass("state", "nearkin.explain.explanation:Explanations", ""),
    "Tie": _record("nearkin.explain.neighbor_weights:Tie", "n_rows n_places distance"),
    "Evaluation": StoredClass(
        "record",
        "nearkin.model_selection.evaluation.result:Evaluation",
        "method scores intervals baselines rows truth predictions classes",
        defaults={
            "baseline_intervals": {},
            "positive_class": None,
            "calibration_curves": {},
            "precision_recall_curves": {},
            "heading": "Unseen rows",
            "others": (),
        },
    ),
    "ValidationCurve": _record(
        "nearkin.diagnostics.curves:ValidationCurve",
        "ks training validation best_k good_range measure",
    ),
    "BiasVariance": _record(
        "nearkin.diagnostics.curves:BiasVariance", "ks bias variance error train_size"
    ),
    "LearningCurve": _record("nearkin.diagnostics.curves:LearningCurve", "sizes errors k measure"),
    "Distances": _record(
        "nearkin.diagnostics.geometry:Distances", "n_columns spread contrast relative"
    ),
    "Concentration": _record("nearkin.diagnostics.geometry:Concentration", "data uniform"),
    "Hubness": _record("nearkin.diagnostics.geometry:Hubness", "skewness never hubs counts"),
    "ErrorBounds": _record("nearkin.diagnostics.overlap:ErrorBounds", "lower upper"),
    "Overlap": _record("nearkin.diagnostics.overlap:Overlap", "classes shares overall"),
    "Suspects": _record(
        "nearkin.diagnostics.suspect_rows:Suspects", "rows targets suggested scores n_checked"
    ),
    "Outliers": _record("nearkin.diagnostics.outlier_rows:Outliers", "rows scores n_checked"),
    "Diagnosis": _record(
        "nearkin.diagnostics.verdict:Diagnosis",
        "n_rows concentration intrinsic_dimension hubness outliers evaluation "
        "validation_curve bias_variance learning_curve suspect_labels bayes_error_bounds "
        "class_overlap",
    ),
}

# A cluster's model is a folder. Its manifest and each of its shards are stored as a dict.
MANIFEST_KEYS = ("class", "state")
SHARD_KEYS = ("fit_id", "number", "rows")
# Of the dict that a state in a manifest has under "shards".
SHARDED_INDEX_KEYS = (
    *("fit_id", "sizes", "n_features", "column_names", "metric", "metric_params"),
    *("algorithm", "recall", "memory", "needs_client"),
)
_CLUSTER_KEYS = "n_neighbors weights metric metric_params algorithm recall memory"
IN_FOLDERS = {
    "Index": StoredClass("state", "nearkin.distributed.index:Index", "shards"),
    "KNeighborsClassifier": StoredClass(
        "estimator",
        "nearkin.distributed.estimators:KNeighborsClassifier",
        f"{_CLUSTER_KEYS} {_VOTE_KEYS}",
        "shards labels class_weights",
    ),
    "KNeighborsRegressor": StoredClass(
        "estimator",
        "nearkin.distributed.estimators:KNeighborsRegressor",
        f"{_CLUSTER_KEYS} aggregate",
        "shards",
    ),
}

IN_FILES: dict[str, StoredClass] = (
    ESTIMATORS | TREES | _IMPUTER_PARTS | _SEARCH_PARTS | _TABLE_PARTS | _AUTO_PARTS | _SPLITTERS
) | _OUTLIER_PARTS
IN_PICKLES: dict[str, StoredClass] = IN_FILES | _RESULTS
