"""Copying, inspecting and running GPyTorch's modules, for the fit and for prediction alike."""
