"""Working with files. A crash while writing leaves the old content or the new, never half."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pki.errors import UserError


def replace_file(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Create or replace a file atomically, and sync it to disk."""
    _write_then(os.replace, path, content, mode)


def write_new_key(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read. An existing one is never overwritten."""
    try:
        _write_then(_publish_new, path, content, 0o600)
    except FileExistsError:
        raise UserError(f"{path} already exists; move it away or choose another place") from None


def _publish_new(temporary: str, path: Path) -> None:
    """Give the temporary file its name, or raise FileExistsError."""
    try:
        os.link(temporary, path)
    except OSError as error:
        # An offline CA may live on a memory stick, and FAT has no hard links.
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EINVAL):
            raise
        path.touch(exist_ok=False)
        os.replace(temporary, path)


def _write_then(publish: Callable[[str, Path], None], path: Path, data: bytes, mode: int) -> None:
    """Write and sync a temporary file beside `path`, then let `publish` put it in place."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.chmod(temporary, mode)
        publish(temporary, path)
        sync_folder(path.parent)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def sync_folder(folder: Path) -> None:
    """Make a new or renamed entry survive a power cut. Windows cannot open folders."""
    if os.name == "posix":
        with opened(folder) as descriptor:
            os.fsync(descriptor)


@contextmanager
def opened(path: Path | str, flags: int = 0, folder: int | None = None) -> Iterator[int]:
    """Yield a read-only descriptor, and close it afterwards. `folder` is where `path` starts."""
    descriptor = os.open(path, os.O_RDONLY | flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def file_stamp(path: Path | str) -> tuple[int, ...]:
    """Metadata that changes with any write, rename or chmod, in one system call.

    It is empty if the file is missing.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
