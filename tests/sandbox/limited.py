"""A small disk and a task limit that hold for one test's gateway and for nothing else."""

import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.support import gateway as support
from tests.support.gateway import eventually


class Disk:
    def __init__(self, holder, folder):
        self._root, self.folder = Path(f"/proc/{holder}/root"), folder

    def seen(self, path):
        """The path by which the test reaches a file that the gateway knows by this one."""
        return self._root / Path(path).relative_to("/")

    @property
    def room(self):
        return os.statvfs(self.seen(self.folder))

    def fill(self, name="other"):
        """Take every block and every inode that is left."""
        (folder := self.seen(self.folder / name)).mkdir(exist_ok=True)
        with (folder / "blocks").open("ab", buffering=0) as file:
            for size in (2**20, 2**10):
                with suppress(OSError):
                    while file.write(bytes(size)):
                        pass
        for number in range(self.room.f_ffree):
            with suppress(OSError):
                (folder / str(number)).touch()
        return folder


@contextmanager
def small_disk(site, megabytes, inodes=20_000, ext4=False):
    """Yield a Disk at `site.folder / "disk"`, in a mount namespace that its commands then join.

    A tmpfs needs only user namespaces. An ext4 image needs root.
    """
    (folder := site.folder / "disk").mkdir()
    unshare, enter = ["unshare", "--map-root-user", "--mount"], "--user --preserve-credentials"
    mount = ["-t", "tmpfs", "-o", f"size={megabytes}m,nr_inodes={inodes}", "none"]
    if ext4:
        image = site.folder / "image"
        make = ["mkfs.ext4", "-q", "-b", "4096", "-N", str(inodes), image, f"{megabytes}m"]
        subprocess.run(make, check=True, stdout=subprocess.DEVNULL)
        unshare, enter, mount = ["unshare", "--mount"], "", ["-o", "loop", image]
    # Without direct I/O, each sync inside would also wait for all that is cached of the image.
    direct = 'losetup --direct-io=on "$(findmnt -no SOURCE "$0")"' if ext4 else "true"
    hold = [*unshare, "sh", "-c", f'mount "$@" "$0" && {direct} && echo mounted && exec cat']
    hold += [folder, *mount]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        with _wrapped(site, f'exec nsenter --target={holder.pid} {enter} --mount --wd="$PWD"'):
            yield Disk(holder.pid, folder)


@contextmanager
def task_limit(site, count):
    """Yield a cgroup of so many tasks, which the site's daemon joins. This needs root."""
    mounts = [each for each in psutil.disk_partitions(all=True) if "cgroup" in each.fstype]
    root = next((each for each in mounts if "pids" in each.opts.split(",")), mounts[0]).mountpoint
    cgroup = Path(tempfile.mkdtemp(prefix="mtlsgw-test-", dir=root))
    try:
        (cgroup / "pids.max").write_text(str(count))
        with _wrapped(site, f'[ "$1" != serve ] || echo $$ >{cgroup}/cgroup.procs || exit; exec'):
            yield cgroup
    finally:
        eventually(lambda: not _kill_members(cgroup))
        cgroup.rmdir()


@contextmanager
def delegated_cgroup(site, limits=None):
    """Yield a cgroup of version 2 that is marked as systemd marks one, for the site's daemon."""
    cgroup = Path(tempfile.mkdtemp(prefix="mtlsgw-test-", dir="/sys/fs/cgroup"))
    try:
        os.setxattr(cgroup, "user.delegate", b"1")
        for name, value in (limits or {}).items():
            (cgroup / name).write_text(str(value))
        with _wrapped(site, f'[ "$1" != serve ] || echo $$ >{cgroup}/cgroup.procs || exit; exec'):
            yield cgroup
    finally:
        (cgroup / "cgroup.kill").write_text("1")
        eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for each, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(each)


def _kill_members(cgroup):
    members = (cgroup / "cgroup.procs").read_text().split()
    for pid in members:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()
    return members


@contextmanager
def _wrapped(site, prefix):
    """Have the site run `mtlsgw` behind these words of shell."""
    script = Path(tempfile.mkdtemp(dir=site.folder)) / "mtlsgw"
    script.write_text(f'#!/bin/sh\n{prefix} {shlex.quote(str(support.BIN / "mtlsgw"))} "$@"\n')
    script.chmod(0o755)
    with mock.patch.object(support, "BIN", script.parent):
        yield


# Code for tests/sandbox/probe.py. Each load has a cap of its own, in case no other limit holds.


def writing(path, megabytes, pause=0.0, deleted=False):
    """Write one file, then wait to be stopped."""
    return f"""
import time
file = open({path}, "wb", buffering=0)
if {deleted}:
    os.unlink(file.name)
for _ in range({megabytes}):
    file.write(bytes(2**20))
    time.sleep({pause})
time.sleep(20)
"""


def making_files(folder, count, pause=0.0):
    return f"""
import time
for number in range({count}):
    open(f"{{{folder}}}/{{number}}", "w").close()
    if number % 100 == 0:
        time.sleep({pause})
time.sleep(20)
"""


def forking(cap, seconds=60):
    """Take each task that becomes free, up to `cap`. Each leaves the child's process group."""
    return f"""
import time
made, end = 0, time.time() + {seconds}
while time.time() < end:
    try:
        if made < {cap} and not os.fork():
            os.setsid()
            time.sleep({seconds})
            os._exit(0)
        made += 1
    except BlockingIOError:
        time.sleep(0.001)
    time.sleep(0.1 if made >= {cap} else 0)
"""
