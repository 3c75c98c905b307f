"""Pytrees, errors, input checks, chunking and the Cholesky factor."""
