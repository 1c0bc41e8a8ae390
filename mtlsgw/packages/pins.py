"""The store's record of which versions each backend runs, so that all nodes run the same."""

import hashlib
from collections.abc import Iterable

import msgspec

from mtlsgw.catalog.backend import program_digest
from mtlsgw.catalog.lock import LockedPackage
from mtlsgw.packages.spec import PackageSpec
from mtlsgw.settings.model import Settings
from mtlsgw.store.records import Transaction
from pki.errors import UserError

PINS = "package-pins-v1"  # By backend.
LOCK_FILES = "package-files-v1"  # By release: the files from which an installer repeats it.
KEPT = 3  # Releases of each backend.

Files = dict[str, str]


class Release(msgspec.Struct, frozen=True):
    """One resolution of a command's package and all its dependencies."""

    id: str
    key: str  # That of the PackageSpec that was resolved.
    name: str
    version: str
    dependencies: str  # The `digest` of its files.

    def locked(self, spec: PackageSpec) -> LockedPackage:
        return LockedPackage(spec.text, self.version, self.dependencies)


class Pins(msgspec.Struct, frozen=True):
    """One backend's latest releases, newest first."""

    releases: tuple[Release, ...] = ()
    program: str = ""  # Its `program_digest`, by which it is found after a rename.


def digest(files: Files) -> str:
    return hashlib.sha256(msgspec.json.encode(files, order="sorted")).hexdigest()[:16]


def choose(
    releases: Iterable[Release], spec: PackageSpec, locked: LockedPackage | None = None
) -> Release | None:
    """The release to run: the one that the lock file names, or else the newest that fits."""
    fitting = [each for each in releases if each.key == spec.key]
    if locked and locked.package == spec.text:  # Otherwise the command has been edited since.
        fitting = [each for each in fitting if each.version == locked.version]
        fitting.sort(key=lambda each: each.dependencies != locked.dependencies)
    return fitting[0] if fitting else None


def required_version(
    pins: Pins, spec: PackageSpec, locked: LockedPackage | None
) -> LockedPackage | None:
    """The lock file's version. Or else the last one, so that no edit of options changes it."""
    if locked and locked.package == spec.text:
        return locked
    last = pins.releases[0] if pins.releases else None
    return last.locked(spec) if last and spec.leaves_open(last.name) else None


def read_all(records: Transaction) -> dict[str, Pins]:
    try:
        return msgspec.convert(records.scan(PINS), dict[str, Pins])
    except msgspec.ValidationError as error:
        raise UserError(f"the store's record of pinned packages is damaged: {error}") from None


def read_files(records: Transaction, release: Release) -> Files:
    try:
        return msgspec.convert(records.get(LOCK_FILES, release.id), Files)
    except msgspec.ValidationError:
        raise UserError(f"the store's record of {release.name} is damaged") from None


# Hold the lock `PINS` for these.


def claim(records: Transaction, settings: Settings, backend: str, spec: PackageSpec) -> Pins:
    """A backend's pins. One that has none takes over those that it had under another name."""
    everyones, program = read_all(records), program_digest(settings.backends[backend])
    gone = [name for name in everyones if name not in settings.backends]
    gone = [name for name in gone if choose(everyones[name].releases, spec)]
    if backend not in everyones and gone:
        earlier = max(gone, key=lambda name: everyones[name].program == program)
        records.delete(PINS, earlier)
        return _write(records, backend, Pins(everyones[earlier].releases, program))
    if (own := everyones.get(backend)) and own.program != program:
        return _write(records, backend, Pins(own.releases, program))
    return own or Pins((), program)


def put_first(records: Transaction, backend: str, pins: Pins, new: Release, files: Files) -> Pins:
    """Make a release the newest of these pins."""
    releases = new, *(each for each in pins.releases if each != new)
    written = _write(records, backend, Pins(releases[:KEPT], pins.program))
    records.put(LOCK_FILES, new.id, files)
    for dropped in set(releases).difference(*(p.releases for p in read_all(records).values())):
        records.delete(LOCK_FILES, dropped.id)
    return written


def _write(records: Transaction, backend: str, pins: Pins) -> Pins:
    records.put(PINS, backend, msgspec.to_builtins(pins))
    return pins
