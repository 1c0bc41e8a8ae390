"""Each child's own folders: a home that lasts, and a temporary folder that ends with it.

Children write in these folders, even while we read them, so nothing here follows a link.

A new home starts with the package caches of the backend's catalog child, to save downloads. They
are copied and never hard-linked, so that one identity's write cannot reach another.
"""

import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from mtlsgw.identity.caller import Caller
from mtlsgw.sandbox.measure import FILE_FLAGS, FOLDER_FLAGS, MAX_DEPTH, walk
from mtlsgw.sandbox.process import kill_marked
from pki.files import opened

log = logging.getLogger(__name__)

# The folder names of the homes that belong to no caller: a shared child's and the catalog child's.
SHARED, CATALOG = "shared", "catalogue"

CACHES = (
    ".npm/_cacache",
    ".npm/_npx",
    ".bun/install/cache",
    ".cache/node/corepack",
    ".cache/pip",
    ".cache/pnpm",
    ".cache/uv",
    ".local/share/pnpm/store",
    ".local/share/uv/python",
)
CACHE_DEPTH = 100


# Homes.


def home_of(state_dir: Path, backend: str, whose: Caller | str) -> Path:
    """The path of a home. `whose` is a caller, SHARED or CATALOG."""
    folder = whose if isinstance(whose, str) else f"{_label(whose.owner)}-{whose.key}"
    return state_dir / "homes" / quote(backend, safe="").replace(".", "%2E") / folder


def _label(name: str) -> str:
    """A name for a folder: a readable part, then a digest that makes it unique."""
    readable = re.sub(r"[^A-Za-z0-9]", "_", name)[:24]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def make_home(home: Path, seed: Path | None, scratch: Path) -> None:
    """Create a home if it is missing, with a copy of the package caches in the home `seed`.

    It is built in `scratch` and then renamed, so it appears whole or not at all.
    """
    if home.is_dir():
        return
    for folder in (home.parent.parent, home.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=scratch))
    try:
        if seed is not None:
            _copy_caches(seed, draft, home)
    except OSError as error:
        log.warning("%s starts without a package cache: %s", home, error)
        remove_tree(draft)
        draft.mkdir(mode=0o700)
    try:
        draft.rename(home)
    except OSError:
        remove_tree(draft)
        if not home.is_dir():  # Otherwise another start made it first.
            raise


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
    """A child's temporary folder, locked while the child lives. Raises OSError if it is locked.

    Its name is short, since the path of a Unix socket in it must fit in 107 bytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mark = 2**62 + int(path.name, 16)  # Identifies the child's processes.
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            raise

    def remove(self) -> None:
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


# Copying package caches. Each step starts from an open folder, so a child cannot swap in a link.


def _copy_caches(source: Path, draft: Path, home: Path) -> None:
    """Copy from the home `source` into `draft`, which is about to become `home`."""
    for cache in CACHES:
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(opened(source, FOLDER_FLAGS))
                for name in cache.split("/"):
                    folder = stack.enter_context(opened(name, FOLDER_FLAGS, folder))
            except OSError:
                continue  # There is no such cache, or a link stands in its place.
            _copy_folder(folder, draft / cache, (source, home), CACHE_DEPTH)


def _copy_folder(folder: int, target: Path, move: tuple[Path, Path], depth: int) -> None:
    if depth == 0:
        raise OSError(f"the cache is over {CACHE_DEPTH} folders deep")
    target.mkdir(mode=0o700, parents=True)
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):  # Removed meanwhile.
            mode = os.lstat(name, dir_fd=folder).st_mode
            if stat.S_ISLNK(mode):
                (target / name).symlink_to(_relocated(os.readlink(name, dir_fd=folder), *move))
            elif stat.S_ISDIR(mode):
                with opened(name, FOLDER_FLAGS, folder) as inner:
                    _copy_folder(inner, target / name, move, depth - 1)
            elif stat.S_ISREG(mode):
                with opened(name, FILE_FLAGS, folder) as file:
                    _copy_file(file, target / name)


def _relocated(link: str, source: Path, home: Path) -> Path | str:
    """Redirect a link that points into the source home to the same place in the new one."""
    return home / Path(link).relative_to(source) if Path(link).is_relative_to(source) else link


def _copy_file(file: int, target: Path) -> None:
    found = os.fstat(file)
    if not stat.S_ISREG(found.st_mode):
        return
    with open(file, "rb", closefd=False) as reader, open(target, "xb") as writer:
        shutil.copyfileobj(reader, writer, 2**20)
    os.chmod(target, found.st_mode & 0o755)
    # Python's bytecode cache checks mtimes.
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
