"""Turning what a child may access into rules for the kernel.

A child may read what the gateway's user can, and write only its home, its temporary folder,
harmless devices and `sandbox.write`. Two kinds of path are left out of that:

- Protected paths, such as keys and the state. No setting can allow anything in them. The only
  exceptions are the child's own home and temporary folder, and the installation of its package.
- Hidden paths, such as the configuration's folder. A path further inside can be allowed, by
  `sandbox` or because the program needs it.

Landlock can only allow, and a rule on a folder covers all beneath it. "Everything but X" is
therefore a rule for each entry beside X, and beside each folder above X. Those folders themselves
get no rule, so a child cannot list them.

A child could try to widen the rules of a later child by planting a link. So no link is followed in
a folder where children can write, each path is checked again once it is open, and another name for
a denied file or folder gets no rule.

What the kernel cannot enforce is an error (`require_enforceable`); docs/reference/sandbox.md lists
the gaps that remain on older kernels.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mtlsgw.sandbox import kernel, paths
from mtlsgw.sandbox.paths import SandboxAccess, real, within
from pki.errors import UserError

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
NAME_SERVICES = ("/run/systemd/resolve", "/run/nscd", "/var/lib/sss/pipes/nss")
# Container engines. Whoever can reach one's socket controls the host.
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
MAX_LINKS = 40
OFF = "write `sandbox: off` to run it unconfined"


def why_unavailable() -> str | None:
    """Why no backend can be sandboxed on this system. None if they can."""
    if not kernel.abi():
        return "this system offers no Landlock"
    if kernel.abi() < kernel.UNIX_ABI and not kernel.supported():
        return "this kernel's Landlock has gaps that cannot be closed on this processor"
    return None


def require_enforceable(access: SandboxAccess, program: str) -> None:
    """Raise UserError if this kernel cannot enforce `access`, or a container engine is in reach."""
    if why := why_unavailable():
        raise UserError(f"it cannot be sandboxed: {why}; use Linux 5.13 or later, or {OFF}")
    if access.connect is not None and (kernel.abi() < kernel.TCP_ABI or not kernel.supported()):
        raise UserError(
            "this kernel cannot enforce sandbox.connect; use 64-bit Linux 6.7 or later,"
            f" allow any port with `connect: null`, or {OFF}"
        )
    if Path(program).name in ENGINES:
        raise UserError(f"a container engine cannot work inside the sandbox; {OFF}")
    for engine in _engine_sockets():
        any_socket = access.unix_sockets and kernel.abi() < kernel.UNIX_ABI
        if any_socket or within(engine, map(real, access.write)):
            cause = "sandbox.unix_sockets" if any_socket else "the path in sandbox.write"
            raise UserError(
                f"it could reach the container engine at {engine}, and so the whole host;"
                f" remove {cause}, take that socket from the gateway's user, or {OFF}"
            )


def _engine_sockets() -> list[Path]:
    sockets = [path.format(uid=os.getuid()) for path in ENGINE_SOCKETS]
    for variable in ("DOCKER_HOST", "CONTAINER_HOST"):
        if (address := os.environ.get(variable, "")).startswith("unix://"):
            sockets.append(address.removeprefix("unix://"))
    return [real(path) for path in sockets if os.access(path, os.W_OK)]


def system_call_filter(access: SandboxAccess) -> bytes:
    """The seccomp program for this child. Empty if there is none for this processor."""
    rules = kernel.denials(ports=access.connect is not None, unix_sockets=access.unix_sockets)
    return kernel.compile_filter(rules) if kernel.supported() else b""


def resolve(path: Path, unsafe: frozenset[Path]) -> Path | None:
    """Resolve a path's links. None if they loop, or if a child could have planted one."""
    done, rest, links = Path("/"), list(reversed(path.parts)), 0
    while rest:
        part = rest.pop()
        step = done.parent if part == ".." else done / part
        try:
            target = Path(os.readlink(step))
        except OSError:
            done = step
            continue
        if within(done, unsafe) or (links := links + 1) > MAX_LINKS:
            return None
        rest += reversed(target.parts)
    return done


class Rules:
    """Builds the Landlock ruleset of one child.

    It blocks on the file system. The caller must close `ruleset`.
    """

    def __init__(self, access: SandboxAccess) -> None:
        self.access = access
        self.ruleset = kernel.Ruleset(access.connect)
        self._denied = {*access.protected, *access.hidden}
        self._aliases: set[tuple[int, int] | None] = set()

    def fill(self, program: Path, env: dict[str, str], own: tuple[Path, ...]) -> None:
        """Create missing folders and add all rules. `own` are the child's HOME and TMPDIR."""
        access = self.access
        for folder in access.create:
            self._create(self._require(folder), own)
        read, write = (list(map(self._require, each)) for each in (access.read, access.write))
        named = self._resolved(access.named)
        trusted = (path for path in named if not within(path, access.unsafe))
        scripts = self._resolved(file for path in trusted for file in paths.script_files(path))
        self._deny_keys_in([*read, *write, *named, *scripts])
        # Remember the inodes of denied paths and their parents. A hard link or a second mount could
        # offer them under another name.
        self._aliases = {_inode(p) for path in self._denied for p in (path, *path.parents)}
        needed = self._resolved(_needs(program, env, access.unsafe))
        for path in {Path("/"), *needed, *named, *scripts, *read}:
            self._allow(path, kernel.READ)
        for path in {*self._resolved(map(Path, DEVICES)), *write}:
            self._allow(path, kernel.WRITE)
        for path in self._resolved(map(Path, NAME_SERVICES)):
            self._allow(path, kernel.RESOLVE_UNIX)
        for path in own:
            self._add(path, kernel.WRITE)

    def allow_installation(self, folder: Path) -> None:
        """Let the child read its package, although that lies in the state folder."""
        self._add(folder, kernel.READ)

    def can_list(self, folder: Path) -> bool:
        """Whether a folder is neither denied, nor inside or above something that is."""
        above = any(path.is_relative_to(folder) for path in self._denied)
        return not above and not within(folder, self._denied)

    def _create(self, folder: Path, own: tuple[Path, ...]) -> None:
        if within(folder, self.access.protected) and not within(folder, own):
            raise UserError(f"{folder} is protected; give the backend a folder elsewhere")
        if not os.path.exists(folder):
            os.makedirs(folder, exist_ok=True)

    def _require(self, path: Path) -> Path:
        """Resolve a configured path, or raise UserError."""
        if found := resolve(path, self.access.unsafe):
            return found
        raise UserError(
            f"{path} leads through a link in a folder that backends can write to;"
            " remove the link, or name its target"
        )

    def _resolved(self, wanted: Iterable[Path]) -> list[Path]:
        """Resolve these paths, leaving out any that are missing or lead through an unsafe link."""
        there = filter(os.path.exists, set(wanted))
        return [found for path in there if (found := resolve(path, self.access.unsafe))]

    def _deny_keys_in(self, folders: list[Path]) -> None:
        """Deny private keys in an allowed part of a hidden folder, and one level below it.

        So allowing a folder beside the configuration does not expose the identities in it.
        """
        for folder in set(folders) - self._denied:
            if within(folder, self.access.hidden) and not within(folder, self.access.unsafe):
                with suppress(OSError):
                    for holder in (folder, *folder.iterdir()):
                        keys = (holder / name for name in paths.KEY_NAMES)
                        self._denied.update(self._resolved(keys))

    def _allow(self, path: Path, rights: int) -> None:
        """Allow a path and all beneath it, except what is denied there."""
        if not within(path, self.access.protected):
            self._allow_except(path, rights, {p for p in self._denied if p.is_relative_to(path)})

    def _allow_except(self, path: Path, rights: int, denied: set[Path]) -> None:
        """Allow `path` if nothing in it is denied. Otherwise do the same for each entry."""
        if not denied:
            self._add(path, rights, self._aliases)
        elif path not in denied:
            below: dict[str, set[Path]] = {}
            for each in denied:
                below.setdefault(each.parts[len(path.parts)], set()).add(each)
            for name in {*_entries(path), *below}:
                self._allow_except(path / name, rights, below.get(name, set()))

    def _add(self, path: Path, rights: int, unless: Iterable[object] = ()) -> None:
        """Add one rule, unless the path is a link, has moved, or has an inode in `unless`."""
        try:
            opened = os.open(path, O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            return  # It is gone, or the gateway itself cannot reach it.
        try:
            found = os.fstat(opened)
            # A link needs no rule, since only its target counts. If a folder on the way has become
            # a link since we resolved the path, the kernel's name for what we opened differs.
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
    """Yield what the program must be able to read, even inside a hidden folder."""
    yield from map(Path, paths.SYSTEM)
    yield from paths.program_files(program, env["PATH"], unsafe)
    for folder in filter(os.path.isabs, env["PATH"].split(os.pathsep)):
        yield from paths.installation(Path(folder))
    certificates = (os.environ.get(name, "") for name in paths.CERTIFICATE_VARIABLES)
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
