"""The Auto models: metric learning and a tuned ensemble of k-NN models, for a raw table.

`estimators` and `base` are the public classes. `tuning` is what `fit` does, and it gives an
`Ensemble`, which makes the predictions.
"""
