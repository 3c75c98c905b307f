"""A belief as the greedy methods work with it: given the pending rows, and ready to observe picks."""
