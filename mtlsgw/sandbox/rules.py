"""Turning what a child may access into rules for the kernel.

A child may read the system's folders, its program's installation, the paths in its command, and
`sandbox.read`. It may write its home, its temporary folder, harmless devices and `sandbox.write`.
Each such path gets a Landlock rule, and a mount in the child's own root if the host allows one.
Where an allowed folder holds them, two kinds of path are left out:

- Protected paths, such as keys and the state. No setting can allow anything in them. The only
  exceptions are the child's own home and temporary folder, and the installation of its package.
- Hidden paths, such as the configuration's folder. A path further inside can be allowed, by
  `sandbox` or because the program needs it.

A rule or a mount covers all beneath it. "This folder but for X" is therefore one for each entry
beside X, and beside each folder above X. Those folders themselves get none.

A child could try to widen the rules of a later child by planting a link. So no link is followed in
a folder where children can write, each path is checked again once it is open, and another name for
a denied file or folder gets no rule.

A rule or a mount holds the file that had the name at the start. If another takes the name, the
child would read stale data and write to a deleted file. `replaced` finds that, so that the child is
started anew.

What the kernel cannot enforce is an error (`require_enforceable`); docs/reference/sandbox.md lists
the gaps that remain on older kernels.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mtlsgw.sandbox import homes, host, kernel, paths, root
from mtlsgw.sandbox.paths import SandboxAccess, real, within
from mtlsgw.sandbox.process import SpawnSpec
from pki.errors import UserError

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
USER_SERVICES = ("/var/lib/sss/pipes/nss",)
HOST_NAME_SERVICES = ("/run/systemd/resolve", "/run/nscd")
# Folders in which other programs keep their Unix sockets.
SOCKET_FOLDERS = ("/run", "/tmp", "/var/lib", "/var/snap", "~")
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

# What each path leads to. None: nothing. A text: the path is a link, and only its text counts.
Inodes = dict[Path, tuple[int, int] | str | None]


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


def resolve(path: Path, unsafe: frozenset[Path], layout: root.Layout | None = None) -> Path | None:
    """Resolve a path's links. None if they loop, or if a child could have planted one.

    What the path leads through is added to `layout`, so that it leads to the same place there.
    """
    done, rest, links = "/", list(reversed(path.parts)), 0
    while rest:
        part = rest.pop()
        if part == ".." and layout and os.path.isdir(done):
            layout.folders.add(done)
        step = os.path.dirname(done) if part == ".." else os.path.join(done, part)
        # The links in /proc would lead to the gateway's own files.
        if not os.path.islink(step) or step.startswith("/proc/"):
            done = step
            continue
        if within(Path(done), unsafe) or (links := links + 1) > MAX_LINKS:
            return None
        target = os.readlink(step)
        if layout:
            layout.links[step] = target
        rest += reversed(Path(target).parts)
    return Path(done)


class Rules:
    """Builds the Landlock ruleset, the root and the filter of the child that `spec` describes.

    It blocks on the file system. The caller must close `ruleset`.
    """

    def __init__(self, access: SandboxAccess, spec: SpawnSpec) -> None:
        self.access, self._spec, self._host = access, spec, host.namespaces()
        self._has_root = self._host.files
        self.ruleset = kernel.Ruleset(access.connect)
        self._layout = root.Layout()
        self._init = root.init_program() if self._host.processes else None
        self._denied = {*access.protected, *access.hidden}
        self._aliases: set[tuple[int, int] | None] = set()
        self._shows_sockets = False
        self.pinned: Inodes = {}  # The operator's paths whose replacement the child would not see.

    def fill(self, program: Path, home: Path, scratch: Path) -> None:
        """Create missing folders and add all rules."""
        access, env = self.access, self._spec.env
        for folder in access.create:
            self._create(self._require(folder), (home, scratch))
        before: Inodes = {p: _inode(p) for p in (*access.read, *access.write, *access.named)}
        read, write = (list(map(self._require, each)) for each in (access.read, access.write))
        words = [*access.named, *access.libraries]
        named = self._resolved(words)
        trusted = [path for path in named if not within(path, access.unsafe)]
        scripts = self._implied(file for path in trusted for file in paths.script_files(path))
        self._deny_keys_in([*read, *write, *named, *scripts])
        # Remember the inodes of denied paths and their parents. A hard link or a second mount could
        # offer them under another name.
        self._aliases = set(
            map(_inode, {p for path in self._denied for p in (path, *path.parents)})
        )
        others = (word for word in words if resolve(word, access.unsafe) in trusted)
        programs = [program, *filter(paths.is_program, others)]
        needed = self._implied(_needs(programs, env["PATH"], access.unsafe))
        needed += self._resolved(map(Path, filter(None, [self._init])))
        for path in {*needed, *scripts}:  # These leave out what other backends write.
            self._allow(path, kernel.READ, access.unsafe - {path, *write})
        for path in {*named, *read}:
            self._allow(path, kernel.READ)
        for path in {*self._resolved(map(Path, DEVICES)), *write}:
            self._allow(path, kernel.WRITE)
        services = USER_SERVICES if self._spec.network else USER_SERVICES + HOST_NAME_SERVICES
        for path in self._resolved(map(Path, services)):
            self._allow(path, kernel.RESOLVE_UNIX)
        for path in (home, scratch):
            self._add(path, kernel.WRITE)
        self._pin(before, {*named, *read, *write})
        self._layout.show_scratch(scratch)
        self._layout.folders.update(map(str, self._resolved([Path(self._spec.cwd)])))
        places = [*(real(os.path.expanduser(each)) for each in SOCKET_FOLDERS), *_engine_sockets()]
        self._shows_sockets = any(within(place, (*named, *read)) for place in places) or any(
            within(path, [Path("/run")]) and not path.is_file() for path in (*named, *read)
        )

    def apply(self, spec: SpawnSpec) -> SpawnSpec:
        """The spec with the sandbox added."""
        # The first Landlock refuses every move between folders. Namespaces can do all that it does.
        landlock = kernel.abi() >= kernel.REFER_ABI or not self._init
        # In its own root a child finds no socket of another's, unless it was given one's folder.
        # Abstract sockets belong to a network namespace.
        no_abstract = kernel.abi() >= kernel.SCOPES_ABI or spec.network is not None
        only_its_own = self._has_root and no_abstract and not self._shows_sockets
        denials = kernel.denials(
            ports=self.access.connect is not None,
            unix_sockets=self.access.unix_sockets or only_its_own,
            landlock=landlock,
        )
        return replace(
            spec,
            ruleset=self.ruleset.descriptor if landlock else None,
            filter=kernel.compile_filter(denials) if kernel.supported() else b"",
            root=self._layout.root(self._init) if self._has_root else None,
        )

    def allow_installation(self, folder: Path) -> None:
        """Let the child read its package, although that lies in the state folder."""
        self._add(folder, kernel.READ)

    def can_list(self, folder: Path) -> bool:
        """Whether a folder is neither denied, nor inside or above something that is."""
        above = any(path.is_relative_to(folder) for path in self._denied)
        return not above and not within(folder, self._denied)

    def _pin(self, before: Inodes, allowed: set[Path]) -> None:
        """Keep the paths and links that no allowed folder covers, and files allowed singly."""
        for path, inode in before.items():
            if within(target := real(path), self.access.protected):
                continue
            if not self._layout.is_covered(str(target)):
                self.pinned[path] = inode
                continue
            for step in (path, *path.parents):  # The child has a copy of each link on the way.
                link = real(step.parent) / step.name
                text = self._layout.links.get(str(link))
                if text and link.is_symlink() and not self._layout.is_covered(str(link)):
                    self.pinned[link] = text
        for name, mount in self._layout.mounts.items():
            is_file = stat.S_ISREG(mount.status.st_mode)
            if is_file and within(Path(name), allowed) and not self._layout.is_covered(name):
                self.pinned.setdefault(Path(name), (mount.status.st_dev, mount.status.st_ino))

    def _create(self, folder: Path, own: tuple[Path, ...]) -> None:
        if within(folder, self.access.protected) and not within(folder, own):
            raise UserError(f"{folder} is protected; give the backend a folder elsewhere")
        homes.make_private(folder)

    def _require(self, path: Path) -> Path:
        """Resolve a configured path, or raise UserError."""
        if found := resolve(path, self.access.unsafe, self._layout):
            return found
        raise UserError(
            f"{path} leads through a link in a folder that backends can write to;"
            " remove the link, or name its target"
        )

    def _resolved(self, wanted: Iterable[Path]) -> list[Path]:
        """Resolve these paths, leaving out any that are missing or lead through an unsafe link."""
        there = filter(os.path.exists, set(wanted))
        return [
            found for path in there if (found := resolve(path, self.access.unsafe, self._layout))
        ]

    def _implied(self, wanted: Iterable[Path]) -> list[Path]:
        """Resolve paths that the operator did not write, leaving out folders such as the home."""
        return [path for path in self._resolved(wanted) if not paths.is_general(path)]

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

    def _allow(self, path: Path, rights: int, nor: Iterable[Path] = ()) -> None:
        """Allow a path and all beneath it, except what is denied there, or is in `nor`."""
        if not within(path, self.access.protected):
            prefix = str(path).rstrip("/") + "/"
            inside = {each for each in (*self._denied, *nor) if f"{each}/".startswith(prefix)}
            self._allow_except(path, rights, inside)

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
            if stat.S_ISLNK(found.st_mode) and not moved:
                self._layout.links[str(path)] = os.readlink("", dir_fd=opened)
            elif not (moved or alias):
                self.ruleset.allow(opened, rights)
                self._layout.show(path, found, writable=rights == kernel.WRITE)
        except OSError as error:
            if error.errno != errno.EBADFD:  # Such as a namespace's file, which no rule can name.
                raise
        finally:
            os.close(opened)


def replaced(pinned: Inodes) -> str | None:
    """One of these paths that now leads elsewhere, if any. It blocks on the file system."""
    for path, before in pinned.items():
        if (_link_text(path) if isinstance(before, str) else _inode(path)) != before:
            return str(path)
    return None


def _link_text(path: Path) -> str | None:
    with suppress(OSError):
        return os.readlink(path)
    return None


def _needs(programs: list[Path], search_path: str, unsafe: frozenset[Path]) -> Iterator[Path]:
    """Yield what these programs must be able to read, even inside a hidden folder."""
    yield from paths.system_files()
    for program in programs:
        yield from paths.program_files(program, search_path, unsafe)
    for folder in filter(os.path.isabs, search_path.split(os.pathsep)):
        yield from paths.installation(Path(folder), unsafe)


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
