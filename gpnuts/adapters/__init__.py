"""A GP's priors, constraints and marginal likelihood as a World, and its draws as a hyperposterior.

`adapter` is the way in. `priors` gives each parameter its density, `likelihoods` gives the data
theirs, `posterior` declares the World of both, and `batches` splits independent outputs.
"""
