"""Metric learning: an embedding of the encoded columns in which near rows have similar targets.

`learn` drives it. `basis` and `supervised` make the features, `optimize` learns their weights
under the loss of `nca`, and `embedding` applies the result. `network` is an embedding that also
mixes the columns, and `train_networks` learns it under the same loss.
"""
