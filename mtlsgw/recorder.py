"""Keeps the backends' history in the store, so that it outlasts a restart and holds on every node.

A list is recorded before it is served. Each change is a function of the history, which runs in a
transaction on the stored one, so of two nodes that claim a name only the first gets it. If the
store is away, the change holds in memory and is stored later.
"""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from mtlsgw.audit.format import audit_folder
from mtlsgw.audit.reader import Reader
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.history import FORMAT, BackendRecord, History
from mtlsgw.catalog.lock import Locked
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from mtlsgw.store import typed
from mtlsgw.store.records import NEVER, Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.grant import selector_as_text

log = logging.getLogger(__name__)

KIND, DENIES = "backend-history", "denies"
SETTLING_SECONDS = 1.5  # Some servers add tools just after the handshake.
TURN_SECONDS = 3  # How long a new backend waits for an earlier new one to take its names.
RETRY_SECONDS = 1

Change = Callable[[History], History]


class SeenDenies(msgspec.Struct, frozen=True):
    """The denies of the certificate that an identity last used, so that `status` can check them."""

    selectors: tuple[str, ...]
    format: int = FORMAT


class HistoryRecorder:
    """`current` is the history in force. `on_change` follows each change to it."""

    def __init__(
        self, settings: Settings, store: Store, on_change: Callable[[Collection[str]], None]
    ) -> None:
        self.current = History(settings)
        self._store, self._on_change = store, on_change
        self._stored: Mapping[str, BackendRecord] = {}  # As the store last had them.
        self._unsaved: list[Change] = []
        self._saved_lists: dict[str, Json] = {}  # Of backends that have no record yet.
        self._first_lists: dict[str, tuple[object, float]] = {}  # Their source, and when.
        self._first_children: dict[str, object] = {}  # The session of each first list.
        self._denies: dict[str, tuple[SeenDenies, float]] = {}  # By identity, with their end.
        self._unsaved_denies: dict[str, tuple[SeenDenies, float]] = {}
        self._saving = trio.Lock()
        self._changed, self._work = trio.Event(), trio.Event()

    async def load(self) -> None:
        """Call this before each `configure`."""
        await self._save()
        self._denies = {k: (v, 0) for k, v in (await self._store.transact(read_denies)).items()}
        offers = await self._store.transact(lambda r: typed.scan(r, "offer", "", Json, {}))
        self._saved_lists = {k: v for k, v in offers.items() if k not in self.current.records}
        if self._saved_lists:
            state_dir = self.current.settings.state_dir
            for backend, names in (await trio.to_thread.run_sync(_ever_added, state_dir)).items():
                self._saved_lists.get(backend, {})["added"] = names

    def configure(self, settings: Settings, locked: Locked) -> None:
        self.current = History(settings, self.current.records, locked)
        self._first_lists.clear()
        self._apply(partial(_upgraded, self._saved_lists))
        self._apply(History.configured)

    async def observe(self, catalog: BackendCatalog, caller: Caller | None, source: object) -> None:
        """Record a list. `source` is the session that gave it, and `caller` is whose that is."""
        backend, identity = catalog.backend, caller.name if caller else None
        if backend not in self.current.records:
            await self._await_turn(backend)
        elif identity and self.current.of(backend).covers(catalog):
            return
        if self.current.settings.backends.get(backend) != catalog.settings:
            if (settings := self.current.settings.backends.get(backend)) is None:
                return
            locked = self.current.locked.get(backend)
            catalog = BackendCatalog(backend, settings, catalog.advertised, locked)
        if backend not in self.current.records:
            self._first_lists[backend] = source, time.monotonic()
        first_source, since = self._first_lists.get(backend, (None, 0))
        first = first_source is source and time.monotonic() - since < SETTLING_SECONDS
        if not first:
            self._first_lists.pop(backend, None)
        if backend not in self.current.records or self.current.of(backend).awaits_prompts:
            self._first_children[backend] = source
        first_child = self._first_children.get(backend) is source
        listed = partial(History.listed, catalog=catalog, identity=identity)
        if self._apply(partial(listed, first=first, first_child=first_child)):
            with suppress(Refused):
                await self._save()

    async def _await_turn(self, backend: str) -> None:
        """Backends that are added together take their names in the configuration's order."""
        order = [*self.current.settings.backends, backend]
        earlier = set(order[: order.index(backend)])
        with trio.move_on_after(TURN_SECONDS):
            while not earlier <= self.current.records.keys():
                await self._changed.wait()

    def note(self, caller: Caller) -> None:
        """Remember the denies of a caller's certificate, until it expires."""
        holder = caller.delegate or caller
        if holder.serial:
            seen = SeenDenies(tuple(map(selector_as_text, holder.grants[0].deny)))
            entry = seen, min(holder.not_after, NEVER) if seen.selectors else 0
            if self._denies.get(holder.name, (SeenDenies(()), 0)) != entry:
                self._denies[holder.name] = self._unsaved_denies[holder.name] = entry
                self._work.set()

    async def change(self, change: Change) -> None:
        """Make an operator's change. It holds only once it is stored; otherwise this refuses."""
        await self._save(change)

    async def run(self) -> None:
        """Store what is unsaved, and follow other nodes' changes."""
        while True:
            self._work, stored = trio.Event(), self._store.next_change(KIND)
            try:
                await self._save()
            except Refused:
                await trio.sleep(RETRY_SECONDS)
                continue
            async with trio.open_nursery() as waiting:
                waiting.start_soon(_set_after, stored, self._work)
                await self._work.wait()
                waiting.cancel_scope.cancel()

    def _apply(self, change: Change) -> bool:
        if (changed := change(self.current)) is self.current:
            return False
        self._unsaved.append(change)
        self._adopt(changed)
        self._work.set()
        return True

    async def _save(self, *extra: Change) -> None:
        """Apply the unsaved changes to the stored history, and put the result in force."""
        async with self._saving:
            changes, denies, before = list(self._unsaved), dict(self._unsaved_denies), self.current

            def work(records: Transaction) -> History:
                stored = read_records(records)  # If it has gone back, what it lost is put back.
                history = History(before.settings, {**self._stored, **stored}, before.locked)
                for change in (*changes, *extra):
                    history = change(history)
                for backend, record in history.records.items():
                    if record != stored.get(backend):
                        records.put(KIND, backend, msgspec.to_builtins(record))
                _write_denies(records, denies)
                return history

            writes = changes or extra or denies
            saved = await self._store.transact(work, lock=KIND if writes else None)
            if self._store.dry_run:  # Nothing was kept, so every change is still to be made.
                later = self._unsaved[len(changes) :]
            else:
                later = self._unsaved = self._unsaved[len(changes) :]
                self._stored = saved.records
            for name, each in denies.items():
                if self._unsaved_denies[name] == each:
                    del self._unsaved_denies[name]
            history = History(self.current.settings, saved.records, self.current.locked)
            for change in later:
                history = change(history)
            self._adopt(history)

    def _adopt(self, history: History) -> None:
        old, self.current = self.current, history
        if history.records != old.records:
            self._changed.set()
            self._changed = trio.Event()
            self._on_change(history.relisted_since(old))


async def _set_after(cause: trio.Event, effect: trio.Event) -> None:
    await cause.wait()
    effect.set()


def read_records(records: Transaction) -> dict[str, BackendRecord]:
    """A damaged record counts as one that accepts nothing. Refuses if one has a newer format."""
    found = {}
    for backend, fields in typed.scan(records, KIND, "", Json, {}).items():
        if isinstance(version := fields.get("format"), int) and version > FORMAT:
            detail = f"the history of backend {backend} was written by a newer mtlsgw; upgrade"
            raise Refused(Reason.STORE_UNAVAILABLE, "The store cannot be read.", detail=detail)
        try:
            found[backend] = msgspec.convert(fields, BackendRecord)
        except msgspec.ValidationError:
            log.warning("the history of backend %s is damaged; its tools count as new", backend)
            found[backend] = BackendRecord(backend)
    return found


def read_denies(records: Transaction) -> dict[str, SeenDenies]:
    return typed.scan(records, DENIES, "", SeenDenies, SeenDenies(()))


def _write_denies(records: Transaction, denies: dict[str, tuple[SeenDenies, float]]) -> None:
    for name, (seen, expires) in denies.items():
        if seen.selectors:
            records.put(DENIES, name, msgspec.to_builtins(seen), expires)
        else:
            records.delete(DENIES, name)


# Version 0.1.0 kept no history. It saved each backend's last common list, and logged every change.


def _upgraded(saved_lists: dict[str, Json], history: History) -> History:
    """Start the missing records from what was being served, even if a program has since changed."""
    configured = history.settings.backends
    for backend in [*configured, *sorted(saved_lists.keys() - configured)]:
        saved = saved_lists.get(backend, {})
        try:
            lists = msgspec.json.decode(saved.get("offer", b""), type=AdvertisedLists)
        except (ValueError, TypeError):
            continue
        if backend in history.records:
            continue
        tools = frozenset(tool["name"] for tool in lists.tools)
        personal = frozenset(saved.get("added", ())) - tools
        record = BackendRecord(
            backend, programs=(str(saved.get("program")),), common=tools, accepted=tools | personal
        )
        record = msgspec.structs.replace(record, awaits_prompts=True)
        if record.accepted:  # Else nothing was served, so it starts like any new backend.
            history = history.with_record(backend, record)
        if settings := configured.get(backend):
            locked = history.locked.get(backend)
            history = history.listed(BackendCatalog(backend, settings, lists, locked))
    return history


class _CatalogEvent(msgspec.Struct):
    event: str
    backend: str
    identity: str
    added: list[str]


def _ever_added(state_dir: Path) -> dict[str, set[str]]:
    """The tools that the audit log shows in some identity's own list, by backend."""
    found: dict[str, set[str]] = {}
    with suppress(UserError, OSError):
        for line in Reader(audit_folder(state_dir)).lines(prefilter=b'"catalogue"'):
            with suppress(ValueError):
                if b'"catalogue"' in line:
                    event = msgspec.json.decode(line, type=_CatalogEvent)
                    found.setdefault(event.backend, set()).update(event.added)
    return found
