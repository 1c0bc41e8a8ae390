"""Building everything that a configuration stands for. Start, reload and `check` share it."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import trio

from mtlsgw.backends.pool import Pool
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.catalog.backend import AdvertisedLists
from mtlsgw.catalog.lock import Locked, read_lock
from mtlsgw.config import load_config
from mtlsgw.gateway.runtime import Snapshot
from mtlsgw.identity.trust import Trust
from mtlsgw.policy.lint import check_rules, check_token_rules
from mtlsgw.sandbox.launch import Launcher
from mtlsgw.secrets.storage import check_store_secrets, load_keys, open_store
from mtlsgw.settings.model import Config, Settings
from mtlsgw.settings.units import Address
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from mtlsgw.transport.tls import server_context
from pki.errors import UserError

# Building everything that a configuration stands for. Start, reload and `check` share it.


def read_config(path: Path) -> Config:
    config = load_config(path)
    if problems := check_settings(config.settings):
        raise UserError("\n".join(f"{path}: {problem}" for problem in problems))
    return config


def check_settings(settings: Settings) -> list[str]:
    return [*check_rules(settings), *check_token_rules(settings), *check_store_secrets(settings)]


def token_port(settings: Settings) -> Address | None:
    return settings.oauth.listen if settings.oauth else None


async def load_lock(settings: Settings, store: Store) -> Locked:
    """Once a lock has been in force, losing its file must not unlock the tools unnoticed."""
    locked = await trio.to_thread.run_sync(read_lock, settings)

    def remember(records: Transaction) -> None:
        was_locked = records.get("lock", "") is True
        if was_locked and not settings.lock_file.exists():
            raise UserError(
                f"tools were locked, but {settings.lock_file} is missing; put it back, or run"
                " `mtlsgw lock` (and to unlock a backend, `mtlsgw lock --remove`)"
            )
        if was_locked != bool(locked):
            records.put("lock", "", bool(locked))

    await store.transact(remember, lock="lock")
    return locked


async def build_snapshot(config: Config, store: Store, previous: Trust | None = None) -> Snapshot:
    tls = config.settings.tls
    trust = await Trust.load(config.settings, store, previous)
    context = await trio.to_thread.run_sync(server_context, tls.cert, tls.key, trust.authorities)
    if not token_port(config.settings):
        return Snapshot(config, trust, context)
    for_tokens = await trio.to_thread.run_sync(server_context, tls.cert, tls.key, None)
    return Snapshot(config, trust, context, for_tokens)


# What each backend offers, for the commands that run beside the daemon.


async def survey(
    config: Config, fresh: bool, only: Collection[str] | None = None
) -> tuple[dict[str, AdvertisedLists], dict[str, str]]:
    """The offers, saved ones unless `fresh`, and why each other backend gave none."""
    with closing(open_store(config)) as store:
        supervisor = Supervisor(config, store, Launcher(store, load_keys(config)), _ignore)
        supervisor.configure(config, {}, {} if fresh else await supervisor.saved_offers(config))
        pools = {k: pool for k, pool in supervisor.pools.items() if only is None or k in only}
        supervisor.pools = {k: pool for k, pool in pools.items() if pool.base.shelf is None}
        await _read_catalogues(supervisor)
    offers = {name: pool.base.shelf.advertised for name, pool in pools.items() if pool.base.shelf}
    return offers, {name: _trouble(pool) for name, pool in pools.items() if name not in offers}


async def _read_catalogues(supervisor: Supervisor) -> None:
    async with trio.open_nursery() as tasks:
        await tasks.start(supervisor.run)
        await supervisor.await_catalogues(supervisor.config.settings.limits.backend_start + 1)
        await supervisor.stop()
        tasks.cancel_scope.cancel()


def _trouble(pool: Pool) -> str:
    if pool.last_error is None:
        return "it did not answer in time"
    return "\n".join(
        [pool.last_error.why, *(f"  stderr: {line}" for line in pool.last_error.stderr)]
    )


def _ignore(event: str, **fields: object) -> None:
    """The audit log belongs to the daemon."""
