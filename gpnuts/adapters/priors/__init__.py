"""From a model's registered priors to one density for each parameter.

`terms` finds the priors. `assignment` decides which is the density of which parameter: a prior
that is `monotone` in a parameter is its density, and any other is an extra *factor*. `defaults`
fills the gaps, and `conditionals` joins all that is known about one parameter.
"""
