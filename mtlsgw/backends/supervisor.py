"""All the backends: which sessions run, and for how long. The gateway reaches them only here."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager

import trio

from mtlsgw.backends import lists
from mtlsgw.backends.connection import BackendConnection
from mtlsgw.backends.demand.starts import Demand
from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.pool import Pool
from mtlsgw.backends.rpc import Permit
from mtlsgw.backends.session import BackendSession, SessionSet
from mtlsgw.backends.slot import Slot
from mtlsgw.backends.state import BackendState, LastError, Relisting, Services
from mtlsgw.backends.stdio import StdioConnection
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.cache import ViewCache
from mtlsgw.catalog.lock import LockFile
from mtlsgw.identity.caller import Caller
from mtlsgw.packages.launcher import PackageLauncher
from mtlsgw.packages.pins import Release
from mtlsgw.policy.grants import may_use
from mtlsgw.protocol.messages import Reply, Request
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.recorder import HistoryRecorder
from mtlsgw.settings.model import Config
from mtlsgw.store.store import Store

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1  # One task looks at all deadlines, which costs less than a timer for each call.
NOTE_SECONDS = 3600  # How often the use of a session is recorded.
SWITCH_SECONDS = 10
PATHS_SECONDS = 1  # How soon a replaced path is noticed.

SavedLists = Mapping[str, AdvertisedLists | None]


class Supervisor:
    """Keeps a pool for each configured backend, and each caller's view of their catalogs."""

    def __init__(
        self, config: Config, store: Store, launcher: PackageLauncher, report: Callable[..., None]
    ) -> None:
        self.pools: dict[str, Pool] = {}
        self.settings = config.settings
        self.history = HistoryRecorder(self.settings, store, self._on_history)
        self.views = ViewCache(lambda: self.history.current, self.catalogs, self.history.note)
        self._launcher = launcher
        self._services = Services(config, store, self.views, self.history, self._connect, report)
        self._sessions = SessionSet()
        self._reconfigured = trio.Event()
        self.listeners = self._services.listeners
        self.demand = Demand(self._services, self._sessions, lambda: self.pools)
        self.denials, launcher.denials.report = launcher.denials, report
        launcher.on_use = lambda backend, release: report(
            "package", backend=backend, name=release.name, version=release.version
        )

    def _connect(self, backend: str, caller: Caller | None) -> BackendConnection:
        return StdioConnection(self._launcher, self._services.config, backend, caller)

    def _on_history(self, relisted: Collection[str]) -> None:
        self.views.clear()
        for name in self.pools.keys() & relisted:
            self.pools[name].backend.announce(None, {"tools", "prompts"})

    def catalogs(self, caller: Caller | None = None) -> tuple[BackendCatalog, ...]:
        """One caller's, or the common ones, of the backends that have listed."""
        return tuple(found for pool in self.pools.values() if (found := pool.catalog_for(caller)))

    # For requests

    async def ready_session(self, backend: str, caller: Caller, request: Request) -> BackendSession:
        """The session that serves this caller. Waits only if it must be started first."""
        slot = self._pool(backend).slot(caller)
        if slot.session and slot.session.is_unused:
            slot.match_version(slot.session, request.headers is not None)
        session = slot.session
        if not (session and session.ready):
            session = await slot.ready_session(request.headers is not None)
        session.last_used = now = time.monotonic()
        session.last_caller = caller
        if now - session.noted > NOTE_SECONDS and slot.caller:
            session.noted = now
            self.demand.note_use(caller, backend)
        return session

    async def check_session(self, backend: str, caller: Caller) -> None:
        """Refuse as `ready_session` would before it starts anything, as for a missing login."""
        await self._pool(backend).check(caller)

    def _pool(self, backend: str) -> Pool:
        if (pool := self.pools.get(backend)) is None:
            raise Refused(Reason.BACKEND_UNAVAILABLE, f"Backend {backend} was removed.")
        return pool

    async def subscribe(self, permit: Permit, session: BackendSession, listener: Listener) -> Reply:
        """Subscribe to each of the permit's URIs. If any fails, so does this, after the rest."""
        slot = self._pool(session.backend.name).slot(permit.caller)
        outcome: Reply | Refused = Reply(result={})
        for uri in permit.params["uris"]:
            try:
                if (reply := await slot.subscribe(session, uri, listener)).error:
                    outcome = reply
            except Refused as refusal:
                outcome = refusal
        if isinstance(outcome, Refused):
            raise outcome
        return outcome

    async def relist_resources(self, permit: Permit) -> None:
        """Have the caller's running sessions list its resources again, and wait a while."""
        pools = self.demand.resource_pools(self.views.of(permit.caller))
        slots = [pool.slot(permit.caller) for pool in pools]
        relisted = [s.relist("resources") for s in slots if s.session and s.session.ready]
        with trio.move_on_after(lists.SIDE_LIST_SECONDS):
            for done in relisted:
                await done.wait()

    def holding_roots(self, caller: Caller) -> list[str]:
        """The backends that may hold this caller's roots. Modern ones ask anew for each call."""
        slots = (pool.slots.get(caller.key) for pool in self.pools.values())
        return [
            session.backend.name
            for session in (slot and slot.session for slot in slots)
            if session and session.ready and "roots" in session.rpc.offered
            if not session.rpc.modern
        ]

    # For the daemon and its administrators

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._sessions.nursery:
            self._sessions.nursery.start_soon(self._retire_outdated)
            self._sessions.nursery.start_soon(self._retire_for_replaced_paths)
            self._sessions.nursery.start_soon(self._launcher.monitor.run)
            self._sessions.nursery.start_soon(self.history.run)
            follow = self._launcher.follow
            self._sessions.nursery.start_soon(follow, lambda: self._services.config, self.restart)
            task_status.started()
            while True:
                now = time.monotonic()
                for session in self._sessions:
                    session.tick(now)
                for pool in self.pools.values():
                    pool.tick(now)
                await trio.sleep(TICK_SECONDS)

    async def await_catalogs(self, seconds: float) -> None:
        """Wait until each backend has given its catalog, or has failed to."""
        with trio.move_on_after(seconds):
            for pool in self.pools.values():
                await pool.backend.first_listing.wait()

    async def list_once(self, backends: Collection[str], caller: Caller | None) -> None:
        """In place of `run`: keep only these backends, ask those with no catalog, and stop.

        One that lists nothing without a caller's values gets this caller's catalog, or else none.
        """
        config = self._services.config
        kept = {name: pool for name, pool in self.pools.items() if name in backends}
        self.pools = {name: pool for name, pool in kept.items() if _must_ask(pool.backend)}
        for pool in self.pools.values():
            pool.backend.first_listing = trio.Event()
        async with trio.open_nursery() as tasks:
            await tasks.start(self.run)
            await self._launcher.await_installations(config, self.pools)
            await self.await_catalogs(config.settings.limits.backend_start + 1)
            personal = [pool for pool in self.pools.values() if pool.traits.needs_caller]
            own = [await self._list_for(pool, caller) for pool in personal]
            await self.stop()
            tasks.cancel_scope.cancel()
        for pool, catalog in zip(personal, own, strict=True):
            pool.backend.catalog = catalog
        self.pools = kept
        self.views.clear()

    async def _list_for(self, pool: Pool, caller: Caller | None) -> BackendCatalog | None:
        """From a child in an empty home, since the caller's own may be in use."""
        backend, began = pool.backend, time.time()
        why, aliases = "it lists no tools", self.history.current.aliases(backend.name)
        if caller and may_use(caller, backend.name, backend.settings, aliases):
            with self._launcher.in_empty_home(self._services.config):
                try:
                    await pool.slot(caller).ready_session(True)
                    return pool.catalog_for(caller)
                except Refused as refusal:
                    why = refusal.detail or refusal.message
                finally:
                    await self.end_sessions("its lists are read", caller.owner)
        elif caller:
            why = f"{caller.name} is not granted it"
        if not backend.last_error or (caller and backend.last_error.time < began):
            backend.last_error = LastError(began, why, [])
        return None

    async def stop(self) -> None:
        """End every session, and start no more."""
        for pool in self.pools.values():
            pool.backend.removed = True
        await self.end_sessions("the gateway is stopping")

    async def end_sessions(self, why: str, owner: str | None = None) -> None:
        """End all sessions, or one person's. Returns when none is left that could write a file."""
        while chosen := [
            each
            for each in self._sessions
            if not each.gone.is_set()
            if owner is None or (each.owner.caller and each.owner.caller.owner == owner)
        ]:
            for session in chosen:
                session.end(why)
            for session in chosen:
                await session.gone.wait()

    @asynccontextmanager
    async def paused(self, earlier_name: str, name: str) -> AsyncIterator[None]:
        """Within this, a backend has no session under either name. Calls first get `drain`."""
        pool = self._pool(name)
        async with pool.backend.pause:
            self.restart(name)
            chosen = [each for each in self._sessions if each.backend.name in (earlier_name, name)]
            with trio.move_on_after(pool.backend.limits.drain):
                for session in chosen:
                    await session.gone.wait()
            for session in chosen:
                session.end("its backend was paused")
            for session in chosen:
                await session.gone.wait()
            yield

    async def saved_lists(self, config: Config) -> SavedLists:
        """From the store, for the backends that `config` adds. It also loads their history."""
        await self.history.load()
        new = {k: v for k, v in config.settings.backends.items() if k not in self.pools}
        return await self._services.store.transact(
            lambda records: {name: lists.load(records, name, each) for name, each in new.items()}
        )

    def configure(self, config: Config, lock: LockFile, saved: SavedLists) -> None:
        """Put a configuration in force, in one step."""
        services, backends, locked = self._services, config.settings.backends, lock.backends
        rules_changed = (backends, locked) != (self.settings.backends, services.locked)
        services.config, services.locked, self.settings = config, locked, config.settings
        self.history.configure(config.settings, locked)
        old, self.pools = self.pools, {}
        for name, settings in backends.items():
            pool = old.pop(name, None) or Pool(
                BackendState(services, name, settings), self._sessions
            )
            self.pools[name] = pool
            pool.configure(settings)
            if advertised := saved.get(name):
                pool.backend.catalog = pool.backend.make_catalog(advertised)
                pool.backend.first_listing.set()
        for pool in old.values():
            pool.backend.removed = True
            pool.retire_sessions()
        self.demand.personal = [p for p in self.pools.values() if p.backend.settings.is_personal]
        self.views.clear()
        for pool in (*self.pools.values(), *old.values()) if rules_changed else ():
            pool.backend.announce(None, {"tools", "prompts"})
        for name in self._launcher.lock(lock, config):
            self._switch_with_lock(self.pools[name])
        self._reconfigured.set()

    def _switch_with_lock(self, pool: Pool) -> None:
        """Requests wait for the new version's list, since the new lock withholds the old one's."""
        self.restart(pool.backend.name)
        done, due = pool.base.relist("tools"), trio.current_time() + SWITCH_SECONDS
        self._services.relisting[pool.base, "tools"] = Relisting(pool.backend, None, done, due)

    def package_of(self, backend: str) -> Release | None:
        """The installed package that the backend runs, if it has one."""
        return found.release if (found := self._launcher.in_use.get(backend)) else None

    def warnings(self) -> list[str]:
        """Which children were stopped for what they took, and which upgrades are not installed."""
        errors = self._launcher.errors.items()
        behind = [f"backend {name} cannot get its newest version: {why}" for name, why in errors]
        return [*self._launcher.monitor.warnings(), *behind]

    def retire_blocked(self, is_blocked: Callable[[Caller], bool]) -> None:
        """Retire each session of one identity whose latest caller has since been blocked."""
        for session in self._sessions:
            caller = session.owner.caller and session.last_caller
            if caller and session.takes_calls and is_blocked(caller):
                session.retire()

    def restart(self, backend: str) -> None:
        self.pools[backend].forget_lists()
        self.pools[backend].retire_sessions()
        self.views.clear()

    async def _retire_outdated(self) -> None:
        """After a reload or a change of secrets, replace each session that would now differ."""

        async def wake_on_secrets() -> None:
            await self._launcher.secrets_changed(self._services.config)
            self._reconfigured.set()

        self._reconfigured = trio.Event()
        while True:
            async with trio.open_nursery() as watching:
                watching.start_soon(wake_on_secrets)
                await self._reconfigured.wait()
                watching.cancel_scope.cancel()
            self._reconfigured = trio.Event()
            for slot in [slot for pool in self.pools.values() for slot in pool.all_slots()]:
                await self._retire_if_outdated(slot)
            self.demand.list_for_listeners()

    async def _retire_for_replaced_paths(self) -> None:
        while True:
            await trio.sleep(PATHS_SECONDS)
            await self._launcher.find_replaced_paths()
            for session in self._sessions:
                if session.takes_calls and (path := session.connection.replaced_path):
                    log.info("%s: %s has been replaced or made", session.owner.label, path)
                    session.retire()

    async def _retire_if_outdated(self, slot: Slot) -> None:
        slot.reset_backoff()
        if not (session := slot.session) or slot.backend.removed:
            return
        try:
            if await session.connection.is_current(self._services.config):
                return
        except Refused as refusal:
            if refusal.reason is Reason.STORE_UNAVAILABLE:  # A secret may have changed: ask again.
                await trio.sleep(TICK_SECONDS)
                self._reconfigured.set()
                return
        if slot.caller is None:  # A new secret, for example, that serves everyone.
            slot.backend.health.reset()
        session.retire()


def _must_ask(backend: BackendState) -> bool:
    """A saved list with no tools may only show that the backend needs a caller's values."""
    catalog = backend.catalog
    return catalog is None or (backend.settings.is_personal and not catalog.advertised.tools)
