"""The greedy methods. Each finds the exact greedy picks for one family of acquisition functions."""
