"""The memory and the tasks that children may take: each one, and all of them together.

A gateway that has a cgroup (version 2) to itself, as under the shipped unit, divides it:

    gateway/        the daemon and its workers
    children/       bounded so as to leave the gateway its share
    children/NAME/  one child, with `sandbox.memory` and `sandbox.processes`

The kernel then holds the bounds. Without one, `usage` measures the children and kills one that is
past a bound, and RLIMIT_NPROC holds the tasks of each child that has a user namespace.
"""

import errno
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mtlsgw.settings.units import GIB, KIB

log = logging.getLogger(__name__)

ROOT = Path("/")
LARGEST_RESERVE = GIB
GATEWAY, CHILDREN = "gateway", "children"
CONTROLLERS = {"memory", "pids"}
# The gateway's share is a quarter of what there is, and at most this.
SHARE_OF_MEMORY, SHARE_OF_TASKS = GIB, 512
REMOVAL_SECONDS = 2  # For killed processes to leave their cgroup.

# Where each version of cgroups is mounted, its files of limits and of usage, and how `memory.stat`
# begins the names of totals. Version 2's line in /proc/self/cgroup names no controller.
CGROUPS = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": (
        "sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        "total_",
    ),
}


class Amount(NamedTuple):
    """Bytes of memory, and a number of processes and threads."""

    memory: float
    tasks: float


UNBOUNDED = Amount(math.inf, math.inf)


# All children together.


def spare_memory() -> float:
    """Bytes that children may still take under the tightest bound. Infinite if none is known.

    A tenth of each bound, up to LARGEST_RESERVE, is kept for the growth of what already runs.
    """
    bounds = list(_bounds())
    if children := children_cgroup():
        bounds += _limits(children, *CGROUPS[""][1:])
    return min((free - min(size // 10, LARGEST_RESERVE) for size, free in bounds), default=math.inf)


def memory_for_children() -> float:
    """The most that all children may take, so that the gateway keeps its share."""
    return _less_share(min((size for size, _ in _bounds()), default=math.inf), SHARE_OF_MEMORY)


def _less_share(total: float, share: int) -> float:
    return total - min(total / 4, share)


def _bounds() -> Iterator[tuple[int, int]]:
    """The size of the host's memory and of each limit on the gateway, with what is available."""
    with suppress(OSError, ValueError, KeyError):
        host = _numbers(ROOT / "proc/meminfo")
        yield host["MemTotal:"] * KIB, host["MemAvailable:"] * KIB
    for name, own in _own_cgroups().items():
        mount = ROOT / CGROUPS[name][0]
        for group in (own, *own.parents):
            yield from _limits(mount / group, *CGROUPS[name][1:])


def _own_cgroups() -> dict[str, Path]:
    """This process's cgroups, by their keys in CGROUPS, each relative to its mount."""
    found = {}
    with suppress(OSError, ValueError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for name in CGROUPS.keys() & controllers.split(","):
                found[name] = Path(path.lstrip("/"))
    return found


def _limits(
    folder: Path, limits: tuple[str, ...], usage: str, total: str
) -> Iterator[tuple[int, int]]:
    for name in limits:
        with suppress(OSError, ValueError, KeyError):  # With no limit, the file says "max".
            size, stat = int((folder / name).read_text()), _numbers(folder / "memory.stat")
            cache = stat[f"{total}inactive_file"] + stat[f"{total}active_file"]  # Reclaimable.
            yield size, size - int((folder / usage).read_text()) + cache


# The delegated cgroup.


def divide_cgroup() -> None:
    """If this process's cgroup is delegated to it, move to GATEWAY and make CHILDREN.

    The daemon calls this before it starts any process.
    """
    if not (own := _own_folder()) or not _is_delegated(own):
        return
    enable = " ".join(f"+{name}" for name in CONTROLLERS)
    try:
        (own / GATEWAY).mkdir(exist_ok=True)
        _write(own / GATEWAY / "cgroup.procs", "0")  # A cgroup with controllers holds no process.
        _write(own / "cgroup.subtree_control", enable)
        (own / CHILDREN).mkdir(exist_ok=True)
        _write(own / CHILDREN / "cgroup.subtree_control", enable)
    except OSError as error:
        log.warning("cannot divide the cgroup %s, so children are only measured: %s", own, error)


def _is_delegated(folder: Path) -> bool:
    """systemd gives a delegated cgroup to the service's user. For root, it marks it."""
    with suppress(OSError):
        is_alone = (folder / "cgroup.procs").read_text().split() == [str(os.getpid())]
        is_ours = os.access(folder, os.W_OK) if os.geteuid() else _is_marked(folder)
        return is_alone and is_ours and has_controllers(folder)
    return False


def _is_marked(folder: Path) -> bool:
    return bool({"user.delegate", "trusted.delegate"} & set(os.listxattr(folder)))


def has_controllers(folder: Path, file: str = "cgroup.controllers") -> bool:
    """Whether this is a cgroup of version 2 that can bound memory and tasks."""
    try:
        return set((folder / file).read_text().split()) >= CONTROLLERS
    except OSError:
        return False


def is_divided(folder: Path) -> bool:
    return has_controllers(folder / CHILDREN, "cgroup.subtree_control")


def children_cgroup() -> Path | None:
    """The cgroup of all children, if `divide_cgroup` has made one."""
    own = _own_folder()
    return own.parent / CHILDREN if own and own.name == GATEWAY and is_divided(own.parent) else None


def _own_folder() -> Path | None:
    own = _own_cgroups().get("")
    return own and ROOT / CGROUPS[""][0] / own


def spare_tasks() -> float:
    """How many more tasks the cgroup of all children admits."""
    if children := children_cgroup():
        return _number(children / "pids.max") - _number(children / "pids.current")
    return math.inf


class ChildCgroup:
    """One child's cgroup. Past its memory, the kernel kills all of its processes."""

    def __init__(self, children: Path, name: str, bound: Amount) -> None:
        # For each child anew, since the unit's own limits can change while it runs.
        tasks = min(_number(folder / "pids.max") for folder in children.parents)
        _set_bound(children, Amount(memory_for_children(), _less_share(tasks, SHARE_OF_TASKS)))
        self.folder = children / name
        self.folder.mkdir()
        try:
            _write(self.folder / "memory.oom.group", "1")
            _set_bound(self.folder, bound)
        except OSError:
            self.folder.rmdir()
            raise

    def most_tasks(self) -> float:
        """The most that it has had. Before Linux 6.1, as many as it has now."""
        name = "pids.peak" if (self.folder / "pids.peak").exists() else "pids.current"
        return _number(self.folder / name, missing=0)

    def memory_events(self) -> tuple[bool, bool]:
        """Whether the kernel has killed it for memory, and whether it had reached its own bound."""
        events = _numbers(self.folder / "memory.events")
        return events["oom_kill"] > 0, events["oom"] > 0

    def remove(self) -> None:
        """Kill what is left in it, and remove it. This blocks."""
        with suppress(OSError):  # Linux has this since 5.14.
            _write(self.folder / "cgroup.kill", "1")
        deadline = time.monotonic() + REMOVAL_SECONDS
        while True:
            try:
                return self.folder.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    return log.warning("cannot remove the cgroup %s: %s", self.folder, error)
            time.sleep(0.01)


def _set_bound(folder: Path, bound: Amount) -> None:
    for name, value in (("memory.max", bound.memory), ("pids.max", bound.tasks)):
        _write(folder / name, str(int(value)) if math.isfinite(value) else "max")
    if (swap := folder / "memory.swap.max").exists():  # Or it would swap instead of ending.
        _write(swap, "0")


# Measuring, for want of a cgroup. See proc(5) for the fields.


def host_usage() -> Amount:
    """What all of the host's processes take. It costs little to ask."""
    with suppress(OSError, ValueError, KeyError):
        host = _numbers(ROOT / "proc/meminfo")
        held = host["AnonPages:"] + host["Shmem:"] + host["SwapTotal:"] - host["SwapFree:"]
        return Amount(held * KIB, int((ROOT / "proc/loadavg").read_text().split()[3].split("/")[1]))
    return Amount(0, 0)


def memory_of(pids: Iterable[int], *, exactly: bool) -> int:
    """The bytes that these processes hold, without the files that they have mapped.

    Unless `exactly`, which takes far longer, a page that several share counts for each of them.
    """
    total = 0
    for pid in pids:
        shares = exactly and _sum(f"/proc/{pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem", "SwapPss")
        total += shares or _sum(f"/proc/{pid}/status", "RssAnon", "RssShmem", "VmSwap")
    return total


def _sum(path: str, *names: str) -> int:
    with suppress(OSError), open(path, errors="replace") as file:  # It has ended, or is private.
        fields = (line.partition(":") for line in file)
        return sum(int(value.split()[0]) * KIB for name, _, value in fields if name in names)
    return 0


def _number(path: Path, missing: float = math.inf) -> float:
    try:
        return int(path.read_text())
    except (FileNotFoundError, ValueError):  # With no limit, the file says "max".
        return missing


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _write(path: Path, text: str) -> None:
    with path.open("wb", buffering=0) as file:
        file.write(text.encode())
