"""The C allocator's settings for a process that trains."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """By default glibc gives a step's tensors back to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        # A top pad as large as a thread's heap (64 MB) stops glibc from unmapping that heap when it is empty.
        for option, size in {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26, _MMAP_THRESHOLD: 2**25}.items():
            ctypes.CDLL(None).mallopt(option, size)
