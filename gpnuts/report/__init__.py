"""Draws for people to read: the summary table, ArviZ data and the measures of mixing."""
