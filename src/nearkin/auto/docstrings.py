"""The parts that the docstrings of the two Auto models share."""

AUTO_PARAMETERS = """kinds : dict, optional
        Overrides how columns are read. From a name or a position to ``"number"``, ``"category"``,
        ``"boolean"``, ``"date"``, ``"text"``, ``"vector"`` or ``"ignore"``.
    n_neighbors, metric, weights, aggregate : optional
        Fix what is otherwise tuned, with the plain estimator's values. The metric applies to
        the weighted columns. Giving `n_neighbors` gives one model rather than an ensemble.
    blend : bool, default=True
        Whether several neighbour models may be averaged.
    text_encoder : str or object, optional
        For text, instead of TF-IDF: the name or folder of a sentence-transformers model, which
        needs the ``text`` extra, or an object whose ``encode`` turns texts into vectors.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    random_state : int, default=0
        Seeds the hash of row content from which samples and splits are drawn.
    recall : float, default=1.0
        Below 1, predictions on large tables may search approximately. Tuning is always exact."""

AUTO_ATTRIBUTES = """kinds_ : dict
        How each column was read. Those of the kinds ``"identifier"``, ``"constant"``, ``"copy"``
        (of the target) and ``"ignore"`` are left out.
    notes_ : dict
        Why a column was left out, or what else is worth knowing of it.
    column_weights_ : dict
        Each used column's share of the distance between rows, the largest first.
    models_ : list of dict
        The neighbour models that are averaged: the share, scaling, metric, k, weights, aggregate.
    time_column_, group_column_ : str or None
        The columns by which a row is later than the fitted ones, or of a new group.
    cases_ : dict
        The `models_` for each case that the model tells apart: ``"familiar rows"``, ``"later
        rows"``, ``"new groups"`` and ``"later rows of new groups"``. It is empty if there is one.
    effective_metric_ : str
        The metric of `kneighbors`, by which the rows of `transform` are to be compared.
    ids_, n_features_in_, feature_names_in_
        As for the plain estimators."""
