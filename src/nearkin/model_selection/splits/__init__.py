"""Splitting rows into training and test rows: at random, by group or by time."""
