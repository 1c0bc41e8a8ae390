"""Reading a backend's advertised lists, and saving them so that a restart can serve at once."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from mtlsgw.backends.handshake import ServerInfo
from mtlsgw.backends.rpc import RpcClient
from mtlsgw.catalog.backend import AdvertisedLists, by_name, program_digest
from mtlsgw.catalog.definitions import is_too_deep, well_formed_prompt, well_formed_resource
from mtlsgw.policy.values import same
from mtlsgw.protocol.messages import Json, decoded, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Limits
from mtlsgw.store import typed
from mtlsgw.store.records import Transaction

log = logging.getLogger(__name__)

MAX_PAGES = 10_000
SIDE_LIST_SECONDS = 10  # A list other than the tools must not keep the tools waiting.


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


async def read_lists(
    rpc: RpcClient,
    info: ServerInfo,
    known: AdvertisedLists,
    kinds: Iterable[str],
    limits: Limits,
) -> AdvertisedLists:
    """`known`, with those kinds of list read again. Refuses only if the tools cannot be read."""
    lists: dict[str, list[Json]] = {}
    declared = info.capabilities or {"tools": {}}
    for field, kind in LIST_KINDS.items():
        if kind.capability not in declared:
            lists[field] = []
        elif kind.capability in kinds:
            try:
                lists[field] = await _read_pages(rpc, kind, limits)
            except Refused as refusal:
                if field == "tools":
                    raise
                log.debug("backend %s: %s: %s", rpc.backend, kind.method, refusal.detail)
    about = {"capabilities": info.capabilities, "instructions": info.instructions}
    return msgspec.structs.replace(known, **about, **lists)


async def _read_pages(rpc: RpcClient, kind: ListKind, limits: Limits) -> list[Json]:
    seconds = limits.backend_start if kind.member == "tools" else SIDE_LIST_SECONDS
    entries: dict[str, Json] = {}
    cursors: set[str] = set()
    params: Json = {}
    size = 0
    while len(cursors) < MAX_PAGES and size <= limits.reply_size:
        reply = await rpc.request(kind.method, params, seconds).reply()
        if reply.error:
            raise _unlisted(kind, f"failed ({reply.error['message'][:200]})")
        try:
            page = decoded(reply.result)
            for entry in msgspec.convert(page.get(kind.member), list):
                if isinstance(entry, dict) and isinstance(entry.get(kind.key), str):
                    entries.setdefault(entry[kind.key], entry)
        except (ValueError, RecursionError) as error:
            raise _unlisted(kind, f"is malformed ({error})") from None
        cursor = page.get("nextCursor")
        if not isinstance(cursor, str) or cursor in cursors:
            return _well_formed(kind, entries.values())
        cursors.add(cursor)
        params, size = {"cursor": cursor}, size + reply.size
    raise _unlisted(kind, "has no end")


def _well_formed(kind: ListKind, entries: Iterable[Json]) -> list[Json]:
    if kind.capability == "tools":
        return list(entries)  # The lock needs them unchanged. They are repaired when listed.
    repair = well_formed_prompt if kind.capability == "prompts" else well_formed_resource
    return [repair(entry) for entry in entries if not is_too_deep(entry)]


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
