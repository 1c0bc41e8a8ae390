"""All the backends: which children run, and for how long."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import trio

from mtlsgw.backends import lists
from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.pool import Pool
from mtlsgw.backends.session import Child
from mtlsgw.backends.slot import Slot
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.lock import Locked
from mtlsgw.catalog.view import ViewCache
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import may_reach
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox.launch import Launcher
from mtlsgw.settings.model import Config
from mtlsgw.store.store import Store

TEND_SECONDS = 0.1


class Supervisor:
    def __init__(
        self, config: Config, store: Store, launcher: Launcher, report: Callable[..., None]
    ) -> None:
        self.config = config
        self.store = store
        self.launcher = launcher
        self.report = report
        self.locked: Locked = {}
        self.pools: dict[str, Pool] = {}
        self.children: set[Child] = set()
        self.listeners: dict[str, set[Listener]] = {}  # By Caller.key.
        self.relisting: dict[Slot, float] = {}  # Until when callers wait for each.
        self.views = ViewCache(lambda: self.config.settings, self._shelves)
        self._tasks: trio.Nursery
        self._reconfigured = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._tasks:
            self._tasks.start_soon(self._follow_plans)
            task_status.started()
            while True:
                self.tend()
                await trio.sleep(TEND_SECONDS)

    async def await_catalogues(self, seconds: float) -> None:
        """Until each backend has given its catalogue, or failed to."""
        with trio.move_on_after(seconds):
            for pool in self.pools.values():
                await pool.heard_from.wait()

    async def stop(self) -> None:
        self.pools = {}
        for child in list(self.children):
            child.end("the gateway is stopping")
        while self.children:
            await trio.sleep(0.01)

    def tend(self) -> None:
        now = time.monotonic()
        for child in list(self.children):
            child.tend(now)
        for pool in self.pools.values():
            for slot in pool.all_slots():
                slot.tend(now)
                if slot.caller and slot.forgettable:
                    del pool.slots[slot.caller.key]

    async def saved_offers(self, config: Config) -> dict[str, AdvertisedLists | None]:
        new = {k: v for k, v in config.settings.backends.items() if k not in self.pools}
        return await self.store.transact(
            lambda t: {name: lists.saved_offer(t, name, backend) for name, backend in new.items()}
        )

    def configure(
        self, config: Config, locked: Locked, saved: Mapping[str, AdvertisedLists | None]
    ) -> None:
        rules_changed = (config.settings.backends, locked) != (
            self.config.settings.backends,
            self.locked,
        )
        self.config, self.locked = config, locked
        old, self.pools = self.pools, {}
        for name, settings in config.settings.backends.items():
            pool = self.pools[name] = old.pop(name) if name in old else Pool(self, name, settings)
            pool.configure(settings)
            if offer := saved.get(name):
                pool.base.shelf = pool.shelve(offer)
                pool.heard_from.set()
        for gone in old.values():
            gone.retire_children()
        self.views.clear()
        for pool in (*self.pools.values(), *old.values()) if rules_changed else ():
            pool.announce(pool.base, {"tools", "prompts"})
        self._reconfigured.set()

    def restart(self, backend: str) -> None:
        self.pools[backend].read_again()
        self.pools[backend].retire_children()
        self.views.clear()

    async def _follow_plans(self) -> None:
        """Replace each child that would now be started differently: a new command or secret."""

        async def wake_on_secrets() -> None:
            await self.launcher.secrets_changed(self.config)
            self._reconfigured.set()

        self._reconfigured = trio.Event()
        while True:
            async with trio.open_nursery() as watching:
                watching.start_soon(wake_on_secrets)
                await self._reconfigured.wait()
                watching.cancel_scope.cancel()
            self._reconfigured = trio.Event()
            for slot in [slot for pool in self.pools.values() for slot in pool.all_slots()]:
                await self._check_plan(slot)

    async def _check_plan(self, slot: Slot) -> None:
        slot.forgive()
        if not (child := slot.child) or slot.pool.name not in self.pools:
            return
        try:
            plan = await self.launcher.plan(self.config, slot.pool.name, slot.caller)
        except Refused as refusal:
            if refusal.reason is Reason.STORE_UNAVAILABLE:
                # Its secret may have changed: ask again.
                await trio.sleep(TEND_SECONDS)
                self._reconfigured.set()
                return
            plan = None
        if plan is None or plan != child.plan:
            child.retire()

    def employ(self, child: Child) -> None:
        self.children.add(child)
        self._tasks.start_soon(child.run)

    def make_room(self, slot: Slot) -> None:
        if self.pools.get(slot.pool.name) is not slot.pool:
            raise Refused(Reason.BACKEND_UNAVAILABLE, f"Backend {slot.pool.name} was removed.")
        limits = self.config.settings.limits
        running = [child for child in self.children if not child.ended]
        if caller := slot.caller:
            own = [c for c in running if c.slot.caller and c.slot.caller.name == caller.name]
            _stop_longest_idle(own, limits.children, "Your identity")
        _stop_longest_idle(
            [c for c in running if not c.ended], limits.total_children, "The gateway"
        )

    def _shelves(self, caller: Caller) -> tuple[BackendCatalog, ...]:
        return tuple(shelf for pool in self.pools.values() if (shelf := pool.shelf_for(caller)))

    async def catch_up(self, caller: Caller) -> None:
        """Give lists that the caller's children have just changed a moment to be read."""
        for slot, due in list(self.relisting.items()):
            theirs = slot.caller is None or slot.caller.key == caller.key
            if slot.relisting and theirs and may_reach(caller, slot.pool.name, slot.pool.settings):
                with trio.move_on_at(due):
                    await slot.relisted.wait()

    def add_listener(self, listener: Listener) -> None:
        self.listeners.setdefault(listener.caller.key, set()).add(listener)

    def remove_listener(self, listener: Listener) -> None:
        for uri in list(listener.subscriptions):
            listener.unsubscribe(uri)
        with suppress(KeyError):
            self.listeners[listener.caller.key].remove(listener)
            if not self.listeners[listener.caller.key]:
                del self.listeners[listener.caller.key]

    def roots_changed(self, caller: Caller) -> None:
        for pool in self.pools.values():
            child = (slot := pool.slots.get(caller.key)) and slot.child
            if child and child.ready and pool.settings.allow_roots and not child.channel.modern:
                child.channel.notify("notifications/roots/list_changed", {})


def _stop_longest_idle(children: list[Child], cap: int, who: str) -> None:
    if len(children) >= cap:
        idle = [child for child in children if child.slot.child is child and child.slot.spare]
        if not idle:
            message = f"{who} already has {cap} busy backend processes; try again soon."
            raise Refused(Reason.OVERLOADED, message)
        min(idle, key=lambda child: child.last_used).end("room was needed for another")
