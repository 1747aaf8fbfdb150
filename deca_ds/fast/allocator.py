"""One setting of the host's allocator."""

import ctypes
from functools import cache


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's activations to the system, only to fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)
