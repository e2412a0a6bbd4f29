"""Prediction intervals, prediction sets and calibrated probabilities."""
