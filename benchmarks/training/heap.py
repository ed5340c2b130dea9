"""A setting of the C allocator, for processes that are ours alone."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""Options of glibc's `mallopt`."""
_KEPT_BYTES, _LARGEST_REUSED_BYTES = 2**28, 2**25


def keep_freed_memory() -> None:
    """glibc gives each freed tensor back to the system, and every page of the next one then faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
