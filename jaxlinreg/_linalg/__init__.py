"""Linear algebra at full precision: Cholesky factors, roots of a covariance, least squares, and minimisation.

Throughout, n counts rows, m counts features and t counts outputs. Φ is the (n, m) matrix of features, and φ is one of
its rows. The *factor* of a matrix is the upper-triangular R for which RᵀR is that matrix.
"""
