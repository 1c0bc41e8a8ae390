"""Building everything that a configuration stands for. Start, reload and the commands share it.

Loading changes nothing that a running gateway depends on, until it can no longer fail.
"""

import time
import zipfile
from collections.abc import Collection
from pathlib import Path

import trio
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.backends.state import LastError
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.catalog.lock import LockFile, read_lock
from mtlsgw.client.onboarding.identities import read_zip
from mtlsgw.config import load_config
from mtlsgw.daemon.exposure import refuse_credentials
from mtlsgw.gateway.runtime import Snapshot
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.packages.launcher import PackageLauncher
from mtlsgw.policy.lint import check_rules, check_token_rules
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets.storage import check_store_secrets, load_keys, open_store
from mtlsgw.settings.model import Config, Settings
from mtlsgw.settings.units import Address
from mtlsgw.store import typed
from mtlsgw.store.store import Store
from mtlsgw.transport.tls import server_context
from pki.errors import UserError
from pki.identity_folder import CERT_FILE
from pki.pem import load_certificates, read_certificates

LOCK = "lock"  # The kind of the record that says whether a lock is in force.
AS_ADVICE = "give --as CERT, to start it with that identity's values and login"


def read_config(path: Path) -> Config:
    """Load a configuration, and refuse one that holds a credential or whose rules have mistakes."""
    config = load_config(path)
    refuse_credentials(config)
    if problems := check_settings(config.settings):
        raise UserError("\n".join(f"{path}: {problem}" for problem in problems))
    return config


def check_settings(settings: Settings) -> list[str]:
    return [*check_rules(settings), *check_token_rules(settings), *check_store_secrets(settings)]


def token_port(settings: Settings) -> Address | None:
    return settings.oauth.listen if settings.oauth else None


def open_dry_store(config: Config) -> Store:
    """The store, for a command that must leave it as it is."""
    store = open_store(config)
    store.dry_run = True
    return store


async def load_lock(settings: Settings, store: Store) -> LockFile:
    """The locked tools. Once a lock has been in force, a missing file is an error."""
    locked = await trio.to_thread.run_sync(read_lock, settings)
    was_locked = await store.transact(lambda records: typed.read(records, LOCK, "", bool, False))
    if was_locked and not settings.lock_file.exists():
        raise UserError(
            f"tools were locked, but {settings.lock_file} is missing; put it back, or run"
            " `mtlsgw lock` (and to unlock a backend, `mtlsgw lock --remove`)"
        )
    return locked


async def remember_lock(store: Store, locked: LockFile) -> None:
    """For the daemon alone, when it is about to put this lock in force."""
    await store.transact(lambda records: records.put(LOCK, "", bool(locked.backends)), lock=LOCK)


async def build_snapshot(config: Config, store: Store, previous: Trust | None = None) -> Snapshot:
    """Call this after all other loading. Its last step saves any newer CRL in the store."""
    tls, trust = config.settings.tls, Trust(config.settings, store)
    context = await trio.to_thread.run_sync(server_context, tls.cert, tls.key, trust.authorities)
    for_tokens = None
    if token_port(config.settings):
        for_tokens = await trio.to_thread.run_sync(server_context, tls.cert, tls.key, None)
    await trust.start(previous)
    return Snapshot(config, trust, context, for_tokens)


def read_certificate(path: Path) -> bytes:
    """The holder's own certificate, from its file, an identity folder or an identity's zip."""
    if not zipfile.is_zipfile(path):
        found = read_certificates(path / CERT_FILE if path.is_dir() else path)
    elif content := read_zip(path).get(CERT_FILE):
        found = load_certificates(content)
    else:
        raise UserError(f"{path} has no {CERT_FILE}; it should come from `mtlsgw-ca issue --zip`")
    return found[0].public_bytes(Encoding.DER)


async def listing_caller(config: Config, store: Store, leaf: bytes | None) -> Caller | None:
    """Whom a command's `--as` names. Refuses a certificate that the gateway would refuse."""
    if leaf is None:
        return None
    trust = await Trust.load(config.settings, store)
    try:
        trust.check(caller := trust.identify(leaf, time.time()), time.time())
    except Refused as refusal:
        raise UserError(f"the certificate given with --as is refused: {refusal.message}") from None
    return caller


async def list_backends(
    config: Config,
    store: Store,
    locked: LockFile,
    *,
    fresh: bool,
    only: Collection[str] | None = None,
    launcher: PackageLauncher | None = None,
    caller: Caller | None = None,
) -> tuple[Supervisor, dict[str, str]]:
    """A stopped supervisor with the backends' catalogs, and why each other backend gave none.

    A backend is started to ask it, unless its saved lists can be used and `fresh` is false. One
    that lists nothing without a caller's values is started with those of `caller`.
    """
    launcher = launcher or PackageLauncher(store, load_keys(config))
    supervisor = Supervisor(config, store, launcher, _ignore)
    saved = await supervisor.saved_lists(config)
    supervisor.configure(config, locked, {} if fresh else saved)
    await supervisor.list_once(config.settings.backends if only is None else only, caller)
    backends = (pool.backend for pool in supervisor.pools.values())
    return supervisor, {each.name: _why(each.last_error) for each in backends if not each.catalog}


def _why(error: LastError | None) -> str:
    if error is None:
        return "it did not answer in time"
    return "\n".join([error.why, *(f"  stderr: {line}" for line in error.stderr)])


def _ignore(event: str, **fields: object) -> None:
    """Only the daemon writes the audit log."""
