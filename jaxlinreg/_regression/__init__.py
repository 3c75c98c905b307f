"""Least squares, the posterior, prediction, evidence and tuning."""
