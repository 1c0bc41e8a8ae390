"""Reads, checks and stores an identity that `mtlsgw-ca issue` made, as a zip or a folder."""

import itertools
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mtlsgw.client.holder import Holder, validity
from mtlsgw.client.target import GatewayAddress, Target
from pki.errors import UserError
from pki.files import replace_file, write_new_key
from pki.identity_folder import CA_FILE, CERT_FILE, KEY_FILE, URL_FILE
from pki.names import common_name
from pki.pem import load_certificates, read_certificates

FILES = (CA_FILE, URL_FILE, CERT_FILE, KEY_FILE)
MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Identity:
    """An identity's files, checked and ready to be stored in `folder`."""

    folder: Path
    files: dict[str, bytes]

    def store(self) -> Path | None:
        """Write the files. A key is never overwritten.

        If the folder holds another identity, it is renamed first, and its new path is returned.
        """
        aside = None
        if (self.folder / CERT_FILE).exists():
            stored = read_certificates(self.folder / CERT_FILE)[0]
            offered = load_certificates(self.files[CERT_FILE])[0]
            if stored.public_key() == offered.public_key() and (self.folder / KEY_FILE).exists():
                # Running `setup` again with the old zip must not undo a renewal.
                if validity(offered) >= validity(stored):
                    self._write(name for name in FILES if name != KEY_FILE)
                return None
        if self.folder.exists():
            names = (f".{self.folder.name}.{number}" for number in itertools.count(1))
            aside = next(path for path in map(self.folder.with_name, names) if not path.exists())
            self.folder.rename(aside)
        self.folder.mkdir(mode=0o700, parents=True)
        self._write(FILES)
        return aside

    def _write(self, names: Iterable[str]) -> None:
        for name in names:
            write = write_new_key if name == KEY_FILE else replace_file
            write(self.folder / name, self.files[name])


def read_identity(
    source: Path, home: Path, *, url: str | None, key: Path | None, passphrase_file: Path | None
) -> Identity:
    """Read and check an identity, and choose its folder under `home`. Raises UserError."""
    files = _read_folder(source) if source.is_dir() else read_zip(source)
    for name in (CERT_FILE, CA_FILE):
        if name not in files:
            raise UserError(f"{source} has no {name}; it should come from `mtlsgw-ca issue --zip`")
    url = url or files.get(URL_FILE, b"").decode("utf-8-sig", "replace").strip()
    if not url:
        raise UserError(f"{source} does not say where the gateway is; pass --url https://HOST:PORT")
    address = GatewayAddress.parse(url)
    files[URL_FILE] = f"{address}\n".encode()
    folder = home / _folder_name(source, files[CERT_FILE], address)
    if key is None and KEY_FILE not in files and (folder / KEY_FILE).exists():
        key = folder / KEY_FILE
    if key is not None:
        files[KEY_FILE] = key.read_bytes()
    if KEY_FILE not in files:
        raise UserError(f"{source} has no key; pass --key with the one from `mtlsgw-ca request`")
    _check(source, files, passphrase_file)
    return Identity(folder, files)


def _folder_name(source: Path, certificate: bytes, address: GatewayAddress) -> str:
    try:
        name = common_name(load_certificates(certificate)[0].subject)
    except UserError as error:
        raise UserError(f"{source / CERT_FILE}: {error}") from None
    return re.sub(r"^\.|[^\w.@-]", "_", f"{name}@{address.host}_{address.port}")


def _check(source: Path, files: dict[str, bytes], passphrase_file: Path | None) -> None:
    """Load the files as `connect` will, which cannot prompt for a passphrase."""
    with tempfile.TemporaryDirectory() as draft:
        for name, content in files.items():
            Path(draft, name).write_bytes(content)
        try:
            Holder(Target.of(Path(draft), passphrase_file=passphrase_file))
        except UserError as error:
            raise UserError(str(error).replace(draft, str(source))) from None


def _read_folder(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}


def read_zip(path: Path) -> dict[str, bytes]:
    """Read the files from a zip, in whatever folder they are. Members' paths are never used."""
    files: dict[str, bytes] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                name = PurePosixPath(member.filename.replace("\\", "/")).name
                if name in files:
                    raise UserError(f"{path} has more than one {name}; it should hold one identity")
                if name in FILES and member.file_size > MAX_FILE_BYTES:
                    raise UserError(f"{path} has a {name} of over 1 MiB, so it is no identity")
                if name in FILES:
                    with archive.open(member) as file:
                        files[name] = file.read(MAX_FILE_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        message = f"{path} is not a whole zip file; it should come from `mtlsgw-ca issue --zip`"
        raise UserError(message) from None
    except RuntimeError:  # A password, or an unknown compression.
        raise UserError(f"cannot unpack {path}; unpack it yourself, and pass the folder") from None
    return files
