"""Reads, writes and compares the lock file, which holds the tool definitions that were reviewed.

The gateway withholds any tool of a locked backend that is new or differs from the file.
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

VERSION = 1
Locked = dict[str, dict[str, Json]]  # By backend, then by the backend's own name for the tool.


class _Header(msgspec.Struct):
    version: int


class _File(msgspec.Struct, forbid_unknown_fields=True):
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


def parse(content: bytes) -> Locked:
    """Decode a lock file. Raises UserError if it is damaged or has another version."""
    try:
        text = content.decode("utf-8-sig")
        if msgspec.json.decode(text, type=_Header).version != VERSION:
            raise UserError("the lock file was written by a newer mtlsgw; upgrade this one")
        return msgspec.json.decode(text, type=_File).backends
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"the lock file is damaged ({error}); restore it, or delete it and run `mtlsgw lock`"
        ) from None


def render(locked: Mapping[str, Mapping[str, Json]]) -> bytes:
    """Encode a lock file."""
    return f"{_text({'version': VERSION, 'backends': locked})}\n".encode()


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


def read_lock(settings: Settings) -> Locked:
    """The content of the lock file. Without a file, nothing is locked."""
    if not settings.lock_file.exists():
        return {}
    try:
        return parse(settings.lock_file.read_bytes())
    except UserError as error:
        raise UserError(f"{settings.lock_file}: {error}") from None


def _text(value: Any) -> str:
    """JSON that is sorted for small diffs, and in ASCII so that a reviewer sees every character."""
    return json.dumps(value, indent=2, sort_keys=True)
