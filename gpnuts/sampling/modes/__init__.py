"""The search for the modes at which chains start."""
