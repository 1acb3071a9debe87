"""GPs whose data are not Gaussian: variational ones, and preference models.

`kinds` knows where each class keeps its prior and its likelihood, and `rows` its data. `whitening`
writes the latent function in terms of standard normal coefficients, and `propagation` finds a
Gaussian over those, with the integrals of `tilting`.
"""
