"""Greedy batch selection: `score`, `select` and `propose`, and the loop that they share."""
