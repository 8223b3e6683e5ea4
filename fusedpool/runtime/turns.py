"""Has the processes that share a compiler's cache build each kernel once.

A server's ranks start together and all miss the cache. Each takes the kernels that no other is building, so they share
the work, and then finds the rest in the cache.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock, Timeout

# For another process's kernel, which takes a few seconds. After that it is presumed stopped, and not waited for again.
_PATIENCE_SECONDS = 30.0


def cache_of(variant: str) -> Path:
    """Where this variant's compiler keeps its kernels. Locks lie there too, so that just its users share them."""
    if variant == "triton":
        import triton  # Importing it takes a second.

        return Path(triton.knobs.cache.dir)
    return Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))


def build_in_turns(cache: Path, operations: Iterable[str], build: Callable[[str], None]) -> None:
    """Call `build` once for each operation, in any order, and not while another process does for the same one."""

    def built(operation: str, seconds: float) -> bool:
        lock = FileLock(cache / f"fusedpool-{operation}.lock")
        try:
            lock.acquire(seconds)
        except Timeout:
            return False
        except (OSError, NotImplementedError):  # A read-only cache, or one without locks: that only costs time.
            pass
        try:
            build(operation)
        finally:
            lock.release()
        return True

    patience = _PATIENCE_SECONDS
    for operation in [operation for operation in operations if not built(operation, 0)]:
        if not built(operation, patience):
            patience = 0
            build(operation)
