"""Reading what a child offers, and keeping it over a restart."""

import hashlib
import logging
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from mtlsgw.backends.handshake import ServerInfo
from mtlsgw.backends.rpc import Channel
from mtlsgw.catalog.backend import AdvertisedLists, by_name
from mtlsgw.catalog.definitions import is_too_deep, well_formed_prompt, well_formed_resource
from mtlsgw.policy.values import same
from mtlsgw.protocol.messages import Json, decoded, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Limits
from mtlsgw.store.records import Transaction

log = logging.getLogger(__name__)

MAX_PAGES = 10_000
SIDE_LIST_SECONDS = 10  # A list other than the tools must not keep the tools waiting.


class ListKind(NamedTuple):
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


async def read_offer(
    channel: Channel,
    greeting: ServerInfo,
    known: AdvertisedLists,
    kinds: Iterable[str],
    limits: Limits,
) -> AdvertisedLists:
    """`known`, with the lists of those capabilities read anew. Only the tools' can fail it."""
    lists: dict[str, list[Json]] = {}
    declared = greeting.capabilities or {"tools": {}}
    for field, listing in LIST_KINDS.items():
        if listing.capability not in declared:
            lists[field] = []
        elif listing.capability in kinds:
            try:
                lists[field] = await _read_pages(channel, listing, limits)
            except Refused as refusal:
                if field == "tools":
                    raise
                log.debug("backend %s: %s: %s", channel.backend, listing.method, refusal.detail)
    about = {"capabilities": greeting.capabilities, "instructions": greeting.instructions}
    return msgspec.structs.replace(known, **about, **lists)


async def _read_pages(channel: Channel, listing: ListKind, limits: Limits) -> list[Json]:
    seconds = limits.backend_start if listing.member == "tools" else SIDE_LIST_SECONDS
    entries: dict[str, Json] = {}
    cursors: set[str] = set()
    params: Json = {}
    size = 0
    while len(cursors) < MAX_PAGES and size <= limits.reply_size:
        reply = await channel.start(listing.method, params, seconds).reply()
        if reply.error:
            raise _unlisted(listing, f"failed ({reply.error['message'][:200]})")
        try:
            page = decoded(reply.result)
            for entry in msgspec.convert(page.get(listing.member), list):
                if isinstance(entry, dict) and isinstance(entry.get(listing.key), str):
                    entries.setdefault(entry[listing.key], entry)
        except (ValueError, RecursionError) as error:
            raise _unlisted(listing, f"is malformed ({error})") from None
        cursor = page.get("nextCursor")
        if not isinstance(cursor, str) or cursor in cursors:
            return _fit_to_merge(listing, entries.values())
        cursors.add(cursor)
        params, size = {"cursor": cursor}, size + reply.size
    raise _unlisted(listing, "has no end")


def _fit_to_merge(listing: ListKind, entries: Iterable[Json]) -> list[Json]:
    if listing.capability == "tools":
        return list(entries)  # Locks hold them as they came, so they are mended when listed.
    mend = well_formed_prompt if listing.capability == "prompts" else well_formed_resource
    return [mend(entry) for entry in entries if not is_too_deep(entry)]


def _unlisted(listing: ListKind, what: str) -> Refused:
    why = f"its {listing.method} {what}"
    return Refused(Reason.BACKEND_UNAVAILABLE, why, detail=why)


def program_digest(settings: Backend) -> str:
    """Changes when a saved offer may no longer be this backend's."""
    program = [settings.command, settings.env, settings.cwd, settings.shared]
    return hashlib.sha256(encode(program)).hexdigest()


def save_offer(
    transaction: Transaction, backend: str, settings: Backend, offer: AdvertisedLists
) -> None:
    record = {"format": 1, "program": program_digest(settings), "offer": encode(offer)}
    transaction.put("offer", backend, record)


def saved_offer(
    transaction: Transaction, backend: str, settings: Backend
) -> AdvertisedLists | None:
    record = transaction.get("offer", backend)
    if record is None or record["program"] != program_digest(settings):
        return None
    return msgspec.json.decode(record["offer"], type=AdvertisedLists)


def tool_changes(old: AdvertisedLists, new: AdvertisedLists) -> dict[str, list[str]]:
    before, after = by_name(old.tools), by_name(new.tools)
    changes = {
        "added": [name for name in after if name not in before],
        "removed": [name for name in before if name not in after],
        "changed": [n for n in after if n in before and not same(before[n], after[n])],
    }
    return {kind: names for kind, names in changes.items() if names}
