"""The weight-space view: Bayesian linear regression and least squares on the features of a basis.

Throughout, there are n labelled rows, m features and t outputs. Φ is the (n, m) matrix of features, α the prior
precision of the weights, and β the noise precision. A *factor* is the upper-triangular R with RᵀR = precision.
"""
