"""The Auto models: metric learning and a tuned ensemble of k-NN models, for a raw table.

`classifier` and `regressor` hold the public classes, and `base` their `fit`. That calls `tuning`,
which gives an `Ensemble`, which makes the predictions.
"""
