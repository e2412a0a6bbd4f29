"""The estimators that hold an index of their training rows."""
