"""Rewrites of a recorded graph that leave its outputs as they are."""
