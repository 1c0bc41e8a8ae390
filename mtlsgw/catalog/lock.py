"""The lock file: the tool definitions that someone has reviewed."""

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
    tool: str
    change: Literal["added", "changed", "removed"]
    old: Json | None
    new: Json | None

    def lines(self) -> list[str]:
        old, new = (_text(side).splitlines() if side else [] for side in (self.old, self.new))
        return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def parse(content: bytes) -> Locked:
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
    return f"{_text({'version': VERSION, 'backends': locked})}\n".encode()


def _text(value: Any) -> str:
    """Sorted, for small diffs, and in ASCII, so that no character can hide from a reviewer."""
    return json.dumps(value, indent=2, sort_keys=True)


def differences(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Difference]:
    """How one backend's tools, each by its name, have changed."""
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
