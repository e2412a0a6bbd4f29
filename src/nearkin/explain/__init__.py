"""Explanations: the rows behind a prediction, and how unusual a query is."""
