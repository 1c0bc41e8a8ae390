"""Measuring the room that a child's files take on the disk.

The gateway runs this module as a program, because a walk in one of its own threads would compete
with the event loop for the GIL. Like confine.py, it imports only the standard library. It reads the
arguments of `measure` from its input, and writes the result, both with `marshal`.

The child may change its folders during the walk, so no link is followed.
"""

import errno
import marshal
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

# For opening what a child may have replaced with a link or a pipe.
FILE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
FOLDER_FLAGS = FILE_FLAGS | os.O_DIRECTORY
REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

MAX_DEPTH = 200  # The walk holds a descriptor for each level.
ENTRY_BYTES = 4096  # The least that a file counts for, so that a bound on bytes also bounds inodes.

Entry = tuple[int, str, os.stat_result, int]  # Its open folder, name, status and depth.
File = tuple[tuple[int, int], int, float]  # Its device and inode, size, and time of last change.
Sizes = dict[str, tuple[int, int]]  # By folder: of all its files, and of those that have changed.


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
    pids: Sequence[int] = (),
    personal: Sequence[str] = (),
    common: Sequence[str] = (),
    written: int = 0,
    since: float = 0,
    enough: float = float("inf"),
    inodes: bool = False,
) -> Sizes | None:
    """The room that a child's files take, and those that have changed since a Unix time.

    - `private` are its home and its temporary folder. The deleted files that its processes keep
      count as the home's. If it hides a part of them, the result is None.
    - `personal` are other folders that only its identity writes.
    - Others may write in `common` folders, and to the files that it has open.

    It stops once the changed files of the first two kinds reach `enough`, and those of the last
    the bytes that it has `written`. With `inodes`, each file counts as ENTRY_BYTES. What lies on
    another disk than its home does not count.
    """
    device, seen = os.stat(os.path.dirname(private[0])).st_dev, set()
    sizes: Sizes = {}

    def add(groups: Iterable[tuple[str, Iterable[File]]], left: float) -> None:
        for folder, files in groups if left > 0 else ():
            for inode, size, time in files:
                if inode not in seen:
                    seen.add(inode)
                    size = ENTRY_BYTES if inodes else max(size, ENTRY_BYTES)
                    new = int(min(size, left)) if time >= since else 0
                    total, changed = sizes.get(folder, (0, 0))
                    sizes[folder] = total + size, changed + new
                    if (left := left - new) <= 0:
                        return

    held = [each for pid in pids for each in _open_files(pid) if each[1].st_dev == device]
    deleted = [_as_file(found) for _, found in held if not found.st_nlink]
    mapped = (file for pid in pids for file in _deleted_mappings(pid) if file[0][0] == device)
    own: list[tuple[str, Iterable[File]]] = [(private[0], deleted), (private[0], mapped)]
    own += [(folder, _private_files(folder)) for folder in private]
    try:
        add([*own, *((folder, _files_in(folder, device)) for folder in personal)], enough)
    except PermissionError:
        return None
    opened = [(os.path.dirname(path), [_as_file(found)]) for path, found in held]
    add([*opened, *((folder, _files_in(folder, device)) for folder in common)], written)
    return sizes


def _as_file(found: os.stat_result) -> File:
    return (found.st_dev, found.st_ino), found.st_blocks * 512, found.st_ctime


def _private_files(folder: str) -> Iterator[File]:
    for _, name, found, depth in walk(folder, stat.S_IRUSR | stat.S_IXUSR):
        if depth == MAX_DEPTH and stat.S_ISDIR(found.st_mode):
            raise PermissionError(f"{name} lies too deep to be read")
        yield _as_file(found)


def _files_in(path: str, device: int) -> Iterator[File]:
    with suppress(FileNotFoundError):
        if (top := os.lstat(path)).st_dev == device:
            yield _as_file(top)
            yield from (_as_file(found) for _, _, found, _ in walk(path, 0))


def _open_files(pid: int) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):  # It has ended.
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if stat.S_ISREG((found := os.stat(link := f"/proc/{pid}/fd/{number}")).st_mode):
                    yield os.readlink(link), found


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
    marshal.dump(measure(**marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
