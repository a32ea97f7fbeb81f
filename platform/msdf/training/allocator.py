"""The C allocator's settings for a process that trains."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """By default glibc gives a step's tensors back to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        # The padding is a whole heap of a thread's arena, which would otherwise be unmapped once it is empty.
        for option, size in {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26, _MMAP_THRESHOLD: 2**25}.items():
            ctypes.CDLL(None).mallopt(option, size)
