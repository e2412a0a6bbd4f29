"""Metric learning: an embedding of the encoded columns in which near rows have similar targets.

`learn` drives it. `basis` and `supervised` make the features, `optimize` learns their weights
under the loss of `nca`, and `embedding` applies the result.
"""
