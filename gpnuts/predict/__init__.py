"""Predictions of all members, from functions of one.

`mapping` records such a function and runs it for every member. `predictor` conditions the members
on their data with it, and `mixture` shows the result to BoTorch.
"""
