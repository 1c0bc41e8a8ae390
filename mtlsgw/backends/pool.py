"""The slots of one backend."""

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
        self.base = Slot(backend, sessions, None)
        self.slots: dict[str, Slot] = {}  # By Caller.key.

    @property
    def state(self) -> str:
        """`starting`, `ready` or `failing`, as the base slot shows it."""
        base, listed = self.base, self.backend.listed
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
            slot = self.slots[caller.key] = Slot(self.backend, self._sessions, caller)
        return slot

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
        if program_digest(old) != program_digest(settings):
            self.forget_lists()
        if _as_launched(old) != _as_launched(settings):
            self.retire_sessions()
        backend.catalog = backend.catalog and backend.make_catalog(backend.catalog.advertised)
        for slot in self.all_slots():
            slot.reset_backoff()
            slot.catalog = slot.catalog and backend.make_catalog(slot.catalog.advertised)

    def forget_lists(self) -> None:
        """Have the common catalog read again, and drop each identity's own."""
        self.backend.listed, self.backend.probe_first = False, True
        for slot in self.slots.values():
            slot.catalog = None

    def retire_sessions(self) -> None:
        self.backend.health.reset()
        for slot in self.all_slots():
            slot.restart()


def _as_launched(settings: Backend) -> tuple[object, ...]:
    return program_digest(settings), settings.sandbox, settings.allow_roots
