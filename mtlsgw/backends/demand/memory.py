"""How much memory is left for more children, on the host and in the gateway's control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mtlsgw.settings.units import GIB, KIB

ROOT = Path("/")
LARGEST_RESERVE = GIB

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


def spare_memory() -> float:
    """Bytes that children may still take under the tightest bound. Infinite if none is known.

    A tenth of each bound, up to LARGEST_RESERVE, is kept for the growth of what already runs.
    """
    spare = (free - min(size // 10, LARGEST_RESERVE) for size, free in _bounds())
    return min(spare, default=float("inf"))


def _bounds() -> Iterator[tuple[int, int]]:
    """The size of the host's memory and of each limit, with what is available of it."""
    with suppress(OSError, ValueError, KeyError):
        host = _numbers(ROOT / "proc/meminfo")
        yield host["MemTotal:"] * KIB, host["MemAvailable:"] * KIB
    with suppress(OSError, ValueError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for name in CGROUPS.keys() & controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield from _limits(group, *CGROUPS[name])


def _limits(
    group: Path, mount: str, limits: tuple[str, ...], usage: str, total: str
) -> Iterator[tuple[int, int]]:
    folder = ROOT / mount / group
    for name in limits:
        with suppress(OSError, ValueError, KeyError):  # With no limit, the file says "max".
            size, stat = int((folder / name).read_text()), _numbers(folder / "memory.stat")
            cache = stat[f"{total}inactive_file"] + stat[f"{total}active_file"]  # Reclaimable.
            yield size, size - int((folder / usage).read_text()) + cache


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
