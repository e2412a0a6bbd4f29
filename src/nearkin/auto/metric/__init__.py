"""Metric learning: an embedding of the encoded columns in which near rows have similar targets.

`learn` makes the candidate embeddings, which are of two learned kinds:

- `embedding` weighs each column. `basis` and `supervised` make its features, and `train_weights`
  learns their weights.
- `network` also mixes the columns, and `train_networks` learns it.

Both minimise the loss in `loss`, with `adam`. The benchmark suite `boosting` shows the effect of
this package's constants on error and on time.
"""
