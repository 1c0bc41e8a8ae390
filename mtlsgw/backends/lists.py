"""Reading a backend's advertised lists, and saving them so that a restart can serve at once."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import trio
from msgspec import Raw

from mtlsgw.backends.handshake import ServerInfo
from mtlsgw.backends.rpc import RpcClient
from mtlsgw.catalog.backend import AdvertisedLists, by_name, program_digest
from mtlsgw.catalog.definitions import is_too_deep, well_formed_prompt, well_formed_resource
from mtlsgw.policy.values import same
from mtlsgw.protocol.backend_side import MAX_VALUES, has_feature
from mtlsgw.protocol.counting import counts, has_more_values
from mtlsgw.protocol.messages import SMALL_BODY, Json, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Limits
from mtlsgw.shares import loop_shares
from mtlsgw.store import typed
from mtlsgw.store.records import Transaction

log = logging.getLogger(__name__)

MAX_PAGES, MAX_ENTRIES, MAX_LIST_VALUES = 10_000, 50_000, 1_000_000  # Of one list.
LONGEST_TTL = 10**12  # Milliseconds.
SIDE_LIST_SECONDS = 10  # For a page of a list other than the tools, and a client's wait for one.


class ListKind(NamedTuple):
    """How one kind of list is asked for, and where its entries and their keys are found."""

    capability: str
    method: str
    member: str
    key: str


LIST_KINDS = {
    "tools": ListKind("tools", "tools/list", "tools", "name"),
    "prompts": ListKind("prompts", "prompts/list", "prompts", "name"),
    "templates": ListKind(
        "resources", "resources/templates/list", "resourceTemplates", "uriTemplate"
    ),
    "resources": ListKind("resources", "resources/list", "resources", "uri"),
}


@dataclass
class ListState:
    """Whether one slot's tools, prompts or resources are up to date."""

    stale: trio.Event = field(default_factory=trio.Event)  # Set to have them read.
    done: trio.Event | None = None  # Until they have been.
    announce: bool = False  # Clients are to be told then, even if the list looks the same.
    read_at: float = math.inf  # On the monotonic clock.
    ttl: float = math.inf  # Seconds.


async def read_lists(
    rpc: RpcClient, info: ServerInfo, known: AdvertisedLists, capability: str, limits: Limits
) -> tuple[Json, float]:
    """Read the lists of one capability. Refuses only if they are the tools, and cannot be read.

    Returns the new values of fields of `known`, and for how many seconds they are good.
    """
    fields: Json = {"capabilities": info.capabilities, "instructions": info.instructions}
    declared, ttl = info.capabilities or {"tools": {}}, math.inf
    for name, kind in LIST_KINDS.items():
        if kind.capability not in declared:
            fields[name] = []
        elif kind.capability == capability:
            reader = ListReader(kind, getattr(known, name))
            try:
                fields[name] = await _read_pages(rpc, reader, limits)
            except Refused as refusal:
                if name == "tools":
                    raise
                log.debug("backend %s: %s: %s", rpc.backend, kind.method, refusal.detail)
            ttl = min(ttl, reader.ttl)
    if capability == "resources" and capability in declared:  # They come and go unannounced.
        return fields, 0 if ttl == math.inf else ttl
    announces = has_feature(info.capabilities, capability, "listChanged")
    return fields, math.inf if announces and not ttl else ttl  # 0 is the SDKs' default.


async def _read_pages(rpc: RpcClient, reader: "ListReader", limits: Limits) -> list[Json]:
    kind, share = reader.kind, loop_shares().of(("lists", rpc.backend))
    seconds = limits.backend_start if kind.member == "tools" else SIDE_LIST_SECONDS
    cursors: set[str] = set()
    params: Json = {}
    size = 0
    while len(cursors) < MAX_PAGES and size <= limits.reply_size:
        reply = await rpc.request(kind.method, params, seconds).reply()
        if reply.error:
            raise _unlisted(kind, f"failed ({reply.error['message'][:200]})")
        page = reply.result or {}
        try:
            await share.charged(share.pace(reader.add(page.get(kind.member, Raw(b"0")))))
            cursor = _parsed(page.get("nextCursor", Raw(b"null")))
            if isinstance(ttl := _parsed(page.get("ttlMs", Raw(b"null"))), int | float):
                reader.ttl = min(reader.ttl, min(max(ttl, 0), LONGEST_TTL) / 1000)
        except (ValueError, RecursionError) as error:
            raise _unlisted(kind, f"is malformed ({error})") from None
        if not isinstance(cursor, str) or cursor in cursors:
            return [entry for entry in reader.entries.values() if entry]
        cursors.add(cursor)
        params, size = {"cursor": cursor}, size + reply.size
    raise _unlisted(kind, "has no end")


class ListReader:
    """Gathers one list's entries from its pages, in short steps.

    An entry that has not changed stays the same object, so that comparing lists is quick.
    """

    def __init__(self, kind: ListKind, known: list[Json]) -> None:
        self.kind = kind
        self.entries: dict[str, Json | None] = {}  # None: it is left out.
        self.ttl = math.inf  # Seconds: the least that any page gives.
        self._known = {entry[kind.key]: entry for entry in known}
        self._values = self._count = 0

    def add(self, page: Raw) -> Iterator[None]:
        """Yields after each step. Raises ValueError if the page is malformed."""
        before = self._values
        for count in counts(memoryview(page)):
            self._values = before + count.values
            if self._values > MAX_LIST_VALUES:
                raise _unlisted(self.kind, f"has more than {MAX_LIST_VALUES} JSON values")
            yield
        texts = msgspec.json.decode(page, type=list[Raw])
        self._count += len(texts)
        if self._count > MAX_ENTRIES:
            raise _unlisted(self.kind, f"has more than {MAX_ENTRIES} entries")
        for text in texts:
            yield
            entry = _parsed(text)
            if isinstance(entry, dict) and isinstance(key := entry.get(self.kind.key), str):
                repaired, known = self._well_formed(entry), self._known.get(key)
                self.entries.setdefault(key, known if same(known, repaired) else repaired)

    def _well_formed(self, entry: Json) -> Json | None:
        if self.kind.capability == "tools":
            return entry  # The lock needs it unchanged. It is repaired when listed.
        repair = well_formed_prompt if self.kind.capability == "prompts" else well_formed_resource
        return None if is_too_deep(entry) else repair(entry)


def _parsed(text: Raw) -> object:
    if len(text) > SMALL_BODY and has_more_values(memoryview(text), MAX_VALUES):
        raise ValueError(f"an entry has more than {MAX_VALUES} JSON values")
    return msgspec.json.decode(text)


def _unlisted(kind: ListKind, what: str) -> Refused:
    why = f"its {kind.method} {what}"
    return Refused(Reason.BACKEND_UNAVAILABLE, why, detail=why)


def save(records: Transaction, backend: str, settings: Backend, lists: AdvertisedLists) -> None:
    record = {"format": 1, "program": program_digest(settings), "offer": encode(lists)}
    records.put("offer", backend, record)


def load(records: Transaction, backend: str, settings: Backend) -> AdvertisedLists | None:
    """The saved lists, unless they came from another program or are damaged."""
    record = typed.read(records, "offer", backend, Json, {})
    if not record or (record.get("format"), record.get("program")) != (1, program_digest(settings)):
        return None
    try:
        return msgspec.json.decode(record.get("offer", b""), type=AdvertisedLists)
    except (ValueError, TypeError):
        return None


def tool_changes(old: AdvertisedLists, new: AdvertisedLists) -> dict[str, list[str]]:
    """The names of the tools that were added, removed or changed, for the audit log."""
    before, after = by_name(old.tools), by_name(new.tools)
    changes = {
        "added": [name for name in after if name not in before],
        "removed": [name for name in before if name not in after],
        "changed": [n for n in after if n in before and not same(before[n], after[n])],
    }
    return {kind: names for kind, names in changes.items() if names}
