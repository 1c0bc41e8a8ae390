"""Accepting new tools, releasing names, and saying which restrictions have stopped matching."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import msgspec

from mtlsgw.admin.request import AdminRequest
from mtlsgw.backends.pool import Pool
from mtlsgw.catalog import lint
from mtlsgw.catalog.backend import PROMPT, AdvertisedLists, BackendCatalog
from mtlsgw.catalog.history import History, NewTool, description_of, why_new
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.recorder import read_denies
from pki.grant import parse_selector

MOST_NAMED = 5  # Identities in one warning. The rest are only counted.
MOST_TOOLS = 20  # Warnings about one backend's new tools.


class AcceptToolsBody(msgspec.Struct, forbid_unknown_fields=True):
    """New tools of one backend, by its own names for them."""

    backend: str
    tools: list[str]


class ReleaseBody(msgspec.Struct, forbid_unknown_fields=True):
    """The backend whose unused names are to be given up."""

    backend: str


def new_tools_of(pool: Pool, history: History) -> Iterator[Json]:
    """Those that any node has recorded, and any others that this node has."""
    backend = pool.backend
    new = dict(history.of(backend.name).new)
    for slot in pool.all_slots():
        if its := slot.catalog if slot.caller else backend.catalog:
            for name in its.acceptable.keys() - history.of(backend.name).accepted:
                identity = slot.caller.name if slot.caller else None
                new.setdefault(name, NewTool(description_of(its.acceptable[name]), identity))
    catalog = backend.make_catalog(AdvertisedLists())
    for name, tool in sorted(new.items()):
        if history.is_new(catalog, name) and _could_be_served(catalog, name):
            yield {
                "backend": backend.name,
                "tool": name,
                "description": tool.description,
                "identity": tool.identity,
                "withheld_from": "everyone" if history.is_withheld(catalog, name) else "denied",
            }


def _could_be_served(catalog: BackendCatalog, name: str) -> bool:
    """Under a lock, `mtlsgw lock` comes first. Prompts are not locked."""
    if name.startswith(PROMPT):
        return True
    return (catalog.locked is None or name in catalog.locked) and not catalog.disabled(name)


async def new_tools(request: AdminRequest) -> list[Json]:
    supervisor = request.runtime.supervisor
    history = supervisor.history.current
    return [tool for pool in supervisor.pools.values() for tool in new_tools_of(pool, history)]


async def accept(request: AdminRequest, body: AcceptToolsBody) -> Json:
    """Each tool has its own audit record. If one of the names is wrong, none is accepted."""
    recorder, names = request.runtime.supervisor.history, list(dict.fromkeys(body.tools))
    waiting = {each["tool"] for each in await new_tools(request) if each["backend"] == body.backend}
    for name in names:
        if name not in waiting and name not in recorder.current.of(body.backend).accepted:
            message = f"{body.backend}/{name} is no new tool; `mtlsgw accept` lists them."
            raise Refused(Reason.NOT_FOUND, message)
    for name in names:
        async with request.change("accept", f"{body.backend}/{name}"):
            await recorder.change(
                partial(History.accepting, backend=body.backend, own_names=[name])
            )
    return {"backend": body.backend, "tools": names}


async def release(request: AdminRequest, body: ReleaseBody) -> Json:
    recorder = request.runtime.supervisor.history
    names = recorder.current.unused_names(body.backend)
    async with request.change("release", body.backend, names=names):
        if not names:
            message = (
                f"{body.backend} owns no name that it has stopped offering. To move a name that it"
                " does offer, first give it a prefix, and reload."
            )
            raise Refused(Reason.NOT_FOUND, message)
        await recorder.change(lambda history: history.releasing(body.backend))
    return {"backend": body.backend, "names": names}


async def catalog_warnings(runtime: Runtime) -> list[str]:
    """Entries and denies that match nothing, kept names, and tools that denies withhold."""
    supervisor, holders = runtime.supervisor, defaultdict(list)
    for identity, seen in (await runtime.store.transact(read_denies)).items():
        for text in seen.selectors:
            holders[text].append(identity)
    history = supervisor.history.current
    merged = MergedCatalog(supervisor.settings, supervisor.catalogs(), history)
    warnings = [*lint.errors(merged), *lint.kept_names(merged)]
    for text, identities in sorted(holders.items()):
        if problem := lint.deny_problem(merged, parse_selector(text)):
            warnings.append(f"{_listing(identities)}: the deny of {text} {problem}")
    denies = {parse_selector(text): identities for text, identities in holders.items()}
    for backend, pool in supervisor.pools.items():
        new = [t["tool"] for t in new_tools_of(pool, history) if t["withheld_from"] == "denied"]
        bound = {i for s, its in denies.items() if new and merged.bears_on(s, backend) for i in its}
        for name in new[:MOST_TOOLS] if bound else ():
            who = _listing(sorted(bound))
            warnings.append(f"{backend}/{name} is withheld from {who}: {why_new(backend, name)}")
    return warnings


def _listing(identities: list[str]) -> str:
    more = len(identities) - MOST_NAMED
    return ", ".join(identities[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
