"""Settings of the host's memory."""

import ctypes
import os
from functools import cache


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's activations to the system, only to fault them in again.

    Thresholds that the user has set stay.
    """
    chosen = os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}
    if not chosen and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)


def keep_few_kernels() -> None:
    """oneDNN builds a kernel for each new token count, and would keep 1,024 of them at 0.4 MB each.

    It and torch's wrapper read their limits at their first product. These hold a layer's shapes.
    """
    for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(limit, "128")
