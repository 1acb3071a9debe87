"""A loss history of bounded size."""

import numpy as np

MAX_LENGTH = 2**17


class History:
    """Holds the mean loss of each block of `stride` steps. When it is full, the blocks double."""

    def __init__(self) -> None:
        self.stride, self.num_steps = 1, 0
        self._totals = np.zeros((2, MAX_LENGTH))  # The finite losses' sums, and their counts.

    def add(self, losses: np.ndarray) -> None:
        """Append the losses of further steps."""
        steps = self.num_steps + np.arange(len(losses))
        self.num_steps += len(losses)
        while self.num_steps > MAX_LENGTH * self.stride:
            halved = self._totals.reshape(2, -1, 2).sum(-1)
            self._totals, self.stride = np.hstack([halved, 0 * halved]), 2 * self.stride
        is_finite, first = np.isfinite(losses), (self.num_steps - len(losses)) // self.stride
        blocks = steps // self.stride - first
        for totals, terms in zip(self._totals, (np.nan_to_num(losses), is_finite), strict=True):
            added = np.bincount(blocks, terms)
            totals[first : first + len(added)] += added

    def means(self) -> np.ndarray:
        """Return each block's mean, or NaN if none of its losses was finite."""
        with np.errstate(invalid="ignore"):
            return np.divide(*self._totals[:, : -(-self.num_steps // self.stride)])
