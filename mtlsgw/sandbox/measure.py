"""Measuring the room that a child's files take on the disk.

The gateway runs this module as a program, because a walk in one of its own threads would compete
with the event loop for the GIL. Like confine.py, it imports only the standard library. It reads the
arguments of `measure` from its input, and prints the result.

The child may change its folders during the walk, so no link is followed.
"""

import errno
import marshal
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

# For opening what a child may have replaced with a link or a pipe.
FILE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
FOLDER_FLAGS = FILE_FLAGS | os.O_DIRECTORY
REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

MAX_DEPTH = 200  # The walk holds a descriptor for each level.
ENTRY_BYTES = 4096  # The least that a file counts for, so that a bound on bytes also bounds inodes.

Entry = tuple[int, str, os.stat_result, int]  # Its open folder, name, status and depth.
File = tuple[tuple[int, int], int, float]  # Its device and inode, size, and time of last change.


def walk(name: str, mode: int, parent: int | None = None, depth: int = 1) -> Iterator[Entry]:
    """Yield the entries beneath a folder, down to MAX_DEPTH. A folder comes after its content.

    A folder of ours that lacks the permissions in `mode` is given them. Another user's is skipped
    if it cannot be read.
    """
    ours = False
    try:
        found = os.lstat(name, dir_fd=parent)
        ours = bool(mode) and found.st_uid == os.geteuid() and stat.S_ISDIR(found.st_mode)
        if ours and ~found.st_mode & mode:
            with suppress(ValueError, NotImplementedError):  # It has become a link.
                os.chmod(name, found.st_mode | mode, dir_fd=parent, follow_symlinks=False)
        folder = os.open(name, FOLDER_FLAGS, dir_fd=parent)
        try:
            yield from _entries(folder, mode, depth)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in REPLACED and (ours or error.errno != errno.EACCES):
            raise


def _entries(folder: int, mode: int, depth: int) -> Iterator[Entry]:
    for name in os.listdir(folder):
        try:
            found = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(found.st_mode) and depth < MAX_DEPTH:
            yield from walk(name, mode, folder, depth + 1)
        yield folder, name, found, depth


def measure(
    private: list[str],
    personal: list[str],
    common: list[str],
    written: int,
    pids: list[int],
    since: float,
    enough: int,
) -> int:
    """The bytes of a child's files that have changed since a Unix time. It stops at `enough`.

    - `private` are its home and its temporary folder. They count, and so do the deleted files that
      its processes keep. If it hides a part of them, the result is `enough`.
    - `personal` are other folders that only its identity writes. They count too.
    - Others may write in `common` folders, and to the files that it has open. Those count only up
      to the bytes that it has `written`.

    What lies on another disk than its home does not count.
    """
    device, seen = os.stat(os.path.dirname(private[0])).st_dev, set()

    def total(groups: Iterable[Iterable[File]], most: int) -> int:
        size = 0
        for group in groups:
            for inode, each, changed in group if size < most else ():
                if changed >= since and inode not in seen:
                    seen.add(inode)
                    if (size := size + max(each, ENTRY_BYTES)) >= most:
                        return most
        return size

    held = [found for pid in pids for found in _open_files(pid) if found.st_dev == device]
    deleted = [_as_file(found) for found in held if not found.st_nlink]
    mapped = (file for pid in pids for file in _deleted_mappings(pid) if file[0][0] == device)
    try:
        own = [deleted, mapped, *map(_private_files, private), _files_in(personal, device)]
        size = total(own, enough)
    except PermissionError:
        return enough
    others = [map(_as_file, held), _files_in(common, device)]
    return size + total(others, min(written, enough - size))


def _as_file(found: os.stat_result) -> File:
    return (found.st_dev, found.st_ino), found.st_blocks * 512, found.st_ctime


def _private_files(folder: str) -> Iterator[File]:
    for _, name, found, depth in walk(folder, stat.S_IRUSR | stat.S_IXUSR):
        if depth == MAX_DEPTH and stat.S_ISDIR(found.st_mode):
            raise PermissionError(f"{name} lies too deep to be read")
        yield _as_file(found)


def _files_in(paths: list[str], device: int) -> Iterator[File]:
    for path in paths:
        with suppress(FileNotFoundError):
            if (top := os.lstat(path)).st_dev == device:
                yield _as_file(top)
                yield from (_as_file(found) for _, _, found, _ in walk(path, 0))


def _open_files(pid: int) -> Iterator[os.stat_result]:
    with suppress(OSError):  # It has ended.
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if stat.S_ISREG((found := os.stat(f"/proc/{pid}/fd/{number}")).st_mode):
                    yield found


def _deleted_mappings(pid: int) -> Iterator[File]:
    """Deleted files that are mapped as shared memory. Only the mapping's size can be known."""
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            span, rights, _, device, inode, *_ = line.split()
            if rights.endswith(b"s") and line.endswith(b" (deleted)\n"):
                start, end = (int(part, 16) for part in span.split(b"-"))
                major, minor = (int(part, 16) for part in device.split(b":"))
                yield (os.makedev(major, minor), int(inode)), end - start, float("inf")


if __name__ == "__main__":
    print(measure(**marshal.load(sys.stdin.buffer)))
