"""`evaluate`: a model's score on rows that it has not seen, beside the baselines'."""
