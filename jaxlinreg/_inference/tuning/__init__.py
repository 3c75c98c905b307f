"""`tune`, which maximises the marginal likelihood over the hyperparameters."""
