"""The store's record of which versions each backend runs, so that all nodes run the same."""

import msgspec

from mtlsgw.catalog.lock import LockedPackage
from mtlsgw.packages.spec import PackageSpec
from mtlsgw.store.records import Transaction
from pki.errors import UserError

PINS = "package-pins-v1"  # By backend: its latest releases, the one in force first.
LOCK_FILES = "package-files-v1"  # By release: the files from which an installer repeats it.
KEPT = 3  # Releases of each backend.

Files = dict[str, str]


class Release(msgspec.Struct, frozen=True):
    """One resolution of a command's package and all its dependencies."""

    id: str
    key: str  # That of the PackageSpec that was resolved.
    name: str
    version: str


def read_all(records: Transaction) -> dict[str, list[Release]]:
    try:
        return msgspec.convert(records.scan(PINS), dict[str, list[Release]])
    except msgspec.ValidationError as error:
        raise UserError(f"the store's record of pinned packages is damaged: {error}") from None


def read_files(records: Transaction, release: Release) -> Files:
    try:
        return msgspec.convert(records.get(LOCK_FILES, release.id), Files)
    except msgspec.ValidationError:
        raise UserError(f"the store's record of {release.name} is damaged") from None


def fitting(
    releases: list[Release], spec: PackageSpec, locked: LockedPackage | None
) -> list[Release]:
    """Those that the command and the lock file allow. The first of them is to run."""
    version = locked_version(spec, locked)
    return [each for each in releases if each.key == spec.key and version in (None, each.version)]


def locked_version(spec: PackageSpec, locked: LockedPackage | None) -> str | None:
    """The lock file's version counts while the command names the package as it did then."""
    return locked.version if locked and locked.package == spec.text else None


def put_first(records: Transaction, backend: str, release: Release, files: Files) -> None:
    """Make a release the backend's newest. Hold the lock `PINS`."""
    pins = read_all(records)
    earlier = [each for each in pins.get(backend, []) if each.id != release.id]
    pins[backend] = [release, *earlier][:KEPT]
    records.put(PINS, backend, msgspec.to_builtins(pins[backend]))
    records.put(LOCK_FILES, release.id, files)
    for dropped in set(earlier).difference(*pins.values()):
        records.delete(LOCK_FILES, dropped.id)
