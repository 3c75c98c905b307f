"""Greedy selection: one loop, and the methods that say how a round of it picks."""
