"""Frees the large arrays of models that are no longer used.

GPyTorch's modules refer to themselves, so only Python's cycle collector frees them. It counts
objects and not bytes, and would leave the factors of dozens of earlier fits in memory.
"""

import gc

MAX_UNCOLLECTED_BYTES = 500_000_000  # To fill them takes far longer than a collection does.

_uncollected = 0


def note_allocation(size: int) -> None:
    """Count bytes that a model may come to hold, and run the collector when they are many."""
    global _uncollected
    _uncollected += size
    if _uncollected > MAX_UNCOLLECTED_BYTES and gc.isenabled():
        _uncollected = 0
        gc.collect()
