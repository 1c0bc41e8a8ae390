"""Finding out which namespaces work on this host, by making them in a trial child.

No version number or setting tells: AppArmor, a container or a systemd unit can each refuse a step.
"""

import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mtlsgw.sandbox import kernel, paths
from mtlsgw.sandbox.process import CONFINE, NetworkStep, Root, SpawnSpec, started_by
from mtlsgw.sandbox.root import Layout, init_program
from mtlsgw.settings.backend import Backend, Sandbox

REMEDY = "allow user namespaces, as docs/reference/sandbox.md describes"
APPARMOR_SETTING = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# Failures that may pass. To remember one would weaken the sandbox until the gateway restarts.
SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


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
    """The first call blocks while the trials run. Raises OSError if they cannot run just now."""
    if sys.platform != "linux" or not kernel.supported():
        return Namespaces(why="this system or processor is not supported")
    user = SpawnSpec(command=(), env={}, cwd="/", mark=0, user_namespace=True)
    network = NetworkStep(None, {}, -1)
    processes = replace(user, root=_trial_root(init_program() or "cat"))
    if not (why := _failure(replace(processes, network=network))):
        return Namespaces(user=True, network=True, files=True, processes=True)
    if _failure(user):
        return Namespaces(why=why)
    return Namespaces(
        user=True,
        network=not _failure(replace(user, network=network)),
        files=not _failure(replace(user, root=_trial_root(None))),
        processes=not _failure(processes),
        why=why,
    )


def shortcomings(backends: Iterable[Backend]) -> Iterator[str]:
    """If a backend is sandboxed, say what the sandbox lacks on this host, and how to get it."""
    if not (kernel.abi() and any(isinstance(each.sandbox, Sandbox) for each in backends)):
        return
    found, lacks = namespaces(), []
    if not found.files:
        lacks += ["a child can change the modes and times of the gateway's user's files"]
    if not found.processes:
        lacks += ["a child can read other processes' command lines"]
    if not found.network:
        lacks += ["a child's network is not limited by host"]
    if not found.processes and kernel.abi() < kernel.REFER_ABI:
        lacks += ["moving a file between folders fails with EXDEV, which stops `uvx`"]
    if not found.files and kernel.abi() < kernel.UNIX_ABI:
        lacks += ["a program that uses Unix sockets, as `tsx` does, needs `sandbox.unix_sockets`"]
    if lacks:
        yield f"the sandbox is weaker on this host ({found.why}): {'; '.join(lacks)}. {_how(found)}"


def _how(found: Namespaces) -> str:
    if not found.files and APPARMOR_SETTING.exists() and APPARMOR_SETTING.read_text() == "1\n":
        return "Install systemd/mtlsgw.apparmor, as docs/reference/sandbox.md describes"
    if found.files and not found.processes:
        return (
            "Leave /proc uncovered: for Docker, `--security-opt systempaths=unconfined`;"
            " under systemd, use the shipped unit"
        )
    return f"To mend that, {REMEDY}"


def _trial_root(init: str | None) -> Root:
    layout = Layout()
    for path in filter(Path.exists, map(Path, (*paths.PROGRAM_FOLDERS, init or "/proc"))):
        if path.is_symlink():
            layout.links[str(path)] = os.readlink(path)
        else:
            layout.show(path, path.stat(), writable=False)
    return layout.root(init)


def _failure(spec: SpawnSpec) -> str:
    """Run confine.py, and return its error, if any."""
    (channel, far_end), (lifeline, init_end) = socket.socketpair(), socket.socketpair()
    with channel, lifeline, channel.makefile("rb") as answer:
        with far_end, init_end:
            channel.sendall(replace(spec, lifeline=init_end.fileno()).encode())
            channel.shutdown(socket.SHUT_WR)
            command = [sys.executable, "-I", "-S", CONFINE, str(far_end.fileno())]
            kept = [far_end.fileno(), init_end.fileno()]
            status = subprocess.call(command, pass_fds=kept, env={})
        started, error = started_by(lifeline), answer.read().decode(errors="replace")
    for pid in reversed(started):
        os.waitpid(pid, 0)
    for number in SHORTAGES:
        if error.endswith(os.strerror(number)):
            raise OSError(number, error)
    if status and not error and status != -signal.SIGSYS:  # That is how a filter may refuse.
        raise OSError(f"a trial of the sandbox ended with status {status}")
    return error or ("a system-call filter forbids namespaces" if status else "")
