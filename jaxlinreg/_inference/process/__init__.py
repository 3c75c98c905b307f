"""The function-space view: Gaussian process regression with a kernel."""
