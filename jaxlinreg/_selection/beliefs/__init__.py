"""A prior or a posterior as the greedy methods hold it: given any pending rows, and ready to observe picks."""
