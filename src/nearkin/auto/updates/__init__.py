"""Adding rows to a fitted model, and forgetting them."""
