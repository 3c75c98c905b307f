"""The weight-space view: Bayesian linear regression and least squares on the features of a basis."""
