"""The density of a model's data, given its hyperparameters."""
