"""Tunes glibc's allocator. It changes process state, so only the entry points call it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_MIB = 2**20
_TRIM_THRESHOLD_BYTES = 2047 * _MIB
_FALLBACK_MMAP_THRESHOLD_BYTES = 32 * _MIB  # Older glibc versions reject larger values.
# The standard network's largest activation has 256 MiB. Larger blocks would fragment the heap.
_MMAP_THRESHOLD_BYTES = 300 * _MIB


def reuse_freed_memory() -> None:
    """Raise glibc's trim and mmap thresholds, so that freed memory stays in the heap.

    Otherwise each step returns its tensors' memory to the system, and the next step page-faults it in again.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
    mallopt(_M_MMAP_THRESHOLD, _FALLBACK_MMAP_THRESHOLD_BYTES)
    mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
