"""The slots of one backend."""

from mtlsgw.backends.handshake import Traits
from mtlsgw.backends.session import SessionSet
from mtlsgw.backends.slot import Slot
from mtlsgw.backends.state import BackendState
from mtlsgw.catalog.backend import BackendCatalog, program_digest
from mtlsgw.identity.caller import Caller
from mtlsgw.settings.backend import Backend


class Pool:
    """One backend's base slot, and a slot for each identity that has used it lately."""

    def __init__(self, backend: BackendState, sessions: SessionSet) -> None:
        self.backend, self._sessions = backend, sessions
        self.traits = Traits()
        self.base = Slot(backend, sessions, self.traits, None)
        self.slots: dict[str, Slot] = {}  # By Caller.key.

    @property
    def state(self) -> str:
        """`starting`, `untried`, `ready` or `failing`, as the starts of its sessions show it."""
        base, listed = self.base, self.backend.listed
        if self.traits.needs_caller:  # Only a caller's session can show that it works.
            if self.backend.in_doubt and not self.running:
                return "failing"
            return "ready" if self.traits.listed_for_caller else "untried"
        if base.failures and not (base.session and base.session.ready and listed):
            return "failing" if base.needed or self.backend.in_doubt else "ready"
        return "ready" if listed else "starting"

    @property
    def running(self) -> int:
        return sum(each.backend is self.backend and not each.ended for each in self._sessions)

    def slot(self, caller: Caller) -> Slot:
        """The slot that serves this caller's requests."""
        if self.backend.settings.shared:
            return self.base
        if (slot := self.slots.get(caller.key)) is None:
            slot = self.slots[caller.key] = Slot(self.backend, self._sessions, self.traits, caller)
        return slot

    def lister(self, caller: Caller, kind: str) -> Slot:
        """The slot from which this caller has that kind of list."""
        slot = self.slots.get(caller.key)
        return (
            slot if slot and (slot.session or (slot.catalog and kind != "resources")) else self.base
        )

    def lacks_lists(self, caller: Caller) -> bool:
        """Whether only the caller's own session can give its lists, and has not yet."""
        return self.traits.needs_caller and not (
            (slot := self.slots.get(caller.key)) and slot.catalog
        )

    async def check(self, caller: Caller) -> None:
        """Refuse as a start would before it starts anything, as for a missing login."""
        await self.backend.services.connect(self.backend.name, self.slot(caller).caller).prepare()

    def all_slots(self) -> list[Slot]:
        return [self.base, *self.slots.values()]

    def catalog_for(self, caller: Caller | None) -> BackendCatalog | None:
        slot = self.slots.get(caller.key) if caller else None
        return (slot and slot.catalog) or self.backend.catalog

    def tick(self, now: float) -> None:
        for slot in self.all_slots():
            slot.tick(now)
            if slot.caller and slot.forgettable:
                del self.slots[slot.caller.key]

    def configure(self, settings: Backend) -> None:
        """Apply new settings. New rules hold at once, and the old lists serve until reread."""
        backend = self.backend
        old, backend.settings = backend.settings, settings
        backend.starts.total_tokens = backend.limits.starts
        if old != settings:
            backend.health.reset()
        if (program_digest(old), old.protocol) != (program_digest(settings), settings.protocol):
            self.forget_lists()
        if _as_launched(old) != _as_launched(settings):
            self.retire_sessions()
        backend.catalog = backend.catalog and backend.make_catalog(backend.catalog.advertised)
        for slot in self.all_slots():
            slot.reset_backoff()
            slot.catalog = slot.catalog and backend.make_catalog(slot.catalog.advertised)

    def forget_lists(self) -> None:
        """Have the common catalog read again, and drop each identity's own."""
        self.backend.listed, self.traits = False, Traits()
        for slot in self.all_slots():
            slot.catalog, slot.traits = None, self.traits

    def retire_sessions(self) -> None:
        self.backend.health.reset()
        for slot in self.all_slots():
            slot.restart()


def _as_launched(settings: Backend) -> tuple[object, ...]:
    return program_digest(settings), settings.sandbox, settings.allow_roots, settings.protocol
