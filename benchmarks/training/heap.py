"""How memory is freed, in processes that are ours alone."""

import atexit
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""Options of glibc's `mallopt`."""
_OBJECTS_A_COLLECTION = 20_000
"""At Python's 700, importing diffusers sets off thousands of collections."""
_KEPT_BYTES, _LARGEST_REUSED_BYTES = 2**28, 2**25


def tune() -> None:
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)  # or Python spends a second on a last collection
    # glibc gives each freed tensor back to the system, and every page of the next one then faults.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
