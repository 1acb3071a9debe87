"""One limit on BLAS's threads for all fits that run at the same time."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController


class BlasThreads:
    """Limits BLAS's threads, which all of a process shares, until the last user has left."""

    def __init__(self) -> None:
        self._lock, self._users, self._restore = threading.Lock(), 0, ExitStack()

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        import scipy.linalg  # noqa: F401  The controller sees only libraries that are loaded.

        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def limit(self, threads: int) -> Iterator[None]:
        """Allow at most `threads` threads, unless an earlier user's limit is in force."""
        with self._lock:
            if not self._users:
                allowed = [library["num_threads"] for library in self._controller.info()]
                limiter = self._controller.limit(limits=min(allowed + [threads]))
                self._restore.enter_context(limiter)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._restore.close()


blas_threads = BlasThreads()
