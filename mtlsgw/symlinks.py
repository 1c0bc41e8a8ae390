"""Resolving symbolic links in paths, for the `under` rule, without blocking the event loop."""

import ctypes
import errno
import os
import re
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path

import trio

# Its own threads, so that a mount that hangs holds up nothing else.
_threads = trio.CapacityLimiter(8)

# Matches a name that Unicode can spell in another, equivalent way. Three ASCII characters can.
HAS_EQUIVALENT = re.compile(r"[^\x00-\x7f]|[K;`]")

MOST_ON_THE_LOOP = 32
OPENAT2, AT_FDCWD = 437, -100
RESOLVE_NO_SYMLINKS, RESOLVE_CACHED = 0x04, 0x20

if sys.platform == "linux":
    _syscall = ctypes.PyDLL(None, use_errno=True).syscall
    _how = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS | RESOLVE_CACHED)
    _size = ctypes.c_size_t(ctypes.sizeof(_how))

    def _known_direct(path: str) -> bool:
        """Whether the kernel's cache alone shows a path to have no link. This never waits."""
        descriptor = _syscall(OPENAT2, AT_FDCWD, os.fsencode(path), _how, _size)
        if descriptor < 0:
            return ctypes.get_errno() == errno.ENOENT and not HAS_EQUIVALENT.search(path)
        os.close(descriptor)
        return True

else:

    def _known_direct(path: str) -> bool:
        return False


async def resolve(paths: list[str]) -> dict[str, str]:
    """Map each path to where it really leads.

    A path that cannot be resolved is left out, and so counts as outside every folder.
    The paths are absolute and normalised, as `Tool.paths` gives them.
    """
    if len(paths) <= MOST_ON_THE_LOOP and all(map(_known_direct, paths)):
        return {path: path for path in paths}
    return await trio.to_thread.run_sync(
        _resolve_all, paths, limiter=_threads, abandon_on_cancel=True
    )


def _resolve_all(paths: list[str]) -> dict[str, str]:
    resolved = {}
    for path in paths:
        with suppress(OSError, RecursionError):
            resolved[path] = _real(path)
    return resolved


def _real(path: str) -> str:
    try:
        return os.path.realpath(path, strict=True)
    except (FileNotFoundError, NotADirectoryError):
        real = os.path.realpath(path)  # A file yet to be made. A dangling link is still followed.
    if HAS_EQUIVALENT.search(real):
        _refuse_equivalent_links(Path(real))
    return real


def _refuse_equivalent_links(path: Path) -> None:
    """Raise if an equivalent spelling has a link. Some servers fall back to such a spelling."""
    folders = [Path(path.anchor)]
    for name in path.parts[1:]:
        folders = [entry for folder in folders for entry in _entries_like(folder, name)]
        if any(entry.is_symlink() for entry in folders):
            raise OSError(errno.ELOOP, "another spelling of this path has a link", str(path))


def _entries_like(folder: Path, name: str) -> list[Path]:
    if os.path.lexists(folder / name):
        return [folder / name]
    if not HAS_EQUIVALENT.search(name) or not folder.is_dir():
        return []
    wanted = unicodedata.normalize("NFC", name)
    return [e for e in folder.iterdir() if unicodedata.normalize("NFC", e.name) == wanted]
