"""Compiled code on disk, private to its user. A damaged or missing entry is built again."""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import llvmlite
import platformdirs
import scipy
import torch

from gpnuts.compiler.native.jit import processor

T = TypeVar("T")


def directory() -> Path:
    """Return the cache's folder: `GPNUTS_CACHE_DIR`, or the platform's usual place."""
    return Path(os.environ.get("GPNUTS_CACHE_DIR") or platformdirs.user_cache_dir("gpnuts"))


@functools.cache
def _toolchain() -> bytes:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    versions = (torch.__version__, llvmlite.__version__, scipy.__version__, processor())
    return hashlib.sha256(sources + repr(versions).encode()).digest()


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def cached(key: str, build: Callable[[], T]) -> T:
    """Return what `build` returned for `key` on this toolchain, calling it only if need be."""
    name = hashlib.sha256(_toolchain() + key.encode()).hexdigest()
    folder = directory()
    with contextlib.suppress(OSError), open(folder / name, "rb") as file:
        checksum, payload = file.read(32), file.read()
        # An entry is code: run none that someone else could have written.
        if _is_private(os.fstat(file.fileno())) and checksum == _checksum(name, payload):
            return pickle.loads(payload)
    built = build()
    payload = pickle.dumps(built)
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts, name)
            draft.touch(mode=0o600)
            draft.write_bytes(_checksum(name, payload) + payload)
            os.replace(draft, folder / name)
    return built
