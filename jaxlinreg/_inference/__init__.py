"""Bayesian inference: the model, the beliefs, and the verbs that condition them and predict from them."""
