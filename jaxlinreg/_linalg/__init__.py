"""Products at full precision, the Cholesky factor, roots of a covariance, the solver and the optimiser."""
