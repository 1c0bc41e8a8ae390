"""Each child's own folders: a home that lasts, and a temporary folder that ends with it.

Children write in these folders, even while we read them, so nothing here follows a link.
"""

import fcntl
import hashlib
import logging
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from mtlsgw.identity.caller import Caller
from mtlsgw.sandbox.measure import MAX_DEPTH, walk
from mtlsgw.sandbox.process import kill_marked
from pki.files import opened

log = logging.getLogger(__name__)

# The folder names of the homes that belong to no caller: a shared child's and the catalog child's.
SHARED, CATALOG = "shared", "catalogue"
LONGEST_TMPDIR = 40


# Homes.


def home_of(state_dir: Path, backend: str, whose: Caller | str) -> Path:
    """The path of a home. `whose` is a caller, SHARED or CATALOG."""
    folder = whose if isinstance(whose, str) else f"{_label(whose.owner)}-{whose.key}"
    return state_dir / "homes" / quote(backend, safe="").replace(".", "%2E") / folder


def _label(name: str) -> str:
    """A name for a folder: a readable part, then a digest that makes it unique."""
    readable = re.sub(r"[^A-Za-z0-9]", "_", name)[:24]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def make_home(home: Path) -> None:
    for folder in (home.parent.parent, home.parent, home):
        folder.mkdir(mode=0o700, exist_ok=True)
    make_private(home)


def make_private(folder: Path) -> None:
    """Make a folder that other users cannot enter, or close one of ours to them.

    Missing parents are made likewise. A link, a file and another user's folder are left alone.
    """
    for each in (*reversed(folder.parents), folder):
        if not os.path.lexists(each):
            each.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and found.st_mode & 0o077:
        with suppress(OSError, NotImplementedError):  # It is read-only, or has become a link.
            os.chmod(folder, stat.S_IMODE(found.st_mode) & ~0o077, follow_symlinks=False)


def homes_of(state_dir: Path, name: str) -> list[Path]:
    """The homes of every identity of this name, at every backend."""
    return sorted((state_dir / "homes").glob(f"*/{_label(name)}-*"))


def remove_homes(state_dir: Path, name: str) -> list[Path]:
    homes = homes_of(state_dir, name)
    for home in homes:
        remove_tree(home)
    return homes


def remove_tree(top: Path) -> None:
    """Remove a folder of any depth, even parts that were made read-only, as Go's cache is."""
    more = True
    while more:
        more = False
        for folder, name, found, depth in walk(str(top), stat.S_IRWXU):
            if not stat.S_ISDIR(found.st_mode):
                os.unlink(name, dir_fd=folder)
            elif depth < MAX_DEPTH:
                os.rmdir(name, dir_fd=folder)
            else:  # Move it up, for the next walk.
                os.chmod(name, stat.S_IRWXU, dir_fd=folder, follow_symlinks=False)
                os.rename(name, top / secrets.token_hex(8), src_dir_fd=folder)
                more = True
    top.rmdir()


# Temporary folders.


class Scratch:
    """A child's temporary folder, locked while the child lives. Raises OSError if it is locked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mark = 2**62 + int(path.name, 16)  # Identifies the child's processes.
        self._link = Path(f"/tmp/mtlsgw-{path.name}")
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            raise

    def short_path(self) -> Path:
        """A name for the folder that leaves room for a Unix socket's, which ends at 107 bytes."""
        if len(os.fsencode(self.path)) > LONGEST_TMPDIR:
            with suppress(OSError):
                self._link.symlink_to(self.path)
                return self._link
        return self.path

    def remove(self) -> None:
        with suppress(OSError):
            if self._link.readlink() == self.path:
                self._link.unlink()
        try:
            remove_tree(self.path)
        except OSError as error:
            log.warning("cannot remove %s: %s", self.path, error)
        finally:
            os.close(self._lock)


def make_scratch(state_dir: Path) -> Scratch:
    with _scratch_root(state_dir, fcntl.LOCK_SH) as root:
        path = root / secrets.token_hex(5)
        path.mkdir(mode=0o700)
        return Scratch(path)


def clear_leftovers(state_dir: Path) -> None:
    """Kill the processes that a killed gateway left behind, and remove their temporary folders."""
    abandoned = []
    with _scratch_root(state_dir, fcntl.LOCK_EX) as root:
        for path in root.iterdir():
            with suppress(OSError, ValueError):  # It is in use, or not one of ours.
                abandoned.append(Scratch(path))
    for scratch in abandoned:
        kill_marked(scratch.mark)
        scratch.remove()


@contextmanager
def _scratch_root(state_dir: Path, lock: int) -> Iterator[Path]:
    """Lock the parent of all temporary folders, so that a new one never looks abandoned."""
    root = state_dir / "tmp"
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(mode=0o700, exist_ok=True)
    with opened(root) as descriptor:
        fcntl.flock(descriptor, lock)
        yield root
