"""The format of a backup: a tar archive whose members are named as in the state folder.

Its first member is `backup.json`, with the format's version. A backup of version 0.1.0 has none.

Homes are written by children, which are not trusted and may be running. So packing follows no link
and opens only files and folders. Holes and hard links are kept as such, so that a home takes no
more room in the archive than on the disk. Unpacking makes links last, so it writes through none.
"""

import errno
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tarfile import TarFile, TarInfo
from typing import IO, cast

import msgspec

from mtlsgw.daemon.state import STORE
from mtlsgw.sandbox.measure import FILE_FLAGS, FOLDER_FLAGS, MAX_DEPTH
from pki.errors import UserError
from pki.files import opened

MANIFEST, HOMES = "backup.json", "homes"
FORMAT = 1
HOME_DEPTH = 3  # A home is homes/BACKEND/OWNER.
# These hold only downloads. The other caches also hold the programs that npx, uvx and the like run,
# and a server may keep its data beside its code, as server-memory does.
DOWNLOADS = (".npm/_cacache", ".cache/pip", ".cache/node/corepack")
MAX_PATH_BYTES = 3000  # With the state folder's path, it must fit in PATH_MAX when it is restored.
ATTEMPTS = 3  # To copy a file while it does not change.
CHUNK = 2**20
COPY_SECONDS = 5  # A backup of version 0.1.0 is dated by when its store's copy was finished.

Extents = list[tuple[int, int]]  # The offset and length of each part of a file that is no hole.


class Manifest(msgspec.Struct):
    """What a backup says of itself."""

    format: int
    started: float = 0  # It holds all that was stored before this time.


def add_manifest(archive: TarFile, started: float) -> None:
    content, entry = msgspec.json.encode(Manifest(FORMAT, started)), TarInfo(MANIFEST)
    entry.size, entry.mode, entry.mtime = len(content), 0o600, started
    archive.addfile(entry, BytesIO(content))


# Packing homes.


class HomePacker:
    """Adds all homes to an archive that is being written to the file `out`."""

    def __init__(self, archive: TarFile, out: IO[bytes]) -> None:
        self.problems: list[str] = []  # What is missing from the archive, or may be torn.
        self._archive, self._out = archive, out
        self._linked: dict[tuple[str, int, int], str] = {}  # Names, by home, device and inode.

    def add_all(self, state_dir: Path) -> None:
        if (state_dir / HOMES).exists():
            with opened(state_dir / HOMES, os.O_DIRECTORY) as folder:
                self._add_folder(folder, HOMES)

    def _add_folder(self, folder: int, path: str) -> None:
        self._archive.addfile(_entry(path, os.fstat(folder), tarfile.DIRTYPE))
        for name in sorted(os.listdir(folder)):
            try:
                self._add(folder, name, f"{path}/{name}")
            except FileNotFoundError:
                pass  # It was removed meanwhile.
            except OSError as error:
                # These come from what a child did. Others, such as a full disk, end the backup.
                by_child = errno.EACCES, errno.ELOOP, errno.ENOTDIR, errno.ENXIO, errno.EINVAL
                if error.errno not in (*by_child, errno.EAGAIN, errno.ENAMETOOLONG):
                    raise
                self.problems.append(f"{path}/{name} is left out: {error.strerror}")

    def _add(self, folder: int, name: str, path: str) -> None:
        parts = path.split("/")
        if "/".join(parts[HOME_DEPTH:]) in DOWNLOADS:
            return
        if len(parts) > MAX_DEPTH or len(os.fsencode(path)) > MAX_PATH_BYTES:
            raise OSError(errno.ENAMETOOLONG, "its path is too long")
        found = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(found.st_mode):
            with opened(name, FOLDER_FLAGS, folder) as inner:
                self._add_folder(inner, path)
        elif len(parts) <= HOME_DEPTH:
            raise OSError(errno.ENOTDIR, "it is in no home")
        elif stat.S_ISLNK(found.st_mode):
            target = os.readlink(name, dir_fd=folder)
            self._archive.addfile(_entry(path, found, tarfile.SYMTYPE, target))
        elif stat.S_ISREG(found.st_mode):  # Pipes and sockets hold no data.
            with opened(name, FILE_FLAGS, folder) as file:
                self._add_file(file, path)

    def _add_file(self, file: int, path: str) -> None:
        found, start = os.fstat(file), self._archive.offset
        if not stat.S_ISREG(found.st_mode):
            return None
        inode = _home_of(path), found.st_dev, found.st_ino
        if found.st_nlink > 1 and (first := self._linked.setdefault(inode, path)) != path:
            return self._archive.addfile(_entry(path, found, tarfile.LNKTYPE, first))
        for attempt in range(ATTEMPTS):
            if attempt:  # Take back the copy before.
                self._archive.offset = self._out.truncate(self._out.seek(start))
            self._copy(file, path, before := found)
            found = os.fstat(file)
            if (found.st_size, found.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
                return None
        self.problems.append(f"{path} kept changing, so its copy may be torn")

    def _copy(self, file: int, path: str, found: os.stat_result) -> None:
        entry, extents = _entry(path, found, tarfile.REGTYPE), list(_extents(file, found.st_size))
        entry.size = sum(length for _, length in extents)
        if entry.size < found.st_size:  # GNU tar's sparse format 0.1.
            listed = [*extents, (found.st_size, 0)]
            entry.pax_headers = {
                "GNU.sparse.size": str(found.st_size),
                "GNU.sparse.numblocks": str(len(listed)),
                "GNU.sparse.map": ",".join(f"{offset},{length}" for offset, length in listed),
            }
        self._archive.addfile(entry, _ExtentReader(file, extents))


class _ExtentReader:
    """Reads the extents as one stream. If the file has shrunk, zeros keep the archive whole."""

    def __init__(self, file: int, extents: Extents) -> None:
        self._file, self._left = file, extents[::-1]

    def read(self, size: int = 0) -> bytes:
        data = b""
        while len(data) < size:
            offset, length = self._left.pop()
            count = min(length, size - len(data))
            data += os.pread(self._file, count, offset).ljust(count, b"\0")
            if count < length:
                self._left.append((offset + count, length - count))
        return data


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    try:
        while (start := os.lseek(file, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(file, start, os.SEEK_HOLE), size)
            yield start, end - start
    except OSError as error:
        if error.errno != errno.ENXIO:  # No data follows.
            raise


def _entry(path: str, found: os.stat_result, kind: bytes, target: str = "") -> TarInfo:
    entry = TarInfo(path)
    entry.type, entry.linkname, entry.mode = kind, target, found.st_mode & 0o777
    entry.uid, entry.gid, entry.mtime = found.st_uid, found.st_gid, int(found.st_mtime)
    return entry


def _home_of(path: str) -> str:
    """The home that a member is in, or "" if it is in none."""
    parts = path.split("/")
    return "/".join(parts[:HOME_DEPTH]) if parts[0] == HOMES and len(parts) > HOME_DEPTH else ""


# Unpacking.


def unpack(file: IO[bytes], folder: Path) -> Manifest:
    """Unpack a backup into a new folder. Raises UserError unless it is a whole backup."""
    try:
        with tarfile.open(fileobj=file) as archive:
            members = {member.name: member for member in archive}
            # tarfile takes a cut or a damaged header for the end.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
                raise ValueError("it is cut short or damaged")
            manifest = _read_manifest(archive, members)
            members.pop(MANIFEST, None)
            folder.mkdir(mode=0o700)
            for member in members.values():
                _require_plain(member)
                _unpack_member(archive, member, folder)
        for link in filter(TarInfo.issym, members.values()):
            (folder / link.name).symlink_to(link.linkname)
    except (tarfile.TarError, ValueError, EOFError, FileExistsError, NotADirectoryError) as error:
        why = str(error).splitlines()[0].rstrip(":")
        raise UserError(f"this is not a usable backup, so nothing was changed: {why}") from None
    return manifest


def _read_manifest(archive: TarFile, members: dict[str, TarInfo]) -> Manifest:
    if MANIFEST in members and (content := archive.extractfile(members[MANIFEST])):
        manifest = msgspec.json.decode(content.read(CHUNK), type=Manifest)
        if manifest.format > FORMAT:
            raise UserError("this backup was made by a newer mtlsgw; upgrade to restore it")
        return manifest
    if not (first := members.get(STORE) or members.get("audit")):
        raise ValueError("it holds neither a store nor an audit log")
    return Manifest(0, first.mtime - COPY_SECONDS)


def _require_plain(member: TarInfo) -> None:
    parts, home = member.name.split("/"), _home_of(member.name)
    is_plain = parts[0] in (STORE, "audit", "keys", HOMES) and not {"", ".", ".."} & {*parts}
    if member.islnk():
        is_plain &= _home_of(member.linkname) == home != "" and ".." not in member.linkname.split(
            "/"
        )
    if not is_plain or not (home or member.isdir() or member.isreg()):
        raise ValueError(f"it holds {member.name!r}, which no backup does")


def _unpack_member(archive: TarFile, member: TarInfo, folder: Path) -> None:
    path = folder / member.name
    for parent in reversed(Path(member.name).parents):
        (folder / parent).mkdir(mode=0o700, exist_ok=True)
    if member.isdir():
        path.mkdir(mode=0o700, exist_ok=True)
    elif member.islnk() and (folder / member.linkname).is_file():  # Not one to a pipe or link.
        path.hardlink_to(folder / member.linkname)
    elif member.isreg():
        with open(path, "xb") as file:
            _write_extents(archive, member, file)
        path.chmod(member.mode & 0o777 if _home_of(member.name) else 0o600)
        with suppress(OverflowError):
            os.utime(path, (member.mtime, member.mtime))


def _write_extents(archive: TarFile, member: TarInfo, file: IO[bytes]) -> None:
    extents = cast(Extents, member.sparse) or [(0, member.size)]
    archive.fileobj.seek(member.offset_data)
    for offset, length in extents:
        file.seek(offset)
        for done in range(0, length, CHUNK):
            file.write(archive.fileobj.read(min(CHUNK, length - done)))
    file.truncate(max(offset + length for offset, length in extents))
