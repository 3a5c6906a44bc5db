"""Has a CPU worker keep the memory that it frees, as torch's allocator does on a GPU."""

import ctypes

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc would give each step's activations back to the kernel, and the next step would fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # its largest value
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_TOP_PAD, 2**26)  # keeps the heaps of threads other than the first, in one of which Ray trains
