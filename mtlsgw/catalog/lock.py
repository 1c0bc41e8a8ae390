"""Reads, writes and compares the lock file, which holds the tool definitions that were reviewed.

The gateway withholds any tool of a locked backend that is new or differs from the file. It
also runs the version of the backend's package that the file names.
"""

import difflib
import json
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from mtlsgw.policy.values import same
from mtlsgw.protocol.messages import Json
from mtlsgw.settings.model import Settings
from pki.errors import UserError

VERSION = 2  # It adds `packages`. A file with none is written as version 1.
Locked = dict[str, dict[str, Json]]  # By backend, then by the backend's own name for the tool.


class _Header(msgspec.Struct):
    version: int


class LockedPackage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The version of a backend's package whose tools were reviewed."""

    package: str  # As the command named it.
    version: str
    dependencies: str = ""  # A digest of all its pins. Among equal versions, it chooses one.


class LockFile(msgspec.Struct, forbid_unknown_fields=True):
    """The content of the lock file."""

    backends: Locked = {}
    packages: dict[str, LockedPackage] = {}  # By backend.


class _File(LockFile, kw_only=True):
    version: int
    backends: Locked


class Difference(msgspec.Struct, frozen=True):
    """A tool whose definition was added, changed or removed."""

    tool: str
    change: Literal["added", "changed", "removed"]
    old: Json | None
    new: Json | None

    def lines(self) -> list[str]:
        """The change as a unified diff, without the two file headers."""
        old, new = (_text(side).splitlines() if side else [] for side in (self.old, self.new))
        return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def parse(content: bytes) -> LockFile:
    """Decode a lock file. Raises UserError if it is damaged or has another version."""
    try:
        text = content.decode("utf-8-sig")
        if msgspec.json.decode(text, type=_Header).version not in (1, VERSION):
            raise UserError("the lock file was written by a newer mtlsgw; upgrade this one")
        found = msgspec.json.decode(text, type=_File)
        return LockFile(found.backends, found.packages)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"the lock file is damaged ({error}); restore it, or delete it and run `mtlsgw lock`"
        ) from None


def render(lock: LockFile) -> bytes:
    """Encode a lock file."""
    content: Json = {"version": 1, "backends": lock.backends}
    if lock.packages:
        content |= {"version": VERSION, "packages": msgspec.to_builtins(lock.packages)}
    return f"{_text(content)}\n".encode()


def differences(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Difference]:
    """Compare two sets of one backend's definitions, each keyed by the tool's own name."""
    return [
        Difference(
            name,
            "added" if name not in old else "changed" if name in new else "removed",
            old.get(name),
            new.get(name),
        )
        for name in sorted(old.keys() | new.keys())
        if not same(old.get(name), new.get(name))
    ]


def read_lock(settings: Settings) -> LockFile:
    """The content of the lock file. Without a file, nothing is locked."""
    if not settings.lock_file.exists():
        return LockFile()
    try:
        return parse(settings.lock_file.read_bytes())
    except UserError as error:
        raise UserError(f"{settings.lock_file}: {error}") from None


def _text(value: Any) -> str:
    """JSON that is sorted for small diffs, and in ASCII so that a reviewer sees every character."""
    return json.dumps(value, indent=2, sort_keys=True)
