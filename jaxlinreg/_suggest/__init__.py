"""`suggest`: fit a model, build an acquisition function, screen the candidates, select and report."""
