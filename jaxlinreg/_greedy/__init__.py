"""Scoring and greedy selection."""
