"""The model file: arrays and JSON, with nothing of what they mean."""
