"""Turning what a child may reach into rules for the kernel.

Landlock can only allow. "Everything but X" is therefore a rule for each entry beside X, and beside
each folder above X. Those folders themselves get none, so a child cannot list them.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mtlsgw.sandbox import kernel
from mtlsgw.sandbox.paths import (
    CERTIFICATE_VARIABLES,
    KEY_NAMES,
    SYSTEM,
    SandboxAccess,
    installation,
    program_files,
    real,
    script_files,
    within,
)
from pki.errors import UserError

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
NAME_SERVICES = ("/run/systemd/resolve", "/run/nscd", "/var/lib/sss/pipes/nss")
ENGINES = ("docker", "podman", "nerdctl")
ENGINE_SOCKETS = (
    "/run/docker.sock",
    "/run/podman/podman.sock",
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/var/lib/incus/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
    "/run/user/{uid}/docker.sock",
    "/run/user/{uid}/podman/podman.sock",
)
O_PATH = 0o10000000
MOST_LINKS = 40
OFF = "write `sandbox: off` to run it unconfined"


def why_unavailable() -> str | None:
    if not kernel.abi():
        return "this system offers no Landlock"
    if kernel.abi() < kernel.UNIX_ABI and not kernel.supported():
        return "this kernel's Landlock has gaps that cannot be closed on this processor"
    return None


def require_enforceable(reach: SandboxAccess, program: str) -> None:
    if why := why_unavailable():
        raise UserError(f"it cannot be sandboxed: {why}; use Linux 5.13 or later, or {OFF}")
    if reach.connect is not None and (kernel.abi() < kernel.TCP_ABI or not kernel.supported()):
        raise UserError(
            "this kernel cannot enforce sandbox.connect; use 64-bit Linux 6.7 or later,"
            f" allow any port with `connect: null`, or {OFF}"
        )
    if Path(program).name in ENGINES:
        raise UserError(f"a container engine cannot work inside the sandbox; {OFF}")
    for engine in _engine_sockets():
        any_socket = reach.unix_sockets and kernel.abi() < kernel.UNIX_ABI
        if any_socket or within(engine, map(real, reach.write)):
            cause = "sandbox.unix_sockets" if any_socket else "the path in sandbox.write"
            raise UserError(
                f"it could reach the container engine at {engine}, and so the whole host;"
                f" remove {cause}, take that socket from the gateway's user, or {OFF}"
            )


def _engine_sockets() -> list[Path]:
    paths = [path.format(uid=os.getuid()) for path in ENGINE_SOCKETS]
    for variable in ("DOCKER_HOST", "CONTAINER_HOST"):
        if (address := os.environ.get(variable, "")).startswith("unix://"):
            paths.append(address.removeprefix("unix://"))
    return [real(path) for path in paths if os.access(path, os.W_OK)]


def system_call_filter(reach: SandboxAccess) -> bytes:
    rules = kernel.denials(ports=reach.connect is not None, unix_sockets=reach.unix_sockets)
    return kernel.compile_filter(rules) if kernel.supported() else b""


def resolve(path: Path, unsafe: frozenset[Path]) -> Path | None:
    """The path without links. None if it leads through one that a child could have planted."""
    done, rest, links = Path("/"), list(reversed(path.parts)), 0
    while rest:
        part = rest.pop()
        step = done.parent if part == ".." else done / part
        try:
            target = Path(os.readlink(step))
        except OSError:
            done = step
            continue
        if within(done, unsafe) or (links := links + 1) > MOST_LINKS:
            return None
        rest += reversed(target.parts)
    return done


class Rules:
    """Blocks on the file system. The caller closes `ruleset`."""

    def __init__(self, reach: SandboxAccess) -> None:
        self.reach = reach
        self.ruleset = kernel.Ruleset(reach.connect)
        self._hidden = {*reach.sealed, *reach.covered}
        self._aliases: set[tuple[int, int] | None] = set()

    def fill(self, program: Path, env: dict[str, str], own: tuple[Path, ...]) -> None:
        """`own` are the child's home and temporary folder."""
        reach = self.reach
        for folder in reach.create:
            self._create(self._require(folder), own)
        read, write = (list(map(self._require, paths)) for paths in (reach.read, reach.write))
        named = self._resolved(reach.named)
        scripts = self._resolved(
            file for path in named if not within(path, reach.unsafe) for file in script_files(path)
        )
        self._hide_keys_in([*read, *write, *named, *scripts])
        # Another name for something hidden, or above it: a hard link or a second mount.
        self._aliases = {_inode(p) for path in self._hidden for p in (path, *path.parents)}
        needed = self._resolved(_needs(program, env, reach.unsafe))
        for path in {Path("/"), *needed, *named, *scripts, *read}:
            self._allow(path, kernel.READ)
        for path in {*self._resolved(map(Path, DEVICES)), *write}:
            self._allow(path, kernel.WRITE)
        for path in self._resolved(map(Path, NAME_SERVICES)):
            self._allow(path, kernel.RESOLVE_UNIX)
        for path in own:
            self._add(path, kernel.WRITE)

    def can_list(self, folder: Path) -> bool:
        above = any(path.is_relative_to(folder) for path in self._hidden)
        return not above and not within(folder, self._hidden)

    def _create(self, folder: Path, own: tuple[Path, ...]) -> None:
        if within(folder, self.reach.sealed) and not within(folder, own):
            raise UserError(f"{folder} is protected; give the backend a folder elsewhere")
        if not os.path.exists(folder):
            os.makedirs(folder, exist_ok=True)

    def _require(self, path: Path) -> Path:
        if found := resolve(path, self.reach.unsafe):
            return found
        raise UserError(
            f"{path} leads through a link in a folder that backends can write to;"
            " remove the link, or name its target"
        )

    def _resolved(self, paths: Iterable[Path]) -> list[Path]:
        there = filter(os.path.exists, set(paths))
        return [found for path in there if (found := resolve(path, self.reach.unsafe))]

    def _hide_keys_in(self, folders: list[Path]) -> None:
        """Allowing a folder beside the configuration does not uncover identities inside it."""
        for folder in set(folders) - self._hidden:
            if within(folder, self.reach.covered) and not within(folder, self.reach.unsafe):
                with suppress(OSError):
                    for holder in (folder, *folder.iterdir()):
                        keys = (holder / name for name in KEY_NAMES)
                        self._hidden.update(self._resolved(keys))

    def _allow(self, path: Path, rights: int) -> None:
        if not within(path, self.reach.sealed):
            self._carve(path, rights, {p for p in self._hidden if p.is_relative_to(path)})

    def _carve(self, path: Path, rights: int, hidden: set[Path]) -> None:
        if not hidden:
            self._add(path, rights, self._aliases)
        elif path not in hidden:
            below: dict[str, set[Path]] = {}
            for each in hidden:
                below.setdefault(each.parts[len(path.parts)], set()).add(each)
            for name in {*_entries(path), *below}:
                self._carve(path / name, rights, below.get(name, set()))

    def _add(self, path: Path, rights: int, unless: Iterable[object] = ()) -> None:
        try:
            opened = os.open(path, O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            return  # Gone, or out of the gateway's own reach.
        try:
            found = os.fstat(opened)
            # A link needs no rule: what counts is where it leads. And should a folder on the way
            # have become one since it was resolved, the kernel has another name for what is open.
            moved = os.readlink(f"/proc/self/fd/{opened}") != str(path)
            alias = (found.st_dev, found.st_ino) in unless
            if not (stat.S_ISLNK(found.st_mode) or moved or alias):
                self.ruleset.allow(opened, rights)
        except OSError as error:
            if error.errno != errno.EBADFD:  # Such as a namespace's file, which no rule can name.
                raise
        finally:
            os.close(opened)


def _needs(program: Path, env: dict[str, str], unsafe: frozenset[Path]) -> Iterator[Path]:
    yield from map(Path, SYSTEM)
    yield from program_files(program, env["PATH"], unsafe)
    for folder in filter(os.path.isabs, env["PATH"].split(os.pathsep)):
        yield from installation(Path(folder))
    certificates = (os.environ.get(name, "") for name in CERTIFICATE_VARIABLES)
    yield from map(Path, filter(os.path.isabs, certificates))


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino
