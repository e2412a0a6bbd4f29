"""What `fit` does: cross-validating k-NN models, and choosing which to average."""
