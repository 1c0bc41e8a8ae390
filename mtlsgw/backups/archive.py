"""The format of a backup: a tar archive whose members are named as in the state folder.

Its first member is `backup.json`, with the format's version. Its last is `backup.sha256`, with the
digest of all bytes before that member. A backup of version 0.1.0 has neither.

Homes are written by children, which are not trusted and may be running. So packing follows no link
and opens only files and folders. Holes and hard links are kept as such, so that a home takes no
more room in the archive than on the disk. Unpacking makes links last, so it writes through none.
"""

import errno
import hashlib
import lzma
import os
import stat
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from gzip import BadGzipFile
from io import BytesIO
from pathlib import Path
from tarfile import TarFile, TarInfo
from typing import IO, cast

import msgspec

from mtlsgw.daemon.state import STORE
from mtlsgw.sandbox.measure import FILE_FLAGS, FOLDER_FLAGS, MAX_DEPTH
from pki.errors import UserError
from pki.files import opened

MANIFEST, DIGEST, HOMES = "backup.json", "backup.sha256", "homes"
FORMAT = 1
HOME_DEPTH = 3  # A home is homes/BACKEND/OWNER.
# These hold only downloads. The other caches also hold the programs that npx, uvx and the like run,
# and a server may keep its data beside its code, as server-memory does.
DOWNLOADS = (".npm/_cacache", ".cache/pip", ".cache/node/corepack")
MAX_PATH_BYTES = 3000  # With the state folder's path, it must fit in PATH_MAX when it is restored.
ATTEMPTS = 3  # To copy a file while it does not change.
CHUNK = 2**20
COPY_SECONDS = 5  # A backup of version 0.1.0 is dated by when its store's copy was finished.

DAMAGE = (tarfile.TarError, ValueError, EOFError, zlib.error, lzma.LZMAError, BadGzipFile)

Extents = list[tuple[int, int]]  # The offset and length of each part of a file that is no hole.


class Manifest(msgspec.Struct):
    """What a backup says of itself."""

    format: int  # 0 stands for a backup of version 0.1.0.
    started: float = 0  # It holds all that was stored before this time.


def add_manifest(archive: TarFile, started: float) -> None:
    _add_bytes(archive, MANIFEST, msgspec.json.encode(Manifest(FORMAT, started)))


def add_digest(archive: TarFile) -> None:
    """Call this last. It reads the archive back, since packing may take back what it wrote."""
    _add_bytes(archive, DIGEST, _digest(archive, archive.offset))


def _add_bytes(archive: TarFile, name: str, content: bytes) -> None:
    entry = TarInfo(name)
    entry.size, entry.mode, entry.mtime = len(content), 0o600, int(time.time())
    archive.addfile(entry, BytesIO(content))


def _digest(archive: TarFile, size: int) -> bytes:
    digest = hashlib.sha256()
    archive.fileobj.seek(0)
    for done in range(0, size, CHUNK):
        digest.update(archive.fileobj.read(min(CHUNK, size - done)))
    return f"{digest.hexdigest()}\n".encode()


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
        with _open(file) as archive:
            listed = list(archive)
            # tarfile takes a cut or a damaged header for the end.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
                raise ValueError("it is cut short or damaged")
            while rest := archive.fileobj.read(CHUNK):
                if rest.strip(b"\0"):
                    raise ValueError("it is damaged: data follows its end")
            manifest, content = _read_manifest(archive, listed)
            members = {member.name: member for member in content}
            folder.mkdir(mode=0o700)
            for member in members.values():
                _require_plain(member)
                _unpack_member(archive, member, folder)
        for link in filter(TarInfo.issym, members.values()):
            (folder / link.name).symlink_to(link.linkname)
    except (*DAMAGE, FileExistsError, NotADirectoryError) as error:
        raise unusable(str(error)) from None
    return manifest


def unusable(why: str) -> UserError:
    return UserError(f"this is not a usable backup, so nothing was changed: {why}")


def _open(file: IO[bytes]) -> TarFile:
    try:
        return tarfile.open(fileobj=file)
    except tarfile.ReadError:
        raise ValueError("it is not a tar file, or its beginning is damaged") from None


def _read_manifest(archive: TarFile, members: list[TarInfo]) -> tuple[Manifest, list[TarInfo]]:
    """Check the digest. Return the manifest, and the members that hold the state."""
    by_name = {member.name: member for member in members}
    if not by_name.keys() & {MANIFEST, DIGEST}:
        if not (first := by_name.get(STORE) or by_name.get("audit")):
            raise ValueError("it holds neither a store nor an audit log")
        return Manifest(0, first.mtime - COPY_SECONDS), members
    manifest = msgspec.json.decode(_content(archive, by_name.get(MANIFEST)), type=Manifest)
    if manifest.format > FORMAT:
        raise UserError("this backup was made by a newer mtlsgw; upgrade to restore it")
    if _content(archive, by_name.get(DIGEST)) != _digest(archive, by_name[DIGEST].offset):
        raise ValueError("it has changed since it was made, as its checksum shows")
    end = members.index(by_name[DIGEST])
    # The manual of version 0.1.0 had homes added with `tar -r`. The backup already holds them.
    if added := [each.name for each in members[end + 1 :] if each.name.split("/")[0] != HOMES]:
        raise ValueError(f"{added[0]!r} was added to it after it was made")
    return manifest, members[1:end]


def _content(archive: TarFile, member: TarInfo | None) -> bytes:
    if not (member and member.isreg() and (file := archive.extractfile(member))):
        raise ValueError("it is cut short or damaged")
    return file.read(CHUNK)


def _require_plain(member: TarInfo) -> None:
    parts, home = member.name.split("/"), _home_of(member.name)
    is_plain = parts[0] in (STORE, "audit", "keys", HOMES) and not {"", ".", ".."} & {*parts}
    if member.islnk():
        target = member.linkname
        is_plain &= _home_of(target) == home != "" and ".." not in target.split("/")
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
