"""Laying out a child's own root folder, in which only what it may access exists.

The root is an empty, read-only file system. Each allowed path is mounted at its usual place,
read-only unless the child may write it. So the child cannot change the mode, times or attributes of
anything else, which Landlock alone would let it do. confine.py carries the layout out.
"""

import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from mtlsgw.sandbox import kernel
from mtlsgw.sandbox.process import Root

TMPDIR = "/private-tmp"  # Not /tmp, since allowed paths may lie in that.
PROC, SHARED_MEMORY = "/proc", "/dev/shm"
STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


class Mount(NamedTuple):
    """A file or folder that a child may access."""

    source: str
    status: os.stat_result
    writable: bool


def init_program() -> str | None:
    """The program that is process 1 of a PID namespace."""
    found = shutil.which("cat", path=os.defpath) or shutil.which("cat")
    return found and os.path.realpath(found)


class Layout:
    """Collects what is to appear in a root. All paths are absolute, and lead through no link."""

    def __init__(self) -> None:
        self.mounts: dict[str, Mount] = {}  # By target.
        self.links = {f"/dev/{name}": f"/proc/self/fd{end}" for name, end in STREAMS.items()}
        self.folders = {PROC}  # They exist even if nothing in them is allowed.

    def show(self, path: Path, status: os.stat_result, writable: bool) -> None:
        # A device, a socket or a pipe can be written on a read-only mount.
        writable &= stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)
        if writable or str(path) not in self.mounts:
            self.mounts[str(path)] = Mount(str(path), status, writable)

    def show_scratch(self, path: Path) -> None:
        """Give the child's temporary folder a short name, and let it serve as shared memory."""
        shared = any(SHARED_MEMORY in (target, *_above(target)) for target in self.mounts)
        for target in (TMPDIR,) if shared else (TMPDIR, SHARED_MEMORY):
            self.mounts[target] = Mount(str(path), os.lstat(path), True)

    def root(self, init: str | None) -> Root:
        """With an `init`, the child has its own /proc."""
        mounts = {
            target: mount
            for target, mount in sorted(self.mounts.items())
            if not (self.is_covered(target) or (init and PROC in (target, *_above(target))))
        }
        folders = self.folders | {t for t, m in mounts.items() if stat.S_ISDIR(m.status.st_mode)}
        folders |= {f for path in (*folders, *mounts, *self.links) for f in _above(path)}
        taken = folders | mounts.keys()
        own_proc = {PROC: kernel.READ} if init else {}
        return Root(
            folders=sorted(folders - {"/"}),
            files=[target for target in mounts if target not in folders],
            links={path: target for path, target in self.links.items() if path not in taken},
            binds=[
                (mount.source, target, (mount.status.st_dev, mount.status.st_ino), mount.writable)
                for target, mount in mounts.items()
            ],
            rules={"/": kernel.READ_DIR, **own_proc},
            init=init,
        )

    def is_covered(self, target: str) -> bool:
        """Whether the mount of a folder above gives all that one of its own would."""
        writable = target in self.mounts and self.mounts[target].writable
        above = [self.mounts[folder] for folder in _above(target) if folder in self.mounts]
        return any(mount.writable >= writable for mount in above)


def _above(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(2, len(parts))]
