"""Filling missing values from the nearest rows."""
