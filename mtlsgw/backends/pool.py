"""One configured backend: its slots, its catalogue and its health."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio

from mtlsgw.backends import lists
from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.session import Child
from mtlsgw.backends.slot import Slot
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import may_reach
from mtlsgw.policy.values import same
from mtlsgw.protocol.messages import notification
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Limits

if TYPE_CHECKING:
    from mtlsgw.backends.supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LastError:
    time: float
    why: str
    stderr: list[str]


class Pool:
    def __init__(self, crew: "Supervisor", name: str, settings: Backend) -> None:
        self.crew = crew
        self.name = name
        self.settings = settings
        self.base = Slot(self, None)
        self.slots: dict[str, Slot] = {}  # By Caller.key.
        self.starts = trio.CapacityLimiter(self.limits.starts)
        self.listed = False  # The catalogue came from a child started as now configured.
        self.heard_from = trio.Event()  # It has a catalogue, or has failed to give one.
        self.probe_first = True
        self.failures = 0
        self.last_error: LastError | None = None

    @property
    def limits(self) -> Limits:
        return self.crew.config.settings.limits

    @property
    def timeout(self) -> float:
        return self.settings.timeout or self.limits.call

    @property
    def state(self) -> str:
        if self.base.failures and not (self.base.child and self.base.child.ready and self.listed):
            return "failing" if self.base.needed else "ready"
        return "ready" if self.listed else "starting"

    @property
    def running(self) -> int:
        return sum(child.pool is self and not child.ended for child in self.crew.children)

    def slot(self, caller: Caller) -> Slot:
        if self.settings.shared:
            return self.base
        if (slot := self.slots.get(caller.key)) is None:
            slot = self.slots[caller.key] = Slot(self, caller)
        return slot

    def all_slots(self) -> list[Slot]:
        return [self.base, *self.slots.values()]

    def shelf_for(self, caller: Caller) -> BackendCatalog | None:
        slot = self.slots.get(caller.key)
        return (slot and slot.shelf) or self.base.shelf

    def shelve(self, offer: AdvertisedLists) -> BackendCatalog:
        return BackendCatalog(self.name, self.settings, offer, self.crew.locked.get(self.name))

    def configure(self, settings: Backend) -> None:
        """New rules hold at once. The old catalogue serves until a new one is read."""
        old, self.settings = self.settings, settings
        self.starts.total_tokens = self.limits.starts
        if lists.program_digest(old) != lists.program_digest(settings):
            self.read_again()
        if _as_launched(old) != _as_launched(settings):
            self.retire_children()
        for slot in self.all_slots():
            slot.forgive()
            slot.shelf = slot.shelf and self.shelve(slot.shelf.advertised)

    def read_again(self) -> None:
        self.listed, self.probe_first = False, True
        for slot in self.slots.values():
            slot.shelf = None

    def retire_children(self) -> None:
        for slot in self.all_slots():
            slot.forgive()
            if slot.child:
                slot.child.retire()

    async def on_offer(self, slot: Slot, offer: AdvertisedLists, announce: set[str]) -> None:
        old = slot.offer
        changed = not (slot.shelf or self.base.shelf) or not same(offer, old)
        if changed:
            common = slot.caller and self.base.shelf and same(offer, self.base.shelf.advertised)
            slot.shelf = None if common else self.shelve(offer)
            self.crew.views.clear(slot.caller)
            if changes := lists.tool_changes(old, offer):
                who = {"identity": slot.caller.name} if slot.caller else {}
                self.crew.report("catalogue", backend=self.name, **who, **changes)
            announce |= {
                k for k in ("tools", "prompts") if not same(getattr(old, k), getattr(offer, k))
            }
        self.announce(slot, announce)
        if slot is self.base:
            first, self.listed = not self.listed, True
            if changed or first:
                with suppress(Refused):  # It is saved again at the next start.
                    await self.crew.store.transact(
                        lambda t: lists.save_offer(t, self.name, self.settings, offer)
                    )
            self.heard_from.set()

    def announce(self, slot: Slot, kinds: set[str]) -> None:
        for method in sorted(f"notifications/{kind}/list_changed" for kind in kinds):
            news = notification(method, {})
            for listener in self.audience(slot):
                if method in listener.wanted and news not in listener.items:
                    listener.put(news)

    def audience(self, slot: Slot) -> Iterator[Listener]:
        everyone = self.crew.listeners
        for group in [everyone.get(slot.caller.key, ())] if slot.caller else everyone.values():
            yield from (each for each in group if may_reach(each.caller, self.name, self.settings))

    def on_failure(self, child: Child, failure: Refused) -> None:
        why = failure.detail or failure.message
        self.failures += 1
        self.last_error = LastError(time.time(), why, child.chatter.tail())
        log.warning("%s failed: %s", child.slot.label, why)
        if child.slot.failures == 1:
            self.crew.report("backend_failed", backend=self.name, why=why)
        if child.slot is self.base and child.pid and not child.ready:
            # Some older servers die of a method that they do not know, so try both orders.
            self.probe_first = not self.probe_first
        if self.base.failures > 1:
            self.heard_from.set()


def _as_launched(settings: Backend) -> tuple[object, ...]:
    return lists.program_digest(settings), settings.sandbox, settings.allow_roots
