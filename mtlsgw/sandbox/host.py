"""Finding out which namespaces work on this host, by making them in a trial child.

No version number or setting tells: AppArmor, a container or a systemd unit can each refuse a step.
"""

import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache

from mtlsgw.sandbox.process import CONFINE, NetworkStep, SpawnSpec

REMEDY = "allow user namespaces, as docs/reference/sandbox.md describes"


@dataclass(frozen=True, kw_only=True)
class Namespaces:
    """What a child can have of its own."""

    user: bool = False
    network: bool = False
    files: bool = False  # A root folder that holds only what it may read.
    processes: bool = False  # A PID namespace, with its /proc.
    why: str = ""  # The first failure.


@cache
def namespaces() -> Namespaces:
    """The first call blocks while the trials run."""
    if sys.platform != "linux":
        return Namespaces(why="this system is not Linux")
    bare = SpawnSpec(command=(), env={}, cwd="/", mark=0, user_namespace=True)
    if not (why := _failure(replace(bare, network=NetworkStep(None, {}, -1)))):
        return Namespaces(user=True, network=True)
    return Namespaces(user=not _failure(bare), why=why)


def _failure(spec: SpawnSpec) -> str:
    """Run confine.py, and return its error, if any."""
    channel, far_end = socket.socketpair()
    with channel, channel.makefile("rb") as answer:
        with far_end:
            channel.sendall(spec.encode())
            channel.shutdown(socket.SHUT_WR)
            command = [sys.executable, "-I", "-S", CONFINE, str(far_end.fileno())]
            status = subprocess.call(command, pass_fds=[far_end.fileno()], env={})
        return answer.read().decode(errors="replace") or (f"status {status}" if status else "")
