"""Disk space that is set aside for a growing file: the audit log, or the store's write-ahead log.

The blocks are allocated to the file itself, past its end, so its size and content do not change.
No other writer can take them, not even root. A spare file to delete in need would not do: what it
frees goes to whoever writes first.

The last part of a reserve is only for urgent writes, by which an administrator stops someone.
"""

import ctypes
import errno
import os
import sys

RESERVE_BYTES = 8 * 2**20
URGENT_BYTES = 2 * 2**20
STEP_BYTES = 2**18  # The least that is worth allocating.
FALLOC_FL_KEEP_SIZE = 1

_libc = ctypes.CDLL(None, use_errno=True)


def refill(descriptor: int) -> int:
    """Refill a file's reserve as far as the disk allows.

    Returns how many bytes may be added to the file by writes that are not urgent.
    """
    found = os.fstat(descriptor)
    held = found.st_blocks * 512 - found.st_size
    for wanted in (RESERVE_BYTES, URGENT_BYTES + 2 * STEP_BYTES):
        if held < wanted - STEP_BYTES and _allocate(descriptor, found.st_size, wanted):
            held = wanted
    return max(held - URGENT_BYTES, 0)


def release(descriptor: int) -> None:
    """Give back the reserve of a file that will grow no more."""
    os.ftruncate(descriptor, os.fstat(descriptor).st_size)


def _allocate(descriptor: int, offset: int, length: int) -> bool:
    """False if the disk is full. Where nothing can be set aside, as on ZFS, writes just try."""
    extent = ctypes.c_long(offset), ctypes.c_long(length)
    if sys.platform == "linux" and _libc.fallocate(descriptor, FALLOC_FL_KEEP_SIZE, *extent) < 0:
        return ctypes.get_errno() not in (errno.ENOSPC, errno.EDQUOT)
    return True
