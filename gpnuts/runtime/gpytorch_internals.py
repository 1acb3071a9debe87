"""The private names of GPyTorch that are needed also where that library is not imported."""

from torch.distributions import Distribution


def is_interleaved(normal: Distribution) -> bool:
    """Return whether the covariance is ordered like the flattened mean."""
    return getattr(normal, "_interleaved", True)
