"""The daemon's life: start, reload on SIGHUP, drain on SIGTERM."""

import ctypes
import gc
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import trio

from mtlsgw.audit.writer import AuditLog
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.daemon import systemd
from mtlsgw.daemon.loading import build_snapshot, load_lock, read_config, remember_lock, token_port
from mtlsgw.gateway.app import App
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.gateway.runtime import Reload, Runtime
from mtlsgw.packages.launcher import PackageLauncher
from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox import host
from mtlsgw.secrets.storage import load_keys, open_store
from mtlsgw.settings.model import Config
from mtlsgw.settings.units import Address
from mtlsgw.store.commits import CommitCounter
from mtlsgw.store.keys import Keys
from mtlsgw.store.sqlite import Sqlite
from mtlsgw.store.store import Store
from mtlsgw.transport.server import Server, open_listeners
from pki.errors import UserError

log = logging.getLogger(__name__)

FIRST_CATALOG_SECONDS = 5  # So that a first list is whole, unless a backend is slow.
LAST_SHIPMENT_SECONDS = 10
TRIM_SECONDS = 2
BLOCKED_CHILDREN_SECONDS = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # See mallopt(3).
GC_THRESHOLD = 4000  # Objects. At Python's 700, a few dozen calls in flight start a collection.
SWITCH_SECONDS = 0.001  # A busy thread holds up the loop this long after each of its system calls.
NEEDS_RESTART = ("listen", "monitor", "state_dir", "store", "store_key")


async def serve(path: Path) -> None:
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGTERM, signal.SIGINT) as signals:
        config = read_config(path)
        with closing(open_store(config)) as store:
            snapshot, keys = await build_snapshot(config, store), load_keys(config)
            async with audit_log(config, store, keys) as audit:
                supervisor = Supervisor(config, store, PackageLauncher(store, keys), audit.event)
                await Daemon(Runtime(snapshot, store, keys, audit, supervisor)).run(signals)


class Daemon:
    """Runs the listeners and the background tasks, and handles the signals."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._app = App(runtime, self._administer, self._show_refusal)
        self._server = Server(
            self._app, self._app.authenticator.mtls_port, lambda: runtime.settings.limits
        )
        tokens = self._app.authenticator.token_port
        self._token_server = Server(self._app, tokens, tokens.limits)
        self._trust_scope = trio.CancelScope()
        self._status = ""

    async def run(self, signals: AsyncIterator[int]) -> None:
        runtime, config = self._runtime, self._runtime.snapshot.config
        _allow_many_files()
        with suppress(OSError):  # The first child's start tries again, and reports it.
            for lack in host.shortcomings(config.settings.backends.values()):
                log.warning("%s", lack)
        await (join_fleet if runtime.store.shared else guard_store)(runtime)
        locked = await load_lock(config.settings, runtime.store)
        saved = await runtime.supervisor.saved_lists(config)
        sockets = open_listeners(config.settings.listen, "mcp")
        for_tokens = open_listeners(at, "oauth") if (at := token_port(config.settings)) else []
        monitored = config.settings.monitor and open_listeners(config.settings.monitor, "monitor")
        await remember_lock(runtime.store, locked)
        runtime.supervisor.configure(config, locked, saved)
        self._adopt("start", config)
        async with trio.open_nursery() as tasks:
            for task in (
                runtime.audit.run,
                runtime.verifier.run,
                runtime.store.run,
                runtime.controls.leases.run,
                runtime.webhook.run,
                self._follow_trust,
                self._app.sweep,
                self._stop_children_of_blocked,
                systemd.feed_watchdog,
                return_freed_memory,
            ):
                tasks.start_soon(task)
            if monitored:
                tasks.start_soon(self._monitor, monitored)
            await tasks.start(runtime.supervisor.run)
            await runtime.supervisor.await_catalogs(FIRST_CATALOG_SECONDS)
            tasks.start_soon(self._server.serve, sockets)
            tasks.start_soon(self._token_server.serve, for_tokens)
            self._announce(sockets, for_tokens)
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                await self._reload()
            await self._stop()
            with suppress(Refused):
                await runtime.store.synchronize()
            tasks.cancel_scope.cancel()
        runtime.audit.event("stop")

    def _announce(self, sockets: list[socket.socket], for_tokens: list[socket.socket]) -> None:
        gc.freeze()  # What start-up made is never freed, so the collector can skip it.
        gc.set_threshold(GC_THRESHOLD)
        sys.setswitchinterval(SWITCH_SECONDS)
        self._status = f"listening on {_urls(sockets)}"
        if for_tokens:
            self._status += f" and, for tokens, on {_urls(for_tokens)}"
        self._runtime.ready = True
        systemd.warn_if_overruled(self._runtime.settings.listen, sockets)
        log.info("%s", self._status)
        systemd.notify("READY=1", f"STATUS={self._status}")

    async def _reload(self) -> None:
        systemd.reloading()
        try:
            await self._swap()
        except (UserError, OSError, Refused) as error:
            self._runtime.reload = Reload(error=str(error))
            self._runtime.audit.event("reload_failed", why=str(error))
            log.error("reload failed, so the configuration before it stays in force: %s", error)
        else:
            self._runtime.reload = Reload()
            log.info("reloaded; the configuration is %s", self._runtime.snapshot.config.digest)
        systemd.reloaded(self._status, self._runtime.reload.error)

    async def _swap(self) -> None:
        """Build the new configuration whole, then put it in force with no wait in between."""
        runtime, old = self._runtime, self._runtime.snapshot
        config = await trio.to_thread.run_sync(read_config, old.config.path)
        for name in NEEDS_RESTART:
            if getattr(config.settings, name) != getattr(old.config.settings, name):
                raise UserError(f"`{name}` cannot change in a reload; restart the gateway")
        if token_port(config.settings) != token_port(old.config.settings):
            raise UserError("`oauth.listen` cannot change in a reload; restart the gateway")
        locked = await load_lock(config.settings, runtime.store)
        saved = await runtime.supervisor.saved_lists(config)
        snapshot = await build_snapshot(config, runtime.store, old.trust)
        await remember_lock(runtime.store, locked)
        runtime.adopt(snapshot)
        runtime.supervisor.configure(config, locked, saved)
        self._trust_scope.cancel()
        self._adopt("reload", config)

    def _adopt(self, event: str, config: Config) -> None:
        networks = [balancer.network for balancer in config.settings.balancers]
        self._server.proxies = self._token_server.proxies = networks
        self._runtime.audit.archive_config(config)
        self._runtime.audit.event(event)

    async def _stop(self) -> None:
        log.info("stopping; calls in flight may finish")
        systemd.stopping(self._runtime.settings.limits.drain)
        self._runtime.stop_waiting()
        async with trio.open_nursery() as draining:
            draining.start_soon(self._stop_backends_late)
            with trio.move_on_after(self._runtime.settings.limits.drain + 1):
                async with trio.open_nursery() as servers:
                    servers.start_soon(self._token_server.drain)
                    await self._server.drain()
            draining.cancel_scope.cancel()
        await self._runtime.supervisor.stop()

    async def _stop_backends_late(self) -> None:
        """End the calls that outlast the drain, while their clients can still be told."""
        await trio.sleep(self._runtime.settings.limits.drain)
        await self._runtime.supervisor.stop()

    async def _follow_trust(self) -> None:
        while True:
            with trio.CancelScope() as self._trust_scope:
                await self._runtime.snapshot.trust.run()
                await trio.sleep_forever()

    async def _stop_children_of_blocked(self) -> None:
        while True:
            await trio.sleep(BLOCKED_CHILDREN_SECONDS)
            self._runtime.supervisor.retire_blocked(self._runtime.is_blocked)

    async def _administer(self, exchange: HttpExchange) -> None:
        from mtlsgw.admin.app import administer  # Many gateways never need it in memory.

        await administer(self._runtime, exchange)

    async def _show_refusal(self, exchange: HttpExchange, refusal: Refused) -> None:
        from mtlsgw.admin.console.app import show_refusal

        await show_refusal(self._runtime, exchange, refusal)

    async def _monitor(self, sockets: list[socket.socket]) -> None:
        from mtlsgw.daemon.monitor import serve_monitor

        await serve_monitor(self._runtime, self._server, sockets)


async def guard_store(runtime: Runtime) -> None:
    """Repair a single gateway's store if it is older than the audit log."""
    database, audit, trust = runtime.store.database, runtime.audit, runtime.snapshot.trust
    assert isinstance(database, Sqlite) and database.counter
    database.counter.log_position = lambda: (audit.head.chain, audit.head.seq)
    if await runtime.store.transact(database.counter.has_gone_back):
        from mtlsgw.daemon.rollback import repair_single

        await repair_single(runtime, database.counter)
        await trust.refresh()


async def join_fleet(runtime: Runtime) -> None:
    """Make sure that a fleet's store can be followed, and repair it whenever it has gone back."""
    from mtlsgw.daemon.rollback import log_is_ahead, repair_fleet
    from mtlsgw.store.heartbeat import Heartbeat, heartbeat_path
    from mtlsgw.store.shared import SharedStore

    assert isinstance(runtime.store, SharedStore)
    state_dir = runtime.settings.state_dir
    # The store that this gateway had before it joined is out of date from here on.
    if (counter := CommitCounter(state_dir)).reached:
        counter.remember(counter.reached + 1)
    # With no heartbeat, as after an upgrade or on a new host, the log is the only evidence.
    gone_back = not heartbeat_path(state_dir).exists() and await log_is_ahead(runtime)
    heartbeat = Heartbeat(state_dir, time.time() if gone_back else 0)
    runtime.store.guard(heartbeat, partial(repair_fleet, runtime))
    await runtime.store.verify()
    with suppress(Refused):  # So that a wrong clock shows in /readyz from the start.
        await runtime.snapshot.trust.refresh()


def _urls(sockets: list[socket.socket]) -> str:
    return " ".join(f"https://{Address(*s.getsockname()[:2])}/mcp" for s in sockets)


def _allow_many_files() -> None:
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))


async def return_freed_memory() -> None:
    """Hand freed memory back to the system every few seconds, and not in between.

    By itself, glibc keeps what a very large reply took. It also shrinks the heap after each reply
    of medium size, so that the next one pays a page fault for each page again.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # Other C libraries have none.
        return
    libc.mallopt(M_MMAP_THRESHOLD, 2**22)
    libc.mallopt(M_TRIM_THRESHOLD, 2**23)
    while True:
        libc.malloc_trim(0)
        await trio.sleep(TRIM_SECONDS)


@asynccontextmanager
async def audit_log(config: Config, store: Store, keys: Keys) -> AsyncIterator[AuditLog]:
    """Open the audit log. A node of a fleet also ships it, and its last records after closing."""
    settings = config.settings
    with closing(AuditLog(settings.state_dir, settings.audit, keys.derive("audit"))) as audit:
        if not store.shared:
            yield audit
            return
        from mtlsgw.audit.shipping import Shipper

        audit.shipper = shipper = Shipper(audit, store, keys)
        await shipper.start()
        yield audit
    with trio.move_on_after(LAST_SHIPMENT_SECONDS):
        await shipper.ship()
